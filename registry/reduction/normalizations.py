"""Layer, RMS, group, instance, batch, Lp, mean-variance and local response normalisation."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import FLOATS, ONNX_DTYPES, DType, ValueType
from ep_cuda.core.sizes import Shape, Size
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_broadcasts, require_shape
from ep_cuda.registry.base.compose import apply, cast
from ep_cuda.registry.base.formula import compute_dtype
from ep_cuda.registry.base.launching import (
    THREADS,
    ceil_div,
    divisor,
    index_type,
    instance,
    is_aligned,
    vector_length,
)
from ep_cuda.registry.base.op import Layout, Op
from ep_cuda.registry.base.row_formula import RowFormula, from_the_end, lp_norm_formula
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import AFTER_FIRST, HALF_SAFE, Traits
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.elementwise.pointwise import map_to_output
from ep_cuda.registry.gemm.capacity import Paddable, at_capacity, leading_axis
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.reduction.normalize_launches import RowNorm, rescale_into
from ep_cuda.registry.reduction.reduce_launches import Reducer, statistics_of
from ep_cuda.registry.shape.channels_last import expects_channels_last, new_output_if
from ep_cuda.registry.shape.views import reshape
from ep_cuda.registry.vision.group_norm import normalize_channels_last

_normalization = functools.partial(
    Op, dtypes=(FLOATS,), traits=Traits(half_safe=True, sized_by=AFTER_FIRST), may_inplace=((0, 0),)
)


def _stash_type(call: Call) -> DType:
    code = call.attributes.get("stash_type", 1)
    call.require(ONNX_DTYPES.get(code) in FLOATS, f"stash_type {code} is not a floating-point type")
    return ONNX_DTYPES[code]


def _row_norm(call: Call) -> RowNorm:
    is_centred = call.op_type != "RMSNormalization"
    return RowNorm(call.dtype(0), call.dtype(1), _stash_type(call), call.attributes["epsilon"], is_centred)


def _require_shapes(call: Call, names: tuple[str, ...], wanted: Shape) -> None:
    """Of the inputs after the first."""
    for index, name in enumerate(names, 1):
        require_shape(call, index, f"the {name}", wanted)


def _channels(call: Call) -> Size:
    shape = call.shape(0)
    call.require(len(shape) >= 2, f"the input needs a batch and a channel axis, but has shape {shape}")
    return shape[1]


def _layer_shapes(call: Call) -> list[Shape]:
    shape, axis = call.shape(0), call.axis_attribute()
    _stash_type(call)  # a bad one is reported at load
    for term in map(call.shape, filter(call.has, (1, 2))):
        complaint = f"a scale or bias of shape {term} does not broadcast to {shape}"
        call.require(assume_broadcasts(call, term, shape), complaint)
    of_statistics = (*shape[:axis], *[1] * (len(shape) - axis))
    return [shape, of_statistics, of_statistics][: call.output_count]


def _lower_layer(step: Step) -> list[Tensor | None]:
    out, terms = step.new_output(), [step.tensor(index) for index in (1, 2) if step.has(index)]
    reports = step.wants(1) or step.wants(2)
    found = _row_norm(step).launch(step, out, step.tensor(0), step.axis_attribute(), terms, reports)
    stash = _stash_type(step)
    return [out, *(cast(step, found[index - 1], stash) if step.wants(index) else None for index in (1, 2))]


_layer_norm = functools.partial(
    _normalization,
    result=lambda call: [ValueType(call.dtype(1)), *[ValueType(_stash_type(call))] * 2],
    shape=_layer_shapes,
    lower=_lower_layer,
    row_formula=lambda call: RowFormula(
        _row_norm(call).formula(call.has(2)), -from_the_end(call, call.attributes["axis"])
    ),
)


def _groups(call: Call) -> tuple[Size, Size]:
    """Their number, and the channels in each."""
    channels, groups = _channels(call), call.attributes.get("num_groups")
    if groups is None:
        return channels, 1
    call.require(groups > 0, f"num_groups must be positive, but is {groups}")
    call.require(channels % groups == 0, f"{channels} channels cannot form {groups} equal groups")
    return groups, channels // groups


def _scales_per_group(call: Call) -> Size:
    """GroupNormalization had one for each group until opset 21."""
    return _groups(call)[1] if call.version >= 21 else 1


def _group_shape(call: Call) -> list[Shape]:
    _stash_type(call)  # a bad one is reported at load
    _require_shapes(call, ("scale", "bias"), (_groups(call)[0] * _scales_per_group(call),))
    return [call.shape(0)]


def _lower_group(step: Step) -> list[Tensor]:
    source, (groups, members) = step.tensor(0), map(int, _groups(step))
    epilogue, norm = Epilogue.of(step, source.dtype), _row_norm(step)
    is_last = expects_channels_last(step) or not source.is_dense
    is_usual = norm.accumulator == compute_dtype(source.dtype)
    if is_last and is_usual and (out := normalize_channels_last(step, groups, epilogue)):
        return [out]
    formula, order = epilogue.op.formula, range(len(source.shape))
    if formula.terms:
        out = step.new_scratch(source.dtype, source.shape)
    else:
        out = new_output_if(step, order, lambda place: place.is_dense)
    sizes = source.shape[0], groups, members, math.prod(source.shape[2:])
    terms = [reshape(step, step.tensor(index), (groups, int(_scales_per_group(step)), 1)) for index in (1, 2)]
    norm.launch(step, out, reshape(step, dense(step, source), sizes), 2, terms)
    return [map_to_output(step, formula.functor, [out, *epilogue.operands]) if formula.terms else out]


_group_norm = functools.partial(
    _normalization,
    traits=Traits(half_safe=True, sized_by=AFTER_FIRST, keeps_layout=(0,), prefers_channels_last=True),
    shape=_group_shape,
    lower=_lower_group,
    takes_epilogue=expects_channels_last,
    reads=Layout.STRIDED,
    writes=Layout.STRIDED,
)


def _batch_features(call: Call) -> Shape:
    """The axes after the batch that have statistics of their own."""
    shape = call.shape(0)
    call.require(len(shape) >= 1, "the input cannot be a scalar")
    return (shape[1:2] if call.attributes.get("spatial", 1) else shape[1:]) or (1,)


def _is_training(call: Call) -> bool:
    """Before opset 14, the outputs tell."""
    has_statistics = any(map(call.wants, range(1, call.output_count)))
    is_training = bool(call.attributes.get("training_mode", has_statistics))
    call.require(
        is_training or not has_statistics, "the running statistics are outputs only in training_mode"
    )
    return is_training


def _batch_shapes(call: Call) -> list[Shape]:
    features = _batch_features(call)
    _require_shapes(call, ("scale", "bias", "mean", "variance"), features)
    _is_training(call)  # stray outputs are reported at load
    return [call.shape(0), *[features] * (call.output_count - 1)]


def _lower_batch(step: Step) -> list[Tensor | None]:
    source, out, features = step.tensor(0), step.new_output(), step.tensor(1).size
    plane = math.prod(source.shape[1 + len(_batch_features(step)) :])
    source = reshape(step, source, (source.shape[0], features, plane))
    scale, bias, *given = (reshape(step, step.tensor(index), (1, features, 1)) for index in range(1, 5))
    accumulator, used = compute_dtype(source.dtype), given
    if _is_training(step):
        used = statistics_of(step, Reducer("Moments", accumulator), source, (0, 2))
    rescale_into(step, "ZScore", step.attributes["epsilon"], out, source, used, (scale, bias))

    def statistic(index: int) -> Tensor:
        """Outputs 1 and 2 are the running mean and variance, and 3 and 4 those of this batch."""
        dtype, value = step.output_dtypes[index], used[(index - 1) % 2]
        if index < 3:
            momentum, wide = step.attributes["momentum"], np.promote_types(accumulator, compute_dtype(dtype))
            old = apply(step, "Mul", cast(step, given[index - 1], wide), np.array(momentum, wide))
            new = apply(step, "Mul", cast(step, value, wide), np.array(1 - momentum, wide))
            value = apply(step, "Add", old, new)
        return reshape(step, cast(step, value, dtype), step.output_shapes[index])

    return [out, *(statistic(index) if step.wants(index) else None for index in range(1, step.output_count))]


# The reducer, the axes that it spans, and the formula with its parameter.
_Recipe = tuple[Reducer, list[int], str, float]


def _lp_recipe(call: Call) -> _Recipe:
    order = call.attributes["p"]
    call.require(order in (1, 2), f"p must be 1 or 2, but is {order}")
    return Reducer("Norm", compute_dtype(call.dtype(0)), order), [call.axis_attribute()], "OverNorm", order


def _lp_row_formula(call: Call) -> RowFormula | None:
    order, is_last = call.attributes["p"], from_the_end(call, call.attributes["axis"]) == -1
    return RowFormula(lp_norm_formula(call.dtype(0), order), 1) if is_last and order in (1, 2) else None


def _mean_variance_recipe(call: Call) -> _Recipe:
    rank = len(call.shape(0))
    axes = [call.axis(axis, rank) for axis in call.attributes["axes"] or range(rank)]
    reducer = Reducer("Moments", compute_dtype(call.dtype(0)))
    return reducer, axes, "ZScoreOfPaddedDeviation", call.attributes.get("epsilon", 1e-9)


def _over_any_axes(name: str, since: int, recipe: Callable[[Call], _Recipe]) -> Op:
    def shape(call: Call) -> list[Shape]:
        recipe(call)  # a bad attribute is reported at load
        return [call.shape(0)]

    def lower(step: Step) -> list[Tensor]:
        source, out, (reducer, axes, formula, parameter) = step.tensor(0), step.new_output(), recipe(step)
        if out.size:
            rescale_into(step, formula, parameter, out, source, statistics_of(step, reducer, source, axes))
        return [out]

    return _normalization(name=name, since=since, shape=shape, lower=lower, takes_runtime_sizes=True)


def _local_response_shape(call: Call) -> list[Shape]:
    _channels(call)  # a missing axis is reported at load
    call.require(call.attributes["size"] > 0, f"size must be positive, but is {call.attributes['size']}")
    return [call.shape(0)]


def _lower_local_response(step: Step) -> list[Tensor]:
    source, out = step.tensor(0), step.new_output()
    plane, per_vector = math.prod(source.shape[2:]), vector_length(source.dtype)
    per_thread = per_vector if plane % per_vector == 0 and is_aligned(source) else 1
    parameters = source.dtype, per_thread, THREADS, index_type(source)
    step.launch_threads(
        instance("reduction/local_response.cu", "local_response", *parameters),
        ceil_div(out.size, per_thread),
        *(write(out), read(source), out.size, divisor(plane), divisor(source.shape[1])),
        *(step.attributes[name] for name in ("size", "alpha", "beta", "bias")),
    )
    return [out]


def _before_axis(step: Step) -> list[Paddable]:
    return [Paddable(independent=range(step.axis_attribute()))]


def _all_but_features(step: Step) -> list[Paddable]:
    rank, features = len(step.shape(0)), len(_batch_features(step))
    return [] if _is_training(step) else [Paddable(independent=(0, *range(1 + features, rank)))]


OPS = [
    at_capacity(
        _normalization(
            name="BatchNormalization",
            since=7,
            result=lambda call: [ValueType(call.dtype(0)), *[ValueType(call.dtype(3))] * 4],
            traits=Traits(
                half_safe=True, follows_half=True, sized_by=(0,), stay_float32=AFTER_FIRST, half_outputs=1
            ),
            shape=_batch_shapes,
            lower=_lower_batch,
        ),
        _all_but_features,
    ),
    at_capacity(_group_norm(name="GroupNormalization", since=18), leading_axis),
    at_capacity(_group_norm(name="InstanceNormalization", since=6), leading_axis),
    at_capacity(_layer_norm(name="LayerNormalization", since=17), _before_axis),
    replace(_over_any_axes("LpNormalization", 1, _lp_recipe), row_formula=_lp_row_formula),
    Op(
        name="LRN",
        since=1,
        dtypes=(FLOATS,),
        traits=HALF_SAFE,
        shape=_local_response_shape,
        lower=_lower_local_response,
    ),
    _over_any_axes("MeanVarianceNormalization", 9, _mean_variance_recipe),
    at_capacity(_layer_norm(name="RMSNormalization", since=23), _before_axis),
]

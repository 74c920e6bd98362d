"""Ops that draw random numbers: fresh ones on each run, and the same series in each session for a seed."""

import math
from collections.abc import Callable

import numpy as np

from ep_cuda.core.dtypes import (
    BOOL,
    FLOAT8S,
    FLOAT32,
    FLOATS,
    INDICES,
    INT64,
    NUMBERS,
    DType,
    ValueType,
    largest_finite,
)
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read, write
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.compose import apply, cast
from ep_cuda.registry.base.formula import Functor
from ep_cuda.registry.base.launching import THREADS, divisor, instance, vector_count
from ep_cuda.registry.base.op import Layout, Op, same_shape
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import Traits
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.generators.generators import declared_type, scalar

# Probabilities become integers, whose running total is exact: a class of probability 0 is never drawn.
_WEIGHT_OF_CERTAINTY = np.array(2**60, FLOAT32)


def _uniform(step: Step) -> Functor:
    low, high, dtype = step.attributes["low"], step.attributes["high"], step.output_dtypes[0]
    step.require(-math.inf < low <= high < math.inf, f"there is no uniform distribution from {low} to {high}")
    limit = largest_finite(dtype)
    least, most = np.clip([low, high], -limit, limit).astype(dtype)
    if float(least) < low < high:
        least = np.nextafter(least, dtype.type(math.inf))
    if low < high <= float(most):
        most = np.nextafter(most, dtype.type(-math.inf))
    return Functor("Uniform", tuple(np.float64(number) for number in (low, high, least, most)))


def _normal(step: Step) -> Functor:
    return Functor("Normal", (np.float32(step.attributes["mean"]), np.float32(step.attributes["scale"])))


def _declared_shape(call: Call) -> list[Shape]:
    shape = tuple(call.attributes["shape"])
    call.require(min(shape, default=0) >= 0, f"shape {shape} has a negative size")
    return [shape]


def _distribution(name: str, functor_for: Callable[[Step], Functor]) -> list[Op]:
    def lower(step: Step) -> list[Tensor]:
        out, functor = step.new_output(), functor_for(step)
        kernel = instance("generators/random.cu", "draw", functor.name, THREADS, out.dtype)
        step.launch_threads(
            kernel, vector_count(out), functor.members, step.random_stream(), out.size, write(out)
        )
        return [out]

    return [
        Op(
            name=name + suffix,
            since=1,
            dtypes=(NUMBERS | {BOOL},),
            result=declared_type("dtype", FLOATS),
            traits=Traits(draws=True),
            shape=shape,
            lower=lower,
            takes_runtime_sizes=True,
            reads=Layout.STRIDED,
        )
        for suffix, shape in (("", _declared_shape), ("Like", same_shape))
    ]


def _lower_bernoulli(step: Step) -> list[Tensor]:
    out, chances = step.new_output(), step.tensor(0)
    kernel = instance("generators/random.cu", "bernoulli", THREADS, out.dtype, chances.dtype)
    step.launch_threads(
        kernel, vector_count(chances), step.random_stream(), out.size, write(out), read(chances)
    )
    return [out]


def _multinomial_shape(call: Call) -> list[Shape]:
    shape, samples = call.shape(0), call.attributes["sample_size"]
    call.require(len(shape) == 2, f"the input has rank {len(shape)} instead of 2")
    call.require(shape[1] > 0, "there are no classes to draw from")
    call.require(samples >= 0, f"sample_size {samples} is negative")
    return [(shape[0], samples)]


def _lower_multinomial(step: Step) -> list[Tensor]:
    out, logits = step.new_output(), step.tensor(0)
    if not out.size:
        return [out]
    if logits.dtype.itemsize < FLOAT32.itemsize:
        logits = cast(step, logits, FLOAT32)
    weights = apply(step, "Mul", apply(step, "Softmax", logits), _WEIGHT_OF_CERTAINTY.astype(logits.dtype))
    totals = apply(step, "CumSum", cast(step, weights, INT64), np.array(1, INT64))
    step.launch_threads(
        instance("generators/random.cu", "multinomial", THREADS, out.dtype),
        out.size,
        step.random_stream(),
        out.size,
        divisor(out.shape[1]),
        logits.shape[1],
        write(out),
        read(dense(step, totals)),
        step.error_word("a row has NaN or +inf, or nothing but -inf, so it gives no probabilities"),
    )
    return [out]


def _dropout_ratio(step: Step) -> float:
    if not step.has(2) or not scalar(step, 2):
        return 0.0
    ratio = float(scalar(step, 1)) if step.has(1) else 0.5
    step.require(0 <= ratio < 1, f"ratio {ratio} is not in [0, 1)")
    return ratio


def _mask_type(call: Call) -> DType:
    return BOOL if call.version >= 10 else call.dtype(0)


def _lower_dropout(step: Step) -> list[Tensor | None]:
    data, ratio = step.tensor(0), _dropout_ratio(step)
    if not ratio:
        kept = Tensor.constant(f"mask of {step.label}", np.ones((), _mask_type(step)))
        return [data, kept.broadcast_to(data.shape)]
    out, masks = step.new_output(), [step.new_output(1)] if step.wants(1) else []
    step.launch_threads(
        instance("generators/random.cu", "dropout", THREADS, out.dtype, *(mask.dtype for mask in masks)),
        vector_count(out),
        step.random_stream(),
        ratio,
        1 / (1 - ratio),
        out.size,
        write(out),
        read(dense(step, data)),
        *map(write, masks),
    )
    return [out, masks[0] if masks else None]


OPS = [
    *_distribution("RandomNormal", _normal),
    *_distribution("RandomUniform", _uniform),
    Op(
        name="Bernoulli",
        since=15,
        dtypes=(FLOATS,),
        result=declared_type("dtype", NUMBERS | {BOOL}),
        traits=Traits(draws=True, needs_positive=True),
        shape=same_shape,
        lower=_lower_bernoulli,
        may_inplace=((0, 0),),
    ),
    Op(
        name="Dropout",
        since=7,
        dtypes=(FLOATS | FLOAT8S, FLOATS | FLOAT8S, frozenset({BOOL})),
        result=lambda call: [ValueType(call.dtype(0)), ValueType(_mask_type(call))],
        traits=Traits(half_safe=True, draws=True),
        shape=lambda call: same_shape(call) * call.output_count,
        lower=_lower_dropout,
        reads=Layout.STRIDED,
        host_inputs=(1, 2),
        may_inplace=((0, 0),),
        alias=((0, 0),),
    ),
    Op(
        name="Multinomial",
        since=7,
        dtypes=(FLOATS,),
        result=declared_type("dtype", INDICES),
        traits=Traits(draws=True),
        shape=_multinomial_shape,
        lower=_lower_multinomial,
        reads=Layout.STRIDED,
    ),
]

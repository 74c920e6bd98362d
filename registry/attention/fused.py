"""The entry for attention that a graph spells out as two MatMuls around a Softmax."""

import math
from dataclasses import replace

import numpy as np

from ep_cuda.core.dtypes import ValueType
from ep_cuda.core.sizes import Shape
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.attention.flash_attention import flash_attention
from ep_cuda.registry.attention.flash_quantised import Quantisation, launch_quantised
from ep_cuda.registry.attention.output import AttentionLowering
from ep_cuda.registry.attention.problem import Attention, broadcast_mask, broadcast_rows
from ep_cuda.registry.attention.score_rule import ScoreRule, Undefined, constants_of
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.formula import CONVERSION, Formula, FormulaBuilder, Functor, compute_dtype
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.gemm.operands import swapped
from ep_cuda.registry.shape.views import reshape

_V = 2
# Divisors whose reciprocals are normal numbers.
_INVERTIBLE = (2.0**-126, 2.0**126)


@op_factory
def fused_attention(
    scores: Formula,
    zeroes_nan: bool = False,
    grouped: bool = False,
    quantisation: Quantisation | None = None,
    is_periodic: bool = False,
) -> Op:
    """MatMul(Softmax(scores(MatMul(Q, K), *masks)), V), for the inputs Q, K, V and then the masks.

    So K comes transposed. Q, K and V have two axes or more, and the result has the type of V.
    `zeroes_nan` puts Where(IsNaN(p), 0, p) after the Softmax.
    If `grouped`, each head of K and V (axis -3) serves as many neighbouring heads of Q as it takes.
    With a `quantisation`, Q, K and V are levels, and the result has the type that it says.
    If `is_periodic`, the scores have four axes, and the masks repeat along the first. One has that axis.
    """
    undefined = Undefined.HAS_NO_WEIGHT if zeroes_nan else Undefined.IS_NAN
    rule = ScoreRule(_for_kernels(scores), undefined, is_periodic=is_periodic)

    def lower(step: Step, y: Tensor) -> list[Tensor]:
        if y.size and quantisation:
            launch_quantised(step, _attention(step, y, rule, grouped), quantisation)
        elif y.size:
            flash_attention(step, _attention(step, y, rule, grouped))
        return [y]

    return Op(
        name="Attention",
        since=1,
        dtypes=(),
        result=lambda call: ValueType(quantisation.result.dtype if quantisation else call.dtype(_V)),
        shape=lambda call: [_shape(call, grouped, is_periodic)],
        lower=AttentionLowering(lower, takes_quantiser=not quantisation),
        takes_runtime_sizes=True,
        reads=Layout.STRIDED,
    )


def _for_kernels(formula: Formula) -> Formula:
    """Each term runs for every score, so a constant divisor becomes a factor, which may fuse with a sum."""
    builder, constants = FormulaBuilder(), constants_of(formula)
    values = [builder.operand(n, dtype) for n, dtype in enumerate(formula.operands)]
    for term in formula.terms:
        functor, arguments = term.functor, [values[n] for n in term.arguments]
        by = constants.get(term.arguments[1]) if functor.name == "Div" else None
        if by is not None and _INVERTIBLE[0] <= abs(by) <= _INVERTIBLE[1]:
            functor, arguments[1] = Functor("Mul"), builder.constant(np.float32(1) / np.float32(by))
        if functor.name == "Mul" and constants.keys() & set(term.arguments):
            functor = Functor("Scale")
        values.append(builder.apply(functor, term.dtype, *arguments))
    if len(formula.operands) > 1 and compute_dtype(formula.dtype) != formula.dtype:
        # A half that hides a score swallows it only if the sum is rounded.
        values.append(builder.apply(CONVERSION, formula.dtype, values[-1]))
    return builder.build(values[-1])


def _shape(call: Call, grouped: bool, is_periodic: bool) -> Shape:
    q, k, v, *masks = map(call.shape, range(len(call.inputs)))
    masks = [mask[-3:] if is_periodic else mask for mask in masks]
    complaint = f"Q, K and V of shapes {q}, {k} and {v} do not match"
    if grouped:
        call.require(k[-3] == v[-3], complaint)
        call.require(k[-3] > 0, complaint)
        call.require(q[-3] % k[-3] == 0, complaint)
        k, v = ((*shape[:-3], q[-3], *shape[-2:]) for shape in (k, v))
    call.require(q[-1] == k[-2], complaint)
    scores = call.broadcast((*q[:-1], 1), (*k[:-2], 1, k[-1]), *masks)
    call.require(scores[-1] == v[-2], complaint)
    return *call.broadcast(scores[:-2], v[:-2]), scores[-2], v[-1]


def _attention(step: Step, y: Tensor, rule: ScoreRule, grouped: bool) -> Attention:
    q, k, v, *masks = step.inputs
    rows, size, (keys, value_size) = y.shape[:-1], q.shape[-1], v.shape[-2:]
    k = swapped(k)
    key_heads = (*rows[:-2], k.shape[-3]) if grouped else rows[:-1]
    q = _with_four_axes(step, broadcast_rows(step, q, (*rows, size)))
    k = _with_four_axes(step, broadcast_rows(step, k, (*key_heads, keys, size)))
    v = _with_four_axes(step, broadcast_rows(step, v, (*key_heads, keys, value_size)))
    if k.strides[1] == v.strides[1] == 0:  # broadcast heads are one group
        k, v = k.sliced(1, 0, 1), v.sliced(1, 0, 1)
    if rule.is_periodic:
        rows = max(mask.shape[0] for mask in masks if len(mask.shape) == 4), *rows[1:]
    return Attention(
        q=q,
        k=k,
        v=v,
        y=_with_four_axes(step, y),
        rule=rule if keys else replace(rule, undefined=Undefined.ZERO_IF_MASKED),  # an empty sum is zero
        masks=[_with_four_axes(step, broadcast_mask(step, mask, rows)) for mask in masks],
        mask_length=keys,
    )


def _with_four_axes(step: Step, tensor: Tensor) -> Tensor:
    shape = tensor.shape
    if len(shape) > 4:
        return reshape(step, tensor, (math.prod(shape[:-3]), *shape[-3:]))
    return tensor if len(shape) == 4 else tensor.broadcast_to((1,) * (4 - len(shape)) + shape)

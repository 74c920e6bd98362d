"""The entry that graph/passes/layout/stems.py makes for a ConvInteger over a few channels."""

from dataclasses import replace

from ep_cuda.core.dtypes import ValueType
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import read
from ep_cuda.registry.base.formula import Formula
from ep_cuda.registry.base.op import Layout, Op, op_factory
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.traits import MULTIPLIES_LEVELS
from ep_cuda.registry.conv.conv import conv_shape, convolve
from ep_cuda.registry.conv.epilogue import per_channel
from ep_cuda.registry.conv.stem import PACKED_WEIGHTS, launch_stem, suits_stem
from ep_cuda.registry.conv.stem_tiles import Stem
from ep_cuda.registry.elementwise.launches import map_into
from ep_cuda.registry.gemm.epilogue import Epilogue
from ep_cuda.registry.gemm.operands import wide_sum_dtype
from ep_cuda.registry.quantization.matmul import WEIGHT_SUMS, less_zero_point, optional


@op_factory
def quantised_stem_op(stem: Stem, quantiser: Formula) -> Op:
    """Its inputs are the image before the `quantiser`, the weights, the image's zero point, the weights once
    packed, and with a zero point their WEIGHT_SUMS.
    """
    return Op(
        name="Stem",
        since=1,
        dtypes=(),
        result=lambda call: ValueType(wide_sum_dtype(stem.dtype)),
        traits=MULTIPLIES_LEVELS,
        shape=lambda call: [conv_shape(call)],
        lower=lambda step: [_lower(step, stem, quantiser)],
        takes_epilogue=lambda call: True,
        reads=Layout.STRIDED,
        writes=Layout.STRIDED,
    )


def _lower(step: Step, stem: Stem, quantiser: Formula) -> Tensor:
    x, zero, functor = step.tensor(0), optional(step, 2), quantiser.functor
    epilogue = fused = Epilogue.of(step, wide_sum_dtype(stem.dtype))
    if zero:  # the kernel pads with it, so every window holds it as often
        epilogue = less_zero_point(fused, zero, per_channel(step, step.tensor(WEIGHT_SUMS)))
    if suits_stem(step, stem, epilogue):
        last = (stem.dtype, functor.name), [(read(zero) if zero else 0, functor.members)]
        return launch_stem(step, stem, epilogue, "conv_stem_bytes", quantiser.dtype, *last)
    levels = step.new_scratch(quantiser.dtype, x.shape)
    if x.size:
        map_into(step, functor, levels, [x])
    plain = replace(step, inputs=[levels, *step.inputs[1:PACKED_WEIGHTS]])
    return convolve(plain, fused, zero and zero.view((), ()))

"""One row times tiled weights: the launches of kernels/quantization/packed_gemv.cu."""

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import HOPPER, Kernel
from ep_cuda.registry.base.launching import Generated, ceil_div, divisor, instance
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.gemm.epilogue import Epilogue, epilogue_parameter
from ep_cuda.registry.gemm.input_rows import MOST_VECTORS, launch_on_rows
from ep_cuda.registry.gemm.weight_stream import Prefetches, Schedule, WeightStream
from ep_cuda.registry.quantization.weight_tiles import STRIP, TiledWeights

RESERVED_SHARED_BYTES = 1024  # by CUDA, for each block
_MOST_WARPS, _WARP = 16, 32
_RING_BYTES, _MOST_STAGES = 80 << 10, 4
# More than 55 KB in flight gain nothing on an H100, and the row has to queue behind them.
_HOPPER_RING_BYTES = 60 << 10
# A long stage has fewer instructions for each weight, and a short one spreads a small matrix over more warps.
_SHORT_STAGE_K, _LONG_STAGE_K, _LEAST_K_FOR_LONG = 128, 256, 2048
_PROLOGUE_MARGIN_BYTES = 20 << 10
_MOST_PROLOGUE_VECTORS = 4  # for half the warps, which have the registers
# The fastest on an H100 for Llama-3.1-8B in 4 bits.
_SCHEDULE = Schedule(Prefetches(0, 0, 4), Prefetches(0, 0, 5), Prefetches(12, 4, 4))


def launch_packed_gemv(step: Step, a: Tensor, weights: TiledWeights, epilogue: Epilogue, out: Tensor) -> bool:
    """Unless the row is too long for shared memory."""
    form, target, n, k = weights.format, step.target, weights.columns, a.shape[1]
    long_rings = 2 * _MOST_WARPS * _LONG_STAGE_K // form.k * form.nbytes
    fits_long = long_rings <= min(_RING_BYTES, target.shared_bytes // 2)
    stage_k = max(_LONG_STAGE_K if k >= _LEAST_K_FOR_LONG and fits_long else _SHORT_STAGE_K, form.k)
    stage_bytes = stage_k // form.k * form.nbytes
    in_strip = ceil_div(weights.strip_bytes, stage_bytes)
    others = 3 * _MOST_WARPS * STRIP * FLOAT32.itemsize + in_strip * stage_k * a.dtype.itemsize
    room = target.shared_bytes - RESERVED_SHARED_BYTES - others
    # Blocks that start early go wherever there is room, and a multiprocessor with two of a large matrix would
    # take twice as long. So each claims more than half the shared memory.
    stays_alone = target.architecture >= HOPPER and k >= _LEAST_K_FOR_LONG
    least_bytes = target.shared_bytes // 2 if stays_alone else 0
    # Half the warps have twice the registers, which CodeRowSums needs.
    scales_sums = stays_alone and form.has_whole_codes and a.dtype != FLOAT32
    warps = _MOST_WARPS if 2 * _MOST_WARPS * stage_bytes <= room and not scales_sums else _MOST_WARPS // 2
    # Room for a prologue's copy of the row comes before a third stage.
    budget = min(_HOPPER_RING_BYTES if scales_sums else _RING_BYTES, room - a.nbytes - _PROLOGUE_MARGIN_BYTES)
    stages = min(max(budget // (warps * stage_bytes), 2), _MOST_STAGES)
    if (rings := warps * stages * stage_bytes) > room:
        return False
    strips = ceil_div(n, STRIP)
    waves = ceil_div(strips, 2 * warps * target.multiprocessors)
    in_block = ceil_div(strips, waves * target.multiprocessors)
    blocks = ceil_div(strips, in_block)
    flags = stays_alone, scales_sums, weights.strip_bytes % stage_bytes > 0
    geometry = warps, stage_k, stages, 2 if form.is_plain else 1, *map(int, flags)
    parameters = a.dtype, form.parameter, *geometry, epilogue.index_type(out), epilogue_parameter(epilogue.op)

    def kernel_for(rows: str | Generated) -> Kernel:
        return instance("quantization/packed_gemv.cu", "matvec_packed", *parameters, rows)

    launch_on_rows(
        step,
        a,
        WeightStream.of(target, weights.tiles, _SCHEDULE) if stays_alone else None,
        kernel_for,
        blocks,
        _WARP * warps,
        n,
        k,
        in_block,
        divisor(in_strip),
        divisor(ceil_div(in_block * in_strip, warps)),
        weights.argument,
        epilogue.argument(step, out),
        shared_bytes=max(rings + others, least_bytes),
        multiply_adds=n * k,
        most_vectors=_MOST_PROLOGUE_VECTORS if scales_sums else MOST_VECTORS,
    )
    return True

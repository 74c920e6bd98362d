"""Which kernel computes an implicit GEMM, and the launch of kernels/conv/mma.cu."""

from functools import partial

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.candidates import Candidate, TuningProblem, launch_best
from ep_cuda.registry.base.launching import THREADS, instance, vector_length
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.conv.implicit_gemm import Im2col, ImplicitGemm
from ep_cuda.registry.conv.paths import Path, is_narrow, path_of
from ep_cuda.registry.conv.simt import launch_direct, launch_simt
from ep_cuda.registry.conv.wgmma import launch_wgmma, row_bytes, run_of, suits_tma, wgmma_kernel
from ep_cuda.registry.elementwise.launches import dense
from ep_cuda.registry.gemm.plans import GemmKind, Plan, TensorCoreCandidates
from ep_cuda.registry.shape.channels_last import in_vectors

# A thread of the direct kernel walks all of K. Past this, that pays only if the threads fill the GPU.
_LONGEST_WALK = 512


def laid_out(step: Step, image: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """As the node's path can read it. It gains the channels that the tensor cores need."""
    path = path_of(step)
    if path is Path.TENSOR_CORES and image.shape[1] % vector_length(image.dtype):
        return in_vectors(step, image, zero_point)
    is_coalesced = path not in (Path.DIRECT, Path.DEPTHWISE) or image.strides[-1] == 1
    return image if is_coalesced and min(image.strides) >= 0 else dense(step, image)


def is_direct(step: Step, image: Im2col, filters: int) -> bool:
    fills_gpu = image.matrices * image.windows >= step.target.multiprocessors * THREADS
    is_wanted = is_narrow(filters, image.k) and not (image.taps_first or image.by_image)
    return is_wanted and (image.k <= _LONGEST_WALK or fills_gpu)


def launch_implicit_gemm(step: Step, conv: ImplicitGemm) -> None:
    image, epilogue, shape, target = conv.image, conv.epilogue, conv.shape, step.target
    if is_direct(step, image, conv.filters):
        return launch_direct(step, conv)
    dtype = image.tensor.dtype
    fits_mma = (
        path_of(step) is Path.TENSOR_CORES and conv.index_type == "i32" and bool(image.coordinate_fields())
    )
    plain = Candidate("tiles", partial(launch_simt, conv, fits_mma))
    unpadded = shape.multiply_adds * step.tensor(0).shape[1] // max(image.tensor.shape[1], 1)
    if not (fits_mma and (dtype != FLOAT32 or target.uses_tf32(unpadded))):
        return plain.launch(step)

    has_tma = target.has_wgmma and suits_tma(conv)
    run = run_of(conv) if has_tma else 0
    candidates = TensorCoreCandidates(
        target,
        GemmKind(dtype, has_tma, False, epilogue.type.op.instructions, conv.has_zero_points, run),
        shape,
        partial(_launch_mma, conv),
        partial(
            wgmma_kernel, conv.dtypes, len(image.axes), epilogue.type, not image.by_image, row_bytes(image)
        ),
        partial(launch_wgmma, conv),
    )

    def tuning_problem() -> TuningProblem:
        geometry = " ".join(f"{a.taps}/{a.stride}/{a.dilation} of {a.size}" for a in image.axes)
        operands = f"{dtype}{' with zero points' * conv.has_zero_points}"
        problem = f"Conv {shape}, {geometry}, {operands}, {epilogue.type.parameter().name}"
        return TuningProblem(
            problem, plain, candidates.worth_timing(), epilogue.out, shape.k, dtype == FLOAT32
        )

    return launch_best(step, candidates.best(), tuning_problem if epilogue.writes_all else None)


def _launch_mma(conv: ImplicitGemm, plan: Plan, step: Step) -> None:
    conv = conv.in_chunks(step)
    rank, rest = len(conv.image.axes), [plan.tile.parameter, *["true"] * conv.has_zero_points]
    parameters = conv.epilogue.type.parameter(for_tensor_cores=True), int(not conv.image.by_image)
    kernel = instance("conv/mma.cu", "conv_mma", *conv.dtypes, rank, *parameters, *rest)
    image, weights, epilogue = conv.arguments()
    plan.launch(step, kernel, image, conv.image.coordinate_fields(), weights, epilogue)

"""Which kernel computes a GEMM: the heuristic's choice, and the candidates for autotuning."""

from collections.abc import Callable
from functools import partial

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.candidates import Candidate, TuningProblem, launch_best
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.elementwise.launches import copy_into
from ep_cuda.registry.gemm.cublaslt import library_alternatives
from ep_cuda.registry.gemm.epilogue import Epilogue, is_plane
from ep_cuda.registry.gemm.gemv import fits_gemv, launch_gemv
from ep_cuda.registry.gemm.mma import KernelConfig, broadcasts_of, fits_mma, is_in_half_chunks, launch_mma
from ep_cuda.registry.gemm.operands import Gemm, Operand, as_operands, swapped
from ep_cuda.registry.gemm.plans import GemmKind, TensorCoreCandidates
from ep_cuda.registry.gemm.simt import THIN_MN, launch_simt, launch_thin
from ep_cuda.registry.gemm.tiles import has_mma
from ep_cuda.registry.gemm.wgmma import launch_wgmma, register_run, tma_layouts, wgmma_kernel

# The CUDA cores take a few microseconds for this many, as does a launch that aligns an operand.
_MULTIPLY_ADDS_WORTH_A_COPY = 2**26
# With a smaller K a GEMM only waits for memory, and may turn positions into angles, which need every digit.
_LEAST_TF32_K = 8
# A pass's note on a GEMM that merges layers, such as Q, K and V: the N of the narrowest, and that of all.
JOINED_COLUMNS = "joined columns"


def multiply(
    step: Step,
    a: Tensor,
    b: Tensor,
    epilogue: Epilogue,
    a_zeros: Tensor | None = None,
    b_zeros: Tensor | None = None,
) -> Tensor:
    """The step's output: epilogue((a - a_zeros) @ (b - b_zeros)), as numpy.matmul reads the operands."""
    column_axes = int(len(b.shape) > 1)

    def launch(out: Tensor) -> None:
        launch_gemm(step, Gemm(*as_operands(step, a, b, a_zeros, b_zeros), epilogue, out, column_axes))

    return write_output(step, launch, column_axes)


def write_output(step: Step, launch: Callable[[Tensor], None], column_axes: int = 1) -> Tensor:
    """The step's output. `launch` writes it, or else scratch if an epilogue cannot address it."""
    out = step.new_output()
    if out.size:
        results = out if is_plane(out, column_axes) else step.new_scratch(out.dtype, out.shape)
        launch(results)
        if results is not out:
            copy_into(step, out, results)
    return out


def k_major_order(call: Call, b: int) -> dict[int, list[int]]:
    """The `weight_orders` that make input `b` K-major."""
    rank = len(call.shape(b))
    return {b: [*range(rank - 2), rank - 1, rank - 2]} if rank > 1 else {}


def launch_gemm(step: Step, gemm: Gemm) -> None:
    # Merged layers take TF32 only if each would alone.
    target = step.target.counting(*step.attributes.get(JOINED_COLUMNS, (1, 1)))
    launch_best(step, _heuristic(target, gemm), lambda: _tuning_problem(target, gemm))


def _heuristic(target: Target, gemm: Gemm) -> Candidate:
    a, b, shape = gemm[:3]
    if fits_gemv(target, gemm):
        return _as_gemv(gemm)
    if min(shape.m, shape.n) > THIN_MN and _may_use_mma(target, gemm):
        is_large = shape.multiply_adds >= _MULTIPLY_ADDS_WORTH_A_COPY
        if is_large or (a.is_in_chunks and b.is_in_chunks) or is_in_half_chunks(gemm):
            return _on_tensor_cores(target, gemm).best()
    return _on_cuda_cores(target, gemm)


def _tuning_problem(target: Target, gemm: Gemm) -> TuningProblem:
    a, b, shape, epilogue, out, _ = gemm
    alternatives = _on_tensor_cores(target, gemm).worth_timing() if _may_use_mma(target, gemm) else []
    tf32 = _uses_tf32(target, gemm)
    return TuningProblem(
        f"MatMul {shape}, {_describe(a)}, {_describe(b)}, {epilogue.op.formula.functor.name}",
        _on_cuda_cores(target, gemm),
        alternatives + [_as_gemv(gemm)] * fits_gemv(target, gemm),
        out,
        shape.k,
        tf32=tf32,
        library_alternatives=partial(
            library_alternatives, a.matrices, swapped(b.matrices), out, epilogue, tf32
        ),
    )


def _describe(operand: Operand) -> str:
    layout = "along" if operand.k_major else "across"
    notes = " unaligned" * (not operand.is_in_chunks) + " with zero points" * bool(operand.zero_points)
    return f"{operand.matrices.dtype} {layout}{notes}"


def _uses_tf32(target: Target, gemm: Gemm) -> bool:
    is_large = gemm.shape.k >= _LEAST_TF32_K and target.uses_tf32(gemm.shape.multiply_adds)
    return is_large and gemm.a.matrices.dtype == FLOAT32


def _may_use_mma(target: Target, gemm: Gemm) -> bool:
    dtype = gemm.a.matrices.dtype
    return (_uses_tf32(target, gemm) if dtype == FLOAT32 else has_mma(target, dtype)) and fits_mma(gemm)


def _as_gemv(gemm: Gemm) -> Candidate:
    return Candidate("matvec", partial(launch_gemv, gemm))


def _on_cuda_cores(target: Target, gemm: Gemm) -> Candidate:
    if min(gemm.shape.m, gemm.shape.n) <= THIN_MN:
        return Candidate("thin", partial(launch_thin, gemm))
    return Candidate("tiles", partial(launch_simt, gemm, has_mma(target, gemm.a.matrices.dtype)))


def _on_tensor_cores(target: Target, gemm: Gemm) -> TensorCoreCandidates:
    layouts = tma_layouts(gemm) if target.has_wgmma else None
    k_major, op, dtype = layouts or (True, True), gemm.epilogue.op, gemm.a.matrices.dtype
    is_plain = layouts and k_major[1] and not gemm.has_zero_points
    run = register_run(op, broadcasts_of(gemm), gemm.shape.n, gemm.shape.k) if is_plain else 0
    return TensorCoreCandidates(
        target,
        GemmKind(dtype, bool(layouts), not k_major[1], op.instructions, gemm.has_zero_points, run),
        gemm.shape,
        partial(launch_mma, gemm),
        lambda tile: wgmma_kernel(KernelConfig.of(gemm, k_major, tile)),
        partial(launch_wgmma, gemm),
    )

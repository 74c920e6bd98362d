"""A GEMV's rows, and the prologue that computes them: the host side of kernels/gemm/input_rows.cuh."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.interface import Dim3
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Argument, Launch, read, write
from ep_cuda.registry.base.launching import Generated, ceil_div, cuda_type
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.vertical_fusion import Consumer, Producers
from ep_cuda.registry.gemm.weight_stream import NO_NEXT_WEIGHTS, Streaming, WeightStream
from ep_cuda.registry.reduction.row_launches import RowsNote
from ep_cuda.registry.reduction.row_program import RowProgram

# Every block computes them all, which for more takes longer than a launch.
_MOST_ROWS, _MOST_ELEMENTS = 8, 16384  # either will do
_WARP, _MOST_THREADS, _LINE_BYTES = 32, 512, 128
# Beside the weights that a thread holds meanwhile.
_MOST_HELD_REGISTERS, MOST_VECTORS = 48, 3
# Left for the kernel's own variables.
_STATIC_SHARED_BYTES = 20 << 10


def launch_on_rows(
    step: Step,
    a: Tensor,
    stream: WeightStream | None,
    kernel_for: Callable[[str | Generated], Kernel],
    blocks: int,
    threads: int | Dim3,
    *arguments: Argument,
    shared_bytes: int = 0,
    multiply_adds: int = 0,
    most_vectors: int = MOST_VECTORS,
) -> None:
    """The kernel's last parameter and its last argument are its rows, which are those of the matrix `a`.

    Its first argument is its NextWeights. In a prologue a thread holds at most `most_vectors` of a row.
    """
    kernel, rows = kernel_for(f"StoredRows<{cuda_type(a.dtype)}>"), (read(a), a.strides[-2])
    arguments = NO_NEXT_WEIGHTS, *arguments, rows
    step.launch(kernel, blocks, threads, *arguments, shared_bytes=shared_bytes, multiply_adds=multiply_adds)
    may_compute = blocks and a.is_dense and not a.has_runtime_size
    if may_compute and (a.shape[-2] <= _MOST_ROWS or a.size <= _MOST_ELEMENTS):
        most_shared_bytes = step.target.shared_bytes - _STATIC_SHARED_BYTES
        step.note_launch(_Prologue(stream, a, kernel_for, most_shared_bytes, most_vectors))
    elif blocks and stream:
        step.note_launch(Streaming(stream))


@dataclass(frozen=True)
class _Prologue(Streaming, Consumer):
    a: Tensor
    kernel_for: Callable[[str | Generated], Kernel]
    most_shared_bytes: int
    most_vectors: int

    def absorb(self, launch: Launch, producers: Producers) -> Launch | None:
        a, (rows, length) = launch.own(self.a), self.a.shape[-2:]
        if len(writers := producers.writers(a.buffer)) != 1:
            return None
        producer = producers.recording.launches[writers[0]]
        if not isinstance(note := producer.note, RowsNote) or note.length != length:
            return None
        program, tensors = note.program, list(map(producer.own, note.tensors))
        outputs = tensors[-len(program.results) :]
        if outputs[0].size != a.size:
            return None
        staged = [x.buffer for x in tensors].index(a.buffer)
        strides = _row_strides(note, rows)
        lanes = _lanes(program, length, rows > 1, math.prod(launch.block), self.most_vectors)
        first_byte = _in_lines(launch.shared_bytes)
        shared_bytes = first_byte + rows * _in_lines(length * a.dtype.itemsize)
        if not (strides and lanes and tensors[staged].dtype == a.dtype):
            return None
        if shared_bytes > self.most_shared_bytes or not producers.take(writers):
            return None

        pointers: list[Argument] = [read(x) for x in tensors[: -len(outputs)]]
        pointers += [0 if producers.is_private(x.buffer) else write(x) for x in outputs]
        sizes = ", ".join(map(str, (len(tensors), staged, length, lanes, program.width)))
        name = f"ComputedRows<{cuda_type(a.dtype)}, {program.code.name}, {sizes}>"
        planes: list[Argument] = [
            (pointer, stride) for pointer, stride in zip(pointers, strides, strict=True)
        ]
        argument = rows, first_byte, *planes, program.formula.members
        kernel = self.kernel_for(Generated(name, program.code.definition))
        whole = launch.ending_with(kernel, argument, shared_bytes)
        whole.note = Streaming(self.stream)
        return whole


def _in_lines(nbytes: int) -> int:
    return ceil_div(nbytes, _LINE_BYTES) * _LINE_BYTES


def _row_strides(note: RowsNote, rows: int) -> list[int] | None:
    """Of each tensor, if all are rows of whole, aligned vectors."""
    program, shape, strides = note.program, note.tensors[-1].shape, []
    if any(program.per_row[value] for value in program.tensors) or note.length % program.width:
        return None
    for tensor in note.tensors:
        if tensor.has_runtime_size or len(tensor.shape) > len(shape):
            return None
        matrix = tensor.broadcast_to(shape).reshaped((rows, note.length))
        if matrix is None or matrix.strides[1] != 1:
            return None
        strides.append(matrix.strides[0] if rows > 1 else 0)
        if math.gcd(matrix.offset, strides[-1]) % program.width:
            return None
    return strides


@functools.lru_cache(maxsize=256)
def _lanes(
    program: RowProgram, length: int, has_several_rows: bool, threads: int, most_vectors: int
) -> int | None:
    """The threads for a row. One row is spread as far as may be, and several go side by side."""
    vectors = length // program.width
    room = min(_MOST_HELD_REGISTERS // max(program.registers, 1), most_vectors)
    if ceil_div(vectors, threads) > room or threads % _WARP or threads > _MOST_THREADS:
        return None
    share = room if has_several_rows else ceil_div(vectors, threads)
    return ceil_div(vectors, share * _WARP) * _WARP

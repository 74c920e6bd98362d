"""Flash decoding, which is attention of one query over a KV cache: kernels/attention/flash_decode.cu."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ep_cuda.core.dtypes import FLOAT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.launch import Launch, read, write
from ep_cuda.registry.attention.new_token import NewToken
from ep_cuda.registry.attention.problem import Attention
from ep_cuda.registry.attention.token_producers import appended_token, transformed_token
from ep_cuda.registry.base.launching import ceil_div, cuda_type, instance, next_power_of_two, vector_length
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import strided_rows
from ep_cuda.registry.base.vertical_fusion import Consumer, Producers
from ep_cuda.registry.gemm.split_k import GemmShape

_THREADS, _KEYS_IN_FLIGHT = 256, 4
_MOST_ROWS = 8
# With more accumulators than this in a thread, the registers hold one block and not two.
_MOST_SUMS_FOR_TWO_BLOCKS = 16
# The last block merges them alone.
_MOST_SPLITS = 64
# If each query head can have so many multiprocessors, it gets blocks of its own. They read a key head again,
# from L2, but are through with it sooner.
_AMPLE_MULTIPROCESSORS = 8


def suits_decoding(attention: Attention) -> bool:
    """A warp must hold a head in whole 16-byte vectors."""
    vector, sizes = vector_length(attention.q.dtype), (attention.q.shape[3], attention.v.shape[3])
    is_token = attention.q.shape[2] == 1 and attention.most_keys > 1
    return is_token and max(sizes) <= 32 * vector and not any(size % vector for size in sizes)


def launch_decode(step: Step, attention: Attention) -> None:
    q, y, keys, vector = attention.q, attention.y, attention.most_keys, vector_length(attention.q.dtype)
    lanes = max(next_power_of_two(max(q.shape[3], y.shape[3]) // vector), _KEYS_IN_FLIGHT)  # that hold a key
    columns = lanes * vector
    # A thread merges four columns, and a subwarp prepares each head, the new key and the new value.
    most_rows = min(_MOST_ROWS, 4 * _THREADS // columns, _THREADS // lanes - 2)
    if q.shape[0] * q.shape[1] * _AMPLE_MULTIPROCESSORS <= step.target.multiprocessors:
        most_rows = 1
    rows = next(n for n in range(most_rows, 0, -1) if attention.rows % n == 0)  # the query heads of a block
    resident = 2 if rows * vector <= _MOST_SUMS_FOR_TWO_BLOCKS else 1
    groups, passes = attention.row_blocks(rows), ceil_div(keys * lanes, _THREADS * _KEYS_IN_FLIGHT)
    splits = max(min(resident * step.target.multiprocessors // groups, passes, _MOST_SPLITS), 1)
    shape = GemmShape(groups, rows, columns, keys, splits)
    types = q.dtype, y.dtype, attention.rule.parameter
    kernel_for = partial(instance, "attention/flash_decode.cu", "attend_token", *types, rows, lanes, resident)
    query, k, v, token = q.selected(2, 0), attention.k, attention.v, attention.new_token
    ready = strided_rows(read, k, 3), strided_rows(read, v, 3), strided_rows(read, query, 2)
    name, argument = (
        token.parameter_and_argument(k, v) if token else (f"ReadyToken<{cuda_type(q.dtype)}>", ready)
    )
    step.launch(
        kernel_for(name),
        groups * splits,
        _THREADS,
        attention.scoring(step, attention.row_tiles(rows), reads_qk=False),
        strided_rows(write, y, 3),
        y.shape[3],
        shape.split_k_argument(step, FLOAT32, groups, rows * (columns + 4), fills_all=False),
        argument,
        multiply_adds=attention.multiply_adds,
    )
    if not attention.pages:
        step.note_launch(_Prologue(kernel_for, query, k, v, token))


@dataclass(frozen=True)
class _Prologue(Consumer):
    kernel_for: Callable[[str], Kernel]
    q: Tensor
    k: Tensor
    v: Tensor
    token: NewToken | None  # a launch that has one also has an error word, so it is never repeated

    def absorb(self, launch: Launch, producers: Producers) -> Launch | None:
        q, k, v = map(launch.own, (self.q, self.k, self.v))
        token = transformed_token(producers, self.token) if self.token else appended_token(producers, q, k, v)
        if token is None:
            return None
        name, argument = token.parameter_and_argument(k, v)
        return launch.ending_with(self.kernel_for(name), argument, 0)

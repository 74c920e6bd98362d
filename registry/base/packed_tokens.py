"""Sequences that are packed along one axis of tokens: the host side of kernels/base/packed_tokens.cuh."""

from itertools import pairwise

from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import Argument, read
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.step import Step
from ep_cuda.registry.base.strided_rows import strided_rows

_BAD_STARTS = "the cumulative sequence lengths must rise from 0 to the number of tokens"


def packed_tokens(step: Step, starts: Tensor | None, tokens: int) -> Argument:
    sequences, error = (starts.size - 1, step.error_word(_BAD_STARTS)) if starts else (0, (0, 0))
    step.require(not starts or tokens < 2**31, f"{tokens:,} tokens are too many to pack")
    return strided_rows(read, starts, 1), sequences, tokens, error


def spans_of(call: Call, index: int, tokens: int) -> list[slice]:
    """Each sequence's tokens, for the CPU provider."""
    starts = call.data(index).tolist()
    call.require(starts == sorted(starts) and (starts[0], starts[-1]) == (0, tokens), _BAD_STARTS)
    return [slice(*pair) for pair in pairwise(starts)]

"""Each GEMV prefetches some weights of the next: the host side of kernels/gemm/weight_stream.cuh."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ep_cuda.core.runtime_sizes import most
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.kernel import HOPPER
from ep_cuda.device.launch import Argument, Launch, prefetch
from ep_cuda.registry.base.target import Target

NO_NEXT_WEIGHTS = 0, 0, 0, 0, 0, 0
_ONLY_ADMITS_EARLY = 0, 0, 0, 0, 0, 1
_PIECE_BYTES, _LINE_BYTES, _MIB = 2048, 128, 1 << 20
# A smaller GEMV starts beside the one before it and fetches its own weights, so a prefetch only delays both.
_LEAST_BYTES = 4 * _MIB
# Attention over a longer KV cache keeps the memory busy itself, and pushes what was prefetched out of L2.
_MOST_MULTIPLY_ADDS_BETWEEN = 1 << 24


class Prefetches(NamedTuple):
    """MiB for each function of NextWeights."""

    before_wait: int = 0
    after_prologue: int = 0
    after_main_loop: int = 0


class Schedule(NamedTuple):
    """What a kernel prefetches, by where it stands in a decoder's layer."""

    usual: Prefetches
    before_attention: Prefetches
    after_attention: Prefetches


class WeightStream(NamedTuple):
    weights: Tensor
    schedule: Schedule

    @classmethod
    def of(cls, target: Target, weights: Tensor, schedule: Schedule) -> "WeightStream | None":
        """The weights start at a multiple of 16 bytes."""
        is_one_run = weights.buffer.is_weight and weights.is_dense
        suits = target.architecture >= HOPPER and is_one_run and weights.nbytes >= _LEAST_BYTES
        return cls(weights, schedule) if suits else None


@dataclass(frozen=True)
class Streaming:
    """The note of a launch whose first argument is NO_NEXT_WEIGHTS."""

    stream: WeightStream | None


def link_weight_streams(launches: list[Launch]) -> None:
    _admit_attention_early(launches)
    gemvs = [
        (time, launch.note.stream)
        for time, launch in enumerate(launches)
        if isinstance(launch.note, Streaming) and launch.note.stream
    ]
    follows_attention = False
    for (time, own), (later, following) in itertools.pairwise(gemvs):
        work = sum(most(launch.multiply_adds) for launch in launches[time + 1 : later])
        is_near = later - time <= 2 and work <= _MOST_MULTIPLY_ADDS_BETWEEN
        if is_near:
            usual, before, after = own.schedule
            amounts = after if follows_attention else before if work else usual
            weights = launches[later].own(following.weights)
            launches[time] = launches[time].starting_with(_next_weights(weights, amounts))
        follows_attention = is_near and work > 0


def _admit_attention_early(launches: list[Launch]) -> None:
    """After a GEMV that is too small for prefetches."""
    for time, (launch, following) in enumerate(itertools.pairwise(launches)):
        is_small = isinstance(launch.note, Streaming) and not launch.note.stream
        if is_small and following.kernel.expression.startswith("attend_token<"):
            launches[time] = launch.starting_with(_ONLY_ADMITS_EARLY)


def _next_weights(weights: Tensor, amounts: Prefetches) -> Argument:
    ends = [min(end * _MIB, weights.nbytes) // _PIECE_BYTES for end in itertools.accumulate(amounts)]
    return prefetch(weights), weights.nbytes // ends[-1] // _LINE_BYTES * _LINE_BYTES, *ends, 0

"""Finds the kernels to compile at load, by planning dry runs at made-up sizes.

What these miss is compiled by the first run that needs it.
"""

import functools
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import FLOATS
from ep_cuda.core.errors import CompileError, InputError, OutOfMemoryError
from ep_cuda.core.limits import LONGEST_LIST, MOST_ELEMENTS
from ep_cuda.core.sizes import Expr, Undecided
from ep_cuda.device.conditionals import SET_CONDITIONALS
from ep_cuda.device.interface import Device
from ep_cuda.device.kernel import Kernel
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.executor.compile.program_cache import ProgramCache
from ep_cuda.executor.io.request import Request
from ep_cuda.executor.program.parameter_block import ParameterBlock
from ep_cuda.executor.program.subgraph import Subgraph
from ep_cuda.graph.ir.facts import blaming

# (batch, length), the most telling first. Their products step through GEMM's tiles; odd ones are unaligned.
_SIZES = (
    *((1, 128), (1, 1), (8, 128), (1, 7), (32, 128), (3, 33), (1, 16), (8, 384), (64, 257), (1, 224)),
    *((2, 16), (1, 64), (2, 3), (1, 384), (5, 100), (1, 512), (12, 64), (3, 512), (16, 128), (64, 512)),
    *((12, 512), (3, 5), (1, 3), (2, 1), (32, 257), (1, 1100)),
)
_LONGEST = 1100  # of the lengths among which one that the model accepts is sought
_SCALES = 1, 1, 2, 0.3  # for the floats that rules read, such as Resize's
_MOST_DOUBLED = 64  # lengths that are tried as a mask's
_BUDGET = 8192  # tasks, launches or values in all dry runs, which bounds their time
# For what only the host can compute. Made-up sizes may inflate that, so only the first run gets much.
_FIRST_HOST_BYTES, _LATER_HOST_BYTES = 64 << 20, 1 << 20
_LARGEST_ARENA = 2 << 30  # larger runs would only add the instances with 64-bit indices


def expected_kernels(programs: ProgramCache, subgraph: Subgraph, device: Device) -> list[Kernel]:
    kernels: dict[Kernel, None] = {}
    failures: list[CompileError] = []
    runs = spent = 0
    least_work = max([len(subgraph.tasks), *(len(task.node.inputs) for task in subgraph.tasks)])
    for runs, request in enumerate(_requests(subgraph), 1):
        host_bytes, work = _FIRST_HOST_BYTES if runs == 1 else _LATER_HOST_BYTES, 0
        try:
            # The model may refuse the feeds.
            with suppress(InputError, OutOfMemoryError, Undecided), blaming("a dry run", InputError):
                # Counts and conditions that depend on data are 1 and 0 in turn.
                for segment in programs.dry_run(request, runs % 2, host_bytes):
                    # A segment takes time for each value that is alive across its end.
                    alive = len(segment.pause.resume_at.values) if segment.pause else 0
                    work += segment.cost + segment.body_tasks + alive
                    if kernels and segment.memory.arena_bytes > _LARGEST_ARENA:
                        break
                    found = dict.fromkeys(launch.kernel for launch, _ in segment.every_launch)
                    if segment.follows_counts:
                        found = dict.fromkeys(ParameterBlock(segment).kernels)
                    if users := [kernel for kernel in found if kernel.source.is_users]:
                        device.load(users)  # here, where a failure can be put down to the sizes
                    kernels |= found | dict.fromkeys([SET_CONDITIONALS] if segment.conditionals else ())
                    if spent + work > _BUDGET:
                        break
        except CompileError as error:
            failures.append(error)
        spent += max(work, least_work)
        if spent + least_work > _BUDGET:
            break
    # A user's kernel may be a template that suits only some sizes. A mistake in it suits none.
    if failures and len(failures) == runs:
        raise failures[0]
    return list(kernels)


def _requests(subgraph: Subgraph) -> Iterator[Request]:
    """One for each distinct program."""
    keys = set()
    for number, sizes in enumerate(_OpenSizes(subgraph).choices()):
        with suppress(OutOfMemoryError):
            request = Request(subgraph, list(_feeds(subgraph.analysis, sizes, random.Random(number))))
            if request.key not in keys:
                keys.add(request.key)
                yield request


class _OpenSizes:
    """The symbols of the inputs' shapes. One that leads a shape is a batch, and any other a length."""

    def __init__(self, subgraph: Subgraph) -> None:
        shapes = [subgraph.analysis.facts[port.value].shape or () for port in subgraph.analysis.ports]
        self._batches = {size.text for shape in shapes for size in shape[:1] if isinstance(size, Expr)}
        symbols = dict.fromkeys(size.text for shape in shapes for size in shape if isinstance(size, Expr))
        symbols |= dict.fromkeys(subgraph.analysis.fed_lengths.values())
        self._subgraph, self._lengths = subgraph, [name for name in symbols if name not in self._batches]
        # A decoder's mask is as long as its KV cache and its new tokens together.
        masks = "", *self._lengths[:_MOST_DOUBLED]
        self._doubled = next((name for name in masks if self._fits(self._tied(1, 16, name))), "")

    def choices(self) -> Iterator[Mapping[str, int]]:
        """With all lengths equal, and then with each its own, as far as the model's guards allow."""
        accepts = functools.cache(lambda n: self._fits(self._tied(1, n, self._doubled)))
        for batch, length in _SIZES:
            if not (self._batches and self._lengths):
                batch = length = batch * length
            elif not accepts(length):
                nearest = sorted(range(1, _LONGEST), key=lambda n: abs(n - length))
                length = next(filter(accepts, nearest), length)
            if self._fits(sizes := self._tied(batch, length, self._doubled)):
                yield sizes
        rng = random.Random(0)
        for batch, _ in _SIZES if len(self._lengths) > 1 else ():
            sizes = dict.fromkeys(self._batches, batch) | {n: rng.choice(_SIZES)[1] for n in self._lengths}
            if self._fits(sizes):
                yield sizes

    def _tied(self, batch: int, length: int, doubled: str) -> dict[str, int]:
        return dict.fromkeys(self._batches, batch) | {n: length << (n == doubled) for n in self._lengths}

    def _fits(self, sizes: Mapping[str, int]) -> bool:
        return self._subgraph.fits(dict(sizes))


def _feeds(analysis: Analysis, sizes: Mapping[str, int], rng: random.Random) -> Iterator[Any]:
    """A value that each input could have. It takes no memory, unless rules read it."""
    for number, (port, is_keyed) in enumerate(zip(analysis.ports, analysis.keyed_inputs, strict=True)):
        if (dtype := port.type.dtype) is None:
            yield None
            continue
        declared = analysis.facts[port.value].shape or ((None,) if port.shape is None else port.shape)
        shape = [size if isinstance(size, int) else sizes.get(str(size), 8) for size in declared]
        if math.prod(filter(None, shape)) > (LONGEST_LIST if is_keyed else MOST_ELEMENTS):
            raise OutOfMemoryError(f"Input {port.name!r} is too large for a dry run.")
        array = np.broadcast_to(np.ones((), dtype), shape)
        if number in analysis.fed_lengths:
            array = np.full([1] * len(port.shape or ()), sizes[analysis.fed_lengths[number]], dtype)
        elif is_keyed and dtype in FLOATS:
            array = np.array(rng.choices(_SCALES, k=array.size)).astype(dtype).reshape(shape)
        yield [array] if port.type.sequence else array

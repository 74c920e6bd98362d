"""Finds and compiles every kernel that a model will need on a card, by planning its runs."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ep_cuda.cli.common.options import RunOptions
from ep_cuda.cli.common.progress import counting
from ep_cuda.cli.inputs.feeds import make_feeds
from ep_cuda.core.dtypes import STORABLE
from ep_cuda.device import cache
from ep_cuda.device.interface import Device
from ep_cuda.device.kernel import Kernel
from ep_cuda.executor.model_cache import ModelCache
from ep_cuda.executor.program.parameter_block import ParameterBlock
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.tuning.trials import kernels_for_trials
from ep_cuda.registry.base.target import Target
from ep_cuda.session import InferenceSession


@dataclass
class Workload:
    """The runs that a service will make."""

    open_session: Callable[[Device], InferenceSession]
    options: RunOptions
    sizes: Sequence[Sequence[str]]  # for each run, further values of --shape
    device_arrays: bool
    # For each session, what became of its analysis.
    analyses: list[ModelCache] = field(default_factory=list)
    # Each card and each run would repeat these messages.
    _has_warned: bool = False
    _has_noted: bool = False

    def compile_for(self, device: Device) -> bool:
        """Returns whether shapes or branches depend on data."""
        with warnings.catch_warnings(action="ignore" if self._has_warned else None):
            session, self._has_warned = self.open_session(device), True
        kernels: dict[Kernel, None] = {}
        depends_on_data = False
        with session:
            for segment in self._segments(session):
                kernels |= dict.fromkeys(ParameterBlock(segment).kernels)
                depends_on_data |= bool(segment.pause and any(segment.pause.keyed))
        target = Target(device.multiprocessors, device.architecture, permits_tf32=True)
        device.load([*kernels, *kernels_for_trials(kernels, target)])
        self.analyses += filter(None, [session._executor.model_cache])
        return depends_on_data

    def why_not_analysed(self) -> str:
        """Empty if every card will find the model's analysis. Drops those that no card could use."""
        with cache.open_folder() as folder:
            entries = {entry.name: entry for entry in cache.list_entries(folder, cache.MODEL)}
            for stored in self.analyses:
                if stored.is_device_bound and stored.key in entries:
                    cache.remove(folder, entries[stored.key])
        for stored in self.analyses:
            if stored.is_device_bound:
                return "the GPU itself must compute some of its constants"
            if stored.key not in entries:
                return stored.why_not or "EP_CUDA_CACHE_MB has no room for a copy for each card"
        return ""

    def _segments(self, session: InferenceSession) -> Iterator[Segment]:
        """Once a session has recognised a decoding loop, the same runs take other programs and kernels."""
        yield from self._planned(session, "Planning runs")
        programs = session._executor.programs
        if programs.subgraph(None, {}).analysis.kv_caches.appends:
            programs.loops.assume_loop()
            yield from self._planned(session, "Planning them as a loop")

    def _planned(self, session: InferenceSession, activity: str) -> Iterator[Segment]:
        for sizes in counting(self.sizes, activity):
            for feeds, keywords in self._calls(session, sizes):
                yield from session.explain(feeds, **keywords)._segments

    def _calls(self, session: InferenceSession, sizes: Sequence[str]) -> Iterator[tuple[dict[str, Any], ...]]:
        """Feeds and keywords. A kernel that touches an array on the device is another instance."""
        options = replace(self.options, shapes=[*(self.options.shapes or ()), *sizes])
        with contextlib.redirect_stderr(io.StringIO() if self._has_noted else sys.stderr):
            feeds, _ = make_feeds(session, options)
        self._has_noted = True
        keywords = options.keywords(feeds, [port.name for port in session.get_outputs()])
        yield feeds, keywords
        if self.device_arrays:
            moved = {
                name: session.to_device(fed) if getattr(fed, "dtype", None) in STORABLE else fed
                for name, fed in feeds.items()
            }
            all_on_device = keywords | {"on_device": True}
            yield from ((feeds, all_on_device), (moved, keywords), (moved, all_on_device))

"""Keeps what loading a model works out in the disk cache: its analysis, and the kernels that it will need."""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import CompileError, InputError, ModelError
from ep_cuda.core.own_code import code_digest
from ep_cuda.core.threads import started
from ep_cuda.device import cache
from ep_cuda.device.kernel import Kernel
from ep_cuda.device.kernel import Source as KernelSource
from ep_cuda.device.mapped_entries import read_mapped_entry, store_mapped_entry
from ep_cuda.executor.analysis.analysis import Analyser, Analysis, Settings
from ep_cuda.executor.analysis.constant_folding import RunKernels
from ep_cuda.executor.analysis.decoding import decode
from ep_cuda.executor.analysis.stored_arrays import StoredArrays
from ep_cuda.executor.analysis.stored_form import Unstorable
from ep_cuda.executor.analysis.weights import Weights
from ep_cuda.executor.tuning.record import TuningCache, card_of
from ep_cuda.executor.tuning.trials import Trials
from ep_cuda.graph.analysis.definitions import declared_nodes
from ep_cuda.graph.ir.model import Model, Node, with_bodies
from ep_cuda.graph.ir.source import Source
from ep_cuda.registry.base.candidates import HopperKernel
from ep_cuda.registry.base.declaration import MICROSOFT
from ep_cuda.registry.base.table import registered

_VARIABLE = "EP_CUDA_CACHE_MODELS"
_POLICIES = "files", "all", "none"
_TOO_LARGE = "it is too large for EP_CUDA_CACHE_MB"
# A model with less of both loads about as quickly without the cache.
_FEWEST_NODES, _FEWEST_BYTES = 64, 8 << 20
# The device's traits stand for the first two, and no analysis is told of the others.
_IRRELEVANT_OPTIONS = "provider", "device_id", "concurrent_runs", "cpu_fallback"


class ModelCache:
    """One session's use of it, as a context around its loading. Only that first analysis is cached."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._has_device = options["provider"] != "cpu"
        self._policy = os.environ.get(_VARIABLE) or _POLICIES[0]
        if self._policy not in _POLICIES:
            raise InputError(f"{_VARIABLE} must be one of {_POLICIES}, not {self._policy!r}.")
        relevant = {name: x for name, x in options.items() if name not in _IRRELEVANT_OPTIONS}
        self._options = json.dumps(relevant, sort_keys=True, default=str)  # an enum counts as its string
        self._hashing: threading.Thread | None = None
        self._writing: threading.Thread | None = None
        self._content, self._is_used = "", False
        self.key = ""  # of the analysis
        # Constants that kernels have computed hold only for the kind of device that ran those.
        self.is_device_bound = False
        self.why_not = ""  # once loading has ended: why the cache lacks the analysis, if it does

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for thread in filter(None, (self._hashing, self._writing)):
            thread.join()

    def begin(self, source: Source) -> None:
        """Hashes the model while it is being parsed."""
        if self._policy == "none":
            self.why_not = f"{_VARIABLE} is none"
        elif not (source.is_from_files or self._policy == "all"):
            self.why_not = "it is not read from a file"
        elif self._has_device and source.nbytes > cache.model_limit_bytes():
            self.why_not = _TOO_LARGE
        elif self._has_device:
            self._hashing = started(self._hash, source)

    def _hash(self, source: Source) -> None:
        # Loading will meet a file that has changed, and can do without further threads.
        with contextlib.suppress(ModelError, RuntimeError, MemoryError):
            self._content = source.digest()

    def get(
        self, model: Model, settings: Settings, weights: Weights, run: RunKernels, make: Analyser
    ) -> Analysis:
        is_first, self._is_used = not self._is_used, True
        if not (is_first and self._hashing and (portable := self._key_for(model, settings, self._hashing))):
            return make(run)
        for is_bound in (False, True):
            key = self._bound(portable, settings) if is_bound else portable
            if analysis := _restored(key, model, settings, weights, run):
                self.key, self.is_device_bound = key, is_bound
                return analysis
        outcomes = []

        def watched(
            nodes: Sequence[Node], constants: dict[ir.Value, Array], wanted: Sequence[ir.Value]
        ) -> list[Array] | None:
            results = run(nodes, constants, wanted)
            outcomes.append(results is not None)
            return results

        analysis = make(watched)
        if all(outcomes):
            self.key, self.is_device_bound = key if outcomes else portable, bool(outcomes)
            self._store(analysis, weights, watched)
        else:  # the device may have been short of memory
            self.why_not = "some of its constants could not be computed"
        return analysis

    def kernels(self, settings: Settings, trials: Trials, find: Callable[[], list[Kernel]]) -> list[Kernel]:
        """What `find` gives. A trial that is due needs more of its kernel than is stored."""
        if not self.key:
            return find()
        key = cache.cache_key(cache.MODEL, self.key, _tuning(settings))
        if (entry := cache.read_entry(key)) is not None:
            sources, rows = json.loads(entry)
            kernels: list[Kernel] = [
                (HopperKernel if is_hopper else Kernel)(KernelSource(*sources[number]), *rest)
                for is_hopper, number, *rest in rows
            ]
            return find() if trials.untried(kernels) else kernels
        kernels = find()
        if all(type(kernel) in (Kernel, HopperKernel) for kernel in kernels):
            sources = list(dict.fromkeys(kernel.source for kernel in kernels))
            rows = [(type(k) is HopperKernel, sources.index(k.source), *k[1:]) for k in kernels]
            cache.write_entry(key, json.dumps([sources, rows]).encode())
        return kernels

    def _key_for(self, model: Model, settings: Settings, hashing: threading.Thread) -> str:
        """Empty if the model is not to be cached."""
        if settings.device_provider is None:
            return ""
        if model.source.nbytes < _FEWEST_BYTES and sum(1 for _ in with_bodies(model.nodes)) < _FEWEST_NODES:
            self.why_not = "it is so small that it loads as quickly without"
        elif _may_use_registered_ops(model):
            self.why_not = "it uses registered ops"
        elif (code := code_digest()) is None:
            self.why_not = "ep-cuda's files have changed since it was imported"
        else:
            hashing.join()
            versions = (
                sys.version_info[:2],
                sys.byteorder,
                *(m.__version__ for m in (np, ml_dtypes, onnx, ir)),
            )
            target = settings.device_provider.target
            described = repr((versions, target, self._options))
            return self._content and cache.cache_key(cache.MODEL, self._content, code, described)
        return ""

    def _bound(self, key: str, settings: Settings) -> str:
        assert settings.device_provider is not None
        with contextlib.suppress(CompileError):  # without NVRTC no kernel runs either
            return cache.cache_key(
                cache.MODEL, key, repr(card_of(settings.device_provider.device)), _tuning(settings)
            )
        return key

    def _store(self, analysis: Analysis, weights: Weights, run: RunKernels) -> None:
        """The weights are written while loading goes on."""
        from ep_cuda.executor.analysis.encoding import encode

        self.why_not = "the cache cannot be written"
        try:
            if cache.may_write():
                self._writing = started(self._write, analysis.model.source, *encode(analysis, weights, run))
        except Unstorable as error:
            self.key, self.why_not = "", f"its analysis holds {error}"

    def _write(self, source: Source, table: bytes, arrays: StoredArrays) -> None:
        def pieces() -> Iterator[Array]:
            source.check()
            yield from arrays.pieces()
            source.check()  # they must be those that were hashed

        with contextlib.suppress(OSError, MemoryError, ModelError):
            self.why_not = "" if store_mapped_entry(self.key, pieces(), arrays.nbytes, table) else _TOO_LARGE


def _restored(
    key: str, model: Model, settings: Settings, weights: Weights, run: RunKernels
) -> Analysis | None:
    if (entry := read_mapped_entry(key)) is None:
        return None
    try:
        analysis = decode(entry.table, entry.data, model, weights, run, settings.host_provider)
    except Exception:  # analysing the model then works, or gives the error in its own words
        return None
    if entry.file:
        model.source.watch(entry.file)
    return analysis


def _may_use_registered_ops(model: Model) -> bool:
    """Their functions cannot be hashed. One that replaces a built-in op may turn up in a definition."""
    return any(domain in ("", MICROSOFT) for domain, _ in registered()) or any(
        declaration.registration for _, declaration in declared_nodes(model.nodes)
    )


def _tuning(settings: Settings) -> str:
    assert settings.device_provider is not None
    autotuner = settings.device_provider.autotuner
    assert isinstance(autotuner, TuningCache)
    return autotuner.describe()

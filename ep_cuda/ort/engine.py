"""The ep-cuda session behind an onnxruntime one. New providers have it loaded again."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ep_cuda
from ep_cuda.core.errors import Error
from ep_cuda.custom import same_ops
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.executor.async_runs import RunFuture
from ep_cuda.executor.io.feeds import check_names
from ep_cuda.executor.report.profile import Profile
from ep_cuda.graph.ir.model import Model
from ep_cuda.graph.ir.source import Source
from ep_cuda.graph.load.source import ModelSource
from ep_cuda.ort import editing, memory
from ep_cuda.ort.exceptions import bad_argument, translated, translating, unloadable
from ep_cuda.ort.metadata import Description, describe
from ep_cuda.ort.options import RunOptions, SessionOptions
from ep_cuda.ort.profiling import Profiler
from ep_cuda.ort.providers import ProviderConfig
from ep_cuda.ort.values import OrtValue

_WITHOUT_WAITING = "disable_synchronize_execution_providers"


class Engine:
    def __init__(
        self, session: ep_cuda.InferenceSession, config: ProviderConfig, description: Description
    ) -> None:
        self.description = description
        self._output_types = {arg.name: arg.type for arg in description.outputs}
        self.profiler: Profiler | None = None
        self._lock = threading.Lock()
        self._take(session, config)

    @classmethod
    def load(cls, model: ModelSource, options: SessionOptions, config: ProviderConfig) -> "Engine":
        try:
            session = _open(editing.edited(model, options), config)
        except Error as error:
            raise unloadable(error, model) from error
        executor = session._executor
        if options.optimized_model_filepath:
            editing.save(executor.model.source, options)
        facts = executor.programs.subgraph(None, {}).analysis.facts
        engine = cls(session, config, describe(executor.model, facts))
        if options.enable_profiling:
            engine.profiler = Profiler(engine, executor, options.profile_file_prefix)
        return engine

    def duplicate(self) -> "Engine":
        return Engine(self._reopen(self.config), self.config, self.description)

    @property
    def model(self) -> Model:
        return self.session._executor.model

    def move(self, config: ProviderConfig) -> None:
        """If the new session cannot be made, the old one stays."""
        with self._lock, translating(RuntimeError):
            is_same = config.settings == self.config.settings
            self._take(self.session if is_same else self._reopen(config), config)
            if self.profiler and not is_same:
                self.profiler.profile = Profile(self.session._executor)  # the runs so far are dropped

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        on_device: bool | Collection[str] = False,
        donate: Collection[str] = (),
        stream: int | None = None,
        should_stop: Callable[[], bool] | None = None,
        may_plan: bool = True,
    ) -> list[Any]:
        if options is not None:
            if not hasattr(options, "terminate"):
                raise bad_argument(f"run_options must be RunOptions or None, not {options!r}.", TypeError)
            should_stop = functools.partial(getattr, options, "terminate")
        executor, profiler = self.session._executor, self.profiler
        try:
            check_names(names or (), executor.model.outputs, "output")  # onnxruntime returns no others
            if profiler is None:
                return executor.run(names, feeds, donate, on_device, None, should_stop, stream, may_plan)
            with profiler.profile.recording() as watcher:
                return executor.run(names, feeds, donate, on_device, watcher, should_stop, stream)
        except Error as error:
            raise translated(error, RuntimeError) from error

    def run_async(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        future: RunFuture,
    ) -> None:
        with translating(RuntimeError):
            self.session._executor.run_async(
                functools.partial(self.run, names, options=options), feeds, future
            )

    def stream_to_queue_behind(self, options: RunOptions | None) -> int | None:
        """The user's, if the options ask not to wait for the run."""
        entries = options._entries if isinstance(options, RunOptions) else {}
        return self.config.caller_stream if entries.get(_WITHOUT_WAITING) == "1" else None

    def wrap(self, name: str, result: Any) -> OrtValue:
        settings = self.config.settings
        is_on_device = isinstance(result, DeviceArray)
        gpu = memory.gpu_of(settings["provider"], settings["device_id"]) if is_on_device else None
        return OrtValue(result, gpu, self._output_types[name])

    def _reopen(self, config: ProviderConfig) -> ep_cuda.InferenceSession:
        with same_ops(self.model.nodes):
            return _open(self.model.source, config)

    def _take(self, session: ep_cuda.InferenceSession, config: ProviderConfig) -> None:
        """Runs that are under way keep the old session alive."""
        # A bound KV cache is filled where it lies, so it cannot change its type.
        session._executor.configure(
            replays=config.replays,
            caller_stream=config.caller_stream,
            scalars_take_arrays=True,
            may_hold_halves=False,
        )
        analysis = session._executor.programs.subgraph(None, {}).analysis
        outputs = {port.value: name for name, port in analysis.model.outputs.items()}
        # By its present, each past that can be a buffer which fills up.
        self.buffers = {
            outputs[append.output]: analysis.ports[append.port].name
            for append in analysis.kv_caches.appends
            if append.overwrites
        }
        self.session, self.config = session, config


def _open(model: "ModelSource | Source", config: ProviderConfig) -> ep_cuda.InferenceSession:
    source: Any = model
    return ep_cuda.InferenceSession(source, **config.settings)

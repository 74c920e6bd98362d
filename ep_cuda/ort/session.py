"""InferenceSession, as onnxruntime spells it."""

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any, Self

from ep_cuda.core.errors import ModelError
from ep_cuda.executor.async_runs import RunFuture
from ep_cuda.executor.report.report import Report
from ep_cuda.graph.load.source import ModelSource
from ep_cuda.ort.binding import IOBinding
from ep_cuda.ort.engine import Engine
from ep_cuda.ort.environment import DEFAULT_SETTINGS
from ep_cuda.ort.exceptions import bad_argument, translating
from ep_cuda.ort.metadata import Description, ModelMetadata, NodeArg
from ep_cuda.ort.options import RunOptions, SessionOptions
from ep_cuda.ort.providers import ProviderConfig, ProviderOptions, Providers, resolve_providers
from ep_cuda.ort.values import OrtValue

_PICKLE_FORMAT = 1


class InferenceSession:
    """A model, loaded for the GPU. Threads may share it, and clients may subclass it.

    Further keywords, such as disabled_optimizers, steer onnxruntime's internals and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if sess_options is not None and not isinstance(sess_options, SessionOptions):
            raise bad_argument(
                f"sess_options must be an ep_cuda.ort.SessionOptions or None, not {type(sess_options)}.",
                TypeError,
            )
        if ours := sorted(kwargs.keys() & DEFAULT_SETTINGS.keys()):
            warnings.warn(
                f"The keyword {ours[0]!r} is ignored here. Pass it to ep_cuda.ort.install().",
                stacklevel=2,
            )
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        options = sess_options or SessionOptions()
        config = resolve_providers(providers, provider_options, options)
        self._engine = Engine.load(path_or_bytes, options, config)
        self._sess_options = SessionOptions._from_settings(options._settings())

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all for None, on the host. A feed may be an OrtValue."""
        return self._engine.run(_names(output_names), _contents(input_feed), run_options)

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs are on the host, as onnxruntime's are. An IOBinding leaves them on the device."""
        engine = self._engine
        names = _names(output_names) or [output.name for output in engine.description.outputs]
        return list(map(engine.wrap, names, engine.run(names, _contents(input_dict_ort_values), run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the outputs, `user_data`, and an error's text or ""."""
        future = RunFuture()
        future.add_done_callback(functools.partial(_call_back, callback, user_data))
        self._engine.run_async(_names(output_names), _contents(input_feed), run_options, future)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._engine is not self._engine:
            raise bad_argument("Pass an IOBinding from this session's io_binding().", ValueError)
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        """Those that have no default value."""
        return list(self._engine.description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._engine.description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._engine.description.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._engine.description.metadata)  # clients edit the map that they get

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._engine.config.names)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._engine.config.reported_options()

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Loads the model again, from memory, if that changes how it runs."""
        self._engine.move(resolve_providers(providers, provider_options, self._sess_options))

    def disable_fallback(self) -> None:
        """No effect: a session never moves to the CPU after an error."""

    def enable_fallback(self) -> None:
        """No effect."""

    def end_profiling(self) -> str:
        """The path of the trace, or "" if the session is not being profiled."""
        if (profiler := self._engine.profiler) is None:
            return ""
        path, self._engine.profiler = profiler.end(), None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._engine.profiler.profile.started_ns if self._engine.profiler else 0

    # These four are ep-cuda's own, as in ep_cuda.InferenceSession. A feed may be an OrtValue.

    def explain(self, input_feed: Mapping[str, Any]) -> Report:
        with translating(RuntimeError):
            return self._engine.session.explain(_contents(input_feed))

    def tune(self, input_feed: Mapping[str, Any]) -> list[dict[str, Any]]:
        with translating(RuntimeError):
            return self._engine.session.tune(_contents(input_feed))

    def stats(self) -> dict[str, int]:
        with translating(RuntimeError):
            return self._engine.session.stats()

    def close(self) -> None:
        try:
            with translating(RuntimeError):
                self._engine.session.close()
        finally:
            self._model_bytes = None

    # Clients read these private attributes of onnxruntime's. Some subclasses assign the same names.
    def __getattr__(self, name: str) -> Any:
        if name not in _READ_BY_CLIENTS:
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self
            )
        return _READ_BY_CLIENTS[name](self)

    def __copy__(self) -> Self:
        """With an engine of its own, so that neither session's providers are changed by the other."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _engine=self._engine.duplicate())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The model, the options, and a subclass's attributes. Users store this, so it is plain data."""
        engine, own = self._engine, ("_engine", "_sess_options", "_model_bytes")
        return {
            "format": _PICKLE_FORMAT,
            "session": engine.session,
            # A stream belongs to its process.
            "choice": asdict(engine.config) | {"caller_stream": None},
            "description": asdict(engine.description),
            "options": self._sess_options._settings(),
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ModelError("This session was pickled by a newer ep-cuda. Upgrade ep-cuda to load it.")
        vars(self).update(state["attributes"], _model_bytes=None)
        self._sess_options = SessionOptions._from_settings(state["options"])
        description = Description.from_dict(state["description"])
        self._engine = Engine(state["session"], ProviderConfig(**state["choice"]), description)


_READ_BY_CLIENTS: dict[str, Callable[[InferenceSession], Any]] = {
    "_inputs_meta": InferenceSession.get_inputs,
    "_outputs_meta": InferenceSession.get_outputs,
    "_model_meta": InferenceSession.get_modelmeta,
    "_providers": InferenceSession.get_providers,
    "_provider_options": InferenceSession.get_provider_options,
}


def _call_back(
    callback: Callable[[list[Any], Any, str], object], user_data: Any, done: Future[list[Any]]
) -> None:
    if error := done.exception():
        callback([], user_data, str(error) or repr(error))
    else:
        callback(done.result(), user_data, "")


def _names(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    if not isinstance(names, str) and hasattr(names, "__iter__"):
        listed = list(names)
        if all(isinstance(name, str) for name in listed):
            return listed
    raise bad_argument(f"output_names must be a list of names or None, not {names!r}.", TypeError)


def _contents(feeds: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(feeds, "items"):
        raise bad_argument(
            f"The feeds must be a dict from input names to arrays, not {type(feeds).__name__}.", TypeError
        )
    # onnxruntime passes over None, even under a name that the model lacks.
    return {
        name: fed._content if isinstance(fed, OrtValue) else fed
        for name, fed in feeds.items()
        if fed is not None
    }

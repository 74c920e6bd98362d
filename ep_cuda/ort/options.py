"""SessionOptions, RunOptions and their enums. docs/onnxruntime.md says which members have an effect."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NoReturn, Self

from ep_cuda.core.dtypes import Array
from ep_cuda.ort.exceptions import bad_argument, unsupported
from ep_cuda.ort.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


_ENUMS: dict[str, type[IntEnum]] = {
    "graph_optimization_level": GraphOptimizationLevel,
    "execution_mode": ExecutionMode,
    "execution_order": ExecutionOrder,
}


@dataclass(slots=True, eq=False, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise bad_argument(f"The {type(self).__name__} have no entry {key!r}.")
        return self._entries[key]


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        raise unsupported("RunOptions.add_active_adapter", "Feed the adapter's weights as inputs.")


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    """A session reads them once, when it is made."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external_names: set[str] = field(default_factory=set, init=False)  # the model must have these
    _providers: list[tuple[str, dict[str, Any]]] = field(default_factory=list, init=False)

    def _settings(self) -> dict[str, Any]:
        """As plain data, without what has gone into the model."""
        values = {f.name: getattr(self, f.name) for f in fields(SessionOptions) if f.init}
        plain = {name: int(value) if isinstance(value, IntEnum) else value for name, value in values.items()}
        return plain | {"_entries": dict(self._entries)}

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        options = cls()
        for name, value in settings.items():
            setattr(options, name, value)
        return options

    def __setattr__(self, name: str, value: Any) -> None:
        if kind := _ENUMS.get(name):
            try:
                value = kind(int(value))
            except (TypeError, ValueError):
                raise bad_argument(
                    f"{name} must be one of {kind.__name__}, not {value!r}.", TypeError
                ) from None
        object.__setattr__(self, name, value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Takes the place of the model's initializer or Constant of that name, if it has one."""
        if not isinstance(value, OrtValue):
            raise bad_argument(f"The initializer {name!r} must be an OrtValue, not {type(value)}.")
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise bad_argument(f"There are {len(names)} names for {len(values)} initializers.")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
            self._external_names.add(name)

    def add_provider(self, name: str, options: dict[str, Any]) -> None:
        """For a session that is given no `providers`."""
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise unsupported(
            "SessionOptions.register_custom_ops_library",
            "Such a library is built against onnxruntime. Use ep_cuda.register_op instead.",
        )

    def add_external_initializers_from_files_in_memory(self, *files: Any) -> NoReturn:
        raise unsupported(
            "SessionOptions.add_external_initializers_from_files_in_memory",
            "Use add_external_initializers, or pass the model's path.",
        )

    def add_provider_for_devices(self, devices: Any, options: Any) -> NoReturn:
        raise unsupported("SessionOptions.add_provider_for_devices", "Pass providers to the session.")

    def set_provider_selection_policy(self, policy: Any) -> NoReturn:
        raise unsupported("SessionOptions.set_provider_selection_policy", "Pass providers to the session.")


def _checked_size(name: str, size: int) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise bad_argument(f"The size {name!r} must be a whole number from 0, not {size!r}.", TypeError)
    return int(size)

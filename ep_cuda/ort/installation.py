"""Makes `import onnxruntime` give ep_cuda.ort, in this process."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ep_cuda.core.errors import InputError
from ep_cuda.ort.environment import DEFAULT_SETTINGS, VERSION, installed
from ep_cuda.ort.exceptions import displaced
from ep_cuda.session import _check_options

_NAME, _OURS = "onnxruntime", "ep_cuda.ort"
_ALIASES = {
    "": "",
    ".capi": ".capi",
    ".capi._pybind_state": ".capi.onnxruntime_pybind11_state",
    ".capi.onnxruntime_pybind11_state": ".capi.onnxruntime_pybind11_state",
    ".capi.onnxruntime_inference_collection": ".capi.onnxruntime_inference_collection",
}
# The real package's tools are plain Python. Where it is installed they are imported, and run on our sessions.
TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
# Some clients would install the second with pip if they did not find it.
_DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")
_MOST_PACKAGES_NAMED = 5


def install(provider: str = "cuda", **options: Any) -> None:
    """From now on `import onnxruntime` gives this module, and its sessions use `provider` whatever they list.

    Call it before importing the packages that use onnxruntime. `options` are the keywords of
    ep_cuda.InferenceSession, such as precision="fp16". A later call changes both for new sessions.
    """
    if unknown := sorted(options.keys() - DEFAULT_SETTINGS.keys()):
        raise InputError(f"install() has no option {unknown[0]!r}. It has {list(DEFAULT_SETTINGS)}.")
    given = DEFAULT_SETTINGS | options
    _check_options(
        provider, given["precision"], given["device_id"], given["memory_limit"], given["concurrent_runs"]
    )
    if _FINDER not in sys.meta_path:
        if real := sys.modules.get(_NAME):
            _warn_of_holders(real, sys._getframe(1).f_globals)
        aliases = {_NAME + theirs: importlib.import_module(_OURS + ours) for theirs, ours in _ALIASES.items()}
        displaced.update(_take_out_modules())
        sys.modules.update(aliases)
        sys.meta_path.insert(0, _FINDER)
    installed.provider, installed.options = provider, options


def uninstall() -> None:
    """Undoes `install` for later imports and sessions. A module keeps what it has already imported."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
        _take_out_modules()
        sys.modules.update(displaced)
        displaced.clear()
        for tool in TOOLS:
            vars(sys.modules[_OURS]).pop(tool, None)
    installed.provider, installed.options = None, {}


def _take_out_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}


def _warn_of_holders(real: ModuleType, callers_globals: dict[str, Any]) -> None:
    """They would go on using the real one without a sign. The caller may want both, to compare them."""
    wanted = {id(real), id(getattr(real, "InferenceSession", real))}
    holders = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        # Through `object`, because lazy modules load themselves when they are asked for anything.
        if issubclass(type(module), ModuleType)
        and (members := object.__getattribute__(module, "__dict__")) is not callers_globals
        and not wanted.isdisjoint(map(id, list(members.values())))
    }
    if named := sorted(holders - {_NAME})[:_MOST_PACKAGES_NAMED]:
        warnings.warn(
            f"{', '.join(named)} imported the real onnxruntime already, and will go on using it. "
            "Call ep_cuda.ort.install() before those imports.",
            stacklevel=3,
        )


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, part = name.partition(".")
        if package != _NAME:
            return None
        search = importlib.machinery.PathFinder.find_spec
        real = search(_NAME)
        if real and real.origin and real.submodule_search_locations:
            return search(name, list(real.submodule_search_locations)) if part in TOOLS else None
        # optimum cannot be imported without this much of the tools.
        if part == "transformers":
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        if part == "transformers.io_binding_helper":
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("type_helper.py"))
        return None

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        """Only by name, so that no list of the environment's packages records them."""
        name = re.sub(r"[-_.]+", "-", getattr(context, "name", None) or "").lower()
        return [_Distribution(name)] if name in _DISTRIBUTIONS else []


_FINDER = _Finder()

"""onnxruntime's Python interface over ep-cuda. docs/onnxruntime.md lists the differences.

`import ep_cuda.ort as onnxruntime` in your own code, or call `install()` for other packages' imports.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from ep_cuda.ort import capi, environment, installation
from ep_cuda.ort.allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    set_global_thread_pool_sizes,
)
from ep_cuda.ort.binding import IOBinding
from ep_cuda.ort.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ep_cuda.ort.installation import install, uninstall
from ep_cuda.ort.metadata import ModelMetadata, NodeArg
from ep_cuda.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ep_cuda.ort.session import InferenceSession
from ep_cuda.ort.values import OrtValue

__version__ = environment.VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "uninstall",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # `from onnxruntime import quantization` would look for it under this package's own name.
        if name in installation.TOOLS and environment.installed.provider:
            with contextlib.suppress(ModuleNotFoundError):
                return importlib.import_module(f"onnxruntime.{name}")
        raise AttributeError(f"ep_cuda.ort, which stands in for onnxruntime, has no attribute {name!r}")

"""CUDA source to PTX and cubin, through CuPy's NVRTC binding. Needs no GPU.

NVRTC is called directly because cupy.RawModule forces flush-to-zero and ignores headers in its cache key.
"""

import functools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ep_cuda.core.errors import CompileError
from ep_cuda.core.threads import in_threads
from ep_cuda.device import progress
from ep_cuda.device.cache import cache_key, read_entry, write_entry
from ep_cuda.device.kernel import (
    HOPPER,
    KERNEL_DIRECTORY,
    TYPE_HEADERS,
    CompiledKernel,
    Kernel,
    Source,
    bundled_source,
)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

INSTALL_HINT = (
    'Install ep-cuda with its "cuda13" extra, or with "cuda12" for a driver older than 580. '
    "`ep-cuda doctor` gives the exact command."
)
_OPTIONS = (
    "--std=c++17",
    "--ftz=false",
    "--device-int128",
    "--generate-line-info",
    "--device-as-default-execution-space",  # generic lambdas are refused otherwise
    "--no-source-include",  # a header in the working directory must not stand in for one of ours
)
# From this version on NVRTC uses the driver's cache, and for that initialises CUDA, which no forked child can
# then use. Older ones refuse the option that prevents it.
_FIRST_CACHING_NVRTC = 12, 9
_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)

_loading = threading.Lock()
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def import_cupy() -> Any:
    if "cupy" not in sys.modules:
        _spare_cupy_its_folder()
    try:
        import cupy.cuda.runtime  # removing one of two CuPy packages leaves folders that import as empty
    except Exception as error:  # a build for another NumPy, or two builds mixed, may raise anything
        raise CompileError(
            f"CuPy, which compiles the kernels, cannot be imported. {INSTALL_HINT}\n{error}"
        ) from error
    return cupy


def _spare_cupy_its_folder() -> None:
    """Importing CuPy fails unless it can make its own cache, which a container's user often cannot.

    We never use that cache. For those who do it is then kept in memory, and the folder need only exist.
    """
    try:
        os.makedirs(
            os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True
        )
    except OSError:
        os.environ.update(CUPY_CACHE_DIR="/", CUPY_CACHE_IN_MEMORY="1")


def nvrtc_version() -> tuple[int, int]:
    """Every compile asks this first, which loads the library.

    NVRTC 13.0 cannot find its builtins, so they are loaded right after it. No thread may compile in between.
    """
    nvrtc = import_cupy().cuda.nvrtc
    try:
        with _loading:
            major, minor = nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise CompileError(f"The NVRTC library cannot be loaded. {INSTALL_HINT}\n{error}") from error
    return major, minor


def in_parallel(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Threads are enough: NVRTC and subprocesses both run without the GIL."""

    def reported(item: _Item) -> _Result:
        try:
            return work(item)
        finally:
            progress.report("done")

    progress.report("queued", len(items))
    return in_threads(reported, items, most=len(items))


def compile_kernels(kernels: Sequence[Kernel], architecture: int, *, cubin: bool) -> list[CompiledKernel]:
    """In parallel. Those with the most source go first, so that a long job does not start last."""
    order = sorted(kernels, key=lambda k: -sum(len(s.text) for s in (k.source, *_included_headers(k.source))))
    built = dict(in_parallel(lambda k: (k, compile_kernel(k, architecture, cubin=cubin)), order))
    return [built[kernel] for kernel in kernels]


def _job(kernel: Kernel, architecture: int, cubin: bool) -> tuple[str, tuple[Source, ...], list[str]]:
    """The cache's key, the headers and the options."""
    target = f"{architecture}a" if architecture == HOPPER else architecture  # wgmma exists only in sm_90a
    options = [*_OPTIONS, f"--gpu-architecture={'sm' if cubin else 'compute'}_{target}"]
    if cubin:
        options.append("--ptxas-options=-v")
    if kernel.reads_parameter_block:
        options.append("-DEP_PARAMETER_BLOCK")
    options += [f"--pre-include={name}" for word, name in TYPE_HEADERS.items() if word in kernel.expression]
    headers = _included_headers(kernel.source)
    sources = map(_digest, (kernel.source, *headers))
    return cache_key("nvrtc", *sources, repr((kernel.expression, options, nvrtc_version()))), headers, options


@functools.cache
def _digest(source: Source) -> str:
    """Once for each header, which dozens of kernels include."""
    return cache_key("text", *source)


def is_cached(kernel: Kernel, architecture: int) -> bool:
    """Whether a GPU would find its cubin."""
    return read_entry(_job(kernel, architecture, True)[0]) is not None


def compile_afresh(kernel: Kernel, architecture: int) -> CompiledKernel:
    """Past the cache, which could hide a compiler that no longer works."""
    _, headers, options = _job(kernel, architecture, True)
    return _run_nvrtc(kernel, headers, options, True)


def compile_kernel(kernel: Kernel, architecture: int, *, cubin: bool) -> CompiledKernel:
    """Build one instance, or fetch it from the disk cache."""
    key, headers, options = _job(kernel, architecture, cubin)
    if (entry := read_entry(key)) is not None:
        description, _, binary = entry.partition(b"\0")
        return CompiledKernel(**json.loads(description), cubin=binary)
    progress.report("builds")
    compiled = _run_nvrtc(kernel, headers, options, cubin)
    fields = {name: getattr(compiled, name) for name in ("name", "symbol", "ptx", "log")}
    write_entry(key, json.dumps(fields).encode() + b"\0" + compiled.cubin)
    return compiled


@functools.cache
def _included_headers(source: Source) -> tuple[Source, ...]:
    found: dict[str, Source] = {}
    pending = [source]
    while pending:
        for name in _LOCAL_INCLUDE.findall(pending.pop().text):
            if name not in found and (KERNEL_DIRECTORY / name).is_file():
                found[name] = bundled_source(name)
                pending.append(found[name])
    return tuple(found.values())


@functools.cache
def toolkit_headers() -> str:
    from cuda.pathfinder import find_nvidia_header_directory

    directory = find_nvidia_header_directory("cudart")
    if directory is None:
        raise CompileError(f"The CUDA headers (cuda_fp16.h and others) were not found. {INSTALL_HINT}")
    return str(directory)


def header_version(directory: str) -> tuple[int, int]:
    found = re.search(rb"#define CUDART_VERSION +(\d+)", Path(directory, "cuda_runtime_api.h").read_bytes())
    major, rest = divmod(int(found[1]) if found else 0, 1000)
    return major, rest // 10


def _run_nvrtc(kernel: Kernel, headers: Sequence[Source], options: list[str], cubin: bool) -> CompiledKernel:
    nvrtc = import_cupy().cuda.nvrtc
    options = [*options, f"--include-path={toolkit_headers()}"]
    if nvrtc_version() >= _FIRST_CACHING_NVRTC:
        options.append("--no-cache")
    program = nvrtc.createProgram(
        kernel.source.text,
        kernel.source.name,
        [header.text.encode() for header in headers],
        [header.name.encode() for header in headers],
    )
    try:
        nvrtc.addNameExpression(program, kernel.expression)
        nvrtc.compileProgram(program, options)
        return CompiledKernel(
            name=kernel.expression,
            symbol=nvrtc.getLoweredName(program, kernel.expression),
            ptx=nvrtc.getPTX(program).decode(),
            # CuPy takes the image for a C string and drops its last byte, a zero.
            cubin=nvrtc.getCUBIN(program) + b"\0" if cubin else b"",
            log=nvrtc.getProgramLog(program).rstrip("\0"),
        )
    except nvrtc.NVRTCError as error:
        raise CompileError(
            f"NVRTC could not compile {kernel.expression} from {kernel.source.name}: {error}\n"
            f"{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)

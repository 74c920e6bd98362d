"""InferenceSession, the public way to run a model."""

import difflib
import functools
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ep_cuda.core.dtypes import STORABLE
from ep_cuda.core.errors import FallbackWarning, InputError, ModelError
from ep_cuda.custom import pickled_ops, unpickled_ops
from ep_cuda.device.dlpack import stream_handle
from ep_cuda.device.interface import Device
from ep_cuda.executor.analysis.analysis import Settings
from ep_cuda.executor.async_runs import RunFuture
from ep_cuda.executor.executor import Executor
from ep_cuda.executor.io.feeds import host_array
from ep_cuda.executor.model_cache import ModelCache
from ep_cuda.executor.report.report import Report
from ep_cuda.graph.analysis.definitions import declared_nodes
from ep_cuda.graph.ir.facts import Task
from ep_cuda.graph.ir.model import Model, Port, with_bodies
from ep_cuda.graph.ir.source import Source
from ep_cuda.graph.load.loader import Reading, load_model
from ep_cuda.graph.load.source import ModelSource
from ep_cuda.graph.load.tensors import with_plain_truths
from ep_cuda.graph.passes.precision.narrowing import HALF_TYPES, Narrowing
from ep_cuda.providers.cpu.provider import CpuProvider
from ep_cuda.providers.cuda import CudaProvider

_PROVIDERS = ("cuda", "emulator", "cpu")
_PRECISIONS = ("tf32", "fp32", *HALF_TYPES)
_MOST_NODES_NAMED = 20
_FEWEST_NODES_TO_COLLECT = 256
_PICKLE_FORMAT = 1
_CONCURRENT_RUNS = 8
_NOT_NAMES = (str, np.ndarray)  # collections that are passed by mistake


@dataclass(frozen=True)
class ValueInfo:
    """A model's input or output, described as onnxruntime does."""

    name: str
    type: str  # such as "tensor(float)" or "seq(tensor(int64))"
    shape: list[int | str | None]  # an open size is its name or None; empty if the model declares no shape


class InferenceSession:
    """A model, loaded and compiled for one device. Threads may share it, and their runs overlap.

    model: a path, the bytes of a model, or an onnx.ModelProto.
    provider: "cuda" for a GPU, "emulator" for the same kernels on the CPU, "cpu" for NumPy.
    precision: "tf32" permits TF32 in large float32 GEMMs; "fp32" forbids it; "fp16" and "bf16" run the
        GEMMs and convolutions of a float32 model, and what lies between them, in float16 or bfloat16. Inputs
        and outputs keep their types. The provider "cpu" ignores this, and computes in the model's own types.
    keep_float32: the names of nodes that compute as under "fp32", with any subgraphs of theirs.
    inplace: lets an output overwrite an input that nothing needs any more. The results are the same.
    fuse: permits one kernel to compute several nodes.
    cpu_fallback: whether nodes without a kernel run on the CPU, with a warning, or are an error.
    device_id: which GPU.
    memory_limit: the most bytes of device memory that the session may hold.
    concurrent_runs: the most runs on the device at once, each with an arena of its own. By default 8, or 1 if
        the model has a registered op with its own kernel, whose launches may share variables.
    """

    def __init__(
        self,
        model: ModelSource,
        provider: str = "cuda",
        *,
        precision: str = "tf32",
        keep_float32: Collection[str] | None = (),
        inplace: bool = True,
        fuse: bool = True,
        cpu_fallback: bool = True,
        device_id: int = 0,
        memory_limit: int | None = None,
        concurrent_runs: int | None = None,
    ) -> None:
        _check_options(provider, precision, device_id, memory_limit, concurrent_runs)
        kept = _node_names(keep_float32)
        self._options: dict[str, Any] = {
            "provider": provider,
            "precision": precision,
            "keep_float32": kept,
            "inplace": inplace,
            "fuse": fuse,
            "cpu_fallback": cpu_fallback,
            "device_id": device_id,
            "memory_limit": memory_limit,
            "concurrent_runs": concurrent_runs,
        }
        # Where `generate` looks for the model's settings. An unpickled session brings it along.
        self._folder: str | None = vars(self).get("_folder")
        if isinstance(model, str | os.PathLike):
            self._folder = os.path.dirname(os.path.abspath(model))
        with ModelCache(self._options) as cache, Reading(model, cache.begin) as reading:
            device = self._open_device(provider, int(device_id))
            loaded = load_model(model, memory_limit, reading)
            _check_nodes(loaded, kept)
            settings = Settings(
                CudaProvider(device, permits_tf32=precision != "fp32") if device else None,
                CpuProvider(loaded.opsets, memory_limit),
                inplace=inplace,
                fuse=fuse,
                memory_limit=memory_limit,
                narrowing=Narrowing(HALF_TYPES[precision]) if precision in HALF_TYPES else None,
                keep_float32=frozenset(kept),
                on_fallback=_warn_of_fallback if cpu_fallback else _refuse_fallback,
                cache=cache,
            )
            self._executor = Executor(loaded, settings, int(concurrent_runs or _usual_concurrency(loaded)))
        # Loading makes enough objects for a full collection, which would stall one of the first runs.
        if len(loaded.nodes) >= _FEWEST_NODES_TO_COLLECT and gc.isenabled():
            gc.collect()

    def close(self) -> None:
        """Free the session's memory, once the runs under way have ended. DeviceArrays stay valid."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The model with its weights, and the options. Users store this: a new format must read the old."""
        source = self._executor.model.source
        source.check()
        return {
            "format": _PICKLE_FORMAT,
            "model": source.skeleton,
            "weights": dict(source.blobs),
            "options": self._options,
            "ops": pickled_ops(self._executor.model.nodes),
            "attributes": {k: v for k, v in vars(self).items() if k not in ("_executor", "_options")},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ModelError("This session was pickled by a newer ep-cuda. Upgrade ep-cuda to load it.")
        vars(self).update(state["attributes"])
        source: Any = Source(state["model"], state["weights"])
        with unpickled_ops(state.get("ops")):
            InferenceSession.__init__(self, source, **state["options"])

    @property
    def device_name(self) -> str:
        """The GPU's name, or "emulator", or "cpu"."""
        return self._executor.device_name

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that have no default value."""
        model = self._executor.model
        return [_info(port) for port in model.inputs.values() if port.value not in model.constants]

    def get_outputs(self) -> list[ValueInfo]:
        model = self._executor.model
        return [_info(model.outputs[value.name or ""]) for value in model.returned]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        donate: Collection[str] = (),
        on_device: bool | Collection[str] = False,
        stream: Any = None,
    ) -> list[Any]:
        """The named outputs, or all for None. A sequence is a list, and an empty optional is None.

        Any other value of the main graph may be named too, and is then kept out of the fusions.

        A feed may be on the device: a DeviceArray, or any DLPack array such as CuPy's or PyTorch's.
        `on_device` names the outputs that stay there as DeviceArrays, or is True for all.
        `donate` names inputs whose device memory the run may overwrite; a host array is never written,
        donated or not. A donated KV cache that the model returns with more rows grows in place, and stays
        on the device. The arrays returned are the caller's own.

        `stream` is a CUDA stream of PyTorch or CuPy, or its handle. The run then follows the work on that
        stream, and later work there follows the run. With all feeds and outputs on the device it is only
        queued, and an error surfaces when an output is read, or in `synchronize`.
        """
        _check_call(output_names, input_feed, donate, on_device)
        handle = None if stream is None else stream_handle(stream)
        return self._executor.run(output_names, input_feed, donate or (), on_device or False, stream=handle)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        donate: Collection[str] = (),
        on_device: bool | Collection[str] = False,
    ) -> RunFuture:
        """`run` on another thread. Its concurrent.futures.Future can also be awaited.

        Leave the fed arrays as they are until it is done.
        """
        _check_call(output_names, input_feed, donate, on_device)
        run = functools.partial(
            self._executor.run,
            output_names and tuple(output_names),
            donate=tuple(donate or ()),
            on_device=on_device is True or tuple(on_device or ()) or False,
        )
        self._executor.run_async(run, input_feed, future := RunFuture())
        return future

    def synchronize(self) -> None:
        """Wait for the runs that were queued on streams, and raise the first error that nobody has read."""
        self._executor.synchronize()

    def stats(self) -> dict[str, int]:
        """Counts since loading, `runs`, `programs_built` and `programs_replayed`, and what the session now
        holds: `programs_cached`, `contexts` and `device_bytes`.
        """
        return self._executor.stats()

    def explain(
        self,
        input_feed: Mapping[str, Any],
        *,
        donate: Collection[str] = (),
        on_device: bool | Collection[str] = False,
    ) -> Report:
        """The program that `run` executes for such feeds. Nothing runs, unless a shape depends on data.

        Donated feeds count as being on the device, and are left as they are.
        """
        _check_call(None, input_feed, donate, on_device)
        return self._executor.explain(input_feed, donate or (), on_device or False)

    def to_device(self, array: ArrayLike) -> Any:
        """A copy of a host array, as a DeviceArray. With provider="cpu" it is a NumPy array."""
        host = host_array("The array", array)
        native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
        if native not in STORABLE:
            raise InputError(f"The device cannot hold an array of dtype {host.dtype}.")
        return self._executor.to_device(with_plain_truths(host.astype(native, copy=False)))

    def tune(self, input_feed: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Autotune: time the candidates for each GEMM, convolution and attention that such feeds lead to.

        This session and later ones on the same kind of GPU then use the fastest. A candidate that fails, or
        disagrees with the plain kernel, is rejected with a TuningWarning. Returns, for each distinct problem:
        `problem`, `milliseconds` by candidate, `winner`, and `rejected` with the reason by candidate.
        """
        _check_call(None, input_feed, ())
        return self._executor.tune(input_feed)

    def _open_device(self, provider: str, device_id: int) -> Device | None:
        return open_device(provider, device_id)


def open_device(provider: str, device_id: int) -> Device | None:
    # Imported on demand, so that each provider needs only its own tools.
    if provider == "cuda":
        from ep_cuda.device.gpu.device import open_gpu

        return open_gpu(device_id)
    if provider == "emulator":
        from ep_cuda.device.emulator import EmulatorDevice

        return EmulatorDevice(check=os.environ.get("EP_CUDA_EMULATOR_CHECK") == "1", shares_memory=True)
    return None


def _check_options(
    provider: str, precision: str, device_id: int, memory_limit: int | None, concurrent_runs: int | None
) -> None:
    if provider not in _PROVIDERS:
        raise InputError(f"provider must be one of {_PROVIDERS}, not {provider!r}.")
    if precision not in _PRECISIONS:
        raise InputError(f"precision must be one of {_PRECISIONS}, not {precision!r}.")
    if not isinstance(device_id, Integral) or device_id < 0:
        raise InputError(f"device_id must be a whole number from 0, not {device_id!r}.")
    if memory_limit is not None and (
        not isinstance(memory_limit, int | float | Integral) or memory_limit < 0
    ):
        raise InputError(f"memory_limit must be a number of bytes or None, not {memory_limit!r}.")
    if concurrent_runs is not None and (not isinstance(concurrent_runs, Integral) or concurrent_runs < 1):
        raise InputError(f"concurrent_runs must be a whole number from 1 or None, not {concurrent_runs!r}.")


def _usual_concurrency(model: Model) -> int:
    registered = (found.registration for _, found in declared_nodes(model.nodes))
    return 1 if any(given and not given.get("elementwise") for given in registered) else _CONCURRENT_RUNS


def _node_names(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str) or not (
        isinstance(given, Collection) and all(isinstance(n, str) for n in given)
    ):
        raise InputError(f"keep_float32 must be a list of node names, not {given!r:.80}.")
    return tuple(given)


def _check_nodes(model: Model, kept: Collection[str]) -> None:
    nodes = list(with_bodies(model.nodes)) if kept else []
    constants = (value.producer() for value in model.constants if kept)  # explain() lists those nodes too
    names = {node.name for node in nodes} | {node.name for node in constants if node and node.name}
    for name in kept:
        if name not in names:
            makers = [node.name for node in nodes if any(value.name == name for value in node.outputs)]
            near = makers or difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {near[0]!r}? " if near else ""
            raise InputError(
                f"The model has no node {name!r} to keep in float32. {hint}explain() lists its nodes."
            )


def _check_call(output_names: object, input_feed: object, donate: object, on_device: object = False) -> None:
    if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
        raise InputError(
            f"The feeds must be a dict from input names to arrays, not {type(input_feed).__name__}."
        )
    if output_names is not None and not (
        isinstance(output_names, list | tuple) and all(isinstance(name, str) for name in output_names)
    ):
        raise InputError(f"output_names must be a list of names or None, not {output_names!r}.")
    if isinstance(donate, _NOT_NAMES) or (donate and not isinstance(donate, Collection)):
        raise InputError(f"donate must be a list of input names, not {donate!r}.")
    if isinstance(on_device, _NOT_NAMES) or (on_device and not isinstance(on_device, bool | Collection)):
        raise InputError(f"on_device must be True, False or a list of output names, not {on_device!r}.")


def _info(port: Port) -> ValueInfo:
    return ValueInfo(port.name, str(port.type), list(port.shape or ()))


def _name_fallbacks(tasks: Sequence[Task]) -> str:
    named = [f"{task.node.label}: {task.why_no_op}" for task in tasks[:_MOST_NODES_NAMED]]
    if rest := tasks[_MOST_NODES_NAMED:]:
        named.append(f"and {len(rest)} more, of types {sorted({task.node.op_type for task in rest})}")
    return "; ".join(named)


def _warn_of_fallback(tasks: list[Task]) -> None:
    warnings.warn(
        f"{len(tasks)} of the model's nodes will run on the CPU, with copies around them: "
        f"{_name_fallbacks(tasks)}. explain() lists them all, and cpu_fallback=False makes this an error.",
        FallbackWarning,
        stacklevel=_caller_level(),
    )


def _caller_level() -> int:
    """The stacklevel of the first frame outside the package."""
    package = os.path.dirname(__file__) + os.sep
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, file in enumerate(files, 1) if not file.startswith(package)), 1)


def _refuse_fallback(tasks: list[Task]) -> None:
    raise ModelError(
        f"{len(tasks)} of the model's nodes cannot run on the device: {_name_fallbacks(tasks)}. "
        "Pass cpu_fallback=True to run them on the CPU."
    )

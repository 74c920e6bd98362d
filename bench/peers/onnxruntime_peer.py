"""onnxruntime's CUDA provider as a peer, with its inputs and output bound to device memory."""

import functools
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bench.harness.rig import Rig
from bench.harness.rows import Contender, Role
from bench.harness.runners import Peer, Pose
from bench.peers.peer_models import prepared
from ep_cuda.core.dtypes import Array

NAMES = {"onnxruntime-gpu": False, "onnxruntime-gpu-graph": True}  # with whether it is a CUDA graph


def absence(*, rehearsal: bool) -> str | None:
    spec = importlib.util.find_spec("onnxruntime")
    has_cuda = spec and spec.origin and any(Path(spec.origin).parent.glob("capi/*providers_cuda*"))
    return None if rehearsal or has_cuda else "no onnxruntime with a CUDA provider is installed"


def load(rig: Rig, model: bytes | str, settings: Mapping[str, int]) -> tuple[Any, str]:
    """A session with these options of the CUDA provider, and the device that its values go on."""
    import onnxruntime

    if rig.rehearsal:
        return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]), "cpu"
    provider = "CUDAExecutionProvider"
    onnxruntime.preload_dlls()  # finds cuBLAS and cuDNN in their wheels
    options = {name: str(int(setting)) for name, setting in settings.items()}
    loaded = onnxruntime.InferenceSession(model, providers=[(provider, options)])
    if provider not in loaded.get_providers():
        raise RuntimeError(f"{provider} did not start, and the session fell back to the CPU")
    return loaded, "cuda"


def _prepare(pose: Pose, captured: bool, rig: Rig) -> Peer:
    import onnxruntime

    problem = pose(rig)
    model, feeds, expected = problem.model, problem.feeds, problem.expected
    settings = {
        "user_compute_stream": 0 if rig.rehearsal else rig.stream_handle,
        "use_tf32": problem.precision != "fp32",
        "prefer_nhwc": any(node.op_type == "Conv" for node in model.graph.node),
        "enable_cuda_graph": captured,
    }
    loaded, device = load(rig, prepared(model, feeds, problem.precision), settings)

    binding = loaded.io_binding()
    inputs = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x, device, 0) for name, x in feeds.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.synchronize_inputs()
    output = onnxruntime.OrtValue.ortvalue_from_shape_and_type(expected.shape, expected.dtype.type, device, 0)
    binding.bind_ortvalue_output(model.graph.output[0].name, output)
    # The rig waits for the stream itself. A wait inside the run would be timed.
    run_options = onnxruntime.RunOptions()
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def feed() -> None:
        for name, value in inputs.items():
            value.update_inplace(feeds[name])
        binding.synchronize_inputs()

    def enqueue() -> None:
        loaded.run_with_iobinding(binding, run_options)

    def fetch() -> Array:
        rig.stream.synchronize()
        array: Array = output.numpy()
        return array

    with rig.turn(quiet=False):  # cuDNN times its algorithms
        enqueue()
        fetch()
    return Peer(rig, problem, feed, enqueue, fetch)


def contenders(pose: Pose, *, rehearsal: bool) -> Iterator[Contender]:
    for name, captured in NAMES.items():
        yield Contender(
            name, Role.PEER, functools.partial(_prepare, pose, captured), absence(rehearsal=rehearsal)
        )

"""onnxruntime's CUDA provider as a peer, with its inputs and output bound to device memory."""

from collections.abc import Mapping

import onnx

from bench.rig import Contender, PeerMissingError, Rig
from ep_cuda.core.dtypes import Array


def session(rig: Rig, model: onnx.ModelProto, feeds: Mapping[str, Array], precision: str) -> Contender:
    import onnxruntime

    device, provider, options = "cpu", "CPUExecutionProvider", {}
    if not rig.rehearsal:
        device, provider = "cuda", "CUDAExecutionProvider"
        options = {"user_compute_stream": str(rig.stream_handle), "use_tf32": str(int(precision == "tf32"))}
        if provider not in onnxruntime.get_available_providers():
            raise PeerMissingError("the onnxruntime that is installed has no CUDA provider")
        onnxruntime.preload_dlls()  # finds cuBLAS and cuDNN in their wheels
    loaded = onnxruntime.InferenceSession(model.SerializeToString(), providers=[(provider, options)])
    if provider not in loaded.get_providers():
        raise RuntimeError(f"{provider} did not start, and the session fell back to the CPU")

    binding = loaded.io_binding()
    inputs = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x, device, 0) for name, x in feeds.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.synchronize_inputs()
    binding.bind_output(model.graph.output[0].name, device)
    # The rig waits for the stream itself. A wait inside the run would be timed.
    run_options = onnxruntime.RunOptions()
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return Contender(
        lambda: loaded.run_with_iobinding(binding, run_options), lambda: binding.copy_outputs_to_cpu()[0]
    )

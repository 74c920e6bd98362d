"""Prints the monotonic clock when this process has imported an engine, has a session, and has run it once at
1 x TOKENS, and then the processor's seconds until the session. It uses at most two cores.

python -m bench.groups.load_time MODEL TOKENS {recording,cubins,emulator,cuda,onnxruntime}

`cubins` is the recording device, compiling as a GPU would. An empty EP_CUDA_CACHE_DIR makes it a cold load.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

_CORES = 2


def _imported(engine: str) -> Callable[[str], Any]:
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _CORES  # or it would count those that it may not use
        return lambda path: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    from ep_cuda import InferenceSession

    if engine in ("cuda", "emulator"):
        return functools.partial(InferenceSession, provider=engine)
    from ep_cuda.device.compiler import nvrtc_version
    from ep_cuda.device.gpu.device import import_driver
    from ep_cuda.device.recording import RecordingDevice

    class Recorded(InferenceSession):
        def _open_device(self, provider: str, device_id: int) -> RecordingDevice:
            """It loads the libraries that opening a GPU does."""
            nvrtc_version()
            import_driver()
            return RecordingDevice(cubins=engine == "cubins")

    return Recorded


def main(path: str, tokens: str, engine: str) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    open_session = _imported(engine)
    imported = time.monotonic()
    session = open_session(path)
    loaded, busy = time.monotonic(), time.process_time()
    import numpy as np

    session.run(None, {port.name: np.ones((1, int(tokens)), np.int64) for port in session.get_inputs()})
    print(imported, loaded, time.monotonic(), busy)


if __name__ == "__main__":
    main(*sys.argv[1:])

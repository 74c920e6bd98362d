"""Prints the seconds that this process takes to import the package and CuPy, and to load a model.

python -m bench.load_time MODEL {recording,emulator}
"""

import sys
import time


def main(path: str, device_name: str) -> None:
    start = time.perf_counter()
    from bench.rig import SessionOn
    from ep_cuda.device.compiler import import_cupy
    from ep_cuda.device.emulator import EmulatorDevice
    from ep_cuda.device.recording import RecordingDevice

    import_cupy()
    imported = time.perf_counter()
    SessionOn(EmulatorDevice() if device_name == "emulator" else RecordingDevice(), path)
    print(imported - start, time.perf_counter() - imported)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Prints the table of times in docs/emulator.md: python -m tests.emulator.measure"""

import os
import time

import numpy as np
from huggingface_hub import hf_hub_download

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from tests.emulator.harness import bind, load, output, place, source_of

REPEATS = 15
RELU = """__global__ void kernel(const float4* in, float4* out) {
  const long long first = blockIdx.x * 1024ll + threadIdx.x;
  float4 v[4];
  for (int j = 0; j < 4; ++j) v[j] = in[first + 256 * j];
  for (int j = 0; j < 4; ++j)
    out[first + 256 * j] = {fmaxf(v[j].x, 0), fmaxf(v[j].y, 0), fmaxf(v[j].z, 0), fmaxf(v[j].w, 0)};
}"""


def best_ms(work):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def minilm(check):
    os.environ["EP_CUDA_EMULATOR_CHECK"] = str(int(check))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = ep_cuda.InferenceSession(path, provider="emulator", precision="fp32", cpu_fallback=False)
    feed = {port.name: np.ones((1, 128), np.int64) for port in session.get_inputs()}
    return best_ms(lambda: session.run(None, feed))


def relu(check, in_place, count=1 << 24):
    device = EmulatorDevice(check=check)
    stream, source = device.create_stream(), source_of(np.linspace(-1, 1, count, dtype=np.float32))
    arguments = (source, output(count, over=source if in_place else None))
    _memory, addresses = place(device, stream, arguments)
    launch = bind(load(device, RELU), count // 4096, 256, arguments, addresses)
    return best_ms(lambda: (stream.launch(launch), stream.synchronize()))


WORKLOADS = {
    "MiniLM, 1 x 128 tokens": minilm,
    "Relu of 64 MiB": lambda check: relu(check, in_place=False),
    "Relu of 64 MiB, in place": lambda check: relu(check, in_place=True),
    "Relu of one block": lambda check: relu(check, in_place=False, count=4096),
}

if __name__ == "__main__":
    for name, measure in WORKLOADS.items():
        unchecked, checked = measure(False), measure(True)
        print(f"| {name} | {unchecked:.2f} ms | {checked:.2f} ms | {checked / unchecked:.1f} |")

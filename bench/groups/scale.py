"""Group `scale`: the time that long graphs and long loops take, and the host memory of a large model."""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

from bench.harness.figures import Figure, print_table
from bench.harness.record import ROOT
from bench.harness.rig import SessionOn
from bench.models.decoders import TINY, Config, decoder, decoder_weights
from bench.models.long_graphs import FORMS, Case
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.interface import Device
from ep_cuda.device.recording import RecordingDevice

_LARGE = Config("Llama-like decoder", 12, 2048, heads=32, cache_heads=4, intermediate=5632, vocabulary=32000)
_HEADER = '<ir_version: 10, opset_import: ["": 18]>'
_LOOP = """loop (float[8] x, float end) => (float[8] y) <bool go = {1}, float one = {1}> {
    y = Loop <body = step (int64 i, bool c, float[8] u) => (bool more, float[8] v) {
        v = Add(u, one)  top = ReduceMax <keepdims = 0> (v)  more = Less(top, end) }> ("", go, x)
}"""
_LSTM = """lstm (float[steps, 1, 8] x, float[1, 32, 8] w) => (float[steps, 1, 1, 8] y) {
    y = LSTM <hidden_size = 8> (x, w, w)
}"""


def _seconds_to_load_and_plan(device: RecordingDevice, form: Callable[[int], Case], nodes: int) -> float:
    model, feeds = form(nodes)
    gc.collect()
    start = time.process_time()
    SessionOn(device, model, "tf32").run(None, feeds)
    return time.process_time() - start


def _growth(few: int, many: int) -> Iterator[Figure]:
    device = RecordingDevice()
    for form in FORMS:
        _seconds_to_load_and_plan(device, form, 200)  # compiles the kernels
        short, long = (_seconds_to_load_and_plan(device, form, nodes) for nodes in (few, many))
        name = form.__name__.replace("_", " ").capitalize()
        yield Figure(f"{name}: {short:.1f} s and {long:.1f} s", long / short, "times", 15)


def _loop(iterations: int) -> Case:
    feeds = {"x": np.zeros(8, np.float32), "end": np.array(iterations, np.float32)}
    return onnx.parser.parse_model(_HEADER + _LOOP), feeds


def _lstm(steps: int) -> Case:
    feeds = {"x": np.zeros((steps, 1, 8), np.float32), "w": np.zeros((1, 32, 8), np.float32)}
    return onnx.parser.parse_model(_HEADER + _LSTM), feeds


def _seconds_for_runs(device: Device, case: Case) -> tuple[float, float]:
    """The first, which plans, and the third, which builds no graph either."""
    session, times = SessionOn(device, case[0], "tf32"), []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        session.run(None, case[1])
        times.append(time.process_time() - start)
    return times[0], times[-1]


def _iterations(few: int, many: int) -> Iterator[Figure]:
    """A condition on data needs a device that computes it, so the loop's times include the emulator's."""
    loop = "A Loop whose condition depends on data", _loop, EmulatorDevice()
    for name, form, device in (loop, ("An LSTM", _lstm, RecordingDevice())):
        _seconds_for_runs(device, form(100))  # compiles the kernels
        runs = zip(*(_seconds_for_runs(device, form(count)) for count in (few, many)), strict=True)
        for which, (short, long) in zip(("first", "later"), runs, strict=True):
            times = f"{1000 * short:,.1f} ms and {1000 * long:,.1f} ms"
            yield Figure(f"{name}, {which} run: {times}", long / short, "times", 12)


def _host_memory(config: Config) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        path, data = Path(scratch, "model.onnx"), Path(scratch, "weights")
        model = decoder(config, decoder_weights(config), "float32")
        onnx.save(model, path, save_as_external_data=True, location=data.name)
        del model
        nbytes = data.stat().st_size
        yield Figure("Its external weights", nbytes / 1e9, "GB")
        for precision in ("tf32", "fp16"):
            command = [sys.executable, "-m", "bench.groups.peak_memory", str(path), precision]
            grown = int(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
            yield Figure(f"Peak host memory against the weights, {precision}", grown / nbytes, "times", 1.3)


def report(*, rehearsal: bool) -> None:
    few, many, config = (200, 400, TINY) if rehearsal else (5_000, 50_000, _LARGE)
    print_table(f"a {config.name}", _host_memory(config))
    print_table(f"loading and planning {few:,} and {many:,} nodes", _growth(few, many))
    few, many = (100, 800) if rehearsal else (1_000, 8_000)
    print_table(f"{few:,} and {many:,} iterations", _iterations(few, many))

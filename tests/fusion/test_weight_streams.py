"""Each GEMV of a decoder's token prefetches some weights of the next."""

from dataclasses import replace

import numpy as np
import pytest

from bench.models.llama import TINY_LLAMAS, Weights, save, step_feeds
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.compile import assemble
from ep_cuda.registry.gemm import weight_stream
from ep_cuda.registry.quantization import packed_gemv
from tests.harness import session_on

each_precision = pytest.mark.parametrize("llama", TINY_LLAMAS, ids=lambda llama: llama.precision)
LAYERS = 3

pytestmark = pytest.mark.usefixtures("no_dry_runs")


@pytest.fixture(autouse=True)
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr(packed_gemv, "_LEAST_K_FOR_LONG", 256)


@pytest.fixture
def linked(monkeypatch):
    """The GEMVs of the last program."""
    found = []

    def link(launches):
        weight_stream.link_weight_streams(launches)
        found[:] = [launch for launch in launches if launch.kernel.expression.startswith("matvec")]

    monkeypatch.setattr(assemble, "link_weight_streams", link)
    return found


def scale_down(monkeypatch):
    monkeypatch.setattr(weight_stream, "_LEAST_BYTES", 4096)
    monkeypatch.setattr(weight_stream, "_MIB", 4096)


def token(device, llama, folder):
    """Returns the logits and the report."""
    llama = replace(llama, config=replace(llama.config, layers=LAYERS))
    session = session_on(device, save(Weights(llama), folder))
    feeds, caches = step_feeds(llama.config, np.array([[3]]), 5)
    return session.run(["logits"], feeds | caches)[0], session.explain(feeds | caches).to_dict()


def prefetched(launch):
    return [pointer.tensor.buffer for pointer in launch.pointers() if pointer not in launch.operands()]


def weights_of(launch):
    return max((pointer.tensor for pointer in launch.operands()), key=lambda tensor: tensor.nbytes).buffer


@each_precision
def test_prefetches_stay_in_the_next_weights_and_change_nothing(monkeypatch, tmp_path, linked, llama):
    """The emulator checks their bounds. With amounts for large models, they cover a matrix to its end."""
    plain, plain_report = token(EmulatorDevice(check=True), llama, tmp_path)
    assert not any(map(prefetched, linked))  # the matrices are too small
    monkeypatch.setattr(weight_stream, "_LEAST_BYTES", 4096)
    for unit in 4096, 1 << 20:
        monkeypatch.setattr(weight_stream, "_MIB", unit)
        logits, report = token(EmulatorDevice(check=True), llama, tmp_path)
        np.testing.assert_array_equal(logits, plain)
        assert [x["bytes"] for x in report["launches"]] == [x["bytes"] for x in plain_report["launches"]]
        # The copy of the caches comes before the first attention.
        assert list(map(prefetched, linked[1:])) == [*([weights_of(x)] for x in linked[2:]), []]
        assert len(linked) == 4 * LAYERS + 1


@each_precision
def test_nothing_is_prefetched_across_a_long_attention(monkeypatch, tmp_path, linked, llama):
    scale_down(monkeypatch)
    monkeypatch.setattr(weight_stream, "_MOST_MULTIPLY_ADDS_BETWEEN", 100)
    token(RecordingDevice(), llama, tmp_path)
    assert [bool(prefetched(launch)) for launch in linked] == [False, True, True, True] * LAYERS + [False]


def test_only_a_small_gemv_before_attention_admits_it_early(monkeypatch, tmp_path, linked):
    def flags():
        token(RecordingDevice(), TINY_LLAMAS[0], tmp_path)
        return [launch._arguments._given[0][-1] for launch in linked[1:]]

    assert flags() == [0, 0, 0, 1] * (LAYERS - 1) + [0] * 4
    scale_down(monkeypatch)
    assert not any(flags())


@each_precision
def test_nothing_is_prefetched_before_hopper(monkeypatch, tmp_path, linked, llama):
    scale_down(monkeypatch)
    token(RecordingDevice(architecture=89), llama, tmp_path)
    assert linked and not any(map(prefetched, linked))

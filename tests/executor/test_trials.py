"""A Hopper kernel serves on a GPU only once it has agreed with the plain kernel there."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.compiler import _included_headers
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.emulator.function import EmulatedFunction
from ep_cuda.device.gpu import device as gpu
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.runtime.storage import Allocator
from ep_cuda.executor.tuning import trials
from ep_cuda.executor.tuning.checking import check_alternatives
from ep_cuda.executor.tuning.harness import Harness
from ep_cuda.registry.base.candidates import HopperKernel
from ep_cuda.registry.base.target import Target
from tests.harness import assert_same, launched_kernels, session_on
from tests.mocks.mock_cupy import ILLEGAL_ADDRESS, UNKNOWN, MockCuda
from tests.models import build, one_node
from tests.ops.conv.test_conv_layouts import case as conv_case
from tests.ops.gemm.cases import in_each_layout, operand, use_mma_tile
from tests.ops.gemm.test_wgmma import CONVOLUTIONS, TILES, cluster_and_run, layer
from tests.ops.quantization import test_byte_kernels as byte_cases
from tests.ops.quantization import test_float8_kernels as float8_cases
from tests.qdq.graphs import Quantised
from tests.samples import EVERY_SAMPLE

MODEL, FEEDS, RESULTS = layer(24, 256, 64, "float16")


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    entries = {}
    monkeypatch.setattr(trials, "read_entry", entries.get)
    monkeypatch.setattr(trials, "write_entry", entries.__setitem__)
    monkeypatch.setattr(trials, "_verdicts", {})
    return entries


@pytest.fixture
def cuda(monkeypatch):
    return MockCuda().install(monkeypatch)


@pytest.fixture
def held(monkeypatch):
    """The kernels whose trials began."""
    kernels, hold = [], trials.Trials._run_trial
    monkeypatch.setattr(
        trials.Trials, "_run_trial", lambda self, k, key: kernels.append(k) or hold(self, k, key)
    )
    return kernels


def misread_maps(monkeypatch, function_class):
    """Stands for a card on which a descriptor means something else than we took it to."""
    encode = function_class.encode
    monkeypatch.setattr(
        function_class, "encode", lambda self, layout, at: encode(self, layout._replace(swizzle=0), at)
    )


def template_after_a_run(**options):
    with ep_cuda.InferenceSession(MODEL, "cuda", **options) as session:
        assert_same(session.run(None, FEEDS), RESULTS)
        (launch,) = session.explain(FEEDS).to_dict()["launches"]
    return launch["kernel"].partition("<")[0]


def restart():
    trials._verdicts.clear()


def test_a_kernel_is_tried_once_for_each_driver(cuda, held):
    assert template_after_a_run() == "matmul_wgmma"
    restart()
    assert template_after_a_run() == "matmul_wgmma"
    assert len(held) == 1 and not cuda.held()
    cuda.driver_version += 10
    template_after_a_run()
    assert len(held) == 2


def test_one_that_differs_is_replaced(cuda, held, monkeypatch):
    misread_maps(monkeypatch, gpu.GpuFunction)
    for _ in range(2):
        with pytest.warns(ep_cuda.TuningWarning, match="mma.sync stands in for matmul_wgmma.*results differ"):
            assert template_after_a_run() == "matmul_mma"
        restart()
    assert len(held) == 1


def test_one_that_breaks_the_context_is_left_out_by_later_processes(cuda, monkeypatch):
    encode = gpu.GpuFunction.encode

    def encode_and_break(*arguments):
        cuda.before_call = lambda name: (
            name == "streamSynchronize" and setattr(cuda, "sticky", ILLEGAL_ADDRESS)
        )
        return encode(*arguments)

    monkeypatch.setattr(gpu.GpuFunction, "encode", encode_and_break)
    with pytest.raises(ep_cuda.FatalDeviceError, match="in the trial of matmul_wgmma"):
        template_after_a_run()
    restart()
    cuda.sticky, cuda.before_call = None, lambda name: None
    with pytest.warns(ep_cuda.TuningWarning):
        assert template_after_a_run() == "matmul_mma"


def test_a_refused_call_is_not_held_against_a_kernel_for_good(cuda, disk):
    cuda.failures["cuTensorMapEncodeTiled"] = UNKNOWN
    with pytest.warns(ep_cuda.TuningWarning, match="it failed"):
        assert template_after_a_run() == "matmul_mma"
    assert not disk
    assert template_after_a_run() == "matmul_wgmma"


def test_without_room_for_its_trial_it_does_not_serve(cuda, disk):
    with pytest.warns(ep_cuda.TuningWarning, match="no memory for its trial"):
        assert template_after_a_run(memory_limit=100_000) == "matmul_mma"
    assert not disk


def test_one_that_loading_did_not_foresee_is_tried_by_the_run_that_needs_it(cuda, monkeypatch):
    monkeypatch.setattr(gpu.GpuDevice, "compiles_ahead", False)
    misread_maps(monkeypatch, gpu.GpuFunction)
    with pytest.warns(ep_cuda.TuningWarning):
        assert template_after_a_run() == "matmul_mma"


def test_a_convolution_is_replaced_too(cuda, monkeypatch):
    misread_maps(monkeypatch, gpu.GpuFunction)
    model, feeds, expected = conv_case((1, 64, 7, 6), (32, 64, 3, 3))
    with pytest.warns(ep_cuda.TuningWarning, match="conv_wgmma"):
        assert_same(ep_cuda.InferenceSession(model, "cuda").run(None, feeds), expected)


def test_loading_for_a_card_compiles_what_the_trials_need():
    device = RecordingDevice(cubins=True)
    session_on(device, MODEL)
    assert {kernel.expression.partition("<")[0] for kernel in device.functions} == {"matmul_wgmma", "matmul"}


def verdict_on_the_emulator(kernel):
    device, candidates = EmulatorDevice(check=True), trials.candidates_of(kernel, Target(132, 90, True))
    (name,) = (candidate.name for candidate in candidates.problem.alternatives)
    assert kernel in [launch.kernel for launch in candidates.launches[name]]
    with Harness(
        candidates, Allocator(device, None), device.create_stream(), has_cold_weights=False
    ) as harness:
        check_alternatives(harness, candidates.problem, [name], candidates.failures)
    return candidates.failures.get(name)


def assert_trials_tell(model, feeds, monkeypatch):
    kernels = [kernel for kernel in launched_kernels(model, feeds) if isinstance(kernel, HopperKernel)]
    assert kernels and [verdict_on_the_emulator(kernel) for kernel in kernels] == [None] * len(kernels)
    misread_maps(monkeypatch, EmulatedFunction)
    assert all("results differ" in verdict_on_the_emulator(kernel) for kernel in kernels)


def gated():
    feeds, weights = {"a": operand((150, 72), "float16")}, {n: operand((72, 136), "float16") for n in "gu"}
    return build("p = MatMul(a, g)  q = MatMul(a, u)  r = Gelu(p)  y = Mul(r, q)", feeds, "y", weights), feeds


def float8_case():
    return float8_cases.product(
        *(float8_cases.small(shape, "float8_e4m3fn") for shape in ((70, 144), (144, 72)))
    )[:2]


def requantised():
    feeds, scale = {"x": operand((70, 144), "uint8")}, np.float32(0.02)
    constants = {"s": scale, "p": np.uint8(120), "w": operand((144, 72), "int8"), "t": scale, "q": np.int8(1)}
    return one_node("QLinearMatMul", feeds, constants | {"u": scale, "z": np.int8(-5)}), feeds


@pytest.mark.full
@pytest.mark.parametrize(
    ("tile", "case"),
    [
        *((tile, layer(300, 328, 264, dtype)[:2]) for tile in TILES for dtype in ("float16", "float32")),
        ((128, 128), layer(131, 8, 37, "bfloat16")[:2]),
        ((128, 128), in_each_layout(136, 200, 264, "float16")[:2]),
        ((128, 128), gated()),
        ((128, 128), requantised()),
        ((64, 32), requantised()),
        *((tile, byte_cases.layer(300, 272, 272)[:2]) for tile in ((128, 256), (128, 128), (64, 32))),
        *(
            (tile, byte_cases.conv_case(x, w, **attributes)[:2])
            for x, w, attributes in map(byte_cases.BORDERED.get, ("half K tiles", "one axis", "three axes"))
            for tile in ((128, 64), (64, 32))
        ),
        *((tile, float8_case()) for tile in ((128, 128), (64, 32))),
        ((64, 64), byte_cases.conv_case((2, 64, 9, 9), (72, 64, 3, 3), is_last=False, zero=0)[:2]),
        *(
            (tile, conv_case(x, w, is_last=is_last, **attributes)[:2])
            for x, w, attributes in map(CONVOLUTIONS.get, ("padded", "one axis", "three axes", "transposed"))
            for tile, is_last in (((128, 128), True), ((64, 32), False))
        ),
    ],
)
def test_the_trial_of_each_variant_tells_right_from_wrong(monkeypatch, tile, case):
    use_mma_tile(monkeypatch, *tile, instruction="wgmma")
    assert_trials_tell(*case, monkeypatch)


def requantised_convolution(w, **attributes):
    """Channels-last, with scales that are folded."""
    g, feeds = Quantised(), {"x": operand((2, 9, 11, w[1]), "uint8")}
    image = g.reals(g.op("Transpose<perm = [0, 3, 1, 2]>", "x"), 0.02, np.uint8(9))
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    maps = g.op(f"Conv<{listed}>", image, g.reals(operand(w, "int8"), 0.003, np.int8(0)))
    g.op("Transpose<perm = [0, 2, 3, 1]>", g.levels(maps, 0.037, np.uint8(100)))
    return g.model(feeds), feeds


@pytest.mark.full
@pytest.mark.parametrize(
    ("tile", "case", "run"),
    [
        *(
            (tile, layer(150, 72, 2 * tile[1], dtype)[:2], run)
            for tile in TILES
            if tile[0] == 128
            for dtype, run in (("float32", 4), ("float16", 8))
        ),
        *(
            (tile, byte_cases.layer(150, k, 2 * tile[1])[:2], run)
            for tile in ((128, 256), (128, 64))
            for k, run in ((272, 8), (144, 16))
        ),
        *(
            (tile, conv_case((2, 64, 9, 11), (2 * tile[1], 64, 3, 3), dtype, pads=[1] * 4)[:2], run)
            for tile in ((128, 256), (128, 64))
            for dtype, run in (("float32", 4), ("float16", 8))
        ),
        ((128, 64), byte_cases.conv_case((2, 128, 9, 11), (128, 128, 3, 3), pads=[1] * 4)[:2], 4),
        ((128, 64), requantised_convolution((128, 64, 3, 3), pads=[1] * 4), 8),
        ((128, 64), requantised_convolution((128, 64, 2, 2), strides=[1, 2]), 16),
        ((128, 128), requantised_convolution((256, 128, 1, 2), strides=[1, 2]), 16),
    ],
)
def test_so_does_that_of_a_cluster_that_stores_from_its_registers(monkeypatch, tile, case, run):
    use_mma_tile(monkeypatch, *tile, instruction="wgmma")
    assert cluster_and_run(*case) == (2, run)
    assert_trials_tell(*case, monkeypatch)


@pytest.mark.full
def test_every_kernel_with_a_tensor_map_has_a_trial_that_tells(monkeypatch):
    cases = [sample.build(dtype) for sample, dtype in (case.values for case in EVERY_SAMPLE)]
    hopper = [case for case in cases if any("arch/tma.cuh" in headers_of(k) for k in launched_kernels(*case))]
    assert len(hopper) >= 3
    for case in hopper:
        with monkeypatch.context() as patches:
            assert_trials_tell(*case, patches)


def headers_of(kernel):
    return [header.name for header in _included_headers(kernel.source)]

"""No result holds bytes that an earlier request left in the arena, the staging buffer or the array pool."""

import numpy as np
import onnx
import pytest

import ep_cuda
import ep_cuda.ort
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.launch import PARAMETER_BLOCK
from ep_cuda.executor.runtime.array_pool import ArrayPool
from tests.harness import as_bytes, assert_same, session_on
from tests.models import build, dtypes, f32, random
from tests.ops.kv_cache import test_group_query_attention as gqa
from tests.samples import EVERY_SAMPLE


class Poison:
    """Fills what a session reuses with `byte`. The emulator's checks are off, as they are on a GPU."""

    def __init__(self, monkeypatch):
        self.byte, self.device, take = 0x55, EmulatorDevice(), ArrayPool.take

        def poisoned(pool, nbytes, stream):
            storage = take(pool, nbytes, stream)
            self._fill(storage.owner, stream)
            return storage

        monkeypatch.setattr(ArrayPool, "take", poisoned)

    def _fill(self, memory, stream):
        stream.upload(memory.address, np.full(memory.nbytes, self.byte, np.uint8))
        stream.synchronize()

    def spoil(self, session, byte):
        def fill(context):
            for memory in context._slots.values():
                self._fill(memory, context.stream)
            context._staging[PARAMETER_BLOCK.nbytes :], context._last = byte, None

        self.byte = byte
        session._executor.lock.if_idle(fill)

    def assert_changes_nothing(self, model, feeds, **options):
        results = []
        for byte in 0, 0x55:
            session = session_on(self.device, model, **options)  # a new one draws the same random numbers
            results.append([])
            for on_device in False, False, True:
                self.spoil(session, byte)
                results[-1] += as_bytes(session.run(None, feeds, on_device=on_device))
        assert results[0] == results[1]


@pytest.fixture
def poison(monkeypatch):
    return Poison(monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize(("sample", "dtype"), EVERY_SAMPLE)
def test_each_kernels_sample(poison, sample, dtype):
    model, feeds = sample.build(dtype)
    for node in model.graph.node:
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")):
            seed = 1 if node.op_type == "Dropout" else 1.0
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(onnx.helper.make_attribute("seed", seed))
    poison.assert_changes_nothing(model, feeds, precision=sample.precision)


@pytest.mark.parametrize("window", [-1, 2])
@pytest.mark.parametrize("step", dtypes(gqa.STEPS, ["prompt into a buffer"]))
def test_the_rows_beyond_a_sequence_in_attention(poison, step, window):
    feeds = gqa.operands(*gqa.STEPS[step])
    poison.assert_changes_nothing(gqa.node(feeds, local_window_size=window), feeds, precision="fp32")


def test_the_test_sees_an_element_that_no_kernel_writes(poison, monkeypatch):
    monkeypatch.setattr("ep_cuda.registry.base.table._registered", {})
    source = "__global__ void Lazy(const float* x, float* y, int64_t n) { if (threadIdx.x == 0) *y = *x; }"
    ep_cuda.register_op("com.microsoft", "Lazy", source, dtypes={"T": ["float32"]})
    feeds = {"x": f32([1, 2])}
    with pytest.raises(AssertionError):
        poison.assert_changes_nothing(build("y = com.microsoft.Lazy(x)", feeds), feeds)


@pytest.mark.parametrize(("shape", "axis"), [((3, 2, 4), 1), ((5, 3, 2), 2), ((2, 2, 90), 1)], ids=str)
def test_the_room_of_a_lent_cache_is_zeros(poison, shape, axis):
    """PyTorch takes all between the first element and the last as the tensor's storage, and saves it."""
    x = random(shape)
    shapes = {"past": [*shape[:axis], "n", *shape[axis + 1 :]]}
    model = build(f"y = Concat<axis={axis}>(past, x)", {"past": x, "x": x}, shapes=shapes)
    session = session_on(poison.device, model)
    cache = session.to_device(x)
    for copies in 2, 3:
        (cache,) = session.run(None, {"past": cache, "x": x}, donate=["past"])
        lent = np.from_dlpack(cache)
        assert_same(lent, np.concatenate([x] * copies, axis))
        storage = np.lib.stride_tricks.as_strided(lent, (shape[0] * lent.strides[0] // 4,), (4,))
        assert storage.size > lent.size == np.count_nonzero(storage)


@pytest.mark.parametrize("size", [0, 5, 50_001])
def test_a_new_ortvalue_is_zeros(poison, monkeypatch, size):
    monkeypatch.setattr(ep_cuda.ort.environment.installed, "provider", "emulator")
    for place in "cuda", "cpu":
        np.ones(size, np.float32)  # NumPy reuses small allocations too
        value = ep_cuda.ort.OrtValue.ortvalue_from_shape_and_type([size], np.float32, place)
        assert_same(value.numpy(), np.zeros(size, np.float32))

"""Other libraries' arrays, over a mock of CUDA. Their capsules are NumPy's, readdressed to the mock GPU."""

import copy
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.dtypes import STORABLE
from ep_cuda.device import dlpack
from ep_cuda.device.gpu import device as gpu
from tests.harness import as_bytes, assert_same
from tests.mocks.mock_cupy import MockCuda
from tests.models import build, dtypes, random

WIDE = random((12, 40))


@pytest.fixture
def cuda(monkeypatch):
    return MockCuda().install(monkeypatch)


class Foreign:
    """A view of an array whose upload is still queued on the producer's stream."""

    def __init__(self, cuda, whole, part=lambda array: array, device=0):
        cuda.setDevice(device)
        self.cuda, self.device, self.whole = cuda, device, whole.copy()
        self.view, self.address = part(self.whole), cuda.malloc(whole.nbytes)
        cuda.default_stream.upload(self.address, self.whole.view(np.uint8).ravel())

    def __dlpack_device__(self):
        return dlpack.CUDA, self.device

    def __dlpack__(self, *, stream, **options):
        event = self.cuda.eventCreate()
        self.cuda.eventRecord(event, 1)
        self.cuda.streamWaitEvent(stream, event)
        capsule = self.view.__dlpack__(**options)
        tensor, _ = dlpack.contents(capsule)
        tensor.data += self.address - self.whole.ctypes.data
        return capsule

    def get(self):
        fetched = np.empty_like(self.whole)
        self.cuda.default_stream.download(fetched.view(np.uint8).ravel(), self.address)
        self.cuda.default_stream.synchronize()
        return fetched


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def session_for(nodes="y = Neg(x)", outputs="y"):
    shapes = {"x": ["rows", "columns"]}
    return ep_cuda.InferenceSession(
        build(nodes, {"x": WIDE}, outputs, {"row": WIDE[:1]}, shapes=shapes), "cuda"
    )


VIEWS = {
    "whole": lambda a: a,
    "misaligned": lambda a: a.ravel()[3:123].reshape(4, 30),
    "with gaps": lambda a: a[1::2, 5:30],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-1],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("kind", [Foreign, Old])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_read_where_it_lies_after_its_producers_work(cuda, view, kind):
    session = session_for("y = Neg(x) z = Softmax(x) same = Identity(x)", "y z same")
    for shift in range(3):
        x = kind(cuda, WIDE + shift, VIEWS[view])
        powers = np.exp(x.view)
        assert_same(
            session.run(None, {"x": x}), [-x.view, powers / powers.sum(1, keepdims=True), x.view], 1e-5
        )
        assert_same(x.get(), x.whole)


@pytest.mark.parametrize("view", VIEWS)
def test_donating_a_view_spares_what_lies_around_it(cuda, view):
    x = Foreign(cuda, WIDE, VIEWS[view])
    (y,) = session_for().run(None, {"x": x}, donate=["x"], on_device=True)
    assert_same(y.numpy(), -x.view)
    after = x.get()
    VIEWS[view](after)[...] = x.view
    assert_same(after, WIDE)


def test_an_output_keeps_the_donated_memory_alive(cuda):
    x = Foreign(cuda, WIDE)
    (y,) = session_for().run(None, {"x": x}, donate=["x"], on_device=True)
    assert_same(x.get(), -WIDE)
    lent = weakref.ref(x.whole)
    del x
    gc.collect()
    assert lent() is not None
    del y
    gc.collect()
    assert lent() is None


def test_another_librarys_cache_moves_into_room_of_its_own(cuda):
    session = session_for("k = Transpose(row) y = Concat<axis=1>(x, k)")
    past = Foreign(cuda, WIDE.T.copy())
    for _ in range(4):
        (past,) = session.run(None, {"x": past}, donate=["x"])
    assert_same(past.numpy(), np.concatenate([WIDE, *[WIDE[:1]] * 4]).T)


def test_memory_that_was_lent_is_reused_only_after_the_default_stream(cuda):
    session, seen = session_for(), np.empty(WIDE.nbytes, np.uint8)
    (y,) = session.run(None, {"x": WIDE}, on_device=True)
    y._storage.consumers.add(None)
    cuda.default_stream.download(seen, address := y._storage.address)
    del y
    (y,) = session.run(None, {"x": WIDE + 1}, on_device=True)
    assert y._storage.address == address
    cuda.default_stream.synchronize()
    assert_same(seen.view(np.float32), -WIDE.ravel())


def test_views_that_share_one_element_cannot_be_donated(cuda):
    model = build("y = Sub(x, z)", {"x": WIDE[0, :6], "z": WIDE[0, :6]})
    session, x = ep_cuda.InferenceSession(model, "cuda"), Foreign(cuda, WIDE, lambda a: a[0, :6])
    z = copy.copy(x)
    z.view = x.whole[0, 10:4:-1]
    with pytest.raises(ep_cuda.Error, match="share memory"):
        session.run(None, {"x": x, "z": z}, donate=["x"])
    z.view = x.whole[0, 11:5:-1]
    assert_same(session.run(None, {"x": x, "z": z}, donate=["x"]), [x.view - z.view])


def test_what_cannot_be_taken_is_refused_by_name(cuda):
    session, frozen = session_for(), Foreign(cuda, WIDE)
    frozen.view.flags.writeable = False
    for x, donate, message in [
        (frozen, ["x"], "'x' is read-only"),
        (Foreign(cuda, WIDE.astype(np.complex64)), [], "'x' cannot be read through DLPack"),
        (Foreign(cuda, WIDE, device=1), [], "'x' is on GPU 1"),
    ]:
        with pytest.raises(ep_cuda.Error, match=message):
            session.run(None, {"x": x}, donate=donate)
    assert_same(session.run(None, {"x": frozen}), [-WIDE])


# DLDataTypeCode in dlpack.h. The types that are narrower than a byte would have to be packed.
CODES = {f"{kind}{bits}": code for code, kind in enumerate(["int", "uint"]) for bits in (8, 16, 32, 64)}
CODES |= {"float16": 2, "float32": 2, "float64": 2, "bfloat16": 4, "bool": 6, "float8_e4m3fn": 10}
CODES |= {"float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14}


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "mock":
        request.getfixturevalue("cuda")
    return gpu.import_cupy()


def identity(dtype, provider="cuda"):
    x = np.arange(1, 7).astype(dtype)
    return ep_cuda.InferenceSession(build("y = Identity(x)", {"x": x}, opset=25), provider), x


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 1)}], ids=["old", "versioned"])
def test_each_dtype_is_lent_under_its_own_code_or_refused(cupy, options):
    for session in session_for(), identity("float32", "emulator")[0]:
        for dtype in STORABLE:
            array = session.to_device(np.ones((2, 3), dtype))
            if dtype.name not in CODES:
                with pytest.raises(BufferError, match=f"packs {dtype}"):
                    array.__dlpack__(**options)
                continue
            tensor, _ = dlpack.contents(capsule := array.__dlpack__(**options))
            assert (tensor.code, tensor.bits, tensor.lanes) == (CODES[dtype.name], 8 * dtype.itemsize, 1)
            assert tensor.shape[:2] == [2, 3]
            # Older NumPy passes null strides, which mean dense.
            assert not tensor.strides or tensor.strides[:2] == [3, 1]
            del capsule


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("dtype", dtypes(CODES, ["float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]))
def test_cupys_arrays_of_each_dtype_are_read_in_both_directions(cupy, dtype, step):
    session, x = identity(dtype)
    held = session.to_device(x)
    memory = cupy.cuda.UnownedMemory(held._storage.address, x.nbytes, held, 0)
    first = cupy.cuda.MemoryPointer(memory, 0 if step > 0 else x.nbytes - x.itemsize)
    fed = cupy.ndarray(x.shape, x.dtype, first, (step * x.itemsize,))
    assert as_bytes(session.run(None, {"x": fed})) == as_bytes([x[::step]])


def test_an_array_without_dlpack_gets_the_remedy(cuda):
    interface = {"shape": WIDE.shape, "typestr": "<f4", "data": (256, False), "version": 3}
    with pytest.raises(ep_cuda.Error, match=r"'x' is on a GPU.*cupy.asarray"):
        session_for().run(None, {"x": SimpleNamespace(__cuda_array_interface__=interface)})

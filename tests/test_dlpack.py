"""Other libraries' arrays, over a mock of CUDA. Their capsules are NumPy's, readdressed to the mock GPU."""

import copy
import gc
import weakref

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device import dlpack
from tests.harness import assert_same
from tests.mock_cupy import MockCuda
from tests.models import build, random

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
    y._holding.consumers.add(None)
    cuda.default_stream.download(seen, address := y._holding.address)
    del y
    (y,) = session.run(None, {"x": WIDE + 1}, on_device=True)
    assert y._holding.address == address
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

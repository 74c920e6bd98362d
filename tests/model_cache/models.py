"""A model with one kernel, whose weights are packed at load, and what the cache holds of it."""

import numpy as np
import onnx

import ep_cuda
from tests.models import build, random

X = random((2, 64))
FEEDS = {"x": X}


def weights(seed=1):
    return random((64, 128), seed=seed)


def layer(seed=1):
    return build("p = MatMul(x, w)  y = Relu(p)", FEEDS, "y", {"w": weights(seed)})


def saved(folder, model=None, **options):
    """Beside the cache."""
    onnx.save(model or layer(), path := folder.parent / "model.onnx", **options)
    return path


def opened(path, **options):
    return ep_cuda.InferenceSession(path, "emulator", **options)


def assert_right(session, seed=1, x=X):
    expected = np.maximum(x @ weights(seed), 0)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-4, atol=1e-4)


def entries(folder):
    """The largest first: analyses come before lists of kernels."""
    return sorted(folder.glob("*.model"), key=lambda path: -path.stat().st_size)

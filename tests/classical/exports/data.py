"""Tables to train on, and the comparison of a converted model with the library that trained it."""

import numpy as np
from sklearn.datasets import make_classification

from tests.classical.engines import assert_alike, oracle, sessions

OPSETS = {"": 21, "ai.onnx.ml": 3}


def table(dtype="float32", classes=3, missing=False):
    """The features to train on, their classes, and the features to test on."""
    x, y = make_classification(260, 6, n_informative=4, n_redundant=0, n_classes=classes, random_state=0)
    x = (x * 5 if "int" in dtype else x).astype(dtype)
    if missing:
        x[np.random.default_rng(0).random(x.shape) < 0.15] = np.nan
    return x[:200], y[:200], x[200:]


def named(y):
    return np.array(["red", "green", "blue", "black"])[y]


def agrees(model, feeds, *expected, tolerance=1e-4, with_onnxruntime=True):
    """`expected` comes from the library, which has its own dtypes and shapes, or is None."""
    judged = oracle(model).run(None, feeds) if with_onnxruntime else None
    for session in sessions(model):
        results = session.run(None, feeds)
        if with_onnxruntime:
            assert_alike(results, judged, tolerance)
        for result, wanted in zip(results, expected, strict=False):
            if wanted is not None:
                _assert_close(result, wanted, tolerance)


def _assert_close(result, wanted, tolerance):
    actual = np.array([list(row.values()) for row in result]) if isinstance(result, list) else result
    wanted = wanted.toarray() if hasattr(wanted, "toarray") else np.asarray(wanted)
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual.reshape(wanted.shape), wanted, tolerance, tolerance)
    else:
        assert actual.reshape(wanted.shape).tolist() == wanted.tolist()

"""Operands with their edge cases, and what the tests of elementwise ops have in common."""

import numpy as np
import onnx
import pytest

import ep_cuda
from tests.models import FLOATS, SIGNED, one_node, random

INF, NAN = np.inf, np.nan
# Past one block of any dtype, and off every vector width.
COUNT = 8192 + 531
# One unit in the last place; CUDA documents 2 for erff and 4 for powf.
ULP = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7, "float64": 2**-52}
SMALLEST = {"float32": 2**-149, "float16": 2**-24, "bfloat16": 2**-133, "float64": 2**-1074}


def exact_integers(function, *arrays):
    """Python's integers, wrapped into the first array's dtype."""
    results = [function(*numbers) % 2**64 for numbers in zip(*(a.tolist() for a in arrays), strict=True)]
    return np.array(results, np.uint64).astype(arrays[0].dtype)


def operand(dtype, seed=0):
    x = random(COUNT, dtype, seed)
    if dtype == "bool":
        return x
    if dtype in FLOATS:
        edges = [0.5, 1, 1.5, 2.5, -6.5, 1022.5, 0.49976, 0, -0.0, INF, -INF, NAN, 1e-7, 1e-40, 1e-310]
        x = (x.astype(float) * 3).astype(dtype)
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, -1 if dtype in SIGNED else 2]
    # Between two operands, every edge meets every other.
    pairs = (
        np.repeat(np.array(edges, dtype), len(edges)) if seed else np.tile(np.array(edges, dtype), len(edges))
    )
    x[: len(pairs)] = pairs
    return x


def precisely(function):
    """An oracle that computes in the widest float that NumPy has."""
    return lambda *arrays: function(*(x.astype(float).astype(np.longdouble) for x in arrays)).astype(float)


def sweep(rows):
    """Parametrises a test over rows of (op, dtypes, those that always run, oracle, attributes and limits)."""
    return pytest.mark.parametrize(
        ("op", "dtype", "oracle", "options"),
        [
            pytest.param(
                op,
                dtype,
                oracle,
                options,
                id=f"{op}-{dtype}",
                marks=() if dtype in quick else pytest.mark.full,
            )
            for op, every, quick, oracle, options in rows
            for dtype in every
        ],
    )


def check_row(check, op, dtype, oracle, *, ulps=0, floor=0, arity=None, opset=29, **attributes):
    """Where a formula cancels, the error may also be `floor` ULPs of 1 in the type that it is computed in."""
    if not onnx.defs.has(op):
        pytest.skip("this onnx lacks the op")
    arity = arity or len(onnx.defs.get_schema(op).inputs)
    feeds = {f"x{seed}": operand(dtype, seed) for seed in range(arity)}
    with np.errstate(all="ignore"):
        expected = oracle(*feeds.values())
        expected = expected if expected.dtype == bool else expected.astype(dtype)
    rtol = atol = 0
    if ulps and dtype in FLOATS:
        rtol = ULP[dtype] * (1 if expected.itemsize == 2 else ulps)
        atol = rtol / ULP[dtype] * SMALLEST[dtype] + floor * min(ULP[dtype], ULP["float32"])
    check(one_node(op, feeds, opset=opset, **attributes), feeds, [expected], rtol=rtol, atol=atol)


def assert_refused(model, feeds, complaint):
    with pytest.raises(ep_cuda.Error, match=f"'y'.*{complaint}"):
        ep_cuda.InferenceSession(model, "emulator", cpu_fallback=False).run(None, feeds)

"""register_op with elementwise=True: a function of one element, which fuses as built-in ops do."""

import pickle

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.registry.base import table
from tests.api.custom_ops import own_registry, register  # noqa: F401
from tests.harness import assert_same, build_cubins, launches
from tests.models import build, f32, random

SNAKE = """template <class T> __device__ T Snake(T x, float alpha) {
  const T s = x / (1 + fabs(alpha * x));
  return x + s * s;
}"""


def snake(x, alpha=1.0):
    return x + (x / (1 + np.abs(alpha * x))) ** 2


@pytest.fixture(autouse=True)
def with_snake(own_registry):  # noqa: F811
    register("Snake", SNAKE, elementwise=True, attributes={"alpha": 1.0}, reference=snake)


def graph(nodes, feeds, constants=None):
    model = build(nodes, feeds, "y", constants)
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    return model


def softmax(x):
    power = np.exp(x - x.max(-1, keepdims=True))
    return power / power.sum(-1, keepdims=True)


X, W, V = random((2, 24, 16)), random((16, 16), seed=1) / 4, random((2, 24, 16), seed=2)
FUSED = {
    "region": (
        "a = Neg(x) b = my.Snake<alpha=2.0>(a) c = my.Snake(b) y = Add(c, x)",
        snake(snake(-X, 2)) + X,
    ),
    "epilogue": ("p = MatMul(x, w) s = my.Snake(p) y = Add(s, x)", snake(X @ W) + X),
    "rows": ("s = my.Snake(x) y = Softmax(s)", softmax(snake(X))),
    "scores": (
        "k = Transpose<perm=[0,2,1]>(v) p = MatMul(x, k) s = my.Snake(p) a = Softmax(s) y = MatMul(a, v)",
        softmax(snake(X @ V.transpose(0, 2, 1))) @ V,
    ),
}


@pytest.mark.parametrize(("nodes", "expected"), FUSED.values(), ids=FUSED)
def test_it_takes_no_launch_of_its_own(check, nodes, expected):
    feeds = {"x": X, "v": V}
    model = graph(nodes, feeds, {"w": W})
    assert len(launches(model, feeds)) == 1
    check(model, feeds, [expected], rtol=1e-4, atol=1e-4)
    assert_same(ep_cuda.InferenceSession(model, "cpu").run(None, feeds), [expected], 1e-4, 1e-4)


def test_it_is_the_epilogue_of_a_layer_in_half_precision():
    feeds, constants = {"x": random((512, 256))}, {"w": random((256, 256))}
    own, built_in = (
        launches(
            graph(f"p = MatMul(x, w) s = {op}(p) y = MatMul(s, w)", feeds, constants), feeds, precision="fp16"
        )
        for op in ("my.Snake", "Relu")
    )
    assert len(own) == len(built_in)
    assert [name for name in own if "matmul" in name and "Snake" in name and "__half" in name]


@pytest.mark.full
def test_its_epilogue_builds_for_each_card():
    feeds = {"x": random((2048, 256), "float16")}
    build_cubins(
        graph("p = MatMul(x, w) y = my.Snake(p)", feeds, {"w": random((256, 512), "float16")}), feeds, ()
    )


def test_sources_keep_their_names_and_macros_to_themselves(check):
    source = """#include <cmath>
    #include <stdint.h>
    #define DEVICE __device__ inline
    #define Relu %s
    struct Add { float by; };
    DEVICE float convert(float x) { return x * Add{Relu}.by; }
    DEVICE float Mul(const float& x) { return x == INFINITY ? 0 : convert(x); }"""
    register("Mul", source % 2, elementwise=True, dtypes={"T": ["float32"]})
    register("Other", source % 3, kernel="Mul", elementwise=True, dtypes={"T": ["float32"]})
    feeds = {"x": f32([1, -2, np.inf])}
    model = graph("a = my.Mul(x) b = my.Other(a) c = Relu(b) y = Add(c, a)", feeds)
    assert len(launches(model, feeds)) == 1
    check(model, feeds, [f32([8, -4, 0])])


def test_a_function_of_bytes_sees_only_those_that_are_fed(check):
    source = "__device__ signed char Twice(signed char x) { if (x < 0) __trap(); return 2 * x; }"
    register("Twice", source, elementwise=True, dtypes={"T": ["int8"]})
    feeds = {"x": np.arange(60, dtype=np.int8)}
    check(graph("y = my.Twice(x)", feeds), feeds, [2 * feeds["x"]])


def test_a_source_keeps_its_conditions_and_may_use_the_names_of_our_macros(check):
    source = """#ifndef __CUDACC_RTC__
    #include <vector>
    #endif
    enum Place { HOST, DEVICE };
    #include <cmath> // for M_PI
    __device__ float FUNCTOR(float x) { return x * DEVICE + float(M_PI); }"""
    register("Shift", source, kernel="FUNCTOR", elementwise=True)
    feeds = {"x": f32([1, -2])}
    check(graph("y = my.Shift(x)", feeds), feeds, [feeds["x"] + f32(np.pi)])


def test_inputs_of_several_types_broadcast(check):
    source = "__device__ bool Above(float x, int64_t n, char step, double by) { return x > n * step + by; }"
    options = {"inputs": "x n:int64", "outputs": "y:bool", "attributes": {"step": int, "by": 0.5}}
    register("Above", source, elementwise=True, **options)
    feeds = {"x": np.arange(9).astype("float16")[:, None], "n": np.arange(5)}
    check(graph("y = my.Above<step=2>(x, n)", feeds), feeds, [feeds["x"] > 2 * feeds["n"] + 0.5])


def test_a_half_is_rounded_before_the_function_sees_it(check):
    register("IsOne", "__device__ float IsOne(float x) { return x == 1; }", elementwise=True)
    feeds = {"x": np.float16([1, 1]), "d": np.float16([1e-4, 1e-2])}
    check(graph("s = Add(x, d) y = my.IsOne(s)", feeds), feeds, [np.float16([1, 0])])


def test_it_works_in_place_and_in_a_pickle(provider, monkeypatch):
    session = ep_cuda.InferenceSession(graph("a = Neg(x) y = my.Snake(a)", {"x": X}), provider, fuse=False)
    assert "y" in [found["output"] for found in session.explain({"x": X}).to_dict()["inplace"]]
    monkeypatch.setattr(table, "_registered", {})
    assert_same(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), [snake(-X)], 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": lambda x: x}, "takes no shape"),
        ({"outputs": "y z"}, "one output"),
        ({"inputs": "x b?"}, "nothing optional"),
        ({"attributes": {"mode": "fast"}}, "are numbers"),
        ({"source": "__global__ void Snake() {}"}, "with a __device__ function"),
    ],
)
def test_what_cannot_be_elementwise(changes, message):
    with pytest.raises(ep_cuda.Error, match=message):
        register("Snake", **{"source": SNAKE, "elementwise": True} | changes)


@pytest.mark.parametrize(
    ("source", "dtype", "message"),
    [
        ("__device__ float F(float x) { return x; }", "float32", r"takes 1 arguments .* given 2"),
        ("__device__ float F(float x, float a) { return x; }", "float64", "is float, but 'x' holds double"),
        ("__device__ float F(float x, int a) { return x; }", "float32", "'a' is a float"),
        ("__device__ float F(float* x, float a) { return a; }", "float32", "takes numbers"),
        (
            "__device__ float G(float x, float a) { return x; }",
            "float32",
            "no __device__ function that fits F",
        ),
        ("\n__device__ float F(float x, float a) { return z; }", "float32", r'F.cu\(2\).*"z" is undefined'),
    ],
)
def test_a_mistake_in_the_function_is_reported_at_load(source, dtype, message):
    register("F", source, elementwise=True, attributes={"a": 1.5})
    with pytest.raises(ep_cuda.Error, match=message):
        ep_cuda.InferenceSession(graph("y = my.F(x)", {"x": X.astype(dtype)}), "emulator")

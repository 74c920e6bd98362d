import itertools

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, launches, session_on
from tests.models import FLOATS, Sample, build, dtypes, f32, i64, one_node, random
from tests.ops.image_models import INF, NAN, TOLERANCES, assert_refused, on_onnxruntime, use_wide_indices

SMALL = {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [1, 0, 2, 1]}
# For each way of launching: a thread, a part of a warp, several warps or several blocks to a window.
LAYOUTS = {
    "thread": ((3, 3, 19, 37), SMALL),
    "lanes": ((2, 5, 9, 15), {"kernel_shape": [7, 6], "pads": [3, 1, 0, 2], "dilations": [1, 2]}),
    "warps": ((1, 3, 33, 35), {"kernel_shape": [31, 33], "strides": [2, 2], "pads": [0, 1, 1, 0]}),
    "blocks": ((1, 2, 20011), {"kernel_shape": [20000], "strides": [9], "pads": [5, 3]}),
}


def windows_of(x, fill, kernel_shape, strides=None, pads=None, dilations=None):
    """[batch, channel, windows..., taps]"""
    rank = len(kernel_shape)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel_shape, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    taken = every[(..., *(slice(None, None, step) for step in strides + dilations))]
    return taken.reshape(*taken.shape[: x.ndim], -1)


def max_pool(x, storage_order=0, **geometry):
    values = windows_of(x.astype(float), -INF, **geometry)
    numbers = np.arange(x.size).reshape(x.shape)
    if storage_order:
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    indices = np.take_along_axis(windows_of(numbers, -1, **geometry), values.argmax(-1)[..., None], -1)
    return [values.max(-1).astype(x.dtype), indices[..., 0]]


def average_pool(x, count_include_pad=0, **geometry):
    counts = windows_of(np.ones(x.shape), count_include_pad, **geometry).sum(-1)
    return [(windows_of(x.astype(float), 0, **geometry).sum(-1) / counts).astype(x.dtype)]


def lp_pool(x, p=2, **geometry):
    return [np.linalg.norm(windows_of(x.astype(float), 0, **geometry), p, -1).astype(x.dtype)]


def check_max_pool(check, x, outputs="y i", **attributes):
    model = one_node("MaxPool", {"x": x}, outputs=outputs, **attributes)
    check(model, {"x": x}, max_pool(x, **attributes)[: len(outputs.split())])


def check_sum(check, op, x, **attributes):
    expected = {"AveragePool": average_pool, "LpPool": lp_pool}[op](x, **attributes)
    check(one_node(op, {"x": x}, **attributes), {"x": x}, expected, **TOLERANCES[x.dtype.name])


@pytest.mark.parametrize("dtype", dtypes([*FLOATS, "int8", "uint8"], ["float32", "int8"]))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_max_pool_with_indices(check, dtype, layout):
    shape, geometry = LAYOUTS[layout]
    check_max_pool(check, random(shape, dtype), **geometry)


@pytest.mark.parametrize("dtype", dtypes([*FLOATS, "int8", "uint8"], ["float32"]))
@pytest.mark.parametrize("layout", ["thread", "lanes"])
def test_max_pool(check, dtype, layout):
    shape, geometry = LAYOUTS[layout]
    check_max_pool(check, random(shape, dtype), "y", **geometry)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_first_nan_wins_and_indices_may_be_column_major(check, layout):
    shape, geometry = LAYOUTS[layout]
    x = np.rint(random(shape))
    x[0, 0].flat[5::67] = NAN
    check_max_pool(check, x, storage_order=1, **geometry)
    if layout != "blocks":
        check_max_pool(check, x, "y", **geometry)


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -INF), ("int8", -128)])
def test_padding_never_wins(check, dtype, lowest):
    x = np.full((1, 1, 2), lowest, dtype)
    model = one_node("MaxPool", {"x": x}, outputs="y i", kernel_shape=[2], pads=[2, 1])
    check(model, {"x": x}, [np.full((1, 1, 4), lowest, dtype), i64([[[-1, 0, 0, 1]]])])


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float16"]))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool(check, dtype, layout, count_include_pad):
    shape, geometry = LAYOUTS[layout]
    x = (random(shape, "float64") + 9).astype(dtype)  # the longest sums overflow float16
    check_sum(check, "AveragePool", x, count_include_pad=count_include_pad, **geometry)


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize("layout", ["thread", "warps"])
@pytest.mark.parametrize("p", [1, 2, 5])
def test_lp_pool(check, dtype, layout, p):
    shape, geometry = LAYOUTS[layout]
    check_sum(check, "LpPool", random(shape, dtype), p=p, **geometry)


@pytest.mark.parametrize("rank", [pytest.param(3, marks=pytest.mark.full), 4])
@pytest.mark.parametrize("taps", [2, 4])
def test_more_axes(check, rank, taps):
    geometry = {"kernel_shape": [taps] * rank, "strides": [2, 1, 3, 1][:rank], "pads": [1, 0] * rank}
    check_max_pool(check, random((1, 2, 5, 4, 7, 6)[: rank + 2]), storage_order=1, **geometry)


@pytest.mark.parametrize(
    "padding",
    [
        {"pads": [2, 0, 0, 1], "ceil_mode": 1},
        {"pads": [0, 1, 2, 1], "ceil_mode": 1},
        {"ceil_mode": 1, "dilations": [2, 2]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
    ],
    ids=str,
)
def test_paddings_match_onnxruntime(check, padding):
    feeds = {"x": random((1, 2, 7, 8))}
    for op, options in [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]:
        model = one_node(op, feeds, kernel_shape=[3, 2], strides=[3, 2], **padding, **options)
        check(model, feeds, on_onnxruntime(model, feeds), atol=1e-6)


def test_the_two_ends_are_padded_apart(check):
    nodes = """a = AveragePool <kernel_shape = [3], strides = [3], pads = [2, 0], ceil_mode = 1> (x)
               b = AveragePool <kernel_shape = [3], strides = [3], pads = [0, 1], count_include_pad = 1> (x)
               c = MaxPool <kernel_shape = [3], strides = [3], pads = [2, 0], ceil_mode = 1> (x)
               d = LpPool <kernel_shape = [3], strides = [3], pads = [2, 0], ceil_mode = 1, p = 1> (x)"""
    feeds = {"x": f32([[[4, 8, 12, 16, 20]]])}
    expected = [f32([[row]]) for row in ([4, 12, 20], [8, 12], [4, 16, 20], [4, 36, 20])]
    check(build(nodes, feeds, "a b c d"), feeds, expected)


@pytest.mark.parametrize("dtype", dtypes(FLOATS, ["float32"]))
@pytest.mark.parametrize(("op", "oracle"), [("MaxPool", max_pool), ("AveragePool", average_pool)])
@pytest.mark.parametrize("channels", [slice(0, 24), slice(1, 12)], ids=["whole", "sliced"])
def test_channels_last_needs_no_copy(check, dtype, op, oracle, channels):
    feeds = {"x": random((2, 9, 11, 24), dtype)}
    feeds["x"][1, 4, 4, 5] = NAN
    geometry = {"kernel_shape": [2, 4], "strides": [2, 1], "pads": [1, 2, 0, 1]}
    nodes = f"""s = Slice(x, start, end, axis)  t = Transpose <perm = [0, 3, 1, 2]> (s)
                p = {op} <{", ".join(f"{name} = {value}" for name, value in geometry.items())}> (t)
                y = Transpose <perm = [0, 2, 3, 1]> (p)"""
    constants = {"start": i64([channels.start]), "end": i64([channels.stop]), "axis": i64([3])}
    model = build(nodes, feeds, "y", constants)
    pooled = oracle(feeds["x"][..., channels].transpose(0, 3, 1, 2), **geometry)
    expected = pooled[0].transpose(0, 2, 3, 1).astype(dtype)
    assert len(launches(model, feeds)) == 1
    check(model, feeds, [expected], **TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", dtypes(["float16", "bfloat16", "float32"], ["float16", "bfloat16"]))
@pytest.mark.parametrize(("op", "oracle"), [("MaxPool", max_pool), ("AveragePool", average_pool)])
@pytest.mark.parametrize("taps", [[7, 4], [2, 4, 5]], ids=str)
def test_channels_last_windows_of_several_rounds_of_taps(check, dtype, op, oracle, taps):
    """20 halves end in half a vector."""
    rank, x = len(taps), random((2, *[9] * len(taps), 24), dtype)
    x[0, ..., 2], x[0, ..., 5], x[(1, *[4] * rank, 7)] = -INF, np.finfo(np.float16).smallest_subnormal, NAN
    geometry = {"kernel_shape": taps, "dilations": [1] * (rank - 1) + [2], "pads": [1] * 2 * rank}
    first, last = [0, rank + 1, *range(1, rank + 1)], [0, *range(2, rank + 2), 1]
    nodes = f"""s = Slice(x, start, end, axis)  t = Transpose <perm = {first}> (s)
                p = {op} <{", ".join(f"{name} = {value}" for name, value in geometry.items())}> (t)
                y = Transpose <perm = {last}> (p)"""
    model = build(nodes, {"x": x}, "y", {"start": i64([0]), "end": i64([20]), "axis": i64([-1])})
    (kernel,) = launches(model, {"x": x})
    assert ("PairsOf" in kernel) == (op == "MaxPool" and dtype != "float32")
    expected = oracle(x[..., :20].transpose(first), **geometry)[0].transpose(last)
    check(model, {"x": x}, [expected], **({} if op == "MaxPool" else TOLERANCES[dtype]))


def test_global_pools_read_channels_last(check):
    feeds = {"x": random((2, 5, 7, 12))}
    model = build("t = Transpose <perm = [0, 3, 1, 2]> (x)  y = GlobalMaxPool(t)", feeds)
    assert len(launches(model, feeds)) == 1
    check(model, feeds, [feeds["x"].max((1, 2)).reshape(2, 12, 1, 1)])


def test_opset_7_and_misaligned_views(check):
    x = random((3, 1, 5, 7))
    nodes = "a, b = Split <split = [1, 2]> (x)  y = MaxPool <kernel_shape = [2, 2]> (b)"
    check(build(nodes, {"x": x}, opset=7), {"x": x}, max_pool(x[1:], kernel_shape=[2, 2])[:1])


@pytest.mark.parametrize(("shape", "pooled"), [((0, 2, 5), (0, 2, 3)), ((1, 2, 2), (1, 2, 0))])
def test_empty_outputs(check, shape, pooled):
    feeds = {"x": random(shape)}
    model = one_node("MaxPool", feeds, outputs="y i", kernel_shape=[3])
    check(model, feeds, [random(pooled), random(pooled, "int64")])


def test_a_huge_kernel_visits_only_the_input(check):
    x = random((1, 2, 50))
    model = one_node("MaxPool", {"x": x}, kernel_shape=[2**40], pads=[2**39, 2**39 - 50])
    check(model, {"x": x}, [x.max(2, keepdims=True)])


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_64_bit_instances(check, monkeypatch, layout):
    use_wide_indices(monkeypatch)
    shape, geometry = LAYOUTS[layout]
    check_max_pool(check, random(shape), storage_order=1, **geometry)


@pytest.mark.parametrize(
    "padding", [{"auto_pad": "SAME_LOWER"}, {"pads": [1, 0, 0, 1], "ceil_mode": 1}], ids=str
)
def test_symbolic_sizes(provider, padding):
    nodes = [one_node("MaxPool", {"x": f32(0)}, kernel_shape=[3, 2], strides=[2, 2], **padding).graph.node[0]]
    model = build(nodes, {"x": f32(0)}, shapes={"x": ["n", 2, "h", "w"]})
    session = ep_cuda.InferenceSession(model, provider, cpu_fallback=False)
    for height, width in itertools.product((4, 7), (2, 5)):
        feeds = {"x": random((1, 2, height, width))}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_new_shapes_need_no_compile():
    device, nodes = RecordingDevice(), "y = MaxPool <kernel_shape = [7, 7]> (x)"
    session = session_on(device, build(nodes, {"x": f32(0)}, shapes={"x": ["n", 4, "h", "w"]}))
    compiled_at_load = set(device.functions)
    for shape in [(1, 4, 7, 7), (2, 4, 400, 400)]:
        session.run(None, {"x": np.zeros(shape, "float32")})
    assert set(device.functions) == compiled_at_load


@pytest.mark.parametrize(
    ("op", "attributes", "complaint"),
    [
        ("MaxPool", {"kernel_shape": [2]}, "the kernel has 1 axes"),
        ("MaxPool", {"kernel_shape": [2, 0]}, "must be positive"),
        ("MaxPool", {"kernel_shape": [2, 9]}, "does not fit"),
        ("MaxPool", {"strides": [1, 0]}, "strides must be positive"),
        ("MaxPool", {"strides": [1, 2**62]}, "too large"),
        ("MaxPool", {"dilations": [1]}, "dilations has 1 entries"),
        ("MaxPool", {"storage_order": 2}, "storage_order is 2"),
        ("AveragePool", {"pads": [1, 1]}, "pads has 2 entries"),
        ("AveragePool", {"pads": [0, 0, 0, -1]}, "must not be negative"),
        ("AveragePool", {"auto_pad": "SAME"}, "auto_pad is 'SAME'"),
        ("LpPool", {"p": 0}, "p is 0"),
    ],
)
def test_bad_nodes_are_explained(op, attributes, complaint):
    feeds = {"x": random((1, 1, 4, 4))}
    assert_refused(one_node(op, feeds, **{"kernel_shape": [2, 2]} | attributes), feeds, complaint)


# Windows overlap and start anywhere, so their loads are narrow, and the first-level cache joins them.
SAMPLES = [
    Sample(
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
        {"x": (1, 8, 112, 112)},
        sectors=2.1,
        wide=0,
    ),
    Sample(
        "y = AveragePool <kernel_shape = [128, 256]> (x)",
        {"x": (1, 2, 128, 256)},
        dtypes=("float32",),
        wide=0,
    ),
    Sample(
        """t = Transpose <perm = [0, 3, 1, 2]> (x)
           p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (t)
           y = Transpose <perm = [0, 2, 3, 1]> (p)""",
        {"x": (1, 28, 28, 64)},
        wide=1,
    ),
    Sample(
        """t = Transpose <perm = [0, 3, 1, 2]> (x)
           p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (t)
           y = Transpose <perm = [0, 2, 3, 1]> (p)""",
        {"x": (1, 28, 28, 64)},
        dtypes=("int8",),
        wide=1,
    ),
]

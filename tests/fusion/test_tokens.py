"""A decoder's token: norms become the prologue of a GEMV, and RoPE and the append that of flash decoding."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import InputError
from ep_cuda.device.recording import RecordingDevice
from tests.fusion.graphs import expected, graph
from tests.harness import assert_same, launches, session_on
from tests.models import i64, random

full = pytest.mark.full
TOLERANCES = {"float32": 2e-5, "float16": 6e-3, "bfloat16": 5e-2}
SIZE = 64
PASTS = ["past_k", "past_v"]


def templates(kernels):
    return [kernel.partition("<")[0] for kernel in kernels]


def as_type(dtype, arrays):
    return {name: x if x.dtype.kind in "iub" else x.astype(dtype) for name, x in arrays.items()}


def model_and_answers(nodes, feeds, constants, dtype, outputs="y", **options):
    """The answers are onnxruntime's in float32."""
    feeds, constants = as_type(dtype, feeds), as_type(dtype, constants)
    wide = as_type("float32", feeds)
    answers = expected(graph(nodes, wide, outputs, as_type("float32", constants), opset=23), wide)
    model = graph(nodes, feeds, outputs, constants, opset=23, **options)
    return model, feeds, [x.astype(dtype) for x in answers]


def verify(check, nodes, feeds, constants, dtype, outputs="y"):
    """Returns the templates that it launches."""
    model, feeds, answers = model_and_answers(nodes, feeds, constants, dtype, outputs)
    check(model, feeds, answers, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    return templates(launches(model, feeds))


def spelled_norm(x, weights, result):
    return f"""{x}1 = Pow({x}, #2) {x}2 = ReduceMean({x}1, {{-1}}) {x}3 = Add({x}2, #0.01) {x}4 = Sqrt({x}3)
               {x}5 = Reciprocal({x}4) {x}6 = Mul({x}, {x}5) {result} = Mul({weights}, {x}6)"""


NORMS = {
    "RMSNorm": "n = RMSNormalization(x, g)",
    "spelled": spelled_norm("x", "g", "n"),
    "LayerNorm": "n = LayerNormalization(x, g, b)",
}


def layer(rows, k, columns):
    constants = {"g": random((k,)), "b": random((k,), seed=1), "w": random((k, columns)) / k**0.5}
    return {"x": random((rows, 1, k)) + 1}, constants


@pytest.mark.parametrize(
    ("norm", "rows", "k", "columns", "dtype"),
    [
        ("spelled", 1, 576, 72, "float16"),
        ("LayerNorm", 7, 1096, 40, "float16"),  # the rows take turns, each with two warps
        ("RMSNorm", 3, 72, 37, "float32"),
        pytest.param("LayerNorm", 1, 768, 2304, "float32", marks=full),
        pytest.param("RMSNorm", 16, 576, 960, "bfloat16", marks=full),
        pytest.param("RMSNorm", 8, 4096, 1024, "float16", marks=full),
    ],
)
def test_a_norm_is_the_prologue_of_a_gemv(check, norm, rows, k, columns, dtype):
    assert verify(check, f"{NORMS[norm]} y = MatMul(n, w)", *layer(rows, k, columns), dtype) == ["matvec"]


def test_rows_that_need_more_shared_memory_only_beside_the_kernels_own(provider):
    """Six take all of the 48 KiB that a block gets unasked. Fewer rows then use the same kernel."""
    feeds, constants = (as_type("float16", arrays) for arrays in layer(6, 4096, 64))
    nodes = f"{NORMS['RMSNorm']} y = MatMul(n, w)"
    model, feeds, (answer,) = model_and_answers(nodes, feeds, constants, "float16")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    session = ep_cuda.InferenceSession(model, provider)
    for rows in (6, 2, 6):
        (found,) = session.run(None, {"x": feeds["x"][:rows]})
        np.testing.assert_allclose(found, answer[:rows], TOLERANCES["float16"], TOLERANCES["float16"])
    assert templates(launches(model, feeds)) == ["matvec"]


def test_the_prologue_stores_what_others_need(check):
    """As in Gemma, where the residual lies between two norms."""
    feeds, constants = layer(3, 72, 2200)
    nodes = "a = RMSNormalization(x, b) sum = Add(a, r) n = RMSNormalization(sum, g) y = MatMul(n, w)"
    feeds["r"] = random((3, 1, 72), seed=1)
    assert verify(check, nodes, feeds, constants, "float32", "y sum n") == ["matvec"]


@pytest.mark.parametrize(("residual", "count"), [("x", 1), ("n", 2)])
def test_a_residual_that_the_prologue_reads_or_writes(check, residual, count):
    nodes = f"{NORMS['RMSNorm']} p = MatMul(n, w) y = Add(p, {residual})"
    assert len(verify(check, nodes, *layer(3, 72, 72), "float32")) == count


def test_a_norm_that_is_needed_before_the_gemv_keeps_its_launch(check):
    feeds, constants = layer(3, 72, 72)
    nodes = f"{NORMS['RMSNorm']} c = CumSum(n, axis) p = MatMul(n, w) y = Add(p, c)"
    assert len(verify(check, nodes, feeds, constants | {"axis": i64(2)}, "float32")) == 3


@pytest.mark.parametrize(("rows", "architecture", "count"), [(8, 90, 1), (16, 90, 2), (8, 75, 2)])
def test_many_long_rows_are_normalised_once(rows, architecture, count):
    feeds, constants = (as_type("float16", arrays) for arrays in layer(rows, 4096, 1024))
    model = graph(f"{NORMS['RMSNorm']} y = MatMul(n, w)", feeds, constants=constants, opset=23)
    assert len(session_on(RecordingDevice(architecture), model).explain(feeds).to_dict()["launches"]) == count


def spelled_rope(x, result, width=SIZE, cos="cos", step=1):
    """In halves, or with a `step` of 2 in pairs."""
    spans = [(0, width // 2), (width // 2, width)] if step == 1 else [(0, width), (1, width)]
    a, b = (f"Slice({x}, {{{start}}}, {{{end}}}, {{3}}, {{{step}}})" for start, end in spans)
    joined = f"{x}t = Concat<axis=3>({x}c, {x}a)"
    if step == 2:
        joined = f"""{x}d = Unsqueeze({x}c, {{4}}) {x}e = Unsqueeze({x}a, {{4}})
                     {x}f = Concat<axis=4>({x}d, {x}e) {x}t = Reshape({x}f, {{0, 0, 0, {width}}})"""
    return f"""{x}a = {a} {x}b = {b} {x}c = Neg({x}b) {joined}
               {x}u = Mul({x}, {cos}) {x}v = Mul({x}t, sin) {result} = Add({x}u, {x}v)"""


def partial_rope(x, result):
    return f"""{x}h, {x}p = Split<axis=3>({x}, {{16, 48}}) {spelled_rope(f"{x}h", f"{x}r", 16)}
               {result} = Concat<axis=3>({x}r, {x}p)"""


# How each rotates, and the shape of its cosines after the batch.
ROPES = {
    "none": (lambda x, result: f"{result} = Identity({x})", None),
    "halves": (spelled_rope, (1, 1, SIZE)),
    "pairs": (lambda x, result: spelled_rope(x, result, step=2), (1, 1, SIZE)),
    "partial": (partial_rope, (1, 1, 16)),
    "op": (lambda x, result: f"{result} = RotaryEmbedding({x}, cos, sin)", (1, SIZE // 2)),
    "table": (
        lambda x, result: (
            f"{result} = RotaryEmbedding<interleaved=1, rotary_embedding_dim=24>({x}, cos, sin, positions)"
        ),
        (12,),
    ),
}
HEAD_NORMS = {
    "none": lambda x, weights, result: f"{result} = Identity({x})",
    "spelled": spelled_norm,
    "op": lambda x, weights, result: f"{result} = RMSNormalization<epsilon=0.5>({x}, {weights})",
}
ATTENTIONS = {
    "op": "y, keys, values = Attention(qr, kr, v, mask, past_k, past_v)",
    "concat": """keys = Concat<axis=2>(past_k, kr) values = Concat<axis=2>(past_v, v)
                 y = Attention(qr, keys, values, mask)""",
}


def token(rope="halves", norm="none", attention="concat", batch=2, past=130):
    """The nodes, the feeds and the constants."""
    rotate, angles = ROPES[rope]
    shapes = {"q": (9, 1, SIZE), "k": (3, 1, SIZE), "v": (3, 1, SIZE), "mask": (1, 1, past + 1)}
    shapes |= dict.fromkeys(PASTS, (3, past, SIZE)) | dict.fromkeys(["cos", "sin"] if angles else [], angles)
    feeds = {name: random((batch, *shape), seed=n) for n, (name, shape) in enumerate(shapes.items())}
    feeds["mask"][..., -1] = 4  # so that the new token counts
    feeds |= {name: np.cos(feeds[name]) for name in ("cos", "sin") if angles}
    if rope == "table":
        feeds["positions"] = np.arange(batch)[::-1, None].copy()
    steps = [f"{HEAD_NORMS[norm](x, f'{x}w', f'{x}n')} {rotate(f'{x}n', f'{x}r')}" for x in "qk"]
    constants = {f"{x}w": np.cos(random((SIZE,), seed=ord(x))) for x in "qk" if norm != "none"}
    return " ".join([*steps, ATTENTIONS[attention]]), feeds, constants


@pytest.mark.parametrize(
    ("rope", "norm", "attention", "batch", "past", "dtype"),
    [
        ("halves", "none", "concat", 1, 128, "float16"),
        ("halves", "spelled", "concat", 2, 450, "float16"),  # split-KV, and a block for each group
        ("pairs", "none", "op", 1, 5, "float32"),
        ("partial", "none", "concat", 1, 5, "float16"),
        ("table", "op", "op", 3, 5, "float16"),
        ("none", "none", "op", 1, 5, "float32"),
        pytest.param("op", "none", "concat", 2, 5, "bfloat16", marks=full),
        pytest.param("none", "op", "concat", 8, 300, "float32", marks=full),
    ],
)
def test_one_launch_transforms_appends_and_attends(provider, rope, norm, attention, batch, past, dtype):
    shapes = dict.fromkeys(PASTS, (batch, 3, "past", SIZE)) | {"mask": (batch, 1, 1, "total")}
    case = token(rope, norm, attention, batch, past)
    model, feeds, answers = model_and_answers(*case, dtype, "y keys values", shapes=shapes)
    assert_one_launch(provider, model, feeds, answers, TOLERANCES[dtype])


def assert_one_launch(provider, model, feeds, answers, tolerance):
    session = ep_cuda.InferenceSession(model, provider, precision="fp32", cpu_fallback=False)
    feeds |= {name: session.to_device(feeds[name]) for name in PASTS}
    y, *presents = session.run(None, feeds, donate=PASTS)
    assert_same([y, *map(np.asarray, presents)], answers, tolerance, tolerance)

    feeds |= dict(zip(PASTS, presents, strict=True)) | {
        "mask": np.pad(feeds["mask"], [(0, 0)] * 3 + [(0, 1)])
    }
    report = session.explain(feeds, donate=PASTS).to_dict()
    assert templates(launch["kernel"] for launch in report["launches"]) == ["attend_token"]


@pytest.mark.parametrize(
    ("rope", "norm"),
    [
        ("halves", "none"),
        pytest.param("pairs", "spelled", marks=full),
        pytest.param("table", "op", marks=full),
        pytest.param("none", "none", marks=full),
    ],
)
def test_halves_go_into_a_float_cache_in_that_launch_too(provider, rope, norm):
    """As under precision="fp16"."""
    nodes, feeds, constants = token(rope, norm, past=5)
    feeds["q"], feeds["mask"] = feeds["q"][:, :3], feeds["mask"] / 4
    nodes = (
        nodes.removesuffix(ATTENTIONS["concat"])
        + """
        qs = Mul(qr, #0.125) qwide = Cast<to=1>(qs) kwide = Cast<to=1>(kr) vw = Cast<to=1>(v)
        keys = Concat<axis=2>(past_k, kwide) values = Concat<axis=2>(past_v, vw)
        t = Transpose<perm=[0, 1, 3, 2]>(keys) s = MatMul(qwide, t) m = Add(s, mask) p = Softmax(m)
        y = MatMul(p, values)"""
    )
    feeds, constants = as_type("float16", feeds), as_type("float16", constants)
    feeds |= {name: feeds[name].astype("float32") for name in (*PASTS, "mask")}
    shapes = dict.fromkeys(PASTS, (2, 3, "past", SIZE)) | {"mask": (2, 1, 1, "total")}
    model = graph(nodes, feeds, "y keys values", constants, opset=23, shapes=shapes)
    assert_one_launch(provider, model, feeds, expected(model, feeds), TOLERANCES["float16"])


def test_a_past_that_is_not_donated_is_copied_first(check):
    assert verify(check, *token(past=5), "float32", "y keys values") == ["map_many", "attend_token"]


@pytest.mark.parametrize("needed", ["qr", "kr", "kn"])
def test_what_others_need_is_still_stored(check, needed):
    verify(check, *token(norm="op", past=5), "float32", f"y keys values {needed}")


REPEATED_ROW = f"last = Slice(keys, {{5}}, {{6}}, {{2}}) same = Expand(last, {{2, 3, 6, {SIZE}}})"
BACKWARDS = "back = Slice(keys, {5}, {-9}, {2}, {-1})"
BOTH_ENDS = "all = Concat<axis=2>(v, past_k, kr) back = Slice(all, {6}, {-9}, {2}, {-1})"


@pytest.mark.parametrize(
    ("old", "new", "shape"),
    [
        ("Mul(kn, cos)", "Mul(kn, other)", (2, 1, 1, SIZE)),
        ("Mul(qn, cos)", "Mul(qn, other)", (2, 9, 1, SIZE)),
        ("Mul(qn, cos)", "Mul(other, cos)", (2, 9, 1, SIZE)),
        ("= Add(", "= Sub(", (1,)),
        ("y = Attention(qr, keys, values, mask)", "m = CumSum(keys, axis) y = Attention(qr, keys, m)", (1,)),
        ("y = Attention(qr, keys, values, mask)", "y = Attention(qr, keys, keys)", (1,)),
        ("y = Attention(qr, keys, values, mask)", "y = Attention<is_causal=1>(qr, keys, values)", (1,)),
        ("y = Attention(qr, keys, values, mask)", f"{REPEATED_ROW} y = Attention(qr, same, values)", (1,)),
        ("y = Attention(qr, keys, values, mask)", f"{BACKWARDS} y = Attention(qr, back, values)", (1,)),
        ("y = Attention(qr, keys, values, mask)", f"{BOTH_ENDS} y = Attention(qr, all, back)", (1,)),
    ],
)
def test_what_only_resembles_a_token_is_right_too(check, old, new, shape):
    nodes, feeds, constants = token(past=5)
    assert old in nodes
    feeds, constants = feeds | {"other": random(shape, seed=9)}, constants | {"axis": i64(2)}
    verify(check, nodes.replace(old, new), feeds, constants, "float32", "y keys values")


def test_a_position_beyond_the_table_is_reported(provider):
    model, feeds, _ = model_and_answers(*token("table", "op", "op", 3, 5), "float16", "y keys values")
    with pytest.raises(InputError, match="position is out of range"):
        ep_cuda.InferenceSession(model, provider).run(None, feeds | {"positions": i64([[0], [3], [1]])})


def test_group_query_attention_takes_over_a_rope_before_it(check):
    feeds = {"q": (2, 1, 4 * SIZE), "k": (2, 1, 2 * SIZE), "v": (2, 1, 2 * SIZE), "cos": (9, SIZE // 2)}
    feeds |= {"sin": feeds["cos"]} | dict.fromkeys(PASTS, (2, 2, 5, SIZE))
    feeds = {name: random(shape, seed=n) for n, (name, shape) in enumerate(feeds.items())}
    feeds |= {"positions": i64([[8], [2]]), "last": np.int32([5, 5])}
    nodes = """qr = com.microsoft.RotaryEmbedding(q, positions, cos, sin)
               kr = com.microsoft.RotaryEmbedding(k, positions, cos, sin)
               y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                   qr, kr, v, past_k, past_v, last, total)"""
    case = nodes, feeds, {"total": np.int32(6)}
    verify(check, *case, "float32", "y keys values")
    for dtype in ("float32", "float16"):
        model, narrow, _ = model_and_answers(*case, dtype, "y keys values")
        *before, last = launches(model, narrow)
        assert "Rope<" in last
        assert not any("Mul" in kernel for kernel in before)


def whole_layer(batch, size, rotated, interleaved, past=6):
    """Llama's, with norms of its heads. Returns the nodes, the feeds and the constants."""
    hidden, widths = 96, {"q": 4 * size, "k": 2 * size, "v": 2 * size, "gate": 128, "up": 128}
    shapes = {name: (hidden, width) for name, width in widths.items()}
    shapes |= {"o": (4 * size, hidden), "down": (128, hidden)}
    constants = {f"w_{x}": random(s, seed=n) / s[0] ** 0.5 for n, (x, s) in enumerate(shapes.items())}
    constants |= {"g": 1 + random((hidden,)) / 4, "of_head": 1 + random((size,)) / 4}
    angles = random((40, rotated // 2))
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    feeds = {"x": random((batch, 1, hidden)), "positions": np.arange(batch)[:, None] * 2}
    feeds |= {name: random((batch, 2, past, size), seed=n) for n, name in enumerate(PASTS)}
    rope = f"RotaryEmbedding<interleaved={interleaved}, rotary_embedding_dim={rotated}>"
    nodes = ["n = RMSNormalization(x, g)"]
    nodes += (
        f"{x}0 = MatMul(n, w_{x}) {x}1 = Reshape({x}0, {{0, 1, -1, {size}}}) "
        f"{x} = Transpose<perm=[0, 2, 1, 3]>({x}1)"
        for x in "qkv"
    )
    nodes += (f"{x}n = RMSNormalization({x}, of_head) {x}r = {rope}({x}n, cos, sin, positions)" for x in "qk")
    nodes.append("""keys = Concat<axis=2>(past_k, kr) values = Concat<axis=2>(past_v, v)
        heads = Attention(qr, keys, values) a = Reshape(heads, {0, 1, -1}) o = MatMul(a, w_o) sum = Add(x, o)
        m = RMSNormalization(sum, g) gate = MatMul(m, w_gate) up = MatMul(m, w_up) s = Sigmoid(gate)
        silu = Mul(gate, s) h = Mul(silu, up) down = MatMul(h, w_down) y = Add(sum, down)""")
    return " ".join(nodes), feeds, constants


def run_layer(provider, case, dtype, outputs):
    """With all that can be donated, so that outputs lie over operands. Returns the launches."""
    shapes = {name: (*case[1][name].shape[:2], "past", case[1][name].shape[3]) for name in PASTS}
    model, feeds, answers = model_and_answers(*case, dtype, f"keys values {outputs}", shapes=shapes)
    session, donated = ep_cuda.InferenceSession(model, provider, precision="fp32"), ["x", *PASTS]
    found = session.run(
        None, feeds | {name: session.to_device(feeds[name]) for name in donated}, donate=donated
    )
    tolerance = 2 * TOLERANCES[dtype]  # of two halves of a layer
    assert_same(list(map(np.asarray, found)), answers, tolerance, tolerance)
    feeds |= dict(zip(PASTS, found, strict=False))
    return session.explain(feeds, donate=PASTS).to_dict()["launches"]


@pytest.mark.parametrize(
    ("batch", "size", "rotated", "interleaved", "dtype", "count"),
    [
        (1, 64, 64, 0, "float16", 5),
        *(
            pytest.param(*case, marks=full)
            for case in [
                *((batch, 64, 64, 0, "float16", 5) for batch in (2, 3, 8, 9, 16)),
                (17, 64, 64, 0, "float16", 7),  # no longer a GEMV
                (5, 80, 32, 0, "float16", 5),
                (2, 96, 96, 1, "bfloat16", 5),
                (3, 256, 64, 0, "float16", 5),
                (7, 72, 24, 1, "float32", 5),
                (2, 72, 72, 0, "float16", None),  # half a head is no whole vectors
                (2, 36, 12, 0, "float16", None),
            ]
        ),
    ],
)
def test_a_layer_takes_five_launches(provider, batch, size, rotated, interleaved, dtype, count):
    launched = run_layer(provider, whole_layer(batch, size, rotated, interleaved), dtype, "y")
    assert count in (len(launched), None)


@full
@pytest.mark.parametrize("needed", ["n sum m", "q0 v", "qn", "kr", "a h"])
def test_a_layer_that_also_returns_what_lies_between(provider, needed):
    run_layer(provider, whole_layer(3, 64, 64, 0), "float16", f"y {needed}")


def test_a_loop_collects_what_a_prologue_computes(check):
    feeds, constants = layer(3, 72, 72)
    nodes = """y, norms = Loop(count, "", x) <body = body (int64 i, bool go, float[3, 1, 72] h)
        => (bool on, float[3, 1, 72] next, float[3, 1, 72] n) {
            on = Identity(go) n = RMSNormalization(h, g) p = MatMul(n, w) next = Add(p, h)
        }>"""
    verify(check, nodes, feeds, constants | {"count": i64(3)}, "float32", "y norms")

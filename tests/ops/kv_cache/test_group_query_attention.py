"""GroupQueryAttention, against onnxruntime."""

import numpy as np
import pytest

import ep_cuda
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.recording import RecordingDevice
from tests.harness import assert_same, check_with_the_cpu, session_on
from tests.models import FLOATS, Sample, build, i64, random
from tests.ops.contrib.references import attention_of_padded_chunks
from tests.ops.contrib.test_contrib_attention import CLOSE, arrays, i32, microsoft_node
from tests.ops.sequence_models import assert_refused, by_onnxruntime

ORDER = (
    "q k v past_key past_value last total cos sin positions bias sink k_scale v_scale q_norm k_norm counts"
)
PASTS = ["past_key", "past_value"]


def node(feeds, outputs="y keys values", **attributes):
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int("cos" in feeds)} | attributes
    return microsoft_node("GroupQueryAttention", ORDER, feeds, outputs, **attributes)


def operands(lengths, tokens, past, packed=False, rotated=32):
    """The rows of the past that a sequence does not use are zeros, as onnxruntime leaves them."""
    batch = len(lengths)
    widths = {"q": 256} if packed else {"q": 128, "k": 64, "v": 64}
    feeds = arrays(**{name: (batch, tokens, width) for name, width in widths.items()})
    if past is not None:
        is_used = np.arange(past)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - tokens
        feeds |= {name: random((batch, 2, past, 32), seed=5 + n) * is_used for n, name in enumerate(PASTS)}
    if rotated:
        angles = random((600, rotated // 2), seed=9)
        feeds |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    return feeds | {"last": i32(lengths) - 1, "total": i32(max(lengths))}


STEPS = {
    "prompt": ([5, 3], 5, None),
    "prompt with an empty past": ([5, 1], 5, 0),
    "prompt into a buffer": ([5, 3], 5, 9),
    "chunk": ([9], 3, 6),
    "chunk into a buffer": ([9], 3, 12),
    "token": ([7, 3], 1, 6),
    "token into a long buffer": ([500, 3], 1, 520),
}


def check_step(check, feeds, **attributes):
    model = node(feeds, **attributes)
    check_with_the_cpu(check, model, feeds, by_onnxruntime(model, feeds), **CLOSE)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_step(check, step, packed):
    check_step(check, operands(*STEPS[step], packed))


@pytest.mark.parametrize("step", ["prompt", "chunk", "token"])
@pytest.mark.parametrize(
    ("rotated", "attributes"), [(0, {}), (16, {"scale": 0.3}), (16, {"rotary_interleaved": 1})], ids=str
)
def test_rotations(check, step, rotated, attributes):
    check_step(check, operands(*STEPS[step], rotated=rotated), **attributes)


@pytest.mark.parametrize("step", [([5, 5], 5, 0), ([9], 3, 12), ([7, 3], 1, 6)], ids=str)
def test_positions_a_bias_a_window_and_a_cap(check, step):
    lengths, tokens, _ = step
    feeds = operands(*step) | {"positions": 2 + 3 * np.arange(len(lengths) * tokens).reshape(-1, tokens)}
    feeds["bias"] = random((1, 4, tokens, max(lengths)))
    check_step(check, feeds, local_window_size=3, softcap=1.5)


def floats_as(dtype, feeds):
    return {name: x.astype(dtype) if x.dtype.name in FLOATS else x for name, x in feeds.items()}


@pytest.mark.parametrize("step", ["prompt", "chunk", "token", "token into a long buffer"])
def test_sinks_and_smooth_softmax(check, step):
    feeds = operands(*STEPS[step])
    check_step(check, feeds | {"sink": np.float32([2, -1, 200, -200])}, smooth_softmax=1)
    check_step(check, feeds, smooth_softmax=1)


def rms_normalised(x, weight, epsilon):
    rows = x.astype(float).reshape(-1, len(weight))
    return (
        (rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * weight).reshape(x.shape).astype(x.dtype)
    )


@pytest.mark.parametrize("step", ["prompt", "token"])
@pytest.mark.parametrize(("rotated", "interleaved"), [(0, 0), (32, 0), (16, 1)])
def test_norms_of_queries_and_keys(check, step, rotated, interleaved):
    """onnxruntime has them only on GPUs."""
    feeds, weights = operands(*STEPS[step], rotated=rotated), arrays(q_norm=(32,), k_norm=(32,))
    normalised = feeds | {
        x: rms_normalised(feeds[x], weights[f"{x}_norm"], e) for x, e in (("q", 0.5), ("k", 2))
    }
    expected = by_onnxruntime(node(feeds, rotary_interleaved=interleaved), normalised)
    model = node(feeds | weights, rotary_interleaved=interleaved, qk_norm_epsilon=0.5, k_norm_epsilon=2.0)
    check_with_the_cpu(check, model, feeds | weights, expected, **CLOSE)


@pytest.mark.parametrize("step", ["prompt", "chunk into a buffer"])
def test_without_causality(check, step):
    check_step(check, operands(*STEPS[step]), causal=0)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("step", ["chunk into a buffer", "token"])
def test_the_scores(check, step, stage):
    feeds = operands(*STEPS[step]) | arrays(sink=(4,))
    feeds["bias"] = random((1, 4, STEPS[step][1], feeds["total"]))
    model = node(feeds, "y keys values scores", qk_output=stage, local_window_size=4, softcap=2.0)
    *expected, scores = by_onnxruntime(model, feeds)
    # Beyond a sequence's own length, onnxruntime 1.30 copies out scratch memory that it never wrote.
    is_written = np.arange(feeds["total"]) <= feeds["last"].reshape(-1, 1, 1, 1)
    check_with_the_cpu(check, model, feeds, [*expected, np.where(is_written, scores, 0)], **CLOSE)


@pytest.mark.parametrize("step", [([5, 3], 1, 5), ([5], 3, 7), ([5, 3], 5, 5)], ids=str)
def test_the_cache_of_another_layer(check, step):
    feeds = operands(*step)
    feeds |= {x: feeds[x][:, :0] for x in "kv"} | arrays(**dict.fromkeys(PASTS, feeds["past_key"].shape))
    check_step(check, feeds)


def padded_chunks(lengths, counts, tokens, rows):
    """The rows that hold no token are NaN."""
    feeds = operands(lengths, tokens, rows) | {"counts": i32(counts)}
    is_used = np.arange(rows)[:, None] < np.reshape(np.subtract(lengths, counts), (-1, 1, 1, 1))
    return feeds | {
        name: np.where(is_used, random(feeds[name].shape, seed=n), np.nan) for n, name in enumerate(PASTS)
    }


def assert_specified_rows(actual, expected, feeds, resident):
    y, *presents = actual
    counts = feeds.get("counts", [y.shape[1]] * len(y))
    for n, (count, rows) in enumerate(zip(counts, resident, strict=True)):
        assert_same(y[n, :count], expected[0][n, :count], **CLOSE)
        for present, wanted in zip(presents, expected[1:], strict=True):
            assert_same(present[n, :, :rows], wanted[n, :, :rows], **CLOSE)


def by_onnxruntime_without_nans(feeds, **attributes):
    pasts = {name: np.nan_to_num(feeds[name]) for name in PASTS}
    return by_onnxruntime(node(feeds, **attributes), feeds | pasts)


def assert_same_where_specified(provider, feeds, resident, **attributes):
    oracle = attention_of_padded_chunks if "counts" in feeds else by_onnxruntime_without_nans
    model, expected = node(feeds, **attributes), oracle(feeds, **attributes)
    for session in (ep_cuda.InferenceSession(model, name, precision="fp32") for name in (provider, "cpu")):
        assert_specified_rows(session.run(None, feeds), expected, feeds, resident)


def assert_the_reference_matches_onnxruntime(feeds, resident, **attributes):
    expected = by_onnxruntime_without_nans(feeds, **attributes)
    assert_specified_rows(attention_of_padded_chunks(feeds, **attributes), expected, feeds, resident)


CHUNKS = [([3, 2, 0], 3), ([1, 1, 0], 1)]


def with_a_window_and_with_positions(counts, tokens):
    feeds = padded_chunks([7, 2, 4], counts, tokens, 8)
    yield feeds, {"local_window_size": 3}
    yield feeds | {"positions": 5 * np.arange(3 * tokens).reshape(3, tokens)}, {}


@pytest.mark.parametrize(("counts", "tokens"), CHUNKS, ids=str)
def test_padded_chunks(provider, counts, tokens):
    for feeds, attributes in with_a_window_and_with_positions(counts, tokens):
        assert_same_where_specified(provider, feeds, [7, 2, 4], **attributes)


@pytest.mark.parametrize(("counts", "tokens"), CHUNKS, ids=str)
def test_the_reference_of_padded_chunks_matches_onnxruntime(counts, tokens):
    for feeds, attributes in with_a_window_and_with_positions(counts, tokens):
        assert_the_reference_matches_onnxruntime(feeds, [7, 2, 4], **attributes)


@pytest.mark.parametrize("step", [([20, 20], 20, 24), ([600], 3, 600), ([500, 3], 1, 499)], ids=str)
def test_halves_with_sinks(check, step):
    feeds = floats_as("float16", operands(*step) | {"sink": np.float32([5, -1, 30, 0])})
    wide = floats_as("float32", feeds)
    expected = [y.astype("float16") for y in by_onnxruntime(node(wide), wide)]
    check_with_the_cpu(check, node(feeds), feeds, expected, rtol=4e-3, atol=4e-3)


@pytest.mark.full
@pytest.mark.parametrize("step", [([70, 33], 70, 80), ([500, 3], 1, 499)], ids=str)
def test_halves(check, step):
    feeds = floats_as("float16", operands(*step))
    wide = floats_as("float32", feeds)
    expected = [y.astype("float16") for y in by_onnxruntime(node(wide), wide)]
    check_with_the_cpu(check, node(feeds), feeds, expected, rtol=4e-3, atol=4e-3)


def test_rows_beyond_a_sequence_are_never_read(check):
    feeds = operands(*STEPS["token into a long buffer"])
    expected = by_onnxruntime(node(feeds), feeds)[:1]
    for name in PASTS:
        feeds[name][0, :, 499:] = feeds[name][1, :, 2:] = np.nan
    check_with_the_cpu(check, node(feeds, "y"), feeds, expected, **CLOSE)


@pytest.mark.parametrize(
    "step", ["prompt into a buffer", "chunk into a buffer", "token", "token into a long buffer"]
)
def test_what_an_earlier_request_left_in_the_past_is_not_passed_on(check, step):
    feeds = operands(*STEPS[step])
    check_step(check, feeds | {name: np.where(feeds[name], feeds[name], 77) for name in PASTS})


@pytest.mark.parametrize("donated", [PASTS, PASTS[:1], PASTS[1:], []], ids=str)
def test_only_a_donated_past_keeps_its_own_unused_rows(provider, donated):
    feeds = operands([5, 3], 1, 9)
    session = ep_cuda.InferenceSession(model := node(feeds), provider, precision="fp32")
    is_unused = np.arange(9)[:, None] >= np.reshape([5, 3], (2, 1, 1, 1))
    stale = {name: session.to_device(np.where(is_unused, 77, feeds[name])) for name in PASTS}
    _, *presents = session.run(None, feeds | stale, donate=donated, on_device=True)
    for name, present, wanted in zip(PASTS, presents, by_onnxruntime(model, feeds)[1:], strict=True):
        assert_same(present.numpy(), np.where(is_unused & (name in donated), 77, wanted), **CLOSE)


def test_no_presents_are_asked_for(check):
    feeds = operands(*STEPS["token"])
    check_with_the_cpu(check, node(feeds, "y"), feeds, by_onnxruntime(node(feeds), feeds)[:1], **CLOSE)


DECODER = """n = ReduceSum<keepdims=0>(mask, axis) m = Sub(n, one) last = Cast<to=6>(m)
    shape = Shape(mask) t = Gather(shape, one) total = Cast<to=6>(t)
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
        q, "", "", past_key, past_value, last, total, cos, sin)"""


def decoder(more="", outputs="y keys values", rows="n"):
    feeds = operands([3, 3], 1, 2, packed=True)
    constants = {"axis": i64([1]), "one": i64(1), "cos": feeds["cos"], "sin": feeds["sin"]}
    inputs = {name: feeds[name] for name in ("q", *PASTS)} | {"mask": np.ones((2, 3), np.int64)}
    shapes = {name: ["b", 2, rows, "d"] for name in PASTS} | {"q": ["b", "s", 256], "mask": ["b", "t"]}
    return build(DECODER + more, inputs, outputs, constants, shapes=shapes)


def decoder_feeds(total, tokens=1):
    """The second sequence is two tokens shorter."""
    mask = (np.arange(total) < [[total], [total - 2]]).astype(np.int64)
    return {"q": random((2, tokens, 256), seed=total), "mask": mask}


def zeros(rows):
    return {name: np.zeros((2, 2, rows, 32), "float32") for name in PASTS}


@pytest.mark.parametrize(("rows", "declared"), [(0, "n"), (258, "n"), (258, 258)])
def test_a_donated_cache_grows_or_fills_up_in_place(provider, rows, declared):
    model, on_host = decoder(rows=declared), zeros(rows)
    session = ep_cuda.InferenceSession(model, provider, precision="fp32")
    on_device, places = {name: session.to_device(x) for name, x in on_host.items()}, set()
    for total, tokens in ((254, 254), (255, 1), (256, 1), (257, 1), (258, 1)):
        feeds = decoder_feeds(total, tokens)
        places.add(on_device["past_key"]._storage)
        y, *presents = session.run(None, feeds | on_device, donate=PASTS)
        expected = by_onnxruntime(model, feeds | on_host)
        assert_same(y, expected[0], **CLOSE)
        for present, wanted in zip(presents, expected[1:], strict=True):
            for row, length in enumerate((total, total - 2)):
                assert present.shape == wanted.shape
                assert_same(present.numpy()[row, :, :length], wanted[row, :, :length], **CLOSE)
        on_device, on_host = (dict(zip(PASTS, found, strict=True)) for found in (presents, expected[1:]))
    assert len(places) == (1 if rows else 3)


@pytest.mark.parametrize(("rows", "programs"), [(3, 3), (700, 1)])
def test_many_tokens_take_few_programs_and_no_compile(rows, programs):
    device = RecordingDevice()
    session = session_on(device, decoder())
    on_device = {name: session.to_device(x) for name, x in zeros(rows).items()}
    for total in range(4, 600):
        _, *presents = session.run(None, decoder_feeds(total) | on_device, donate=PASTS)
        on_device = dict(zip(PASTS, presents, strict=True))
        if total == 4:
            compiled = len(device.functions)
    assert (len(device.functions), device.calls["capture"]) == (compiled, programs)


@pytest.mark.parametrize("rows", [299, 500])
def test_one_launch_writes_only_the_new_rows(rows):
    device = EmulatorDevice(profile=True)
    session = session_on(device, decoder())
    feeds = decoder_feeds(300) | {name: session.to_device(x) for name, x in zeros(rows).items()}
    session.run(None, feeds, donate=PASTS)
    assert [launch.kernel.split("<")[0] for launch in device.profiles] == ["fused_rows", "attend_token"]
    # The output and the new rows, and what the splits hand over.
    assert sum(launch.bytes_written for launch in device.profiles) < 2.5 * feeds["q"].nbytes


def test_another_reader_of_a_donated_cache_sees_it_as_it_was(provider):
    session = ep_cuda.InferenceSession(decoder("z = Max(past_key, keys)", "y keys values z"), provider)
    feeds = decoder_feeds(5) | {name: session.to_device(x) for name, x in zeros(8).items()}
    _, keys, _, z = session.run(None, feeds, donate=PASTS)
    assert_same(z, np.maximum(np.asarray(keys), 0))


def test_a_fed_total_length_still_fills_a_donated_buffer_in_place():
    feeds = operands(*STEPS["token into a long buffer"])
    report = session_on(RecordingDevice(), node(feeds)).explain(feeds, donate=PASTS, on_device=True).to_dict()
    assert len(report["launches"]) == 1


@pytest.mark.parametrize(
    ("changes", "attributes", "complaint"),
    [
        ({"last": i32([6, 7])}, {}, "seqlens_k is out of range"),
        ({"last": i32([-1, 2])}, {}, "seqlens_k is out of range"),
        ({"last": i32([2**31 - 1, 2])}, {}, "seqlens_k is out of range"),
        ({"last": i32([8, 2]), "total": i32(9)}, {}, "seqlens_k is out of range"),
        ({"last": i32([6])}, {}, "seqlens_k has shape"),
        ({"positions": i64([[0], [600]])}, {}, "position is out of range"),
        (arrays(bias=(1, 1, 1, 6)), {}, "attention_bias is shorter"),
        (arrays(past_value=(2, 2, 5, 32)), {}, "past_value has shape"),
        (arrays(sink=(3,)), {}, "head_sink has shape"),
        (arrays(q_norm=(32,)), {}, "must come together"),
        (arrays(q_norm=(32,), k_norm=(16,)), {}, "k_norm_weight has shape"),
        (arrays(q_norm=(32,), k_norm=(32,)), {"k_norm_epsilon": 0.0}, "epsilon must be positive"),
        (arrays(k=(2, 2, 64), v=(2, 2, 64)), {}, "key has 2 tokens and query 1"),
        ({"counts": i32([1, 2])}, {}, "query_seqlens"),
        ({"counts": i32([-1, 1])}, {}, "query_seqlens"),
        ({"counts": i32([0, 1])}, {}, "query_seqlens"),
        ({}, {"kv_num_heads": 3}, "cannot share"),
        ({}, {"causal": 0, "local_window_size": 2}, "needs causal=1"),
        ({}, {"sliding_window_cache": 1}, "needs a local_window_size"),
        ({}, {"sliding_window_cache": 1, "local_window_size": 7}, "needs 7 rows or more, not 6"),
        ({}, {"k_quant_type": "PER_TENSOR"}, "a quantised past must come together"),
        ({}, {"kv_cache_bit_width": 8}, "kv_cache_bit_width"),
    ],
)
def test_bad_nodes(provider, changes, attributes, complaint):
    feeds = operands(*STEPS["token"]) | changes
    model = node(feeds, **attributes)
    assert_refused(provider, model, feeds, complaint)
    assert_refused("cpu", model, feeds, complaint)


SAMPLES = [
    Sample(
        """y, keys, values = com.microsoft.GroupQueryAttention<num_heads=9, kv_num_heads=3, do_rotary=1>(
               q, "", "", "", "", last, total, cos, sin)""",
        {"q": (1, 64, 960), "cos": (64, 32), "sin": (64, 32), "last": i32([63])},
        constants={"total": i32(64)},
        outputs="y keys values",
        dtypes=("float16",),
        sectors=1.05,
    )
]


def test_the_unused_rows_of_a_buffer_do_not_count_towards_tf32(check):
    feeds = operands([8], 4, 4096, rotated=0)
    check(node(feeds), feeds, by_onnxruntime(node(feeds), feeds), precision="tf32", **CLOSE)

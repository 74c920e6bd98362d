"""GroupQueryAttention with a fed total_sequence_length, over a KV cache that grows or a buffer that fills."""

import numpy as np
import onnxruntime
import pytest

import ep_cuda
import ep_cuda.ort
from tests.harness import assert_same
from tests.loops.decoding import compiled_late, on_host, programs_of, with_addresses, with_numpy, with_values
from tests.models import build, random

PASTS = {"past_key": "keys", "past_value": "values"}
SHAPES = {name: ["b", 2, "n", 16] for name in PASTS} | {"q": ["b", "s", 128], "last": ["b"]}
NODE = """y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
    (q, "", "", past_key, past_value, last, {})"""
TOTALS = {
    "a scalar": (NODE.format("total"), np.int32, (), ()),
    "an array for a scalar": (NODE.format("total"), np.int32, (), (1,)),
    "a cast": ("cast = Cast<to=6>(total) " + NODE.format("cast"), np.int64, (1,), (1,)),
}


def step_feeds(total, tokens, kind="a scalar"):
    """The second sequence is padded."""
    _, dtype, _, shape = TOTALS[kind]
    last = np.int32([total, max(total - 2, 1)]) - 1
    return {"q": random((2, tokens, 128), seed=total), "last": last, "total": np.full(shape, total, dtype)}


def model_of(kind="a scalar"):
    feeds = step_feeds(3, 1, kind) | dict.fromkeys(PASTS, random((2, 2, 2, 16)))
    model = build(
        TOTALS[kind][0], feeds, "y keys values", shapes=SHAPES | {"total": TOTALS[kind][2]}, opset=21
    )
    return model.SerializeToString()


def with_one_buffer(ort, session, feeds, shapes):
    """As onnxruntime-genai does: each present is bound to its past."""
    binding, outputs = session.io_binding(), {}
    binding.bind_output("y")
    for name, fed in feeds.items():
        if name in PASTS:
            value = ort.OrtValue.ortvalue_from_numpy(fed, "cuda") if isinstance(fed, np.ndarray) else fed
            binding.bind_ortvalue_input(name, value)
            binding.bind_output(PASTS[name], "cuda", 0, np.float32, value.shape(), value.data_ptr())
            outputs[PASTS[name]] = value
        else:
            binding.bind_cpu_input(name, fed)
    session.run_with_iobinding(binding)
    return outputs | {"y": binding.get_outputs()[0]}


def with_donation(ort, session, feeds, shapes):
    native = session._engine.session
    feeds |= {name: native.to_device(feeds[name]) for name in PASTS if isinstance(feeds[name], np.ndarray)}
    return dict(zip(shapes, native.run(list(shapes), feeds, donate=list(PASTS), on_device=True), strict=True))


def loop(ort, session, style, rows, last, kind="a scalar"):
    caches = dict.fromkeys(PASTS, np.zeros((2, 2, rows, 16), np.float32))
    for total in range(4, last + 1):
        tokens, present = 4 if total == 4 else 1, (2, 2, max(rows, total), 16)
        shapes = {"y": (2, tokens, 64), "keys": present, "values": present}
        outputs = style(ort, session, step_feeds(total, tokens, kind) | caches, shapes)
        caches = {past: outputs[name] for past, name in PASTS.items()}
        yield outputs


GROWING = [with_numpy, with_values, with_donation]
LOOPS = [*((style, False) for style in GROWING), *((style, True) for style in [*GROWING, with_one_buffer])]


@pytest.mark.parametrize(("style", "is_buffer"), [*LOOPS, (with_addresses, False)])
def test_the_same_results_as_onnxruntime(ort, style, is_buffer):
    session, oracle, rows = (
        ort.InferenceSession(model_of()),
        onnxruntime.InferenceSession(model_of()),
        12 * is_buffer,
    )
    ours = loop(ort, session, style, rows, 12)
    if style not in (with_donation, with_one_buffer):
        ours = list(ours)  # no later run may change them
    theirs = loop(onnxruntime, oracle, with_numpy, rows, 12)
    for total, found, expected in zip(range(4, 13), ours, theirs, strict=True):
        y, keys, values = (on_host(found[name]) for name in expected)
        assert_same([y[0], y[1, :2]], [expected["y"][0], expected["y"][1, :2]], rtol=1e-4, atol=1e-5)
        for present, wanted in (keys, expected["keys"]), (values, expected["values"]):
            assert_same([present[0], present[1, :, : total - 2]], [wanted[0], wanted[1, :, : total - 2]])


@pytest.mark.parametrize(("style", "is_buffer"), LOOPS)
def test_a_thousand_tokens_take_few_programs_and_no_compile(recorded, style, is_buffer):
    session = ep_cuda.ort.InferenceSession(model_of())
    assert compiled_late(recorded, loop(ep_cuda.ort, session, style, 1004 * is_buffer, 1004)) == 0
    assert programs_of(session) == (2 if is_buffer else 4)


@pytest.mark.parametrize("kind", TOTALS)
def test_a_shared_buffer_is_never_copied(recorded, kind):
    session = ep_cuda.ort.InferenceSession(model_of(kind))
    steps = loop(ep_cuda.ort, session, with_one_buffer, 40, 40, kind)
    for _ in range(3):
        next(steps)
    recorded.calls.clear()
    assert len(list(steps)) == 34 and recorded.calls == {"replay": 34, "synchronize": 34}
    *_, segment = session._engine.session._executor.programs.segments._segments.values()
    assert not segment.memory.results and segment.memory.arena_bytes < 2 * 2 * 40 * 16 * 4


def test_a_shared_buffer_that_is_too_short_is_refused_and_kept(ort):
    session, past = ort.InferenceSession(model_of()), random((2, 2, 6, 16))
    values = {name: ort.OrtValue.ortvalue_from_numpy(past, "cuda") for name in PASTS}
    with pytest.raises(RuntimeError, match="Bind it again"):
        with_one_buffer(ort, session, step_feeds(7, 1) | values, None)
    assert_same([value.numpy() for value in values.values()], [past, past])


@pytest.mark.parametrize("total", [np.int32(-1), np.int32([5, 5])], ids=str)
def test_a_bad_length_is_named(recorded, total):
    session = ep_cuda.ort.InferenceSession(model_of())
    with pytest.raises(ep_cuda.Error, match="'total' is a length"):
        session.run(None, step_feeds(5, 1) | dict.fromkeys(PASTS, random((2, 2, 4, 16))) | {"total": total})

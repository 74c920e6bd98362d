"""optimum's merged decoders and encoder-decoders, in loops that donate nothing."""

import numpy as np
import onnxruntime
import pytest

import ep_cuda.ort
from tests.harness import assert_same
from tests.loops import exports
from tests.loops.decoding import STYLES, compiled_late, decode, on_host, programs_of, with_numpy, with_values

QUICK = [("t5", "OrtValues")]
LOOPS = [
    pytest.param(name, style, marks=() if (name, style) in QUICK else pytest.mark.full)
    for name in exports.FILES
    for style in STYLES
]
CLOSE = {"rtol": 1e-3, "atol": 2e-4}


def steps(ort, session, style, name, length=9):
    encoded = source = None
    if name != "llama":
        source = exports.source(name, length)
        (encoded,) = ort.InferenceSession(exports.stored(name, "encoder_model")).run(None, source)
    return list(decode(ort, session, style, name, *exports.text(name), encoded, source))


@pytest.mark.parametrize(("name", "style"), LOOPS)
def test_a_prompt_and_twenty_tokens(ort, name, style):
    """All outputs are read at the end, so no run may have changed an earlier one's."""
    session, oracle = (runtime.InferenceSession(exports.stored(name)) for runtime in (ort, onnxruntime))
    is_text = exports.text(name)[1] == 1
    for length in (9, 14) if name == "t5" else (9,):
        ours = steps(ort, session, STYLES[style], name, length)
        theirs = steps(onnxruntime, oracle, with_numpy, name, length)
        logits = [
            np.concatenate([on_host(step.pop("logits")) for step in each], 1) for each in (ours, theirs)
        ]
        assert_same(logits[0][is_text], logits[1][is_text], **CLOSE)
        if length == 9:
            assert_same(logits[0][is_text], exports.logits_of(name)[is_text], **CLOSE)
        for found, expected in zip(ours, theirs, strict=True):
            assert_same(list(map(on_host, found.values())), list(expected.values()), **CLOSE)
    assert programs_of(session) <= 4


def blank_steps(session, style, name, count, length):
    tokens, source = np.ones((2, count), np.int64), {"attention_mask": np.ones((2, length), np.int64)}
    encoded = np.zeros((2, length, 16), np.float32)
    return decode(ep_cuda.ort, session, style, name, tokens, tokens, encoded, source)


@pytest.mark.parametrize(("name", "style"), LOOPS)
def test_a_thousand_tokens_take_few_programs_and_no_compile(recorded, name, style):
    session = ep_cuda.ort.InferenceSession(exports.stored(name))
    assert compiled_late(recorded, blank_steps(session, STYLES[style], name, 1000, 20)) == 0
    # For the prompt, for one row if it is that short, and for up to 256, 512 and 1,024 rows.
    assert programs_of(session) == 4 + (name == "t5")


@pytest.mark.parametrize(("name", "style"), [loop for loop in LOOPS if loop.values[0] != "llama"])
def test_a_new_encoder_length_needs_only_its_first_step_planned(recorded, name, style):
    session, counts = ep_cuda.ort.InferenceSession(exports.stored(name)), []
    for length in 20, 2, 3, 7, 21:  # the caches pass most of these
        list(blank_steps(session, STYLES[style], name, 25, length))
        counts.append(programs_of(session))
    assert np.diff(counts).tolist() == [1] * 4


def test_a_token_copies_no_cache_that_stays_on_the_device(recorded):
    session = ep_cuda.ort.InferenceSession(exports.stored("t5"))
    loop = blank_steps(session, with_values, "t5", 60, 20)
    for _ in range(5):
        next(loop)
    recorded.calls.clear()
    assert len(list(loop)) == 55
    assert recorded.calls == {"replay": 55, "synchronize": 55}
    *_, segment = session._engine.session._executor.programs.segments._segments.values()
    users = [launch for launch in segment.launches if any("encoder." in b.name for b in launch.buffers)]
    assert [launch.kernel.expression.partition("<")[0] for launch in users] == ["attend_token"] * 2
    assert not any("past" in buffer.name for buffer in segment.uploads) and not segment.memory.results


@pytest.mark.full
def test_a_file_that_has_no_first_step_shares_its_first_program(recorded):
    session = ep_cuda.ort.InferenceSession(exports.stored("t5", "decoder_with_past_model"))
    ports, counts = [port.name for port in session.get_inputs()], []
    for length in range(1, 30):
        feeds = {name: np.ones((2, 2, 7 if "encoder" in name else length, 8), np.float32) for name in ports}
        feeds |= {"input_ids": np.ones((2, 1), np.int64), "encoder_attention_mask": np.ones((2, 7), np.int64)}
        session.run(None, feeds)
        counts.append((programs_of(session), len(recorded.functions)))
    assert len(set(counts)) == 1


def test_a_branch_computes_only_the_outputs_that_are_asked_for(recorded):
    session, launches = ep_cuda.InferenceSession(exports.stored("t5")), []
    feeds = {port.name: np.empty((2, 2, 0, 8), np.float32) for port in session.get_inputs()} | {
        "input_ids": np.ones((2, 1), np.int64),
        "encoder_attention_mask": np.ones((2, 20), np.int64),
        "encoder_hidden_states": np.zeros((2, 20, 16), np.float32),
        "use_cache_branch": np.array([False]),
    }
    for names in None, ["present.0.encoder.key"]:
        session.run(names, feeds)
        launches.append(recorded.calls.pop("launch"))
    assert launches[0] > 15 and launches[1] <= 2

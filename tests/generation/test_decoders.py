"""Batches of prompts through the kinds of decoder, and what is read from their graphs and files."""

import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import ep_cuda
from bench.models.decoders import TINY, decoder, decoder_weights
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.generation import prefill, samplers
from tests.generation.toys import WORDS, opened, steady, summing, sums
from tests.harness import session_on
from tests.loops.exports import stored
from tests.models import build, declare, f32, i64, one_node, random
from tests.networks import generation

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [11, 12], [40, 2]]


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("chunk_size", [1, 8, 2048])
def test_each_row_gives_what_it_gives_alone(any_provider, has_state, chunk_size):
    session = opened(any_provider, summing(has_state=has_state))
    tokens = ep_cuda.generate(session, PROMPTS, max_new_tokens=9, chunk_size=chunk_size).tokens()
    assert tokens == [sums(prompt, 9, has_state=has_state) for prompt in PROMPTS]


@pytest.mark.parametrize("inplace", [True, False])
def test_the_caches_and_the_mask_outgrow_their_room(provider, monkeypatch, inplace):
    monkeypatch.setattr(prefill, "_LEAST_CAPACITY", 4)
    monkeypatch.setattr(prefill, "_MOST_STEPS_RESERVED", 8)
    monkeypatch.setattr(samplers, "_MOST_STEPS_RESERVED", 5)
    session = opened(provider, summing(has_state=True), inplace=inplace)
    assert generation.ours(session, PROMPTS, 30) == [sums(p, 30, has_state=True) for p in PROMPTS]


@pytest.mark.parametrize("has_positions", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_same_tokens_as_onnxruntime_in_chunks(provider, has_positions):
    model = decoder(TINY, decoder_weights(TINY), "float32", has_positions=has_positions)
    expected = generation.onnxruntimes(model.SerializeToString(), PROMPTS[:3], 6)
    session = opened(provider, model, precision="fp32")
    assert generation.ours(session, PROMPTS[:3], 6, chunk_size=9) == expected


@pytest.mark.parametrize("prompts", [PROMPTS, [[3]]], ids=["a batch", "no past"])
def test_a_merged_decoder_of_optimum(provider, prompts):
    def sequel(text):
        oracle, empty = onnxruntime.InferenceSession(stored("llama")), np.zeros((1, 1, 0, 8), np.float32)
        feeds = {port.name: empty for port in oracle.get_inputs()} | {"use_cache_branch": np.array([False])}
        for _ in range(6):
            feeds |= {
                "input_ids": [text],
                "attention_mask": [[1] * len(text)],
                "position_ids": [[*range(len(text))]],
            }
            text = [*text, int(oracle.run(["logits"], feeds)[0][0, -1].argmax())]
        return text[-6:]

    session = opened(provider, stored("llama"), precision="fp32")
    assert generation.ours(session, prompts, 6, chunk_size=4) == list(map(sequel, prompts))


@pytest.mark.parametrize("capacity", ["past", 16])
def test_group_query_attention_with_fed_lengths(provider, capacity):
    """Its KV cache grows, or is a buffer whose length is the context."""
    nodes = """x = Gather(table, input_ids)
        y, present_key, present_value = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
            (x, x, other, past_key, past_value, lasts, total)
        other = Neg(x)  logits = Add(y, bias)"""
    shapes = {"input_ids": ["batch", "tokens"], "lasts": ["batch"], "total": []}
    inputs = {"input_ids": i64(0), "lasts": np.int32(0), "total": np.int32(0)}
    for name in "past_key", "past_value":
        inputs[name], shapes[name] = f32(0), ["batch", 1, capacity, 64]
    table, bias = random((64, 64)) / 2, random((64,), seed=1) / 99
    model = build(
        nodes, inputs, "logits present_key present_value", {"table": table, "bias": bias}, shapes=shapes
    )

    def sequel(text, count):
        for _ in range(count):
            odds = np.exp(table[text] @ table[text[-1]] / 8)
            text = [*text, int((bias - odds @ table[text] / odds.sum()).argmax())]
        return text[-count:]

    counts = [11 if capacity == "past" else min(11, capacity + 1 - len(prompt)) for prompt in PROMPTS]
    session = opened(provider, model, precision="fp32")
    assert generation.ours(session, PROMPTS, 11, chunk_size=16) == list(map(sequel, PROMPTS, counts))


@pytest.mark.parametrize("chunk_size", [2, 99])
def test_a_cache_is_filled_again_where_the_model_changes_its_tables(any_provider, chunk_size):
    """As with LongRoPE, the keys of a text of more than 6 tokens are other numbers."""
    model = summing()
    (new,) = (node for node in model.graph.node if node.name == "new")
    new.input[0] = "scaled"
    branches = (
        f"{name}_branch = g () => (float n) {{ n = Constant <value_float = {n}> () }}"
        for name, n in (("then", 2.0), ("else", 1.0))
    )
    more = f"""g () => () {{ length = Shape <start = 1> (attention_mask)  six = Constant <value_int = 6> ()
        is_long = Greater(length, six)
        factor = If(is_long) <{", ".join(branches)}>  scaled = Mul(number, factor) }}"""
    model.graph.node.extend(onnx.parser.parse_graph(more).node)

    def sequel(text):
        for _ in range(7):
            text = [*text, (sum(text) * (1 + (len(text) > 6)) + 3 * (len(text) - 1)) % WORDS]
        return text[-7:]

    prompts = [*PROMPTS, [*range(9)]]
    assert generation.ours(opened(any_provider, model), prompts, 7, chunk_size=chunk_size) == list(
        map(sequel, prompts)
    )


def test_a_model_with_a_square_mask_takes_its_prompts_in_one_run(any_provider):
    """As the builder's files without GroupQueryAttention do, it expands [new, new] to [new, total]."""
    model = summing()
    (new,) = (node for node in model.graph.node if node.name == "new")
    new.input[0] = "masked"
    more = """g () => () { count = Shape <start = 1> (input_ids)  total = Shape <start = 1> (attention_mask)
        square = Concat <axis = 0> (count, count)  wide = Concat <axis = 0> (count, total)
        zeros = ConstantOfShape(square)  bias = Expand(zeros, wide)  nothing = ReduceSum <keepdims = 0> (bias)
        masked = Add(number, nothing) }"""
    model.graph.node.extend(onnx.parser.parse_graph(more).node)
    tokens = generation.ours(opened(any_provider, model), PROMPTS, 4, chunk_size=8)
    assert tokens == [sums(prompt, 4) for prompt in PROMPTS]


def test_a_model_that_cannot_be_told_of_padding_takes_each_length_apart(provider):
    nodes = """number = Cast <to = 1> (input_ids)  present = Concat <axis = 1> (past, number)
        length = Shape <start = 1> (present)  zero = Mul(input_ids, none)  word = Add(zero, length)
        logits = Gather(table, word)"""
    inputs, constants = {"input_ids": i64(0), "past": f32(0)}, {"none": 0, "table": np.eye(WORDS, dtype="f")}
    shapes = {"input_ids": ["batch", "tokens"], "past": ["batch", "past"]}
    session = opened(provider, build(nodes, inputs, "logits present", constants, shapes=shapes))
    assert generation.ours(session, PROMPTS, 3) == [[7, 8, 9], [1, 2, 3], [2, 3, 4], [2, 3, 4]]


@pytest.mark.parametrize("shape", [[1, 1], ["batch", "tokens"]], ids=["in the key", "at a pause"])
def test_a_step_is_not_repeated_if_its_program_follows_from_the_token(provider, shape):
    """The token is a size here. It stays the same for some steps, which then share a program."""
    nodes = """number = Cast <to = 1> (input_ids)  present = Concat <axis = 1> (past, number)
        flat = Reshape(input_ids, line)  ones = Expand(one, flat)  token = ReduceSum(ones)
        length = Shape <start = 1> (present)  rise = Gather(rises, length)  zero = Mul(input_ids, none)
        same = Add(zero, token)  word = Add(same, rise)  logits = Gather(table, word)"""
    constants = {"line": [-1], "one": 1, "none": 0, "table": np.eye(WORDS, dtype="f")}
    constants["rises"] = (np.arange(300) % 8 == 0).astype(np.int64)
    shapes = {"input_ids": shape, "past": [shape[0], "past"]}
    model = build(nodes, {"input_ids": i64(0), "past": f32(0)}, "logits present", constants, shapes=shapes)
    model.graph.output[0].CopyFrom(declare("logits", f32(0), [*shape, WORDS]))
    assert generation.ours(opened(provider, model), [[3]], 20) == [[3 + n // 8 for n in range(1, 21)]]


def test_a_row_ends_with_its_stop_token(any_provider):
    first, second = (sums(prompt, 9) for prompt in PROMPTS[:2])
    stops = first[1], second[4]
    steps = ep_cuda.generate(opened(any_provider, summing()), PROMPTS[:2], stop_tokens=stops)
    assert list(map(tuple, steps)) == list(zip([*first[:2], None, None, None], second, strict=False))


def test_a_row_ends_with_the_context_that_the_graph_shows(any_provider):
    session = opened(any_provider, summing(context=7))
    assert generation.ours(session, PROMPTS[:3], 99) == [sums(p, 8 - len(p)) for p in PROMPTS[:3]]
    with pytest.raises(ep_cuda.Error, match="Prompt 1 has 8 tokens, but the model's context holds 7"):
        ep_cuda.generate(session, [[1], range(8)])


def test_a_prompt_computes_no_logits_and_a_step_costs_the_host_five_calls():
    device = RecordingDevice()
    device.compiles_ahead = False
    session = session_on(device, decoder(TINY, decoder_weights(TINY), "float32"))
    steps = ep_cuda.generate(session, [range(99), range(5)], max_new_tokens=900, top_k=5)
    for _ in range(9):
        next(steps)
    prompt, step = session._executor.programs.segments._segments.values()
    assert not [t for launch in prompt.launches for t in launch.buffers if "logits" in t.name]
    assert [t for launch in step.launches for t in launch.buffers if "logits" in t.name]
    device.calls.clear()
    for _ in range(800):
        next(steps)
    assert device.calls == {"upload": 800, "replay": 800, "launch": 1600, "record": 800, "wait": 800}


@pytest.mark.parametrize(
    "given", [(4, 5), np.int32([4, 5]), np.uint8([[4, 5]]), [np.array([4, 5])], iter([range(4, 6)])]
)
def test_the_forms_of_a_prompt(given):
    assert generation.ours(opened("cpu", summing()), given, np.int64(2)) == [sums([4, 5], 2)]


@pytest.mark.parametrize(
    ("prompts", "options", "complaint"),
    [
        ([[1], [2, WORDS]], {}, "Prompt 1 has the token id 61, but the model's run from 0 to 60"),
        ([-1], {}, "the token id -1"),
        ([2**70], {}, "must be a list of token ids"),
        ([[1], []], {}, "Prompt 1 has no tokens"),
        ([], {}, "has no tokens"),
        ([1.0], {}, "integers"),
        ([[[1]]], {}, "must be a list of token ids"),
        ([1, [2]], {}, "cannot be made a NumPy array"),
        ("text", {}, "lists of token ids, not str"),
        (["text"], {}, "must be a list of token ids"),
        ([1], {"stop_tokens": 99}, "stop_tokens has the token id 99"),
        ([1], {"temperature": np.nan}, "temperature must be"),
        ([1], {"top_k": 1.5}, "top_k must be"),
        ([1], {"top_p": 90}, "top_p must be"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be"),
        ([1], {"seed": -1}, "seed must be"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be"),
        ([1], {"chunk_size": 0}, "chunk_size must be"),
        ([1], {"config": "no such folder"}, "config must be a folder"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(prompts, options, complaint):
    with pytest.raises(ep_cuda.Error, match=complaint):
        ep_cuda.generate(opened("cpu", summing()), prompts, **options)


def with_another_input():
    model = summing()
    model.graph.input.add().CopyFrom(
        onnx.helper.make_tensor_value_info("encoder_hidden_states", 1, ["batch", 9])
    )
    return model


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (one_node("Relu", {"x": f32([1])}), "no input 'input_ids', only \\['x'\\]"),
        (one_node("Relu", {"input_ids": f32([1])}), "not of int32 or int64"),
        (one_node("Abs", {"input_ids": i64([[1]])}), "takes no KV cache"),
        (with_another_input(), "'encoder_hidden_states' is none of"),
        (summing(shapes={"past": ["batch", 1, "past", "width"]}), "the size of axis 3"),
    ],
)
def test_a_model_that_is_no_decoder_is_refused(model, complaint):
    with pytest.raises(ep_cuda.Error, match=complaint):
        ep_cuda.generate(opened("cpu", model), [1])


def saved(folder, model, **files):
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(model, folder / "onnx/model.onnx")
    return opened("cpu", folder / "onnx/model.onnx")


def test_genai_config_gives_names_sizes_and_stop_tokens(tmp_path):
    model, expected = summing(shapes={"past": ["batch", 1, "past", "width"]}), sums([4], 5)
    model.graph.input[0].name = model.graph.node[0].input[0] = "ids"
    described = {"head_size": 1, "inputs": {"input_ids": "ids"}}
    config = {"model": {"context_length": 5, "eos_token_id": [expected[2], 999], "decoder": described}}
    session = saved(tmp_path, model, genai_config=config, generation_config={"eos_token_id": expected[0]})
    assert ep_cuda.generate(session, [4]).tokens() == [expected[:3]]
    assert ep_cuda.generate(session, [4], stop_tokens=[]).tokens() == [expected]
    assert ep_cuda.generate(pickle.loads(pickle.dumps(session)), [4]).tokens() == [expected[:3]]
    assert ep_cuda.generate(opened("cpu", model), [4], config=tmp_path).tokens() == [expected[:3]]


@pytest.mark.parametrize(
    ("files", "options", "kept"),
    [
        ({"generation_config": {"do_sample": True, "top_k": 2}}, {}, 2),
        ({"generation_config": {"do_sample": True, "top_k": 2}}, {"top_k": 0}, 4),
        ({"generation_config": {"do_sample": True}}, {"temperature": 0}, 1),
        ({"genai_config": {"search": {"do_sample": True, "top_p": 0.6}}}, {}, 3),
        ({"genai_config": {"search": {"do_sample": False, "temperature": 1, "top_k": 50}}}, {}, 1),
        ({"genai_config": {"search": {"do_sample": False, "top_k": 1}}}, {"temperature": 1}, 4),
        ({"generation_config": {"repetition_penalty": 2}}, {}, 4),
    ],
)
def test_the_files_give_the_sampling_that_the_caller_leaves_open(tmp_path, files, options, kept):
    session = saved(tmp_path, steady(np.float32([1.03, 1.02, 1.01, 1])), **files)
    (tokens,) = generation.ours(session, [0], 30, seed=0, **options)
    assert set(tokens) == set(range(kept))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "Cannot read .*generation_config.json"),
        ("[]", "no JSON object"),
        ('{"eos_token_id": "x"}', "eos_token_id in generation_config.json"),
        ('{"do_sample": true, "top_p": 7}', "top_p in generation_config.json"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, text, complaint):
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(ep_cuda.Error, match=complaint):
        ep_cuda.generate(saved(tmp_path, summing()), [1])

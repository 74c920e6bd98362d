"""What onnxruntime-genai's builder writes runs as kernels alone, and gives the logits of other engines.

The tokens are fixed, so each step can be compared: a prompt past the sliding window, and then 20 tokens.
"""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import session_on
from tests.workloads.genai_builder import (
    FAMILIES,
    PAGE,
    SHORT_CONTEXT,
    TOKENS,
    WINDOW,
    built,
    transformers_logits,
)

pytestmark = pytest.mark.workload
STEPS, PADDED, UNPADDED = 20, (12, 7), (12, 12)
# Their states take in padding too, so for transformers' logits a batch must have none.
RECURRENT = ("lfm2", "qwen3.5")
WINDOWED = [family for family, (_, config) in FAMILIES.items() if "sliding_window" in config]
# The root mean square of the error at any one position, over that of the logits: some roundings of the type.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
_DTYPES = {"float": "float32"}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """The tests of the ops run the same kernels under the emulator's checks."""
    monkeypatch.setenv("EP_CUDA_EMULATOR_CHECK", "0")


class Decoder:
    """Drives a session of either runtime. With `donates`, the state stays on the device."""

    def __init__(self, session, folder, batch, donates=False):
        self.session, self.donates = session, donates
        self.inputs = [port.name for port in session.get_inputs()]
        config = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
        sizes = {"batch_size": batch, "kv_cache_dim": config["head_size"], "past_sequence_length": 0}
        ops = {node.op_type for node in onnx.load(folder / "model.onnx", load_external_data=False).graph.node}
        sizes |= {"past_sliding_length": (WINDOW + 2) * ("GroupQueryAttention" in ops), "block_size": PAGE}
        sizes |= dict.fromkeys(("num_blocks", "num_blocks_windowed"), 2 * batch)
        self.state = {}
        for port in session.get_inputs():
            if port.name.startswith(("past.", "past_key")):
                dtype = port.type.removeprefix("tensor(").removesuffix(")")
                zeros = np.zeros([sizes.get(size, size) for size in port.shape], _DTYPES.get(dtype, dtype))
                self.state[port.name] = session.to_device(zeros) if donates else zeros
        self.dtype = next(x.dtype.name for name, x in self.state.items() if name.endswith("key"))

    def run(self, **feeds):
        presents = [f"present.{name.partition('.')[2]}" for name in self.state]
        options = {"donate": list(self.state), "on_device": presents} if self.donates else {}
        feeds = {name: x for name, x in feeds.items() if name in self.inputs} | self.state
        logits, *state = self.session.run(["logits", *presents], feeds, **options)
        self.state = dict(zip(self.state, state, strict=True))
        return logits.astype(np.float32)

    def positions(self, positions):
        """Qwen3.5 takes three streams, which are equal for text."""
        ranks = [len(port.shape) for port in self.session.get_inputs() if port.name == "position_ids"]
        return np.stack([positions] * 3) if ranks == [positions.ndim + 1] else positions

    def padded(self, tokens, lengths, steps):
        lengths, rows = np.array(lengths), np.arange(len(lengths))
        positions = np.tile(np.arange(max(lengths)), (len(lengths), 1))
        mask = (positions < lengths[:, None]).astype(np.int64)
        ids = tokens[rows[:, None], positions] * mask
        prompt = self.run(input_ids=ids, attention_mask=mask, position_ids=self.positions(positions))
        found = [[row[:length]] for row, length in zip(prompt, lengths, strict=True)]
        for step in range(steps):
            positions, mask = lengths[:, None] + step, np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
            ids = tokens[rows[:, None], positions]
            logits = self.run(input_ids=ids, attention_mask=mask, position_ids=self.positions(positions))
            for parts, row in zip(found, logits, strict=True):
                parts.append(row)
        return [np.concatenate(parts) for parts in found]

    def packed(self, tokens, lengths, steps):
        table = np.arange(2 * len(lengths), dtype=np.int32)[::-1].reshape(2, -1).T.copy()
        found, pasts = [[] for _ in lengths], np.zeros(len(lengths), np.int32)
        for counts in np.int32([lengths, *[[1] * len(lengths)] * steps]):
            positions = np.concatenate([past + np.arange(n) for past, n in zip(pasts, counts, strict=True)])
            logits = self.run(
                input_ids=tokens[np.repeat(range(len(counts)), counts), positions],
                position_ids=self.positions(positions),
                block_table=table,
                block_table_windowed=table,
                cumulative_sequence_lengths=np.int32([0, *np.cumsum(counts)]),
                past_sequence_lengths=pasts,
                attention_metadata=np.zeros(3, np.int32),
            )
            for parts, rows in zip(found, np.split(logits, np.cumsum(counts)[:-1]), strict=True):
                parts.append(rows)
            pasts = pasts + counts
        return [np.concatenate(parts) for parts in found]


def ours(provider, name, batch, donates=True):
    folder = built(name)
    session = ep_cuda.InferenceSession(folder / "model.onnx", provider, precision="fp32", cpu_fallback=False)
    return Decoder(session, folder, batch, donates)


def onnxruntimes(name, batch):
    folder, options = built(name), onnxruntime.SessionOptions()
    options.enable_mem_reuse = False  # which trips over the Casts that it inserts for float16
    return Decoder(onnxruntime.InferenceSession(folder / "model.onnx", options), folder, batch)


def assert_close(found, expected, tolerance):
    for row, wanted in zip(found, expected, strict=True):
        errors = np.sqrt(np.mean((row - wanted[: len(row)]) ** 2, 1) / np.mean(wanted**2))
        assert errors.max() < tolerance, errors


def names(families, *kinds):
    return [f"{family}-{kind}" for family in families for kind in kinds]


@pytest.mark.parametrize(
    "name",
    [
        *names(FAMILIES, "cuda-fp16", "cuda-bf16", "cuda-int4", "cpu-int4"),
        *names(["llama", "qwen2", "qwen3", "phi4", "lfm2"], "cpu-fp16", "cpu-bf16"),
        *names(["llama"], "cuda-int4-prepacked", "cuda-int4-prepacked90", "cuda-int8", "cpu-int4-qdq"),
        *names(["llama", "gemma2"], "cuda-int4-bf16"),
        *("gemma2-cuda-fp16-unwindowed", "gptoss-cuda-int4-mxfp4"),
        *("qwen3-cuda-fp16-graph", "qwen3-cuda-fp16-normsapart", "qwen3.5-cuda-fp16-deltanet"),
    ],
)
def test_the_logits_of_transformers(provider, name):
    family, decoder = name.partition("-")[0], ours(provider, name, 2)
    found = decoder.padded(TOKENS, UNPADDED if family in RECURRENT else PADDED, STEPS)
    assert_close(found, transformers_logits(family), TOLERANCES[decoder.dtype])


@pytest.mark.parametrize("name", names(WINDOWED, "cpu-fp16", "cpu-bf16"))
def test_where_the_builder_leaves_out_the_window_the_logits_of_onnxruntime(provider, name):
    """It has no bfloat16 on the CPU, but the weights are the same in float16."""
    expected = onnxruntimes(name.replace("bf16", "fp16"), 2).padded(TOKENS, PADDED, STEPS)
    decoder = ours(provider, name, 2)
    assert_close(decoder.padded(TOKENS, PADDED, STEPS), expected, TOLERANCES[decoder.dtype])


@pytest.mark.parametrize(
    "name",
    [
        *names([family for family in FAMILIES if family != "lfm2"], "cuda-fp16-paged"),
        *("gemma2-cuda-bf16-paged", "llama-cuda-int4-paged"),
    ],
)
def test_paged_models(provider, name):
    decoder = ours(provider, name, 2)
    found = decoder.packed(TOKENS, PADDED, STEPS)
    assert_close(found, transformers_logits(name.partition("-")[0]), TOLERANCES[decoder.dtype])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_of_onnxruntime_with_the_state_on_the_host(provider, family):
    name = f"{family}-cpu-fp32"
    if family in RECURRENT:
        expected = onnxruntimes(name, 2).padded(TOKENS, PADDED, STEPS)
    else:  # it takes no padding into a windowed cache
        expected = [onnxruntimes(name, 1).padded(TOKENS[n:], PADDED[n : n + 1], STEPS)[0] for n in range(2)]
    assert_close(
        ours(provider, name, 2, donates=False).padded(TOKENS, PADDED, STEPS), expected, TOLERANCES["float32"]
    )


def test_long_rope_changes_its_angles_where_onnxruntime_does(provider):
    name, run = "phi4-cpu-fp32", (np.tile(TOKENS, 3), [SHORT_CONTEXT - 2], 4)
    assert_close(
        ours(provider, name, 1).padded(*run), onnxruntimes(name, 1).padded(*run), TOLERANCES["float32"]
    )


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("mistaken-cuda-fp16", "MatMul.*float.*float16"),
        ("lfm2-cuda-fp16-paged", "Transpose.*out of range for rank 2"),
        ("qwen3.5-cpu-fp16", "nothing computes 'past_key_values.0.key'"),
        ("qwen3.5-cpu-bf16", "nothing computes 'past_key_values.0.key'"),
        ("llama-cuda-fp32", "nothing in 'main_graph' computes its output 'present.0.key'"),
    ],
)
def test_a_file_that_onnxruntime_refuses_too(provider, name, complaint):
    with pytest.raises(Exception, match=r"ONNXRuntimeError.*Load model from"):
        onnxruntimes(name, 1)
    with pytest.raises(ep_cuda.Error, match=complaint):
        ours(provider, name, 1)


# Of the two layers, as docs/models.md has them.
LAUNCHES = dict.fromkeys(["llama", "qwen2", "qwen3", "phi4"], 5 + 5)
LAUNCHES |= {"mistral": 6 + 6, "phi3": 6 + 6, "gemma2": 6 + 5, "gemma3": 6 + 5, "gptoss": 9 + 8}
LAUNCHES |= {"lfm2": 7 + 5, "qwen3.5": 15 + 7 + 4}  # the last make its angles, once for all layers


@pytest.mark.parametrize("name", names(FAMILIES, "cuda-fp16", "cuda-bf16", "cuda-int4", "cpu-int4"))
def test_the_launches_of_a_token_past_the_window(name):
    session = session_on(RecordingDevice(), built(name) / "model.onnx", cpu_fallback=False)
    decoder = Decoder(session, built(name), 1, donates=True)
    decoder.padded(TOKENS, PADDED[:1], 1)
    ones, mask = np.ones((1, 1), np.int64), np.ones((1, PADDED[0] + 2), np.int64)
    feeds = {
        "input_ids": ones,
        "attention_mask": mask,
        "position_ids": decoder.positions(ones),
    } | decoder.state
    report = session.explain({name: feeds[name] for name in decoder.inputs}, donate=list(decoder.state))
    outside = 3  # the mask's sum, the embedding and the head
    assert len(report.to_dict()["launches"]) <= outside + LAUNCHES[name.partition("-")[0]]


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_continues_as_onnxruntime_would(provider, family):
    name, prompts = (
        f"{family}-cpu-fp32",
        [row[:length].tolist() for row, length in zip(TOKENS, PADDED, strict=True)],
    )
    sequels = ep_cuda.generate(
        ours(provider, name, 2).session, prompts, max_new_tokens=6, temperature=0, stop_tokens=[]
    )
    for prompt, sequel in zip(prompts, sequels.tokens(), strict=True):
        (logits,) = onnxruntimes(name, 1).padded(np.array([prompt + sequel]), [len(prompt)], len(sequel) - 1)
        assert sequel == logits[len(prompt) - 1 :].argmax(1).tolist()

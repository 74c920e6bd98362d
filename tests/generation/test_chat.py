"""`ep-cuda chat` and the example, with tiny models whose tokens are bytes."""

import io
import json
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import ep_cuda
from bench.models.decoders import TINY, decoder, decoder_weights
from ep_cuda.cli.app import app
from ep_cuda.examples import chat as example
from ep_cuda.examples import export
from ep_cuda.generation.chat import Chat, show
from tests.cli.commands import invoke
from tests.generation.toys import following
from tests.models import f32, one_node
from tests.networks import generation

TEMPLATE = """{{ bos_token }}{% for m in messages %}
    {% generation %}{{ m.role }}:{{ m.content }}<end>{% endgeneration %}
{% endfor %}{{ "assistant:" if add_generation_prompt }}"""


def byte_tokenizer(*special):
    tokenizer = Tokenizer(
        models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def saved(folder, answer="a€\x1b<end>mor", template=TEMPLATE):
    """A model that says `answer` after a colon."""
    tokenizer = byte_tokenizer("<s>", "<end>", "</s>")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    successors = np.zeros(tokenizer.get_vocab_size(), int)
    tokens = tokenizer.encode(f":{answer}", add_special_tokens=False).ids
    successors[tokens[:-1]] = tokens[1:]
    tokenizer.enable_truncation(3)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "onnx").mkdir()
    onnx.save(following(successors), folder / "onnx/model.onnx")
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """Those that the models are given, as text."""
    seen, tokenizer = [], byte_tokenizer("<s>", "<end>", "</s>")

    def generate(session, prompt, **options):
        seen.append(tokenizer.decode(prompt, skip_special_tokens=False))
        return ep_cuda.generate(session, prompt, **options)

    monkeypatch.setattr("ep_cuda.generation.chat.generate", generate)
    return seen


def test_an_answer_has_whole_characters_and_ends_as_the_template_ends_a_turn(tmp_path, prompts):
    result = invoke("chat", saved(tmp_path), "{{", "why", "}}", "--system", "Be brief", "-p", "cpu")
    assert (result.exit_code, result.stdout) == (0, "a€\n")
    assert prompts == ["<s>system:Be brief<end>user:{{ why }}<end>assistant:"]
    assert invoke("chat", tmp_path / "onnx/model.onnx", "x", "--tokens", 1, "-p", "cpu").stdout == "a\n"


def test_without_a_template_the_text_is_continued(tmp_path, prompts):
    result = invoke("chat", saved(tmp_path, "ab</s>", None), "x:", "-p", "cpu")
    assert (result.stdout, prompts) == ("ab\n", ["<s>x:"]) and "no chat template" in result.stderr


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("b\n", ["<0xE2>", "<0x82>", "<0xAC>", "<s>", "▁a", "b"], "€ ab"),
        ("b\n", ["<0xE2>", "▁a", "b"], "\ufffd ab"),
        ("b\ufffd", ["▁a", "b"], " ab"),
    ],
    ids=["whole", "broken", "in the prompt"],
)
def test_characters_that_a_tokenizer_spells_in_bytes(tmp_path, prompt, answer, expected):
    """As those of Llama 2, Mistral, Phi-3 and Gemma do."""
    words = [*(f"<0x{n:02X}>" for n in range(256)), "▁a", "b", "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    tokens = [tokenizer.encode(prompt).ids[-1], *map(words.index, [*answer, "</s>"])]
    successors = np.zeros(len(words), int)
    successors[tokens[:-1]] = tokens[1:]
    onnx.save(following(successors), tmp_path / "model.onnx")
    result = invoke("chat", tmp_path, prompt, "-p", "cpu")
    assert (result.exit_code, result.stdout) == (0, f"{expected}\n")


def run_with_stdin(monkeypatch, folder, text, is_terminal):
    stdin = io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogateescape")), "utf-8")
    stdin.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdin", stdin)
    with pytest.raises(SystemExit) as ending:
        app(["chat", str(folder), "-p", "cpu"])
    assert ending.value.code == 0


def test_a_pipe_is_one_prompt_whatever_its_bytes(tmp_path, monkeypatch, prompts):
    run_with_stdin(monkeypatch, saved(tmp_path), "one\ntwo\udcff\n", False)
    assert prompts == ["<s>user:one\ntwo\ufffd<end>assistant:"]


def test_a_conversation_survives_ctrl_c_and_a_full_context(tmp_path, monkeypatch, capsys, prompts):
    (saved(tmp_path, "ab<end>") / "config.json").write_text('{"max_position_embeddings": 70}')
    interrupts = [KeyboardInterrupt]

    def show_until_interrupted(piece):
        show(piece)
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr("ep_cuda.generation.chat.show", show_until_interrupted)
    run_with_stdin(monkeypatch, tmp_path, f"1\n\n{'x' * 70}\n2\n/new\n3\n", True)
    assert prompts[2:] == ["<s>user:1<end>assistant:a<end>user:2<end>assistant:", "<s>user:3<end>assistant:"]
    assert "context holds 70" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ raise_exception('No \x1b[2J system role') }}", "No \\x1b[2J system role"),
        ("{% if %}", "Cannot read the model's chat template"),
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, template, complaint):
    result = invoke("chat", saved(tmp_path, template=template), "x", "-p", "cpu")
    assert result.exit_code == 1 and complaint in result.stderr


def test_the_places_of_a_template(tmp_path):
    def prompt():
        tokens = Chat(tmp_path / "tokenizer.json").prompt([{"role": "user", "content": "é<"}])
        return byte_tokenizer("<|im_start|>").decode(tokens, skip_special_tokens=False)

    byte_tokenizer("<|im_start|>").save(str(tmp_path / "tokenizer.json"))
    assert prompt() == "<|im_start|>user\né<<|im_end|>\n<|im_start|>assistant\n"
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert prompt() == "yes"
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content | tojson }}")
    assert prompt() == '"é<"'


def test_a_download_brings_the_tokenizer_along(tmp_path, monkeypatch):
    (hub := tmp_path / "hub").mkdir()
    saved(hub)

    def download(repository, name, **options):
        if not (hub / name).exists():
            raise EntryNotFoundError(name)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((hub / name).read_bytes())
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert invoke("chat", "hf://some/model/onnx/model.onnx", "x", "-p", "cpu").stdout == "a€\n"


def test_what_a_folder_lacks_is_named(tmp_path):
    def complaint():
        result = invoke("chat", tmp_path, "x", "-p", "cpu")
        assert result.exit_code == 1
        return result.stderr

    assert "holds no .onnx file" in complaint()
    onnx.save(one_node("Relu", {"x": f32([1])}), tmp_path / "any.onnx")
    assert "no tokenizer.json" in complaint()
    (tmp_path / "tokenizer.json").write_text("{")
    assert "Cannot read" in complaint()
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    assert "no decoder" in complaint()


@pytest.mark.parametrize(("encoding", "euro"), [("utf-8", "€"), ("ascii", "?")])
def test_the_text_cannot_command_a_terminal(monkeypatch, encoding, euro):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding))
    for piece in "a\x1b", "[2J\x9b1m\r\x07\x08\x7f", "\t€\n":
        show(piece)
    terminal.seek(0)
    assert terminal.read() == f"a[2J1m\t{euro}\n"


def run_on(folder, model, *arguments):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    onnx.save(model, folder / "model.onnx")
    return example.main(["--model", str(folder / "model.onnx"), *arguments])


@pytest.mark.parametrize(
    ("dtype", "is_like_genai"),
    [
        ("float32", False),
        pytest.param("float32", True, marks=pytest.mark.full),
        pytest.param("float16", True, marks=pytest.mark.full),
    ],
)
def test_the_example_continues_as_onnxruntime_does(provider, tmp_path, monkeypatch, dtype, is_like_genai):
    model = decoder(TINY, decoder_weights(TINY), dtype, has_positions=not is_like_genai)
    tokenizer, shown = byte_tokenizer(), []
    (expected,) = generation.onnxruntimes(model.SerializeToString(), [tokenizer.encode("Hi you").ids], 6)
    if is_like_genai:
        for port in model.graph.input[2:]:
            port.type.tensor_type.shape.dim[3].dim_param = "width"
        model.graph.output.sort(key=lambda port: port.name.endswith("value"))
        (tmp_path / "genai_config.json").write_text(
            json.dumps({"model": {"decoder": {"head_size": TINY.width}}})
        )
    monkeypatch.setattr(example, "show", shown.append)
    assert run_on(tmp_path, model, "Hi", "you", "--tokens", "6", "--provider", provider) == 0
    text = "".join(shown)
    assert len(shown) == 6 and text and text == tokenizer.decode(expected).rstrip("\ufffd")


def test_the_example_refuses_a_model_that_is_no_decoder(tmp_path, capsys):
    assert run_on(tmp_path, one_node("Relu", {"x": f32([1])}), "--provider", "cpu") == 1
    assert "no decoder" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--tokens", "0"], ["--model", "missing.onnx"]])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit):
        example.main(arguments)


def test_an_export_is_kept_only_when_it_is_complete(tmp_path, monkeypatch):
    failures = [KeyboardInterrupt, OSError("the disk is full"), ModuleNotFoundError("No torch"), None]

    def write(repository, path):
        path.write_bytes(b"model")
        if failure := failures.pop(0):
            raise failure

    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(export, "_export", write)
    for kind, message in [
        (KeyboardInterrupt, None),
        (ep_cuda.Error, "disk is full"),
        (ep_cuda.Error, '"export" extra'),
    ]:
        with pytest.raises(kind, match=message):
            export.exported("some/model")
        assert not list((tmp_path / "models/some/model").iterdir())
    assert export.exported("some/model") == export.exported("some/model")
    assert [path.name for path in (tmp_path / "models/some/model").iterdir()] == ["model.onnx"]

"""`ep-cuda chat`."""

import contextlib
import io
import sys
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from ep_cuda.cli.common.options import Provider, ProviderOption, SessionOptions, expand_groups, panel
from ep_cuda.cli.common.output import note
from ep_cuda.core.errors import InputError, ModelError

_USUAL_MODELS = "model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx"
_SIDE_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("chat_template.json", "genai_config.json", "generation_config.json", "config.json"),
)
_Messages = list[dict[str, str]]
_option = panel("Generation (the defaults are the model's)")


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    max_new_tokens: Annotated[
        int | None, _option("--tokens", min=1, metavar="N", help="The most tokens of an answer.")
    ] = None
    temperature: Annotated[float | None, _option(min=0, help="0 is greedy.")] = None
    top_k: Annotated[int | None, _option(min=0, help="Draw among this many tokens; 0 for all.")] = None
    top_p: Annotated[float | None, _option(min=0, max=1, help="Draw among this much probability.")] = None
    repetition_penalty: Annotated[float | None, _option(min=0, help="Above 1, repeats get rarer.")] = None
    seed: Annotated[int | None, _option(min=0, help="Makes the draws repeatable.")] = None


@expand_groups
def chat(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_FOLDER",
            help="A folder with a decoder and its tokenizer.json, a model in one, or hf://OWNER/REPOSITORY/FILE.",
        ),
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT]...",
            help="Without one, a terminal holds a conversation and a pipe is the prompt.",
        ),
    ] = None,
    *,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    generation: GenerationOptions,
    provider: ProviderOption = Provider.cuda,
    options: SessionOptions,
) -> None:
    """Talk to a language model, in the format of its chat template."""
    from ep_cuda.cli.common.sessions import open_session, require_device
    from ep_cuda.generation.api import described
    from ep_cuda.generation.chat import Chat, tokenizer_near

    if not prompt and sys.stdin is None:
        raise InputError("stdin is closed. Give the prompt as an argument.")
    if not prompt and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a file may be in another encoding
    require_device(provider, options.device_id)
    model = _model_in(folder)
    if not (tokenizer := tokenizer_near(model)):
        raise ModelError(f"There is no tokenizer.json beside {str(model)!r}, nor in the folder above.")
    talk = Chat(tokenizer)
    if not talk.has_template:
        note("The model has no chat template, so it continues the text.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    with open_session(model, provider, options) as session:
        described(session, None)  # a model that is no decoder is refused before anything is typed

        def answer(messages: _Messages) -> Generator[str, None, None]:
            return talk.answer(session, messages, **asdict(generation))

        if not prompt and sys.stdin.isatty():
            _converse(answer, messages)
            return
        if not (text := " ".join(prompt) if prompt else sys.stdin.read().removesuffix("\n")).strip():
            raise InputError("The prompt is empty. Give one as an argument, or on stdin.")
        _stream(answer([*messages, {"role": "user", "content": text}]), [])


def _model_in(folder: str) -> Path:
    from ep_cuda.cli.common.models import find_model
    from ep_cuda.generation.config import Config

    if not (place := Path(folder).expanduser()).is_dir():
        return find_model(folder, _SIDE_FILES)
    named = Path(Config(place).filename or "").name
    if usual := next(filter(Path.is_file, (place / name for name in (named, *_USUAL_MODELS))), None):
        return usual
    is_below = (place / "onnx").is_dir() and not any(place.glob("*.onnx"))
    return find_model(str(place / "onnx") if is_below else folder)


def _stream(pieces: Generator[str, None, None], shown: list[str]) -> None:
    from ep_cuda.generation.chat import show

    with contextlib.closing(pieces):
        try:
            for piece in pieces:
                shown.append(piece)
                show(piece)
        finally:
            show("\n" if shown else "")


def _converse(answer: Callable[[_Messages], Generator[str, None, None]], messages: _Messages) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # it gives input() line editing, and lines of any length

    note("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.")
    opening = messages
    while True:
        try:
            line = input("> ")
        except EOFError:
            print()
            return
        if line.strip() == "/new":
            messages = opening
        elif line.strip():
            asked, shown = [*messages, {"role": "user", "content": line}], list[str]()
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    _stream(answer(asked), shown)
                messages = [*asked, {"role": "assistant", "content": "".join(shown)}]
            except InputError as error:  # such as a conversation that has outgrown the context
                note(f"{error} /new starts afresh.", "Error", "bold red")

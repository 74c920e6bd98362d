"""Text into and out of `generate`: a model's tokenizer and chat template, and its answers on a terminal."""

import contextlib
import datetime
import json
import re
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ep_cuda.core.errors import Error, InputError, ModelError, printable
from ep_cuda.generation.api import described, generate
from ep_cuda.generation.config import read_json
from ep_cuda.session import InferenceSession

Message = Mapping[str, str]  # its "role" and its "content"
# For a tokenizer that has ChatML's markers, but no template.
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A tag of transformers, which marks text for training and renders it as it is.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# All but tab and newline. A terminal would obey them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def tokenizer_near(model: Path) -> Path | None:
    """Beside the model or, as in repositories on Hugging Face, one folder up."""
    return next(filter(Path.is_file, (at / "tokenizer.json" for at in model.absolute().parents[:2])), None)


class Chat:
    """Without a chat template, the messages are a text that the model continues."""

    def __init__(self, tokenizer: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise Error(f'{error}. Install ep-cuda with its "chat" extra.') from error
        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer))
        except Exception as error:  # it raises nothing more specific
            raise ModelError(printable(f"Cannot read {tokenizer}: {error}")) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = read_json(tokenizer.with_name("tokenizer_config.json"))
        named = read_json(tokenizer.with_name("special_tokens_map.json")) | settings
        self._named_tokens = {
            name: text
            for name, token in named.items()
            if name.endswith("_token")
            and isinstance(text := token.get("content") if isinstance(token, dict) else token, str)
        }
        source = _template_in(tokenizer.parent, settings)
        if source is None and self._tokenizer.token_to_id("<|im_start|>") is not None:
            source = _CHATML
        self._template = None if source is None else _compiled(source)

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        if self._template is None:
            return self._encoded("\n".join(message["content"] for message in messages), is_complete=False)
        return self._encoded(self._rendered(messages, add_generation_prompt=True))

    def answer(
        self, session: InferenceSession, messages: Sequence[Message], **options: Any
    ) -> Generator[str, None, None]:
        """The text of each token. `options` are those of `generate`."""
        prompt, (config, decoder) = self.prompt(messages), described(session, None)
        ends = {token for token in self._stop_tokens(config.stop_tokens) if 0 <= token < decoder.vocabulary}
        with generate(session, prompt, stop_tokens=ends, **options) as steps:
            yield from self._decoded(prompt, (t for (t,) in steps if t is not None and t not in ends))

    def _decoded(self, earlier: list[int], tokens: Iterable[int]) -> Generator[str, None, None]:
        """A token's text depends on those before it, and a character may take several.

        The tokenizer's own DecodeStream raises if a broken character follows a token that is a byte.
        """
        pending, decode = [], self._tokenizer.decode
        for token in tokens:
            pending.append(token)
            before, after = decode(earlier), decode(earlier + pending)
            if after == before or after.endswith("\N{REPLACEMENT CHARACTER}"):
                yield ""
                continue
            yield after[len(before) :] if after.startswith(before) else decode(pending)
            earlier, pending = pending, []

    def _stop_tokens(self, configured: Iterable[int]) -> set[int]:
        """Files often omit the one with which the template ends an answer. Without any, all special ones."""
        added = self._tokenizer.get_added_tokens_decoder()
        special = {number for number, token in added.items() if token.special}
        named = self._tokenizer.token_to_id(self._named_tokens.get("eos_token", ""))
        found = set(configured) if named is None else {*configured, named}
        if self._template is not None:
            turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
            with contextlib.suppress(InputError):
                _, has_answer, after = self._rendered(turns, add_generation_prompt=False).rpartition("answer")
                found |= special.intersection(self._encoded(after.lstrip())[: bool(has_answer)])
        return found or special

    def _encoded(self, text: str, is_complete: bool = True) -> list[int]:
        """A template spells out the special tokens itself. Undecodable bytes arrive as surrogates."""
        valid = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(valid, add_special_tokens=not is_complete).ids)

    def _rendered(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        assert self._template is not None
        try:
            return str(
                self._template.render(
                    self._named_tokens,
                    messages=list(map(dict, messages)),
                    add_generation_prompt=add_generation_prompt,
                    tools=None,
                    documents=None,
                )
            )
        except Exception as error:  # a template may raise anything
            raise InputError(printable(f"The model's chat template failed: {error}")) from error


def _template_in(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig", errors="replace")
    found = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        defaults = (item for item in found if isinstance(item, dict) and item.get("name") == "default")
        found = next(defaults, {}).get("template")
    return found if isinstance(found, str) else None


def _compiled(source: str) -> Any:
    """With what transformers gives a template, in Jinja's sandbox: the template came with a download."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": False} | options)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    try:
        plain = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        return environment.from_string(plain)
    except Exception as error:  # a syntax error, or Python's own on what Jinja made of it
        raise ModelError(printable(f"Cannot read the model's chat template: {error}")) from error


def show(piece: str) -> None:
    """Prints a model's text, without anything that could command a terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    print(_CONTROL_CHARACTERS.sub("", piece).encode(encoding, "replace").decode(encoding), end="", flush=True)

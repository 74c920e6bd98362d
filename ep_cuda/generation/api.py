"""`ep_cuda.generate`."""

import contextlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.core.errors import Error, InputError, drop_locals
from ep_cuda.executor.io.feeds import host_array
from ep_cuda.executor.runtime.overflow import Overflow
from ep_cuda.generation.config import Config, is_whole
from ep_cuda.generation.decoder import Decoder, Padding
from ep_cuda.generation.discovery import find_decoder
from ep_cuda.generation.samplers import Report, Rows
from ep_cuda.generation.steps import reports
from ep_cuda.registry.generators.sampling import Status
from ep_cuda.session import InferenceSession

Step = list[int | None]
_described = weakref.WeakKeyDictionary[object, tuple[Config, Decoder]]()  # by a session's analysis


class Generation:
    """An iterator over steps. Each is a list with a token for each prompt, or None for one that has ended.

    It holds its KV caches until it ends, fails, is closed or is dropped.
    """

    def __init__(self, steps: Generator[Step, None, None], count: int) -> None:
        """Private."""
        self._steps, self._count = steps, count

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        try:
            return next(self._steps)
        except (Error, KeyboardInterrupt) as error:
            drop_locals(error)
            raise

    def tokens(self) -> list[list[int]]:
        """Takes the remaining steps, and returns their tokens for each prompt."""
        steps = list(self)
        return [[token for step in steps if (token := step[row]) is not None] for row in range(self._count)]

    def close(self) -> None:
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def generate(
    session: InferenceSession,
    prompts: Iterable[Any],
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int] | int | None = None,
    chunk_size: int = 2048,
    config: str | os.PathLike[str] | None = None,
) -> Generation:
    """Streams the tokens with which a decoder continues each prompt.

    prompts: lists of token ids, of any lengths and without padding; or one such list.
    max_new_tokens: without it, a row goes on until a stop token or the end of the model's context.
    temperature: 0 is greedy. It is 1 if only top_k or top_p is given.
    top_k, top_p: draw among the k likeliest tokens, and of those among the fewest whose probability is p.
    repetition_penalty: above 1, it lowers the logits of the tokens that the row already has.
    seed: makes the draws repeatable.
    stop_tokens: a row ends after it has yielded one of these.
    chunk_size: the most tokens of the prompts, all rows together, that one run takes.
    config: the folder of genai_config.json or generation_config.json, if it is not the model's. Those files
        give the settings that are None. Without them decoding is greedy, and has no stop token.
    """
    if not isinstance(session, InferenceSession):
        kind = f"{type(session).__module__}.{type(session).__name__}"  # onnxruntime's has the same name
        raise InputError(f"session must be an ep_cuda.InferenceSession, not {kind}.")
    if max_new_tokens is not None and not (is_whole(max_new_tokens) and max_new_tokens >= 0):
        raise InputError(f"max_new_tokens must be a whole number from 0, not {max_new_tokens!r}.")
    if not (is_whole(chunk_size) and chunk_size > 0):
        raise InputError(f"chunk_size must be a whole number from 1, not {chunk_size!r}.")
    if config is not None and not (isinstance(config, str | os.PathLike) and os.path.isdir(config)):
        raise InputError(f"config must be a folder, and {config!r} is none.")
    files, decoder = described(session, config)
    texts = _texts(prompts, decoder)
    if stop_tokens is None:
        stops = [token for token in files.stop_tokens if 0 <= token < decoder.vocabulary]
    else:
        listed = stop_tokens if isinstance(stop_tokens, Iterable) else [stop_tokens]
        stops = _token_ids("stop_tokens", listed, decoder.vocabulary).tolist()
    given = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
    }
    sampling, executor = files.sampling(given, seed, stops), session._executor

    def start(rows: Rows, has_overflowed: bool) -> Generator[Report, None, None]:
        return reports(executor, decoder, sampling, rows, int(chunk_size), has_overflowed)

    limit = sys.maxsize if max_new_tokens is None else int(max_new_tokens)
    return Generation(_steps(start, decoder, texts, limit, executor.device is not None), len(texts))


def described(session: InferenceSession, folder: str | os.PathLike[str] | None) -> tuple[Config, Decoder]:
    """Reading the graph takes milliseconds, so the last result is kept while the files say the same."""
    place = session._folder if folder is None else os.path.abspath(folder)
    files = Config(Path(place) if place else None)
    analysis = session._executor.lock.take(lambda programs, _: programs.subgraph(None, {}).analysis)
    if analysis not in _described or _described[analysis][0] != files:
        _described[analysis] = files, find_decoder(analysis, files)
    return _described[analysis]


def _texts(prompts: Any, decoder: Decoder) -> list[Array]:
    if hasattr(prompts, "shape"):
        prompts = host_array("prompts", prompts).tolist()
    if isinstance(prompts, str | bytes | dict) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be lists of token ids, not {type(prompts).__name__}.")
    listed = list(prompts)
    if not listed or not isinstance(listed[0], Iterable):
        listed = [listed]
    texts = [_token_ids(f"Prompt {n}", prompt, decoder.vocabulary) for n, prompt in enumerate(listed)]
    for number, text in enumerate(texts):
        if not len(text):
            raise InputError(f"Prompt {number} has no tokens. It needs at least one.")
        if decoder.context and len(text) > decoder.context:
            raise InputError(
                f"Prompt {number} has {len(text):,} tokens, but the model's context holds "
                f"{decoder.context:,}. Shorten it."
            )
    return texts


def _token_ids(subject: str, given: Any, vocabulary: int) -> Array:
    is_listable = isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "shape")
    array = host_array(subject, list(given) if is_listable else given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{subject} must be a list of token ids, which are integers, not {given!r:.60}.")
    if (wrong := array[(array < 0) | (array >= vocabulary)] if array.size else array).size:
        raise InputError(
            f"{subject} has the token id {wrong[0]}, but the model's run from 0 to {vocabulary - 1:,}."
        )
    return array.astype(np.int64)


def _steps(
    start: Callable[[Rows, bool], Generator[Report, None, None]],
    decoder: Decoder,
    prompts: Sequence[Array],
    limit: int,
    has_device: bool,
) -> Generator[Step, None, None]:
    """Rows go in one batch if they can. When one reaches the end of the context, or a length at which the
    model changes its rotary tables, the others start afresh from their texts so far. So do all if a step
    overflows float16, since the steps that were queued behind it have spoilt the caches.
    """
    texts, done = {number: prompt.tolist() for number, prompt in enumerate(prompts)}, 0
    context, switch = decoder.context or sys.maxsize, decoder.switch or 0
    can_pad = has_device and decoder.padding is not Padding.NONE
    has_overflowed = False
    while done < limit and (texts := {n: text for n, text in texts.items() if len(text) <= context}):
        groups: dict[object, list[int]] = {}
        for number, text in texts.items():
            groups.setdefault(len(text) > switch if can_pad else len(text), []).append(number)
        ends = (min(switch, context) if len(text) <= switch else context for text in texts.values())
        count = min(limit - done, *(end + 1 - len(t) for end, t in zip(ends, texts.values(), strict=True)))
        end = done + count
        with contextlib.suppress(Overflow), contextlib.ExitStack() as stack:
            batches = [
                stack.enter_context(
                    contextlib.closing(
                        start(
                            Rows([np.array(texts[n]) for n in numbers], numbers, done, count), has_overflowed
                        )
                    )
                )
                for numbers in groups.values()
            ]
            for found in itertools.zip_longest(*batches, fillvalue=((), ())):
                step: Step = [None] * len(prompts)
                for numbers, (tokens, statuses) in zip(groups.values(), found, strict=True):
                    for number, token, status in zip(numbers, tokens, statuses, strict=False):
                        if not status:
                            step[number] = token
                            texts[number].append(token)
                        elif status == Status.NOT_A_NUMBER:
                            raise InputError(
                                f"The logits of prompt {number} hold NaN at length {len(texts[number])}. "
                                "A model in float16 may need bfloat16 or float32."
                            )
                        elif token >= 0:
                            step[number] = token
                            del texts[number]
                done += 1
                yield step
            done = end
        has_overflowed = done < end

"""onnxruntime's Tokenizer, which scikit-learn's vectorisers of text are converted to. It runs on the CPU."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ep_cuda.core.dtypes import STRING, Array
from ep_cuda.core.errors import printable
from ep_cuda.registry.base.call import Call, RuleError
from ep_cuda.registry.base.declaration import Declaration

_START, _END = "\x02", "\x03"
_CHARACTERS = [""]  # the separators that make each character a token


def compiled(pattern: str) -> Any:
    """In RE2's syntax. Of the matches at one place, the longest counts."""
    import re2  # few models need it

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise RuleError(printable(f"{pattern!r} is no regular expression of RE2: {reason}")) from None


def tokenizer_has_patterns(attributes: Mapping[str, Any]) -> bool:
    """Otherwise each character is a token."""
    return (list(attributes["separators"]), attributes.get("tokenexp", ".")) != (_CHARACTERS, ".")


def _between(separator: Any, text: str) -> Iterator[str]:
    start = 0
    for match in separator.finditer(text):
        if match.end() > match.start():
            yield text[start : match.start()]
            start = match.end()
    yield text[start:]


def _tokenize(call: Call) -> list[Array]:
    x, attributes = call.symbolic_data(0), call.attributes
    separators, expression = list(attributes["separators"]), attributes.get("tokenexp", ".")
    shortest = attributes["mincharnum"]
    call.require(x.ndim in (1, 2), f"the input has shape {list(x.shape)}, but must have 1 or 2 axes")
    call.require(shortest > 0, f"mincharnum {shortest} is not positive")
    if not x.size:
        return [np.empty((*x.shape[:-1], 0), STRING)]
    texts = x.ravel().tolist()
    if not tokenizer_has_patterns(attributes):
        call.require(shortest == 1, f"single characters cannot meet a mincharnum of {shortest}")
        rows = list(map(list, texts))
    elif separators != _CHARACTERS:
        rows = [[text] for text in texts]
        for separator in map(compiled, separators):
            parts = ((part for text in row for part in _between(separator, text)) for row in rows)
            rows = [[part for part in row if len(part) >= shortest] for row in parts]
    else:
        token = compiled(expression)
        rows = [_matches(token, shortest, text) for text in texts]
    if attributes["mark"] and any(rows):
        rows = [[_START, *row, _END] for row in rows]
    y = np.empty((len(rows), max(map(len, rows))), STRING)
    y.fill(attributes["pad_value"])
    for padded, row in zip(y, rows, strict=True):
        padded[: len(row)] = row
    return [y.reshape(*x.shape, y.shape[1])]


def _matches(expression: Any, shortest: int, text: str) -> list[str]:
    tokens, start = [], 0
    while True:
        for match in expression.finditer(text, start):
            token, start = match.group(), match.start() + 1
            if len(token) >= shortest:
                tokens.append(token)
            elif len(token) > 1:  # a longer one may start within it
                break
        else:
            return tokens


DECLARATIONS = [
    Declaration(
        name="Tokenizer",
        inputs="x",
        types={"T": frozenset({STRING})},
        attributes={
            "mark": int,
            "mincharnum": int,
            "pad_value": str,
            "separators": _CHARACTERS,
            "tokenexp": str,
        },
        required=("mark", "mincharnum", "pad_value"),
        compute=_tokenize,
    )
]

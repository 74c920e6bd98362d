"""Finds a decoder's inputs, caches and limits in its graph."""

import re
from collections.abc import Iterator, Mapping
from typing import cast

import onnx_ir as ir

from ep_cuda.core.dtypes import FLOATS, INDICES, DType
from ep_cuda.core.errors import ModelError
from ep_cuda.executor.analysis.analysis import Analysis
from ep_cuda.generation.config import Config
from ep_cuda.generation.decoder import (
    COUNTERS,
    LAST_POSITIONS,
    MASK,
    POSITIONS,
    ROLES,
    TOKENS,
    TOTAL,
    Cache,
    Decoder,
    Input,
    Padding,
)
from ep_cuda.graph.ir.facts import Origin
from ep_cuda.graph.ir.model import Node, Port, with_bodies

_GQA = "GroupQueryAttention"
_GQA_PASTS, _GQA_LAST_POSITIONS, _GQA_TOTAL = slice(3, 5), 5, 6
# By domain and op, the input that has a row for each position.
_ROTARY_TABLES = {
    ("com.microsoft", _GQA): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}


def find_decoder(analysis: Analysis, config: Config) -> Decoder:
    return _Graph(analysis, config).decoder()


class _Graph:
    def __init__(self, analysis: Analysis, config: Config) -> None:
        self._analysis, self._facts, self._config = analysis, analysis.facts, config
        self._nodes = list(with_bodies(analysis.model.nodes))
        self._attentions = [node for node in self._nodes if node.op_type == _GQA]
        if any(node.op_type == "PagedAttention" for node in self._nodes):
            raise _no_decoder(
                "its KV cache is paged, for a serving engine. Build it without use_paged_attention"
            )
        self._inputs = self._find_inputs()
        self._appended = self._find_appends()
        others = [port for port in analysis.ports if port not in self._inputs.values()]
        presents = self._find_presents(others)
        self._caches = {port.name: self._cache(port, presents[port.name]) for port in others}
        self._logits, self._vocabulary = self._find_logits(set(presents.values()))
        self._sources = self._trace_inputs()

    def decoder(self) -> Decoder:
        return Decoder(
            {role: Input(p.name, cast(DType, p.type.dtype), p.shape) for role, p in self._inputs.items()},
            self._caches,
            self._logits,
            self._vocabulary,
            self._find_padding(),
            min(filter(None, (self._config.context, *self._table_lengths())), default=None),
            next(self._switches(), None),
        )

    def _find_inputs(self) -> dict[str, Port]:
        by_name = {port.name: port for port in self._analysis.ports}
        by_value = {port.value: port for port in self._analysis.ports}
        found = {role: by_name.get(self._config.name_of(role)) for role in ROLES}
        for node in self._attentions[:1]:
            for role, index in (LAST_POSITIONS, _GQA_LAST_POSITIONS), (TOTAL, _GQA_TOTAL):
                found[role] = found[role] or by_value.get(node.inputs[index])  # type: ignore[arg-type]
        if not found[TOKENS]:
            raise _no_decoder(f"it has no input {TOKENS!r}, only {list(by_name)[:8]}")
        for role, port in found.items():
            if port and role in (TOKENS, *COUNTERS) and port.type.dtype not in INDICES:
                raise _no_decoder(f"its input {port.name!r} is a {port.type}, not of int32 or int64")
        return {role: port for role, port in found.items() if port}

    def _find_appends(self) -> dict[str, str]:
        """By input, the output that is it with more rows. The analysis knows them only for a device."""
        analysis = self._analysis
        pairs = [(node.inputs[0], node.outputs[0]) for node in self._nodes if node.op_type == "Concat"]
        pairs += [(analysis.ports[append.port].value, append.output) for append in analysis.kv_caches.appends]
        inputs: dict[ir.Value | None, str] = {port.value: port.name for port in analysis.ports}
        outputs = {port.value: name for name, port in analysis.model.outputs.items()}
        return {inputs[past]: outputs[more] for past, more in pairs if past in inputs and more in outputs}

    def _find_presents(self, pasts: list[Port]) -> dict[str, str]:
        """By the usual names, by what the graph appends to, or else in the model's order."""
        outputs = self._analysis.model.outputs
        found = {}
        for past in pasts:
            usual = (
                re.sub(r"^past(_key_values?)?", "present", past.name),
                past.name.replace("past", "present"),
            )
            if name := next((name for name in usual if name in outputs), self._appended.get(past.name)):
                found[past.name] = name
        left = [past for past in pasts if past.name not in found]
        logits = self._config.name_of("logits", "outputs")
        spare = [name for name in outputs if name not in found.values()]
        spare = [name for name in spare if name != logits] if logits in spare else spare[1:]
        if len(left) == len(spare) and all(past.type.dtype in FLOATS for past in left):
            found |= {past.name: name for past, name in zip(left, spare, strict=True)}
        if not found:
            raise _no_decoder("it takes no KV cache. If it is a language model, export it with its past")
        for past in pasts:
            if past.name not in found:
                raise _no_decoder(
                    f"its input {past.name!r} is none of {', '.join(ROLES)}, nor a cache that it returns. "
                    "An encoder-decoder, for one, needs a loop around `run`"
                )
        return found

    def _cache(self, past: Port, present: str) -> Cache:
        inferred = self._facts[self._analysis.model.outputs[present].value].shape
        if not past.type.is_tensor or past.type.dtype is None or len(past.shape or ()) < 2:
            raise _no_decoder(f"its input {past.name!r} is no tensor of a declared shape, as a cache is")
        shape = [0, *(size if isinstance(size, int) else 0 for size in (past.shape or ())[1:])]
        open_axes = [axis for axis in range(1, len(shape)) if not shape[axis]]
        axis = open_axes[0] if open_axes else None
        for other in open_axes[1:]:
            size = inferred[other] if inferred and len(inferred) == len(shape) else None
            if not isinstance(size, int) and not (
                other == len(shape) - 1 and (size := self._config.head_size)
            ):
                raise ModelError(
                    f"The cache {past.name!r} has shape {list(past.shape or ())}, and neither the graph nor "
                    f"a genai_config.json beside it gives the size of axis {other}. Declare it in the model."
                )
            shape[other] = size
        window = 0
        for node in self._attentions:
            if past.value in node.inputs[_GQA_PASTS] and node.attributes.get("sliding_window_cache"):
                window = node.attributes["local_window_size"]
        grows = past.name in self._analysis.kv_caches.left_out or past.name in self._appended
        grows |= any(past.value in node.inputs[_GQA_PASTS] for node in self._attentions)
        return Cache(
            present, past.type.dtype, tuple(shape), axis, window, grows and bool(axis) and not window
        )

    def _find_logits(self, presents: set[str]) -> tuple[str, int]:
        outputs = self._analysis.model.outputs
        names = self._config.name_of("logits", "outputs"), *outputs
        port = next((outputs[name] for name in names if name in outputs and name not in presents), None)
        if port is None or self._facts[port.value].dtype not in FLOATS:
            raise _no_decoder("it returns no logits")
        widths = [shape[-1] for shape in (self._facts[port.value].shape, port.shape) if shape]
        width = next((n for n in widths if isinstance(n, int)), self._config.vocabulary)
        if not width:
            raise _no_decoder(f"its output {port.name!r} has no fixed width, as logits have")
        if self._config.vocabulary and port.name != names[0] and width != self._config.vocabulary:
            raise _no_decoder(f"its output {port.name!r} is not as wide as the vocabulary, as logits are")
        return port.name, width

    def _trace_inputs(self) -> dict[ir.Value | None, frozenset[str]]:
        """For each value, the roles of the inputs on whose elements it depends."""
        sources: dict[ir.Value | None, frozenset[str]] = {
            p.value: frozenset([r]) for r, p in self._inputs.items()
        }
        for node in self._nodes:
            if node.op_type not in ("Shape", "Size"):
                found = frozenset[str]().union(*[sources.get(value, ()) for value in node.reads])
                sources |= dict.fromkeys(node.outputs, found)
        return sources

    def _find_padding(self) -> Padding:
        if self._attentions and all(
            self._sources.get(n.inputs[_GQA_LAST_POSITIONS]) for n in self._attentions
        ):
            return Padding.RIGHT
        used = self._sources.get(self._analysis.model.outputs[self._logits].value, frozenset())
        counts = (node for node in self._nodes if node.op_type == "CumSum")
        has_positions = POSITIONS in used or any(
            self._sources.get(node.inputs[0]) == frozenset([MASK]) for node in counts
        )
        return Padding.LEFT if MASK in used and has_positions else Padding.NONE

    def _table_lengths(self) -> Iterator[int]:
        """The rows of the constants that positions index, and of the KV caches whose length is fixed."""
        for node in self._nodes:
            index = _ROTARY_TABLES.get((node.domain, node.op_type))
            if node.op_type == "Gather" and self._sources.get(node.inputs[1]) == frozenset([POSITIONS]):
                index = None if node.attributes["axis"] else 0
            table = node.inputs[index] if index is not None and index < len(node.inputs) else None
            if table and (fact := self._facts[table]).data is not None and fact.data.ndim == 2:
                yield len(fact.data)
        for node in self._attentions:
            cache = self._caches.get(past.name or "") if (past := node.inputs[_GQA_PASTS.start]) else None
            if cache and cache.axis is None and not cache.window:
                yield cache.shape[2]

    def _switches(self) -> Iterator[int]:
        """The lengths beyond which an If chooses other constants."""
        producers: Mapping[ir.Value | None, Node] = {v: n for n in self._nodes for v in n.outputs}
        for node in self._analysis.model.nodes:
            if node.op_type != "If" or any(self._facts[v].origin is Origin.DATA for v in node.captured):
                continue
            test = producers.get(node.inputs[0])
            if test and test.op_type in ("Greater", "GreaterOrEqual"):
                limit = self._facts[test.reads[1]].data
                if limit is not None and limit.dtype in INDICES and limit.size == 1:
                    yield limit.item() - (test.op_type == "GreaterOrEqual")


def _no_decoder(reason: str) -> ModelError:
    return ModelError(f"This model is no decoder that generate can drive: {reason}.")

"""One call's feeds, made ready for a program: converted, described for its key, and given to it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ep_cuda.core.errors import InputError
from ep_cuda.core.runtime_sizes import NeedsFixedLength
from ep_cuda.core.sizes import evaluate, symbols_in
from ep_cuda.core.tensor import Tensor, Value, dense_strides
from ep_cuda.device.arrays import ArrayLayout, DeviceArray
from ep_cuda.executor.analysis.constant_folding import evaluated
from ep_cuda.executor.analysis.declared_shapes import DeclaredShapes
from ep_cuda.executor.io.feeds import bind_sizes, describe, program_value
from ep_cuda.executor.io.kv_cache_growth import KVGrowth, RuntimeLength
from ep_cuda.executor.program.resume import ResumePoint
from ep_cuda.executor.program.run import Run
from ep_cuda.executor.program.subgraph import Subgraph


class Request:
    __slots__ = ("_donated", "_on_device", "_relaxed", "_values", "growth", "key", "run", "subgraph")

    def __init__(
        self,
        subgraph: Subgraph,
        values: list[Any],
        donated: frozenset[str] = frozenset(),
        on_device: frozenset[ir.Value] = frozenset(),
        growth: KVGrowth | None = None,
        relaxed: DeclaredShapes | None = None,
    ) -> None:
        """`values` has one entry for each port. With `growth`, the key leaves out the runtime lengths.

        `relaxed` are the declarations that the subgraph does without.
        """
        self.subgraph, self._values, self._donated, self._on_device = subgraph, values, donated, on_device
        self.growth, self.run, self._relaxed = growth, Run(), relaxed
        met = self.run.values
        described = [
            describe(v, keyed, met) for v, keyed in zip(values, subgraph.analysis.keyed_inputs, strict=True)
        ]
        for runtime in (growth.cache, growth.encoder) if growth else ():
            first, likeness = 0, None
            for port, axes in runtime.axes.items():
                # Most KV caches are alike. Referring to the first keeps the key quick to hash and to compare.
                if (described[port], axes) == likeness:
                    described[port] = first
                    continue
                first, likeness = port, (described[port], axes)
                kind, shape, *elements = described[port]
                if type(kind) is ArrayLayout and kind.room is None:  # the rest follows from the shape
                    kind = kind.dtype, kind.offset, kind.strides == dense_strides(shape) or kind.strides
                described[port] = kind, runtime.describe(port, values[port]), *elements * (None not in axes)
        self.key: Hashable = subgraph, donated, on_device, growth and growth.copied, *described

    def with_feeds(self, values: list[Any], length: int = 0) -> "Request":
        """For other arrays that the same key describes, with any KV caches of `length`."""
        other = Request.__new__(Request)
        if growth := self.growth:
            cache = RuntimeLength(growth.cache.follows, length, growth.cache.lengths, growth.cache.axes)
            growth = KVGrowth(growth.appends, growth.rows, growth.copied, cache, growth.encoder, False)
        other.growth = growth
        other.subgraph, other.key, other._relaxed = self.subgraph, self.key, self._relaxed
        other._donated, other._on_device = self._donated, self._on_device
        other._values, other.run = values, Run(values.copy())
        return other

    @property
    def keyed_names(self) -> list[str]:
        """The inputs whose elements are in the key."""
        analysis = self.subgraph.analysis
        return [port.name for port in itertools.compress(analysis.ports, analysis.keyed_inputs)]

    def add_likely_cause(self, error: BaseException) -> None:
        """Sizes of one name may differ, but if a node then complains, they were probably meant to agree."""
        if isinstance(error, InputError) and self._relaxed:
            disagreement = self._relaxed.disagreement(self._values)
            error.args = (f"{error} {disagreement}",) if disagreement else error.args

    def start(self, ranges: Sequence[range] = ()) -> tuple[ResumePoint, Mapping[ir.Value, Value]]:
        """The start of a program, and its inputs. `ranges` are of the caches' length and the encoder's."""
        analysis, counter, growth = self.subgraph.analysis, itertools.count(), self.growth
        sizes, inputs, shapes = bind_sizes(analysis, self._values), {}, {}
        varies = any(len(lengths) > 1 for lengths in ranges)
        for runtime, lengths in zip((growth.cache, growth.encoder) if growth else (), ranges, strict=False):
            gains = runtime.gains(lengths)
            for number, axes in runtime.axes.items() if len(lengths) > 1 else ():
                value, declared = (
                    self._values[number],
                    analysis.facts[analysis.ports[number].value].shape or (),
                )
                if None in axes:
                    sizes[analysis.fed_lengths[number]] = value.item() + gains
                    continue
                shapes[number] = shape = tuple(
                    n + gains if a in axes else n for a, n in enumerate(value.shape)
                )
                sizes |= {
                    s: shape[a] for a, size in enumerate(declared) if a in axes for s in symbols_in(size)
                }
        for number, (port, value) in enumerate(zip(analysis.ports, self._values, strict=True)):
            keyed, donated = analysis.keyed_inputs[number], port.name in self._donated
            inputs[port.value] = program_value(
                port.name, value, port.type, keyed, True, counter, donated, shapes.get(number)
            )
            if number in analysis.fed_lengths:
                inputs[port.value] = evaluated(port.name, analysis.facts[port.value], sizes)
        # Axes that share a name must grow together, since later runs do not compare them again.
        for value, found in inputs.items() if varies else ():
            expected = tuple([evaluate(size, sizes) for size in analysis.facts[value].shape or ()])
            if expected and isinstance(found, Tensor) and found.shape != expected:
                raise NeedsFixedLength

        extended: dict[ir.Value, tuple[Tensor, tuple[int, int] | None]] = {}
        on_device = set(self._on_device)
        for append, rows in zip(growth.appends, growth.rows, strict=True) if growth else ():
            past, array = inputs[analysis.ports[append.port].value], self._values[append.port]
            assert isinstance(past, Tensor) and isinstance(array, DeviceArray)
            if varies and append.overwrites and evaluate(append.rows, sizes) != rows:
                raise NeedsFixedLength
            longer = [size + rows * (axis == append.axis) for axis, size in enumerate(past.shape)]
            extended |= dict.fromkeys(append.extended, (past.view(longer, past.strides), array._layout.room))
        # Even a KV cache that cannot grow where it lies stays on the device, and it can from then on.
        for append in analysis.kv_caches.appends:
            is_donated = analysis.ports[append.port].name in self._donated
            if is_donated and type(self._values[append.port]) is DeviceArray:
                on_device.add(append.output)
        return ResumePoint(
            self.subgraph, sizes, frozenset(on_device), extended, ranges[0] if varies else None
        ), inputs

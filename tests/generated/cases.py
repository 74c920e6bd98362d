"""A generated graph with the calls to make on it, from hypothesis or from a seed."""

import random
from dataclasses import dataclass, replace

import numpy as np
import onnx
from hypothesis import strategies
from onnx import helper

from tests.generated.behind_counts import behind_counts
from tests.generated.builder import Builder, Plan
from tests.generated.moves.arithmetic import FORMULAS, REGIONS, ROWS, TYPES, cast
from tests.generated.moves.caches import CACHES
from tests.generated.moves.control import PAUSES, SEQUENCES, SUBGRAPHS, cut_by_data, visit_the_host
from tests.generated.moves.images import CHAINS
from tests.generated.moves.layers import GEMMS, IMAGES, TOKENS
from tests.generated.moves.layout import COPIES, VIEWS
from tests.generated.moves.quantised import QUANTISED
from tests.generated.moves.sizes import UNNAMED_SIZES
from tests.generated.moves.windows import WINDOWS
from tests.generated.values import BOOL, F16, F32, I32, I64, Size, fixed, product
from tests.unit_strides import STRIDES

OPSET = 21


@dataclass(frozen=True)
class Vocabulary:
    """What graphs are made of. Each graph leaves out most families, so that the rest meet often."""

    families: tuple = (COPIES, TYPES, ROWS, GEMMS, IMAGES, SUBGRAPHS, SEQUENCES, PAUSES, CACHES, TOKENS)
    dtypes: tuple = (F32,) * 13 + (F16, I32, I64)
    formulas: tuple = tuple(FORMULAS)
    joins: tuple = (0,) * 30 + (1, 1, 20)
    on_device: int = 25  # the percentage of graphs whose arrays are on the device
    always: tuple = ()  # moves that no graph leaves out
    is_behind_counts: bool = False


EVERYTHING = Vocabulary()
# Every way to share memory, with few kernels to compile.
PLAIN = Vocabulary(
    (COPIES, SUBGRAPHS, SEQUENCES, [cast, cut_by_data, visit_the_host]), (F32,), FORMULAS[:1], (0,)
)
# Three times, so that few graphs leave the family out.
DECODERS = replace(PLAIN, families=(COPIES, CACHES, CACHES, CACHES), on_device=100)
# Nothing depends on data, so plans are made without running anything.
STRAIGHT = Vocabulary((COPIES, TYPES, ROWS, GEMMS, IMAGES), (F32,), joins=(0, 1, 20), on_device=40)
QDQ = Vocabulary((COPIES, ROWS), (F32, F32, F32, F16), FORMULAS[:3], (0, 1), always=tuple(QUANTISED * 6))
CHANNELS_LAST = Vocabulary((COPIES,), (F32,) * 7 + (F16,), FORMULAS[:1], (0,), always=tuple(CHAINS * 16))
SIZES = replace(PLAIN, families=(COPIES, SUBGRAPHS, CACHES), always=tuple(UNNAMED_SIZES * 3))
WINDOWED = Vocabulary((COPIES,), (F32,) * 9 + (F16,), FORMULAS[:1], (0,), always=tuple(WINDOWS * 8))
COUNTS = Vocabulary(
    (COPIES, TYPES, ROWS, ROWS, GEMMS, IMAGES, SUBGRAPHS, PAUSES, TOKENS), is_behind_counts=True
)
VOCABULARIES = {
    "everything": EVERYTHING,
    "qdq": QDQ,
    "windows": WINDOWED,
    "channels-last": CHANNELS_LAST,
    "sizes": SIZES,
    "counts": COUNTS,
}  # for the long run


@dataclass(frozen=True)
class Call:
    feeds: dict
    outputs: list | None = None
    device_feeds: tuple = ()
    donate: tuple = ()
    on_device: tuple = ()


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    calls: list  # the fourth repeats the first, after other data and other sizes
    tolerances: dict  # by output
    moves: frozenset
    fused_twin: bool  # whether inplace=False is tried with fusion or without
    as_if_large: (
        bool  # whether loops are cut, waits shared and buffers packed as they are in very long programs
    )
    unit_strides: tuple  # if any, what the axes of length 1 of each node's inputs get in turn
    as_if_in_loop: bool = False  # whether caches that are not donated share programs from the first call
    as_if_counts_vary: bool = False  # whether counts get ranges from the first call

    def __repr__(self):
        calls = [replace(c, feeds={n: np.shape(x) for n, x in c.feeds.items()}) for c in self.calls]
        return "\n".join([onnx.printer.to_text(self.model), *map(repr, calls)])


def cases(vocabulary=EVERYTHING):
    return strategies.randoms(use_true_random=False).map(lambda choices: make_case(choices, vocabulary))


def case_of(seed, vocabulary=EVERYTHING):
    return make_case(random.Random(seed), vocabulary)


def make_case(choices, vocabulary):
    b = Builder(plan := Plan(choices, [*VIEWS, *REGIONS, *vocabulary.always]))
    for family in vocabulary.families:
        plan.moves += family * 2 if b.chance(15 if family in (IMAGES, TOKENS) else 35) else []
    plan.dtype, plan.joins = b.choose(*vocabulary.dtypes), b.choose(*vocabulary.joins)
    # Other dtypes keep to the first formula, since each pairing is a kernel of its own.
    formulas = vocabulary.formulas if plan.dtype == F32 else vocabulary.formulas[:1]
    plan.formulas = list(formulas) if plan.joins > 1 else [b.choose(*formulas)]
    plan.sizes = [_count(b) if vocabulary.is_behind_counts else _size(b) for _ in range(3)]
    for _ in range(b.choose(1, 2)):
        shape = [b.size() for _ in range(b.choose(2, 2, 3, 1))]
        b.feed(plan.dtype, shape if product(shape).most < 2000 else shape[:2])
    b.grow(2 + b.below(9))

    returned = [v for v in b.values if (v.name not in plan.read and v not in plan.inputs) or b.chance(8)]
    returned = list(dict.fromkeys([*returned, *plan.caches.values()])) or b.values[-1:]
    inputs = [value.declared([_declared(b, size) for size in value.shape]) for value in plan.inputs]
    outputs = [value.declared([None] * value.rank) for value in returned]
    graph = helper.make_graph(b.nodes, "generated", inputs, outputs, plan.weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])

    generator = np.random.default_rng(b.below(2**16))
    feeds = [{x.name: _data(generator, x, fill, n) for x, fill in plan.inputs.items()} for n in (0, 0, 1)]
    first = _manner(b, feeds[0], returned, vocabulary.on_device * (3 if plan.caches else 1))
    calls = [replace(first, feeds=each) for each in (*feeds, feeds[0])]
    if b.chance(20):
        calls.append(
            replace(_manner(b, feeds[1], returned, vocabulary.on_device), outputs=_some(b, returned))
        )
    tolerances = {value.name: value.tolerance for value in returned}
    fused_twin, as_if_large = b.chance(70), b.chance(20)
    unit_strides = tuple(b.shuffled(STRIDES)) if b.chance(30) else ()
    if in_loop := bool(plan.caches) and b.chance(40):
        kept = [value.name for value in plan.caches if b.chance(80)]
        on_host = [name for name in kept if b.chance(30)]
        calls = [
            replace(
                call, donate=_without(call.donate, kept), device_feeds=_without(call.device_feeds, on_host)
            )
            for call in calls
        ]
    case = Case(
        model, calls, tolerances, frozenset(plan.made), fused_twin, as_if_large, unit_strides, in_loop
    )
    return behind_counts(case) if vocabulary.is_behind_counts else case


def _without(names, others):
    return tuple(name for name in names if name not in others)


def _size(b):
    if b.chance(45):
        return Size((b.choose(3, 2, 4, 5, 8, 1, 4, 3, 2, 0), b.choose(2, 3, 4, 1, 0, 7, 9, 16)))
    return fixed(b.choose(4, 2, 3, 8, 4, 2, 3, 8, 1, 5, 6, 16, 33) if not b.chance(2) else 0)


def _count(b):
    """Mostly two that share a range."""
    return Size((b.choose(2, 3, 5, 8, 12), b.choose(4, 7, 9, 16, 2))) if b.chance(40) else _size(b)


def _declared(b, size):
    """Sizes that are equal in every run share a name, unless they have none."""
    if size.fixed is not None and not b.chance(5):
        return size.fixed
    return None if b.chance(15) else "n" + "_".join(map(str, size.each))


def _data(generator, value, fill, shaping):
    if value.length:
        return [
            _data(generator, replace(value, length=None), fill, shaping)
            for _ in range(value.length.each[shaping])
        ]
    shape = [size.each[shaping] for size in value.shape]
    lowest = 0 if value.dtype == BOOL else -value.bound
    numbers = fill(generator, shape) if fill else generator.integers(lowest, value.bound + 1, shape)
    return np.array(numbers, value.dtype)


def _some(b, values):
    return [value.name for value in b.shuffled(values)[: 1 + b.below(len(values))]]


def _manner(b, feeds, returned, percent_on_device):
    outputs = _some(b, returned) if b.chance(10) else None
    if not b.chance(percent_on_device):
        return Call(feeds, outputs, donate=tuple(name for name in feeds if b.chance(5)))
    caches = [value.name for value in b.plan.caches]
    device_feeds = tuple(name for name in feeds if name in caches or b.chance(70))
    donate = tuple(name for name in device_feeds if name in caches or b.chance(50))
    return Call(feeds, outputs, device_feeds, donate, tuple(v.name for v in returned if b.chance(50)))

"""Grows a valid graph from a stream of random choices. Inputs and weights are made as moves ask for them."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper, numpy_helper

from tests.generated.values import (
    BOOL,
    I64,
    INEXACT_LIMIT,
    LIMITS,
    ONE,
    Size,
    Value,
    broadcast,
    fixed,
    product,
)

FEED_BOUND, WEIGHT_BOUND = 20, 3
END = 2**63 - 1
_MOST_ELEMENTS, _MOST_AXES = 4096, 5


class Unfit(Exception):
    """The move does not suit the values that it picked. What it has added so far is still valid."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass
class Plan:
    """What a graph and its subgraphs share."""

    # Only randrange is used, and 0 is always the simplest choice, so that hypothesis can shrink.
    random: object
    moves: list
    dtype: np.dtype = None
    formulas: list = field(default_factory=list)
    sizes: list = field(default_factory=list)
    # How many more elementwise nodes may join a neighbour's kernel. Each new combination costs a compile.
    joins: int = 0
    inputs: dict = field(default_factory=dict)  # Value: a function of a NumPy generator and a shape, or None
    weights: list = field(default_factory=list)
    caches: dict = field(default_factory=dict)  # inputs that are returned with more rows, and those outputs
    read: set = field(default_factory=set)
    made: set = field(default_factory=set)  # the names of the moves that succeeded
    serials: object = field(default_factory=itertools.count)


class Builder:
    def __init__(self, plan, outer=None):
        self.plan, self.depth = plan, outer.depth + 1 if outer else 0
        self.nodes, self.values = [], list(outer.values) if outer else []

    def below(self, count):
        return self.plan.random.randrange(count) if count > 1 else 0

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def choose(self, *options):
        require(options)
        return options[self.below(len(options))]

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.below(len(left))) for _ in range(len(left))]

    def name(self, prefix="v"):
        return f"{prefix}{next(self.plan.serials)}"

    def size(self):
        return self.choose(*self.plan.sizes)

    def unknown(self, most):
        return Size(most.each, self.name("size"))

    def grow(self, count):
        """Make `count` moves, unless too many are unfit."""
        for _ in range(4 * count):
            move = self.choose(*self.plan.moves)
            try:
                move(self)
            except Unfit:
                continue
            self.plan.made.add(move.__name__)
            if not (count := count - 1):
                return

    def feed(self, dtype, shape, bound=FEED_BOUND, fill=None, length=None):
        require(not any(size.tag for size in shape) and product(shape).most <= _MOST_ELEMENTS)
        value = Value(self.name("x"), dtype, tuple(shape), min(bound, LIMITS[dtype]), length=length)
        self.plan.inputs[value] = fill
        if fill is None:
            self.values.append(value)
        return value

    def literal(self, numbers, dtype=I64):
        array = np.array(numbers, dtype)
        value = Value(
            self.name("k"),
            dtype,
            tuple(map(fixed, array.shape)),
            float(np.abs(array.astype(float)).max(initial=1)),
        )
        if self.chance(15):
            self.nodes.append(
                helper.make_node("Constant", [], [value.name], value=numpy_helper.from_array(array))
            )
        else:
            self.plan.weights.append(numpy_helper.from_array(array, value.name))
        return value

    def weight(self, dtype, shape):
        lengths = [size.fixed for size in shape]
        require(None not in lengths and product(shape).most <= _MOST_ELEMENTS)
        if self.chance(8) and len(shape) > 1:  # for constant folding
            return self.moved("Transpose", self.weight(dtype, shape[::-1]), shape=shape)
        numbers = np.random.default_rng(self.below(1000)).integers(-WEIGHT_BOUND, WEIGHT_BOUND + 1, lengths)
        return self.literal(numbers > 0 if dtype == BOOL else numbers, dtype)

    def pick(self, fits=lambda value: True, *, sequence=False):
        """Mostly a recent value, so that chains form, but often an old one, so that buffers are shared."""
        found = [value for value in self.values if bool(value.length) == sequence and fits(value)]
        return self.choose(*(found if self.chance(45) else found[-2:])[::-1])

    def number(self, fits=lambda value: True):
        return self.pick(lambda value: value.dtype == self.plan.dtype and fits(value))

    def like(self, model, shape=None):
        """A tensor of this dtype and shape: often the same one, or else a new feed or weight."""
        shape = model.shape if shape is None else tuple(shape)
        try:
            require(not self.chance(20) or any(size.tag for size in shape))
            return self.pick(lambda value: (value.dtype, value.shape) == (model.dtype, shape))
        except Unfit:
            is_weight = all(size.fixed is not None for size in shape) and self.chance(40)
            return (self.weight if is_weight else self.feed)(model.dtype, shape)

    def partner(self, x):
        """A tensor that broadcasts with x."""
        kind = self.below(10)
        if kind < 4:
            return self.like(x)
        if kind < 7:
            return self.pick(lambda v: v.dtype == x.dtype and broadcast(v.shape, x.shape) is not None)
        # A size may also be 1 in one run and whole in the next.
        sizes = [self.choose(s, ONE, ONE if s.tag else Size((s.each[0], 1))) for s in x.shape]
        return self.like(x, sizes[self.below(x.rank + 1) :])

    def apart(self, x):
        """x, behind a view that keeps its producer out of its reader's kernel, unless a join is left."""
        if x.fuses and self.plan.joins:
            self.plan.joins -= 1
        elif x.fuses and x.shape:
            return self.moved("Slice", x, self.literal([0]), self.literal([END]), self.literal([0]))
        elif x.fuses:
            return self.moved(
                "SequenceAt", self.node("SequenceConstruct", [x], x, length=ONE), self.literal(0)
            )
        return x

    def node(self, op, inputs, like, attributes=None, **changes):
        """A node with one output, which is `like` but for the `changes`."""
        inexact = like.inexact or any(value.inexact for value in inputs if value)
        changes = {"fuses": False, "length": None, "inexact": inexact} | changes
        return self.several(op, inputs, [replace(like, **changes)], attributes)[0]

    def moved(self, op, x, *others, shape=None, **attributes):
        """A node whose elements are those of x."""
        return self.node(op, [x, *others], x, attributes, shape=x.shape if shape is None else tuple(shape))

    def several(self, op, inputs, outputs, attributes=None):
        for value in outputs:
            require(value.bound <= (INEXACT_LIMIT if value.inexact else LIMITS[value.dtype]))
            require(value.rank <= _MOST_AXES and product(value.shape).most <= _MOST_ELEMENTS)
        outputs = [replace(value, name=self.name()) for value in outputs]
        names = [value.name if value else "" for value in inputs]
        node = helper.make_node(op, names, [v.name for v in outputs], outputs[0].name, **attributes or {})
        self.nodes.append(node)
        self.plan.read.update(names)
        self.values += outputs
        return outputs

    def helper(self, op, inputs, result=I64, shape=(), **attributes):
        """A node that steers another, and that no later move picks."""
        value = self.node(op, inputs, Value("", result, tuple(shape), 1), attributes, inexact=False)
        self.values.pop()
        return value

    def sizes_of(self, x, start=0, end=None):
        end = x.rank if end is None else end
        return self.helper("Shape", [x], shape=[fixed(end - start)], start=start, end=end)

    def axis(self, x, fits=lambda size: True):
        return self.choose(*[axis for axis, size in enumerate(x.shape) if fits(size)][::-1])

    def spelled(self, x, axis):
        return axis - x.rank if self.chance(30) else axis

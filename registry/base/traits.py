"""What passes may assume of an op without knowing its name. The defaults assume nothing."""

import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

ALL = range(sys.maxsize)
AFTER_FIRST = ALL[1:]


class Indices(NamedTuple):
    """An input whose elements are positions along an axis of input `into`."""

    position: int = 1
    into: int = 0
    axis: int | None = 0  # unless the node has that attribute; None for tuples that index several axes


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Numbers are positions among a node's inputs."""

    # What it does.
    moves: bool = False  # it only picks or arranges elements, so rounding before it is rounding after it
    reshapes: bool = False  # a view with the same elements in the same order
    multiplies: bool = False  # a GEMM, a convolution or attention, which is what gains from float16
    multiplies_levels: bool = False  # 8-bit ones, so its sums lack the rounding of the graph's floats
    looks_up: bool = False  # rows of a table, which is worth halving
    averages: bool = False  # a reduction whose result lies among its elements
    sums: bool = False  # a reduction whose result grows with their number
    quantises: bool = False  # it rounds to a grid, so a tiny difference in its input may become a whole step
    draws: bool = False  # random numbers
    counts: int | None = None  # an input with at least as many elements as its `measure` counts
    never_negative: bool = False  # its result
    # It would turn the extra digits of a half that a fused kernel holds as float into a visible difference.
    discontinuous: bool = False

    # Half precision. An op that neither moves nor multiplies stays in float32 unless it is `half_safe`.
    half_safe: bool = False
    follows_half: bool = False  # it stays with its input's type, since a Cast between them would bar a fusion
    bounded: bool = False  # its result fits float16 whatever its inputs
    grows: bool = False  # its result may overflow float16 though its inputs fit
    scales: bool = False  # a tiny constant among its first two inputs makes its result tiny
    sized_by: Container[int] = ALL  # the inputs that decide how large its result is
    needs_range: Container[int] = ()  # their tiny and huge elements matter
    needs_digits: Container[int] = ()  # each of their digits matters
    stay_float32: Container[int] = ()  # even if the op runs in float16
    # Over these it may work in place, and then only replaces elements that its other inputs choose.
    replaces_parts: Container[int] = ()
    half_outputs: int | None = None  # a node that asks for more outputs stays in float32

    # Channels-last images. An op with a `formula` keeps their layout without saying so.
    keeps_layout: Container[int] = ()  # output 0 is channels-last if these inputs are
    prefers_channels_last: bool = False  # it keeps either layout, but takes fewer launches in this one
    pools_globally: bool = False  # it reduces all spatial axes, in either layout
    reduces_any_layout: bool = False  # likewise, if its axes are those

    # Feeds that the commands make up.
    needs_positive: bool = False
    indices: tuple[Indices, ...] = ()


NO_TRAITS = Traits()
HALF_SAFE = Traits(half_safe=True)
MOVES = Traits(moves=True)
MULTIPLIES = Traits(multiplies=True)
MULTIPLIES_LEVELS = Traits(multiplies_levels=True)
SQUASHES = Traits(half_safe=True, bounded=True)
GROWS = Traits(grows=True)
EXACT = Traits(needs_digits=ALL)
EXACT_PARAMETERS = Traits(needs_digits=AFTER_FIRST)  # such as scales or coordinates
QUANTISES = Traits(quantises=True, needs_digits=AFTER_FIRST)

"""The cheaper ways that elements of one or two bytes take."""

import numpy as np
import pytest

from tests.harness import launches
from tests.models import Sample, build, one_node


def every(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def template_of(model, feeds, **options):
    (kernel,) = launches(model, feeds, **options)
    return kernel.partition("<")[0]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_formula_of_bytes_is_looked_up(check, dtype):
    """Two whole blocks, some vectors and some single elements."""
    feeds, wide = {"x": np.resize(every(dtype), 16_437)}, np.resize(every(dtype), 16_437).astype(int)
    nodes = "s = Shrink <lambd = 2.5, bias = 1.0> (x)  y = Mod(s, seven)"
    model = build(nodes, feeds, constants={"seven": np.array(7, dtype)})
    assert template_of(model, feeds) == "map_by_table"
    check(model, feeds, [(np.where(abs(wide) > 2.5, wide - np.sign(wide), 0) % 7).astype(dtype)])


def test_a_table_takes_constant_scalars_and_may_give_booleans(check):
    feeds = {"x": np.resize(every("int8"), 300)}
    model = one_node("Less", feeds, {"bound": np.int8(-3)})
    assert template_of(model, feeds) == "map_by_table"
    check(model, feeds, [feeds["x"] < -3])


def test_bytes_that_are_not_fed_cannot_overflow_a_half():
    feeds = {"x": np.ones(300, np.int8)}
    nodes = "h = Cast <to = 10> (x)  m = Mul(h, factor)  y = Greater(m, factor)"
    model = build(nodes, feeds, constants={"factor": np.float16(1000)})
    assert template_of(model, feeds, precision="fp16") == "map_flat"


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_quotients_are_exact(check, dtype):
    """Every pair of bytes. Of wider ones, every divisor into its largest multiple and the number before."""
    b = every(dtype).astype(int)
    if b.size == 256:
        a, b = np.repeat(b, 256), np.tile(b, 256)
    else:
        multiple = b.max() // np.maximum(abs(b), 1) * abs(b)
        a, b = np.concatenate([multiple, np.maximum(multiple - 1, 0), b * 0 + b.min()]), np.tile(b, 3)
    quotient = np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))
    rest = np.where(b, a - quotient * b, 0)
    feeds = {"a": a.astype(dtype), "b": b.astype(dtype)}
    model = build("q = Div(a, b)  r = Mod <fmod = 1> (a, b)", feeds, "q r")
    check(model, feeds, [quotient.astype(dtype), rest.astype(dtype)])


# Random bytes find two of the table's words in one bank.
SAMPLES = [Sample("y = Shrink(x)", {"x": (64, 1024)}, dtypes=("int8",), wide=1, conflicts=1)]

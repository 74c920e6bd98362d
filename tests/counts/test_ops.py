"""Ops behind a count: each gives onnxruntime's results from a few programs, as the count goes up and down."""

import numpy as np
import pytest

from tests.counts.sweep import COUNTS, ROWS, Sweep, choosing, mask_of, requests
from tests.models import build, f32, i64, random

pytestmark = pytest.mark.usefixtures("no_dry_runs", "two_ranges")
# For the first count, for 0, for 1, and for the two ranges.
PROGRAMS = 5
SIGNAL = "t = Transpose(rows)  signal = Unsqueeze(t, zero)"
IMAGES = "images = Reshape<allowzero=1>(rows, image_shape)"
WEIGHTS = {
    "w": random((8, 12)),
    "v": random((12, 12)),
    "bias": random((12,)),
    "pair": f32([0.5, 2]),
    "gain": random((8,)),
    "filters": random((12, 8, 3)),
    "back": random((12, 8, 4)),
    "same": random((8, 8, 3)),
    "square": random((4, 2, 2, 2)),
    "image_shape": i64([-1, 2, 2, 2]),
    "pads": i64([2, 0, 3, 1]),
    "crops": i64([-1, 0, 2, -3]),
    "features": random((1, 3, 9, 9)),
    "four": i64([4]),
    "twice": i64([2, 1]),
    "grow": f32([1, 1, 2, 2]),
    "start": f32(0),
    "step": f32(1),
}


def case(name, nodes, outputs="y", *, quick=False, least=0, tolerance=2e-5, programs=PROGRAMS):
    marks = () if quick else pytest.mark.full
    return pytest.param(nodes, outputs, least, tolerance, programs, id=name, marks=marks)


CASES = [
    case("coordinates", "", "found rows n", quick=True),
    case("elementwise", "a = Mul(rows, half)  b = Sigmoid(a)  y = Add(b, rows)"),
    case("by its count", "k = Cast<to=1>(n)  y = Mul(rows, k)"),
    case("transposed", "y = Transpose(rows)"),
    case("first ten", "y = Slice(rows, zero, ten, zero)", quick=True, programs=6),
    case("last row", "y = Slice(rows, last, far, zero)"),
    case("all but the first", "y = Slice(rows, one, far, zero)", programs=6),
    case("every other", "y = Slice(rows, zero, far, zero, two)", programs=6),
    case("reversed", "back_ = Neg(far)  y = Slice(rows, last, back_, zero, last)"),
    case("column", "c = Gather<axis=1>(rows, unit)  y = Neg(c)"),
    case("joined", "y = Concat<axis=0>(rows, x, rows)  z = Concat<axis=1>(rows, rows, rows)", "y z"),
    case("tiled", "y = Tile(rows, twice)"),
    case("padded", "y = Pad(rows, pads)"),
    case("cropped", 'y = Pad<mode="edge">(rows, crops)', least=2, programs=6),
    case(
        "sums",
        "y = ReduceSum(rows, zero)  z = ReduceSum(rows)  u = ReduceSum(rows, one)",
        "y z u",
        quick=True,
    ),
    case("extremes", "y = ReduceMax(rows, zero)  z = ReduceMin(rows)  u = ArgMax(rows)", "y z u", least=1),
    case("mean", "m = ReduceMean(rows, zero)  y = Sub(rows, m)", least=1),
    case("running sum", "y = CumSum(rows, origin)  z = CumSum<reverse=1>(rows, unit)", "y z"),
    case("softmax", "y = Softmax(rows)  z = LogSoftmax<axis=0>(rows)", "y z"),
    case("softmax along", "c = Gather<axis=1>(rows, unit)  y = Softmax(c)"),
    case("layer norm", "y = LayerNormalization(rows, gain)"),
    case(
        "other norms",
        "y = LpNormalization<axis=0>(rows)  z = MeanVarianceNormalization<axes=[0]>(rows)",
        "y z",
        least=2,
    ),
    case(
        "norms of images",
        IMAGES
        + "  y = InstanceNormalization(images, pair, pair)"
        + "  z = BatchNormalization(images, pair, pair, pair, pair)",
        "y z",
        least=1,
        tolerance=1e-4,
    ),
    case("best ten", "k = Min(n, ten)  y, i = TopK<axis=0>(rows, k)", "y i", quick=True, least=1),
    case("sorted", "y, i = TopK<axis=0, largest=0>(rows, n)", "y i", least=1),
    case("best of each", "y, i = TopK(rows, two)", "y i", least=1),
    case("scattered", "i = Transpose(found)  u = Neg(rows)  y = ScatterND(x, i, u)"),
    case("summed into", 'i = Transpose(found)  j = Mod(i, ten)  y = ScatterND<reduction="add">(x, j, rows)'),
    case("range", "k = Squeeze(n)  r = Range(origin, k, unit)  y = Add(r, at)"),
    case("real range", "k = Squeeze(n)  f = Cast<to=1>(k)  y = Range(start, f, step)"),
    case("filled", "y = ConstantOfShape<value=float[1] {3}>(n)"),
    case("pairs", "c = Unsqueeze(at, one)  y = Sub(c, at)"),
    case("layers", "a = Gemm(rows, w, bias)  b = Relu(a)  c = MatMul(b, v)  y = Add(c, b)", quick=True),
    case("inner product", "t = Transpose(rows)  y = MatMul(t, rows)", least=1, tolerance=1e-4),
    case("outer product", "y = Gemm<transB=1>(rows, rows)"),
    case("attended", "s = Gemm<transB=1>(rows, rows)  p = Softmax(s)  y = MatMul(p, rows)", least=1),
    case(
        "conv", SIGNAL + "  y = Conv<pads=[2, 2], dilations=[2]>(signal, filters, bias)", quick=True, least=1
    ),
    case(
        "strided conv", SIGNAL + "  y = Conv<pads=[1, 1], strides=[2]>(signal, filters)", least=1, programs=6
    ),
    case(
        "residual conv",
        SIGNAL + "  a = Conv<pads=[1, 1]>(signal, same)  b = Conv<pads=[1, 1]>(a, same)  y = Add(a, b)",
        least=1,
    ),
    case(
        "upsampling",
        SIGNAL
        + "  a = Conv<pads=[1, 1]>(signal, filters)  y = ConvTranspose<strides=[2], pads=[1, 1]>(a, back)",
        least=1,
    ),
    case("conv of each", IMAGES + "  y = Conv<pads=[1, 1, 0, 0]>(images, square)", least=1),
    case(
        "pools",
        IMAGES + "  y = MaxPool<kernel_shape=[2, 1]>(images)  z = GlobalAveragePool(images)",
        "y z",
        least=1,
    ),
    case("resized", IMAGES + '  y = Resize<mode="linear">(images, "", grow)', least=1),
    case(
        "regions",
        "c = Slice(rows, zero, four, one)  d = Mul(c, c)  b = Mul(at, zero)"
        "  y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(features, d, b)",
    ),
]


@pytest.mark.parametrize(("nodes", "outputs", "least", "tolerance", "programs"), CASES)
def test_ops_behind_a_count(provider, nodes, outputs, least, tolerance, programs):
    sweep = Sweep(choosing(nodes, outputs, WEIGHTS), provider, cpu_fallback=False)
    built = sweep.check(requests([n for n in COUNTS if n >= least]), tolerance)
    assert built["programs"] <= programs - least and not built["failures"], built


@pytest.mark.full
@pytest.mark.parametrize("manner", [{"fuse": False}, {"inplace": False}])
@pytest.mark.parametrize(("nodes", "outputs", "least", "tolerance", "programs"), CASES)
def test_without_optimisations(provider, manner, nodes, outputs, least, tolerance, programs):
    sweep = Sweep(choosing(nodes, outputs, WEIGHTS), provider, **manner)
    sweep.check(requests([n for n in COUNTS if n >= least]), tolerance, on_device=True)


def test_compress(provider):
    model = build("y = Compress<axis=0>(x, mask)", requests()[0])
    assert Sweep(model, provider).check(requests())["programs"] == PROGRAMS


@pytest.mark.full
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_of_what_was_chosen(provider, is_sorted):
    nodes = f"k = Div(at, two)  y, i, j, c = Unique<sorted={is_sorted}>(k)"
    built = Sweep(choosing(nodes, "y i j c"), provider).check(requests([n for n in COUNTS if n]))
    assert built["programs"] <= PROGRAMS and not built["failures"]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, zero, count, zero)",
        "k = Squeeze(count)  y = Range(origin, k, unit)",
        pytest.param("y, i = TopK<axis=0>(x, count)", marks=pytest.mark.full),
        pytest.param("s = Concat<axis=0>(count, two)  y = Expand(half, s)", marks=pytest.mark.full),
        pytest.param("a = Slice(x, count, far, zero)  y = ReduceSum(a, zero)", marks=pytest.mark.full),
    ],
)
def test_a_size_that_a_kernel_has_computed(provider, nodes):
    model = choosing("ones = Cast<to=7>(mask)  count = ReduceSum(ones)  " + nodes)
    built = Sweep(model, provider).check(requests(), 2e-5)
    assert built["programs"] <= PROGRAMS + 2 and not built["failures"]


@pytest.mark.full
def test_long_sorts_and_reductions_are_split(provider):
    size = 40_000
    nodes = """
        kept = Compress(x, mask)  n = Shape(kept)  k = Min(n, most)
        best, i = TopK(kept, k)  every, j = TopK(kept, n)
        total = ReduceSum(kept)  top = ArgMax(kept)  running = CumSum(kept, origin)  shares = Softmax(kept)
    """
    x = np.random.default_rng(0).integers(-20, 20, size).astype(np.float32)
    every = [{"x": x, "mask": mask_of(n, size)} for n in (9, 39_999, 4097, 1024, 1025, 16_385, 40_000, 2048)]
    outputs, constants = "best i every j total top running shares", {"most": i64([1500]), "origin": i64(0)}
    built = Sweep(build(nodes, every[0], outputs, constants), provider).check(every, 1e-5)
    assert built["programs"] <= 4 and not built["failures"]


@pytest.mark.full
def test_random_numbers_take_the_true_shape(provider):
    sweep = Sweep(choosing("y = RandomUniformLike<low=1.0, high=2.0>(rows)"), provider)
    for count, feeds in zip(COUNTS, requests(), strict=True):
        (y,) = sweep.run(feeds)
        assert y.shape == (count, 8) and ((y >= 1) & (y < 2)).all()
    assert sweep.built["programs"] == PROGRAMS


def test_an_op_that_needs_a_constant_fails_one_attempt(provider):
    """Its later count has a new pause for each earlier one, and those must not each try again."""
    nodes = "c = EyeLike(rows)  g = Greater(rows, half)  more = NonZero(g)  y = EyeLike(more)"
    sweep = Sweep(choosing(nodes, "c y"), provider)
    assert 0 < sweep.check(requests(range(2, 12)))["failures"] <= 2
    before = sweep.built.copy()
    assert sweep.check(requests(range(12, 20)))["failures"] == before["failures"]
    before = sweep.built.copy()
    assert sweep.check(requests(range(2, 20))) == before


@pytest.mark.full
def test_padding_that_depends_on_the_length_is_not_moved(provider):
    nodes = SIGNAL + '  y = Conv<auto_pad="SAME_LOWER", strides=[2]>(signal, filters)'
    Sweep(choosing(nodes, "y", WEIGHTS), provider).check(requests([5, 8, 9, ROWS, 6]), 2e-5)

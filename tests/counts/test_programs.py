"""The programs that are built for counts, their cost, and how counts pass through pauses and control flow."""

import concurrent.futures

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import InputError
from ep_cuda.device.interface import Device
from ep_cuda.executor import executor
from ep_cuda.executor.compile.precompile import expected_kernels
from ep_cuda.executor.program.parameter_block import ParameterBlock
from tests.counts.sweep import COUNTS, ROWS, Sweep, choosing, mask_of, requests
from tests.harness import assert_same
from tests.models import build, f32, i64, random

pytestmark = pytest.mark.usefixtures("no_dry_runs")
BOXES = 600
DETECTING = """
    is_likely = Greater(scores, half)  found = NonZero(is_likely)  at = Squeeze(found, zero)
    b = Gather(boxes, at)  s = Gather(scores, at)  b3 = Unsqueeze(b, zero)  s3 = Unsqueeze(s, front)
    triples = NonMaxSuppression(b3, s3, most, half)  kept = Gather<axis=1>(triples, two)
    best = Slice(kept, zero, cut)  y = Gather(b, best)  z = Gather(s, best)
"""


def detector():
    constants = {"half": f32(0.5), "zero": i64([0]), "front": i64([0, 1]), "two": i64(2)}
    return build(DETECTING, candidates(0), "y z", constants | {"most": i64([BOXES]), "cut": i64([100])})


def candidates(count):
    generator = np.random.default_rng(count)
    corners = generator.random((BOXES, 2), np.float32) * 6
    scores = (generator.permutation(BOXES) + 1) / (2 * BOXES + 2) + mask_of(count, BOXES) / 2
    return {"boxes": np.hstack([corners, corners + 1]), "scores": f32(scores)}


def test_a_hundred_counts_take_at_most_eight_programs(provider):
    counts = np.random.default_rng(0).permutation([0, 1, 2, *range(20, BOXES + 1, 6)]).tolist()
    assert len(set(counts)) == 100
    sweep = Sweep(detector(), provider)
    built = sweep.check(list(map(candidates, counts))).copy()
    assert built["programs"] <= 8 and built["segments"] <= 14 and not built["failures"]
    assert sweep.check(list(map(candidates, (21, 333, 599)))) == built


def test_a_count_that_never_changes_stays_a_constant(provider):
    sweep = Sweep(choosing("", "rows"), provider)
    every = [{"x": random((ROWS, 8)), "mask": mask_of(9, seed=seed)} for seed in range(4)]
    assert sweep.check(every)["segments"] == 2
    assert not any(segment.has_runtime_parameters for segment in sweep.segments)


def test_a_small_count_does_not_pay_for_its_bound(provider):
    size = 1 << 20
    every = [{"x": mask_of(n, size)} for n in (3, 70_000, 5, 200)]
    sweep = Sweep(build("found = NonZero(x)  y = Neg(found)", every[0]), provider)
    assert sweep.check(every)["programs"] == 3
    small = sweep.segments[-1]
    assert small.follows_counts and small.launches[-1].grid == (1, 1, 1)
    assert all(tensor.buffer.nbytes <= 256 * 8 for tensor in small.results)


@pytest.mark.full
def test_costly_rows_get_narrow_ranges(provider):
    feeds = requests([3, 20, 31, 17], 2048)
    model = choosing("y = MatMul(rows, w)", "y", {"w": random((2048, 1024))}, feeds[0])
    sweep = Sweep(model, provider)
    assert sweep.check(feeds, 1e-3)["programs"] == 3  # of which the wide one was dropped
    assert sum(launch.multiply_adds for launch in sweep.segments[-1].launches) == 32 * 2048 * 1024


@pytest.mark.parametrize("limit", [350_000, 1_000_000])
def test_what_fits_a_memory_limit_for_its_own_count_still_runs(provider, limit):
    feeds = requests([17, 18, 19, 2, 19])
    nodes = "c = Unsqueeze(rows, two)  y = Add(c, wide)"
    sweep = Sweep(choosing(nodes, "y", {"wide": random((512,))}), provider, memory_limit=limit)
    sweep.check(feeds)
    assert sweep.built["programs"] == (3 + 1 if limit > 500_000 else 4 + 2), sweep.built


def test_outputs_on_the_device_have_their_own_bytes_only(provider):
    sweep = Sweep(choosing("t = Transpose(rows)", "found rows t n"), provider)
    assert sweep.check(requests(), on_device=True)["programs"] == 4
    for array in sweep.run(requests([12])[0], on_device=True):
        assert array._layout.nbytes == np.prod(array.shape) * array.dtype.itemsize


def test_feeds_on_the_device(provider):
    sweep = Sweep(choosing("y = Neg(rows)"), provider)
    for feeds in requests():
        on_device = {name: sweep.session.to_device(array) for name, array in feeds.items()}
        assert_same(sweep.run(on_device, donate=["x"]), sweep.oracle.run(None, feeds))
    assert sweep.built["programs"] == 4


def test_rows_beyond_the_count_raise_no_fault(provider):
    """The long request leaves indices behind that are out of range. One of its own must still be reported."""
    feeds = {"indices": np.arange(ROWS), "mask": mask_of(0), "x": random((ROWS, 8))}
    sweep = Sweep(choosing("i = Gather(indices, at)  y = Gather(x, i)", feeds=feeds), provider)

    def request(count, first_bad=ROWS):
        places = np.arange(ROWS)
        return feeds | {"indices": np.where(places < first_bad, places, 10**6), "mask": places < count}

    sweep.check([request(4), request(200)])
    with pytest.raises(InputError, match="out of range"):
        sweep.run(request(250, first_bad=20))
    assert sweep.check([request(20, first_bad=20), request(3, first_bad=3)])["programs"] == 2


def test_a_request_that_is_invalid_for_its_count_costs_the_others_nothing(provider):
    sweep = Sweep(choosing("y, i = TopK<axis=0>(rows, ten)"), provider)
    sweep.check(requests([20]))
    with pytest.raises(InputError, match="K is 10, but axis 0 has size 4"):
        sweep.run(requests([4])[0])
    assert sweep.check(requests([30, 10, 11, 200]))["programs"] == 2
    with pytest.raises(InputError, match="K is 10, but axis 0 has size 9"):
        sweep.run(requests([9])[0])


@pytest.mark.full
def test_padding_raises_no_overflow(provider):
    """A row of zeros would give 90,000, which float16 cannot hold. The true rows give 0."""
    constants = {"w": np.full((64, 64), -300 / 64, np.float32), "bias": np.full(64, 300, np.float32)}
    every = [{"x": np.ones((ROWS, 64), np.float32), "mask": mask_of(n)} for n in (5, 70, 9, 200)]
    nodes = "a = Gemm(rows, w, bias)  b = Mul(a, a)  y = MatMul(b, w)"
    sweep = Sweep(choosing(nodes, "y", constants, every[0]), provider, precision="fp16")
    assert sweep.check(every)["segments"] == 3  # widening would have built them again
    assert sweep.segments[-1].checked


def test_two_counts_that_meet(provider):
    nodes = """
        other = Compress<axis=0>(x, second)  y = Concat<axis=0>(rows, other)
        is_large = Greater(y, half)  z = NonZero(is_large)
    """
    pairs = (5, 6), (9, 4), (30, 30), (2, 200), (100, 17), (64, 3), (8, 8)
    every = [requests([a])[0] | {"second": mask_of(b, seed=1)} for a, b in pairs]
    built = Sweep(choosing(nodes, "y z", feeds=every[0]), provider).check(every)
    assert built["programs"] <= 4 and not built["failures"]


def test_counts_that_are_equal_only_sometimes(provider):
    """Where they differ, the second is 1 and broadcasts, or the request is invalid."""
    every = [
        requests([a])[0] | {"second": mask_of(b, seed=1)}
        for a, b in ((5, 5), (9, 9), (9, 1), (40, 40), (1, 30), (7, 1), (7, 8))
    ]
    sweep = Sweep(
        choosing("other = Compress<axis=0>(x, second)  y = Add(rows, other)", feeds=every[0]), provider
    )
    sweep.check(every[:-1])
    with pytest.raises(InputError, match=r"\(7, 8\) and \(8, 8\) do not broadcast"):
        sweep.run(every[-1])


@pytest.mark.parametrize("comparison", ["Greater", "Equal"])
@pytest.mark.parametrize("fuse", [True, False])
def test_a_branch_on_a_count(provider, comparison, fuse):
    nodes = f"""
        is_so = {comparison}(n, ten)
        y = If(is_so) <then_branch = a () => (p) {{ p = Neg(rows) }},
                       else_branch = b () => (q) {{ q = Identity(x) }}>
    """
    sweep = Sweep(choosing(nodes), provider, fuse=fuse)
    built = sweep.check(requests([7, 9, 10, 11, 40, 3, 10, 200, 8, 12]))
    assert built["programs"] == 3 and not built["failures"]


def test_loops_get_constants(provider):
    nodes = """
        trips = Squeeze(n)
        y = Loop(trips, "", rows) <body = b (int64 i, bool go, float[N, 8] a) => (bool on, float[M, 8] c) {
            on = Identity(go)  m = ReduceMax<keepdims=0>(a, one)  k = Greater(m, half)
            d = Compress<axis=0>(a, k)  c = Sub(d, half)
        }>
    """
    Sweep(choosing(nodes), provider).check(requests([3, 5, 2, 4, 5]))


def test_a_count_passes_a_node_on_the_cpu(provider):
    nodes = "text = Cast<to=8>(at)  back = Cast<to=7>(text)  y = Add(back, at)  z = Neg(rows)"
    with pytest.warns(ep_cuda.FallbackWarning):
        sweep = Sweep(choosing(nodes, "y z"), provider)
    sweep.check(requests(COUNTS))


def test_threads_with_different_counts(provider):
    sweep, every = Sweep(detector(), provider), [candidates(n) for n in range(0, 96, 3)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feeds: sweep.session.run(None, feeds), every))
    for found, feeds in zip(results, every, strict=True):
        assert_same(found, sweep.oracle.run(None, feeds))


def test_reports_describe_a_program_for_a_range(provider):
    sweep = Sweep(choosing("y = MatMul(rows, w)", "y", {"w": random((8, 12))}), provider)
    sweep.check(requests([4, 9]), 2e-5)
    report = sweep.session.explain(requests([20])[0])
    assert report._segments[-1].follows_counts
    assert len(report.to_dict()["launches"]) == sum(len(segment.launches) for segment in report._segments)
    assert "matmul" in str(report)


def test_a_large_result_is_fetched_at_its_true_size(provider, monkeypatch):
    size, fetched = 1 << 16, []
    every = [{"x": mask_of(n, size)} for n in (3, 60_000, 5000, 4097)]
    sweep = Sweep(build("y = NonZero(x)", every[0]), provider)
    stream = type(sweep.session._executor.device.create_stream())
    download = stream.download
    monkeypatch.setattr(stream, "download", lambda *a: (fetched.append(a[1].nbytes), download(*a))[1])
    assert sweep.check(every)["programs"] == 2
    assert fetched[-1] == 4097 * 8


def test_a_range_may_outgrow_what_its_count_divides(provider):
    nodes = """
        ones = Cast<to=7>(mask)  count = ReduceSum(ones)  rest = Sub(every, count)
        lengths = Concat<axis=0>(count, rest)  negated = Neg(x)  y, z = Split(negated, lengths)
    """
    sweep = Sweep(choosing(nodes, "y z", {"every": i64([ROWS])}), provider)
    for on_device in (False, True):
        sweep.check(requests([7, 260, 290, 258, 30, 12]), on_device=on_device)
    assert not sweep.built["failures"]


@pytest.mark.parametrize(
    "nodes",
    [
        """y = Loop(trips, "", x) <body = b (int64 i, bool go, float[300, 8] a) => (bool on, c) {
            on = Identity(go)  c = Add(a, half) }>""",
        """y = Loop(unit, is_so, x) <body = b (int64 i, bool go, float[300, 8] a) => (bool on, c) {
            on = Identity(go)  k = Cast<to=1>(trips)  c = Add(a, k) }>""",
        """z, y = Loop(trips, is_so, x) <body = b (int64 i, bool go, float[300, 8] a) => (bool on, c, e) {
            c = Sub(a, half)  s = ReduceMax<keepdims=0>(c)  on = Greater(s, half)  e = Expand(s, n) }>""",
        """y = If(is_so) <then_branch = a () => (p) { p = ConstantOfShape<value=float[1] {3}>(n) },
                          else_branch = b () => (q) { q = Expand(half, n) }>""",
    ],
    ids=["trips", "captured", "rows", "branches"],
)
def test_control_flow_that_reads_only_the_size(provider, nodes):
    start = "trips = Squeeze(n)  total = ReduceSum<keepdims=0>(x)  is_so = Greater(total, half)  "
    Sweep(choosing(start + nodes), provider).check(requests([3, 9, 5, 12, 4, 6, 9, 0]), 1e-5)


def test_loading_finds_the_kernels_for_ranges(monkeypatch):
    expected = []
    monkeypatch.setattr(Device, "compiles_ahead", True)
    monkeypatch.setattr(executor, "expected_kernels", lambda *a: expected.extend(expected_kernels(*a)) or [])
    sweep = Sweep(detector())
    sweep.check([candidates(9), candidates(50)])
    needed = {x for each in sweep.segments if each.follows_counts for x in ParameterBlock(each).kernels}
    assert any(kernel.reads_parameter_block for kernel in needed) and needed <= set(expected)


def test_the_tensors_that_one_mask_indexes_share_a_wait():
    nodes = "again = NonZero(mask)  i = Transpose(again)  y = GatherND(x, i)"
    sweep = Sweep(choosing(nodes, "rows y"))
    assert sweep.check(requests([4]))["segments"] == 2
    assert sweep.check(requests([9, 0, 20]))["segments"] == 4


# Exporters write this for `if rows.numel() == 0`. The passes assume that it is false.
UNLESS_EMPTY = """
    is_empty = Equal(n, zero)
    y = If(is_empty) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Neg(rows) }>
"""


def test_a_wait_stays_shared_after_an_assumption_has_failed(provider):
    nodes = UNLESS_EMPTY + "again = NonZero(mask)  i = Transpose(again)  z = GatherND(x, i)"
    sweep = Sweep(choosing(nodes, "y z"), provider)
    assert sweep.check(requests([0]))["segments"] == 2 and sweep.segments[-1].broken
    sweep.check(requests([4, 0, 9]))


@pytest.mark.parametrize("counting", ["NonZero(is_large)", "Compress<axis=0>(x, is_large)"])
def test_a_folded_mask_is_counted_before_an_assumption_fails(provider, counting):
    """The unfused tasks that take over compute the mask on the device."""
    nodes = f"""
        waves = Sin(angles)  is_large = Greater(waves, half)  before = {counting}
        found = NonZero(mask)  at = Squeeze(found, zero)  rows = Gather(x, at)  n = Shape(at)
        {UNLESS_EMPTY}  after = {counting}
    """
    constants = {"angles": random((ROWS,)), "half": f32(0.5), "zero": i64([0])}
    sweep = Sweep(build(nodes, requests()[0], "before y after", constants), provider)
    sweep.check(requests([0]))
    assert sweep.segments[-1].broken


def test_masks_that_are_equal_only_by_an_assumption_are_counted_apart(provider):
    nodes = """
        same = Or(mask, never)  found = NonZero(same)  at = Squeeze(found, zero)  n = Shape(at)
        is_empty = Equal(n, zero)  every = Or(mask, is_empty)  y = NonZero(every)
    """
    model = build(nodes, {"mask": mask_of(0)}, "y", {"never": np.array([False]), "zero": i64([0])})
    Sweep(model, provider).check([{"mask": mask_of(n)} for n in (4, 0, 9)])

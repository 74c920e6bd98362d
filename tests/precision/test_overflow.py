"""precision="fp16": a value that is too large is noticed, kept wider, and the same call answers correctly."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import InputError, OutOfMemoryError
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.runtime.context import Context
from ep_cuda.registry.base.candidates import Autotuner
from tests.fusion.test_half_precision import oracle
from tests.harness import assert_same, launched_kernels, session_on
from tests.models import build, f32, i64, random

pytestmark = pytest.mark.usefixtures("without_compiling")
X = random((4, 16))
CONSTANTS = {
    "w": random((16, 16), seed=1) / 4,
    "v": random((16, 16), seed=2) / 4,
    "up": random((16, 16), seed=3) * 250,
    "down": random((16, 16), seed=4) / 4000,
    "cap": f32(3),
    "huge": f32(1e5),
    "four": i64([4]),
}
SMALL, LARGE = {"x": X}, {"x": X * 200}  # only the second overflows behind `up`
BODY = "big = MatMul(h, up) r = MatMul(big, down)"


def model_of(nodes, outputs="y", feeds=SMALL, more=None, **options):
    words = set(nodes.translate(str.maketrans("(),", "   ")).split())
    constants = {name: value for name, value in (CONSTANTS | (more or {})).items() if name in words}
    return build(nodes, feeds, outputs, constants, **options)


def half(model, provider, **options):
    return ep_cuda.InferenceSession(model, provider, precision="fp16", **options)


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        assert_same(np.asarray(got), wanted, atol=0.01 * scale * (wanted.dtype.kind == "f"))


def widened(session, feeds=SMALL, **options):
    return " ".join(record["node"] for record in session.explain(feeds, **options).to_dict()["widened"])


@pytest.fixture
def segments_run(monkeypatch):
    started, start = [], Context.start
    monkeypatch.setattr(Context, "start", lambda *arguments: started.append(1) or start(*arguments))
    return started


UP_AND_DOWN = model_of("p = MatMul(x, w) big = MatMul(p, up) q = MatMul(big, down) y = MatMul(q, v)")


def test_the_same_call_answers_and_later_ones_run_once(provider, segments_run):
    session = half(UP_AND_DOWN, provider)
    assert_close(session.run(None, SMALL), oracle(UP_AND_DOWN, SMALL))
    assert (len(segments_run), widened(session)) == (1, "")
    for runs in 4, 5, 6:
        assert_close(session.run(None, LARGE), oracle(UP_AND_DOWN, LARGE))
        assert len(segments_run) == runs
    report = session.explain(LARGE)
    assert report.to_dict()["widened"] == [
        {"node": name, "op_type": "MatMul", "reason": "'big' overflowed float16"} for name in ("big", "q")
    ]
    assert "Widened to float32: 2\n  big (MatMul): 'big' overflowed float16" in str(report)


@pytest.mark.parametrize(
    "nodes",
    [
        "n = Neg(big) d = Sub(big, n) h = Sub(d, big) q = Min(h, cap) y = MatMul(q, v)",
        pytest.param("q = Softmax(big) y = MatMul(q, v)", marks=pytest.mark.full),
        pytest.param("a = Abs(big) q = Div(big, a) y = MatMul(q, v)", marks=pytest.mark.full),
        "y = Greater(big, huge)",
        pytest.param("y = ArgMax<axis=1>(big)", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("fuse", [pytest.param(True, marks=pytest.mark.full), False])
def test_an_infinity_that_vanishes_is_noticed(provider, nodes, fuse):
    model = model_of(f"big = MatMul(x, up) {nodes}")
    assert_close(half(model, provider, fuse=fuse).run(None, LARGE), oracle(model, LARGE))


def test_a_feed_that_is_too_large_widens_only_its_reader(provider):
    model, feeds = model_of("p = MatMul(x, down) y = MatMul(p, v)"), {"x": X * 1e5}
    session = half(model, provider, fuse=False)
    assert_close(session.run(None, feeds), oracle(model, feeds))
    assert widened(session) == "p"


def test_a_gemm_whose_epilogue_overflows_keeps_its_halves(provider):
    model = model_of("p = MatMul(x, up) r = Relu(p) y = MatMul(r, down)")
    session = half(model, provider)
    assert_close(session.run(None, LARGE), oracle(model, LARGE))
    assert widened(session) == "r y"


def test_a_cast_that_changes_nothing_passes_the_value_on(provider, segments_run):
    nodes = "big = MatMul(x, up) same = Cast<to=1>(big) p = MatMul(x, w) s = Add(same, p) y = Cast<to=1>(s)"
    model = model_of(f"{nodes} z = MatMul(y, down)", "z")
    assert_close(half(model, provider).run(None, LARGE), oracle(model, LARGE))
    assert len(segments_run) == 3


@pytest.mark.full
def test_what_is_computed_ahead_of_the_runs_is_checked_too(provider):
    """Each factor fits float16."""
    more = {"left": CONSTANTS["up"], "right": CONSTANTS["up"].T.copy()}
    model = model_of("both = MatMul(left, right) y = MatMul(x, both)", more=more)
    assert_close(half(model, provider).run(None, SMALL), oracle(model, SMALL))


@pytest.mark.parametrize(
    ("nodes", "codes"),
    [
        ("p = com.microsoft.MatMulNBits<K=64, N=16, bits=8, block_size=64>(x, codes, scales)", (16, 1, 64)),
        ("wide = DequantizeLinear<axis=1>(codes, scales) p = MatMul(x, wide)", (64, 16)),
    ],
    ids=["MatMulNBits", "DequantizeLinear"],
)
def test_packed_weights_that_are_too_large_stay_float32(provider, nodes, codes):
    more = {"codes": np.full(codes, 255, np.uint8), "scales": np.full(16, 2000, np.float32)}
    model = model_of(f"{nodes} y = MatMul(p, v)", feeds=(feeds := {"x": random((2, 64)) / 1e4}), more=more)
    assert_close(half(model, provider).run(None, feeds), oracle(model, feeds))


def test_tuning_offers_no_library_call_that_would_narrow_unchecked():
    def has_library(precision):
        session = session_on(RecordingDevice(), UP_AND_DOWN, precision=precision)
        offered = {}

        class Listener(Autotuner):
            def pick(self, step, default, describe):
                offered[describe().output.dtype.name] = describe().library_alternatives is not None
                return default

            def trusts(self, kernel):
                return True

        session._executor._device_provider.autotuner = Listener()
        session.explain(SMALL)
        return offered

    assert has_library("fp16") == {"float16": False, "float32": True}
    assert has_library("bf16") == {"bfloat16": True, "float32": True}


def test_all_layers_are_found_at_once(provider, segments_run):
    layer = "b{0} = MatMul(h{0}, u{0}) s{0} = MatMul(b{0}, d{0}) h{1} = MatMul(s{0}, turn) "
    turn = np.linalg.qr(random((16, 16)))[0]
    gains = [2000 if n % 3 else 1 for n in range(9)]
    more = {f"{k}{n}": turn * f32(g**e) for n, g in enumerate(gains) for k, e in (("u", 1), ("d", -1))}
    nodes = "".join(layer.format(n, n + 1) for n in range(9))
    model = model_of(nodes, "h9", feeds := {"h0": X * 100}, more | {"turn": turn})
    session = half(model, provider)
    assert_close(session.run(None, feeds), oracle(model, feeds))
    assert len(segments_run) == 3
    assert widened(session, feeds) == " ".join(f"b{n} s{n}" for n in range(9) if n % 3)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_what_float32_would_have_too_widens_nothing(provider, segments_run, value):
    feeds = {"x": X.copy()}
    feeds["x"][1, 2] = value
    session = half(UP_AND_DOWN, provider)
    assert_close(session.run(None, feeds), oracle(UP_AND_DOWN, feeds))
    assert (len(segments_run), widened(session)) == (1, "")
    feeds["x"][2] *= 400
    assert_close(session.run(None, feeds), oracle(UP_AND_DOWN, feeds))


@pytest.mark.parametrize(("largest", "expected"), [(65519, ""), (65520, "y"), (-65520, "y"), (3e38, "y")])
def test_the_limit_is_where_float16_rounds_to_infinity(provider, largest, expected):
    model, feeds = model_of("y = MatMul(x, down)"), {"x": X.copy()}
    feeds["x"][3, 15] = largest
    session = half(model, provider)
    assert_close(session.run(None, feeds), oracle(model, feeds))
    assert widened(session) == expected


def test_a_models_own_float16_overflows_as_it_says(provider):
    model = model_of("y = MatMul(x, w) s = Mul(x, huge) z = Cast<to=10>(s)", "y z")
    session = half(model, provider)
    assert np.isinf(session.run(None, SMALL)[1]).any() and not widened(session)


def test_a_float16_model_pays_nothing():
    feeds = {"x": X.astype(np.float16)}
    model = build("y = MatMul(x, w)", feeds, constants={"w": CONSTANTS["w"].astype(np.float16)})
    assert launched_kernels(model, feeds, precision="fp16") == launched_kernels(model, feeds)


def test_the_check_asks_nothing_more_of_the_device():
    def calls(precision):
        session = session_on(device := RecordingDevice(), UP_AND_DOWN, precision=precision)
        for _ in range(3):
            device.calls.clear()
            session.run(None, SMALL)
        return device.calls, len(session.explain(SMALL).to_dict()["launches"])

    assert calls("fp16") == calls("bf16")


def test_a_donated_input_survives_the_first_attempt(provider):
    model = model_of("big = MatMul(x, up) q = MatMul(big, down) y = Add(q, x)")
    session = half(model, provider)
    assert "input 'x': the run is repeated" in str(session.explain(LARGE, donate=["x"]))
    fed = session.to_device(LARGE["x"])
    assert_close(session.run(None, {"x": fed}, donate=["x"], on_device=True), oracle(model, LARGE))
    with pytest.raises(InputError, match="donated"):
        fed.numpy()


@pytest.mark.full
@pytest.mark.parametrize(("reduction", "is_in_place"), [("none", True), ("add", False)])
def test_a_scatter_stays_in_place_if_it_can_be_repeated(provider, reduction, is_in_place):
    feeds = LARGE | {"state": random((8, 16)), "rows": i64([[1], [6], [2], [4]])}
    nodes = f'h = Identity(x) {BODY} y = ScatterND<reduction="{reduction}">(state, rows, r)'
    session = half(model := model_of(nodes, feeds=feeds), provider)
    taken = [record["input"] for record in session.explain(feeds, donate=["state"]).to_dict()["inplace"]]
    assert ("state" in taken) == is_in_place
    fed = feeds | {"state": session.to_device(feeds["state"])}
    assert_close(session.run(None, fed, donate=["state"], on_device=True), oracle(model, feeds))


@pytest.mark.full
@pytest.mark.parametrize(
    "nodes",
    [
        f"m = ReduceMax<keepdims=0>(x) k = Less(cap, m) c = Expand(k, four) h = Compress<axis=0>(x, c) "
        f"{BODY} y = Neg(r)",
        f"h = Identity(x) {BODY} m = ArgMax<axis=1>(r) y = NonZero(m)",
        f"""m = ReduceMax<keepdims=0>(x) k = Less(cap, m) h = MatMul(x, w)
            y = If<then_branch = t () => (r) {{ {BODY} }}, else_branch = e () => (n) {{ n = Neg(h) }}>(k)""",
        f"""n = Constant<value_int=2>()
            y = Loop<body = l (int64 i, bool go, float[4, 16] h) => (bool more, float[4, 16] r) {{
                more = Identity(go) {BODY} }}>(n, , x)""",
    ],
    ids=["later segment", "before a count", "If", "Loop"],
)
def test_wherever_it_happens(provider, nodes):
    model = model_of(nodes)
    session = half(model, provider)
    assert_close(session.run(None, LARGE), oracle(model, LARGE))
    assert widened(session, LARGE)


@pytest.mark.full
def test_an_index_that_the_overflow_spoilt_is_no_fault(provider):
    nodes = """big = MatMul(x, up) q = MatMul(big, down) r = MatMul(q, v) t = IsNaN(r) k = Cast<to=7>(t)
        far = Constant<value_int=99>() i = Mul(k, far) y = Gather(w, i)"""
    model = model_of(nodes)
    assert_close(half(model, provider).run(None, LARGE), oracle(model, LARGE))


@pytest.mark.full
def test_a_seed_gives_the_same_numbers(provider):
    model = model_of("big = MatMul(x, up) y = MatMul(big, down) z = RandomUniformLike<seed=5.0>(x)", "y z")
    sessions = half(model, provider), ep_cuda.InferenceSession(model, provider)
    for feeds in SMALL, LARGE, LARGE:
        assert_same(*(session.run(None, feeds)[1] for session in sessions))


def test_threads_share_the_widening(provider):
    session, every = half(UP_AND_DOWN, provider), [SMALL, LARGE] * 4
    with ThreadPoolExecutor(4) as pool:
        for feeds, outputs in zip(every, pool.map(lambda x: session.run(None, x), every), strict=True):
            assert_close(outputs, oracle(UP_AND_DOWN, feeds))


def test_the_superseded_weights_and_programs_go(provider):
    session = half(UP_AND_DOWN, provider)
    session.run(None, SMALL)
    analysis = weakref.ref(session._executor.programs.subgraph(None, {}).analysis)
    session.run(None, LARGE)
    gc.collect()
    held = session._executor.lock.take(
        lambda _, lease: sum(b.nbytes for b in lease.pool.shared.weights.addresses)
    )
    assert analysis() is None and held == session.explain(LARGE).to_dict()["weight_bytes"] == 256 * 12


@pytest.mark.parametrize(("limit", "fits"), [(150_000, True), (100_000, False)])
def test_the_memory_limit_needs_room_for_one_program(provider, limit, fits):
    more = {"up": random((16, 1024)) * 250, "down": random((1024, 16)) / 4000}
    model = model_of("big = MatMul(x, up) y = MatMul(big, down)", more=more)
    session = half(model, provider, memory_limit=limit + 10_000)
    if fits:
        assert_close(session.run(None, LARGE), oracle(model, LARGE))
    else:
        with pytest.raises(OutOfMemoryError, match="overflow float16, and the wider program does not fit"):
            session.run(None, LARGE)
    assert_close(session.run(None, SMALL), oracle(model, SMALL))

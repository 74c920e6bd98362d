"""ep-cuda explain."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from ep_cuda.cli.common import cards
from ep_cuda.cli.explain.refusals import REFUSALS, classify_refusal
from ep_cuda.core.errors import printable
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor.report.report import decisions
from tests.cli.commands import document, invoke
from tests.cli.plans import CASES, HOSTILE, Case, X, data_of, hostile_model, saved
from tests.harness import session_on
from tests.models import build, f32, random


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(cards, "has_gpu", lambda: False)


@pytest.fixture
def model(tmp_path):
    return saved(CASES["residual"].model(), tmp_path)


def test_json_is_the_librarys_report(model):
    facts = document("explain", model, "--no-fuse")
    assert facts.pop("planned") == "Planned for sm_90 with 132 multiprocessors, without a GPU. Nothing ran."
    assert [(fed["name"], fed["shape"]) for fed in facts.pop("inputs")] == [("x", [4, 8])]
    assert facts == session_on(RecordingDevice(), model, fuse=False).explain(X).to_dict()


def test_a_loop_that_the_device_repeats_is_named(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[8] x) => (float[8] y) <int64 trips = {1000}> {
            [repeat] y = Loop(trips, , x) <body = body (int64 i, bool c, float[8] a) => (bool d, float[8] b) {
                d = Identity(c)  b = Neg(a)
            }>
        }""")
    assert (
        "Control flow on the device: 1\n  repeat: repeats "
        in invoke("explain", saved(model, tmp_path)).stdout
    )


def test_refused_fusions_are_listed(tmp_path):
    feeds = {"x": random((8, 8))}
    model = saved(build("a = MatMul(x, x)  y = Relu(a)", feeds, "y a"), tmp_path)
    said = " ".join(invoke("explain", model, "--all").stdout.split())
    assert "Not fused: 1" in said and "Each refused fusion" in said and "epilogues" in said


def test_a_plan_that_needs_no_data_needs_no_cupy(tmp_path):
    model = saved(build("a = MatMul(x, x)  y = Relu(a)", {"x": random((512, 512))}), tmp_path)
    script = "import sys; sys.modules['cupy'] = None; from ep_cuda.cli.app import app; app()"
    done = subprocess.run([sys.executable, "-c", script, "explain", model], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Launches: 1" in done.stdout


def test_a_plan_that_depends_on_data_follows_the_data(tmp_path):
    model = saved(CASES["counted"].model(), tmp_path)
    x = np.zeros((4, 8), np.float32)
    x[1, :5] = 1
    np.save(tmp_path / "x.npy", x)
    facts = document("explain", model, "-i", tmp_path / "x.npy", "--no-fuse", "--html", tmp_path / "a.html")
    assert "emulator" in facts["planned"]
    data = data_of((tmp_path / "a.html").read_text())
    assert [buffer["bytes"] for buffer in data["buffers"] if buffer["name"] == "y"] == [2 * 5 * 8]
    assert data["segments"][0]["ending"].startswith("The host reads the sizes of node 'n' (NonZero)")


def test_the_architecture_chooses_the_kernels(tmp_path):
    feeds = {"x": random((512, 512))}
    model = saved(build("y = MatMul(x, x)", feeds), tmp_path)
    old, new = (document("explain", model, "--arch", arch) for arch in ("sm_75", "8.0"))
    assert ["mma" in facts["launches"][0]["kernel"] for facts in (old, new)] == [False, True]
    assert "sm_80 with 108 " in new["planned"]
    assert "with 56 " in document("explain", model, "--arch", "80", "--multiprocessors", 56)["planned"]


def test_launches_show_their_order_and_work(tmp_path):
    feeds = {"x": random((4, 8)), "z": random((4, 4))}
    model = saved(
        build("a = MatMul(x, w)  b = Softmax(z)  y = MatMul(b, a)", feeds, "y", {"w": random((8, 16))}),
        tmp_path,
    )
    summary, whole = (invoke("explain", model, *more).stdout for more in ([], ["--all"]))
    assert "Longest chain of launches: 2\nWork: 1,536 FLOPs in products, 1,600 bytes" in summary
    assert "Weights: 512 bytes" in summary
    assert re.search(r"Their order and work\n.*\n *3 +1, 2 +1 +\d+( x \d+)? +512 +576", whole, re.S)


@pytest.mark.parametrize(("name", "launches"), [("cpu", 0), ("emulator", 1)])
def test_a_named_provider_plans(model, tmp_path, name, launches):
    facts = document("explain", model, "-p", name, "--html", tmp_path / "a.html")
    assert (facts["planned"], len(facts["launches"])) == (f"Planned on the device '{name}'.", launches)


def test_donation_takes_patterns(tmp_path):
    model = saved(CASES["cache"].model(), tmp_path)
    assert document("explain", model, "-s", "n=5")["cache_lengths"] is None
    assert "serves caches of 2 to 255 rows" in invoke("explain", model, "-s", "n=5", "--donate", "pa*").stdout
    assert (
        "'q*' matches none of the inputs" in document("explain", model, "--donate", "q*", status=1)["error"]
    )


def test_outputs_can_stay_on_the_device(model):
    (refused,) = document("explain", model, "--on-device", "y")["refused_inplace"]
    assert "stays on the device" in refused["reason"]
    assert not document("explain", model, "--on-device", "*", "--donate", "x")["refused_inplace"]


def test_an_arena_beyond_the_limit_gets_a_warning(tmp_path):
    model = saved(build("y = MatMul(x, x)", {"x": random((512, 512))}), tmp_path)
    small, ample = (invoke("explain", model, "--memory-limit", size).stderr for size in ("1MB", "4MB"))
    assert ("exceeds the limit of 1,000,000 bytes" in small, ample) == (True, "")


def test_the_summary_and_the_whole(model):
    summary, whole = (invoke("explain", model, "--no-fuse", *more).stdout for more in ([], ["--all"]))
    assert re.search(r"3 +in kernels +1 Neg, 1 Abs, 1 Add", summary)
    assert re.search(r"In place: 2\n.*Not in place: 1\n.*1 +The input is read again later", summary, re.S)
    reason = "input 'a': its buffer is read later by node 'y' (Add)"
    assert reason in whole
    assert reason not in summary
    assert re.search(r"Fusions: 1\n.* 1 +Neg, Abs, Add +map_flat", invoke("explain", model).stdout, re.S)


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_names_stay_text_on_a_terminal(tmp_path, monkeypatch, name):
    monkeypatch.setenv("FORCE_COLOR", "1")
    model = saved(hostile_model(name), tmp_path)
    result = invoke("explain", model, "--all")
    assert result.exit_code == 0, result.output
    assert "\x1b[1mLaunches" in result.stdout
    shown = re.sub(r"\x1b\[[0-9;]*m", "", result.output)
    assert shown.replace("\n", "").isprintable()
    assert f"\n{printable(name)}1   Binarizer   cpu" in shown
    assert document("explain", model)["nodes"][0]["node"] == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--html", "missing/a.html"], "there is no folder"),
        (["--html", "model.onnx"], "Name a .html file"),
        (["--html", "."], "Name a .html file"),
        (["--arch", "sm_90", "-p", "cpu"], "leave one of them out"),
        (["--arch", "sm_90", "--device-id", "1"], "without --device-id"),
        (["--arch", "hopper"], "the choices are"),
        (["--multiprocessors", "4"], "needs --arch"),
    ],
)
def test_misuse_is_named_and_loses_nothing(model, monkeypatch, options, message):
    monkeypatch.chdir(model.parent)
    before = model.read_bytes()
    assert message in document("explain", model, *options, status=2)["error"]
    assert model.read_bytes() == before


COLLECTING = """s = SequenceEmpty()
    all = Loop (three, , s) <body = b (int64 i, bool c, seq(float) v) => (bool d, seq(float) u) {
        d = Identity(c)  r = MatMul(x, row)  u = SequenceInsert(v, r) }>
    first = Squeeze(zero)  a = SequenceAt(all, first)  y = Neg(a)"""
# For kinds of refusal, a model that gets just that one.
REFUSED = {
    "Working in place is turned off": Case("y = Neg(x)", options={"inplace": False}),
    "The output stays on the device": Case("y = Neg(x)", options={"on_device": True}),
    "The input is returned": Case("a = Neg(x)  y = Abs(a)", "a y"),
    "The host reads the input later": Case(
        "a = Neg(x)  y = Abs(a)  z = ai.onnx.ml.FeatureVectorizer <inputdimensions = [8, 8]> (a, y)", "z"
    ),
    "The input is read again later": Case("y = Neg(x)  z = Add(x, y)", "z"),
    "Another launch reads the input at the same time": Case(
        "m = MatMul(x, big)  y = Neg(x)", "m y", constants={"big": random((8, 64))}
    ),
    "Another output of the kernel took the input": Case(
        "a = Neg(x)  z = Abs(a)  y = Add(a, a)", "z y", options={"fuse": True}
    ),
    "The input is also another operand": Case("y = LayerNormalization(x, x)", feeds={"x": random(8)}),
    "The input is read broadcast, transposed or in part": Case(
        "t = Transpose(x)  y = Add(x, t)", feeds={"x": random((4, 4))}
    ),
    "The input is among what a loop collects": Case(COLLECTING),
    "The sizes differ": Case("y = Cast <to = 11> (x)"),
    "The input is a weight or a constant": Case("y = ScatterND(w, zero, x)", feeds={"x": f32([1] * 8)}),
}


@pytest.mark.filterwarnings("ignore::ep_cuda.FallbackWarning")
@pytest.mark.parametrize("title", REFUSED)
def test_the_planners_reasons_find_their_kinds(title):
    found = [
        d for segment in REFUSED[title].report()._segments for d in decisions(segment) if d.taken is None
    ]
    assert [classify_refusal(reason for _, reason in d.refusals).title for d in found] == [title]


def test_a_lent_array_has_its_kind(model):
    session = session_on(RecordingDevice(), model)
    (segment,) = session.explain({"x": session.to_device(X["x"])})._segments
    ((_, reason),) = next(decisions(segment)).refusals
    assert classify_refusal([reason]).title == "The input is a device array that was not donated"


def test_a_reason_of_no_known_kind_stands_for_itself():
    assert classify_refusal(["it is new"]).title == "it is new"


@pytest.mark.checkout
def test_the_manual_has_each_kind_of_refusal():
    manual = (Path(__file__).parents[2] / "docs" / "in-place.md").read_text()
    assert [kind.title for kind in REFUSALS if f"| {kind.title} | `{kind.opening}" not in manual] == []

"""A table's rows are looked up once, however large the batch that shares their indices."""

import pytest

from ep_cuda.device.recording import RecordingDevice
from tests.harness import session_on
from tests.models import build, i64, random

NODES = """s = Shape <end = 2> (x)  e = Expand(kinds, s)  rows = Gather(table, e)  y = Sub(rows, x)"""
CONSTANTS = {"kinds": i64([[2, 0, -1]]), "table": random((4, 512))}


def model(outputs="y"):
    return build(NODES, {"x": random((1, 3, 512))}, outputs, CONSTANTS, shapes={"x": ["batch", 3, 512]})


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_the_result_is_the_graphs_own(check, batch):
    x = random((batch, 3, 512))
    rows = CONSTANTS["table"][CONSTANTS["kinds"].repeat(batch, 0)]
    check(model(), {"x": x}, [rows - x])
    check(model("y rows"), {"x": x}, [rows - x, rows])


def test_a_large_batch_needs_no_gather():
    report = session_on(RecordingDevice(), model()).explain({"x": random((1000, 3, 512))})
    assert len(report.to_dict()["launches"]) == 1

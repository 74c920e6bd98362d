"""Contexts, and the sessions of one model, hold one copy of the weights on a device."""

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.graph.load import external
from tests.models import random
from tests.serving.subjects import assert_looks_up, in_threads, lookup

TABLE = random((5000, 8)) * 9


def open_with(table=TABLE, **options):
    return ep_cuda.InferenceSession(lookup(table), **options)


def copies(cuda):
    return sum(memory.nbytes >= TABLE.nbytes for memory in cuda._all("memory").values())


def test_sessions_that_load_and_run_at_once_upload_once(cuda, no_collector, frequent_switches):
    sessions = []

    def serve(thread):
        sessions.append(open_with())
        assert_looks_up(sessions[0], seed=thread, table=TABLE)

    in_threads(serve, 8)
    assert copies(cuda) == 1
    while len(sessions) > 1:
        sessions.pop(0).close()
        assert_looks_up(sessions[-1], table=TABLE)
    sessions.pop().close()
    assert not cuda.held()


def test_weights_that_differ_in_one_element_are_not_shared(cuda):
    tables = TABLE, TABLE.copy()
    tables[1][2, 3] += 7
    sessions = [open_with(table) for table in (*tables, *tables)]
    assert copies(cuda) == 2
    for session, table in zip(sessions, tables * 2, strict=True):
        assert_looks_up(session, table=table)


def test_nor_are_those_of_a_file_that_has_changed_under_the_first_session(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(external, "_FEWEST_MAPPED_BYTES", 1)
    onnx.save(lookup(TABLE), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    first, changed = ep_cuda.InferenceSession(path), np.memmap(tmp_path / "weights", np.float32, "r+")
    changed[19] += 7
    changed.flush()
    assert_looks_up(ep_cuda.InferenceSession(path), table=np.array(changed).reshape(TABLE.shape))
    first.close()


def test_each_session_counts_them_towards_its_limit(cuda):
    first = open_with()
    with pytest.raises(ep_cuda.OutOfMemoryError, match="weights"):
        open_with(memory_limit=TABLE.nbytes - 1)
    second = open_with(memory_limit=TABLE.nbytes + 10_000)
    assert_looks_up(second, table=TABLE)
    assert (
        copies(cuda) == 1 and first.stats()["device_bytes"] == TABLE.nbytes < second.stats()["device_bytes"]
    )

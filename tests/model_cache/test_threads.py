"""Loading uses threads of its own. It must do without them, and leave none behind."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import ep_cuda
from ep_cuda.core.errors import DeviceError
from ep_cuda.graph.load import loader
from tests.model_cache.models import FEEDS, X, opened, saved
from tests.models import build, random

A, B = random((64, 128)), random((128, 64), seed=2)

AFTER_MAIN = """
import sys, threading, ep_cuda

def serve():
    threading.main_thread().join()
    print(ep_cuda.InferenceSession(sys.argv[1], "cpu").get_outputs()[0].name)

threading.Thread(target=serve).start()
"""


def two_layers():
    return build("p = MatMul(x, a)  y = MatMul(p, b)", FEEDS, "y", {"a": A, "b": B})


def test_a_thread_may_load_after_the_main_one_has_ended(folder):
    command = [sys.executable, "-c", AFTER_MAIN, saved(folder, two_layers())]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout == "y\n", done.stderr


def test_a_process_that_can_have_no_more_threads(folder, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    session = opened(saved(folder, two_layers()))
    np.testing.assert_allclose(session.run(None, FEEDS)[0], X @ A @ B, rtol=1e-3, atol=1e-3)


def test_none_is_left_when_the_device_cannot_be_opened(folder, monkeypatch):
    def slowly(source, read=loader.read_source):
        threading.Event().wait(0.2)
        return read(source)

    def refuse(*_):
        raise DeviceError("No usable GPU.")

    monkeypatch.setattr(loader, "read_source", slowly)
    monkeypatch.setattr(ep_cuda.session, "open_device", refuse)
    before = set(threading.enumerate())
    with pytest.raises(DeviceError):
        opened(saved(folder))
    assert set(threading.enumerate()) <= before

"""`install` and `uninstall`."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as real
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument as RealInvalidArgument

import ep_cuda
import ep_cuda.ort
from tests.harness import assert_same
from tests.ort.models import CPU, CUDA, TWO, X, model

# Other test modules have imported the real one.
pytestmark = pytest.mark.filterwarnings("ignore:.*imported the real onnxruntime")

WITHOUT_THE_REAL_ONE = """
import importlib.machinery, importlib.metadata, importlib.util, sys
finder = importlib.machinery.PathFinder
search = finder.find_spec
finder.find_spec = lambda name, *rest: None if name == "onnxruntime" else search(name, *rest)
assert importlib.util.find_spec("onnxruntime") is None

import ep_cuda.ort
ep_cuda.ort.install("emulator")
import numpy, onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.quantization")
assert not hasattr(onnxruntime, "quantization")
session = onnxruntime.InferenceSession(sys.stdin.buffer.read())
x = numpy.ones((1, 4), TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type))
print(session.run(["y"], {"x": x})[0], TypeHelper.ort_type_to_onnx_type("tensor(int64)"))
ep_cuda.ort.uninstall()
assert importlib.util.find_spec("onnxruntime") is None
"""


def modules():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "onnxruntime"}


def test_imports_give_ours_until_uninstall():
    before, version = modules(), importlib.metadata.version("onnxruntime")
    ep_cuda.ort.install("cpu")
    ep_cuda.ort.install("emulator")
    import onnxruntime
    import onnxruntime.capi._pybind_state as state
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    assert onnxruntime is ep_cuda.ort and InferenceSession is ep_cuda.ort.InferenceSession
    assert state.SessionOptions is ep_cuda.ort.SessionOptions
    assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
    for name in "onnxruntime", "onnxruntime_gpu":
        assert importlib.metadata.version(name) == onnxruntime.__version__
    session = InferenceSession(TWO, providers=[CPU])
    assert session._engine.session.device_name == "emulator"
    with pytest.raises(InvalidArgument) as caught:
        session.run(None, {"x": X[0]})
    assert isinstance(caught.value, RealInvalidArgument)

    ep_cuda.ort.uninstall()
    assert modules() == before and importlib.metadata.version("onnxruntime") == version
    assert_same(session.run(["y"], {"x": X}), [-X])


def test_without_the_real_package():
    command = [sys.executable, "-W", "error::UserWarning", "-c", WITHOUT_THE_REAL_ONE]
    done = subprocess.run(command, input=TWO, capture_output=True, cwd=Path(__file__).parents[2])
    assert done.stdout == b"[[-1. -1. -1. -1.]] 7\n" and done.returncode == 0, done.stderr.decode()


def test_the_real_packages_tools_run_on_our_sessions(tmp_path):
    source = "g (float[n, 4] x) => (float[n, 1] y) <float[4, 1] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    (tmp_path / "model.onnx").write_bytes(model(source))

    def quantised(name):
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            batches = iter([{"x": X}, {"x": 2 * X}])

            def get_next(self):
                return next(self.batches, None)

        quantization.quantize_static(tmp_path / "model.onnx", tmp_path / name, Reader())
        tensors = onnx.load(tmp_path / name).graph.initializer
        return quantization.calibrate.onnxruntime, {t.name: onnx.numpy_helper.to_array(t) for t in tensors}

    runtime, expected = quantised("theirs.onnx")
    assert runtime is real
    ep_cuda.ort.install("cpu")
    runtime, tensors = quantised("ours.onnx")
    assert runtime is ep_cuda.ort and "y_scale" in tensors
    np.testing.assert_equal(tensors, expected)
    ep_cuda.ort.uninstall()
    assert not hasattr(ep_cuda.ort, "quantization")


def test_a_package_that_was_imported_too_early_is_named(monkeypatch):
    early = types.ModuleType("_early.voice")
    early.InferenceSession = real.InferenceSession
    monkeypatch.setitem(sys.modules, early.__name__, early)
    with pytest.warns(UserWarning, match="_early.* imported the real onnxruntime already"):
        ep_cuda.ort.install("emulator")


@pytest.mark.parametrize("arguments", [{"provider": CUDA}, {"precision": "fp8"}, {"fused": False}], ids=str)
def test_a_bad_argument_installs_nothing(arguments):
    with pytest.raises(ep_cuda.Error, match=next(iter(arguments))):
        ep_cuda.ort.install(**arguments)
    assert sys.modules["onnxruntime"] is real


def test_the_options_of_install_reach_each_session():
    ep_cuda.ort.install("emulator", precision="fp16", inplace=False)
    session = ep_cuda.ort.InferenceSession(TWO, providers=[(CUDA, {"use_tf32": 0})])._engine.session
    assert (session._options["precision"], session._options["inplace"]) == ("fp16", False)

"""What a fresh process imports before it has a session."""

import subprocess
import sys

import pytest


def in_fresh_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["InferenceSession", "ort.InferenceSession"])
def test_sympy_waits_until_onnx_ir_needs_it(name):
    in_fresh_process(f"""
import sys, ep_cuda
ep_cuda.{name}
assert "sympy" not in sys.modules
""")


def test_onnx_ir_and_sympy_work_as_ever_afterwards():
    in_fresh_process("""
import ep_cuda
ep_cuda.InferenceSession
import onnx_ir
assert (onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 7}) == 8
import sympy
assert sympy.__file__ and isinstance(sympy.Max(*sympy.symbols("a b")), sympy.Max)
""")


def test_the_passes_wait_for_a_model_that_is_not_cached():
    in_fresh_process("""
import sys, ep_cuda
ep_cuda.InferenceSession
late = {"ep_cuda.graph.passes.pipeline", "ep_cuda.executor.analysis.shape_inference", "onnx.reference"}
assert late.isdisjoint(sys.modules)
""")

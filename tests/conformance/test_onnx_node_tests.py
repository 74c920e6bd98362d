"""ONNX's own node tests, through ep_cuda.backend."""

import re
import secrets

import ml_dtypes
import numpy as np
import onnx
import pytest
from packaging.version import Version

import ep_cuda
from tests.node_cases import compare, every_case, run_case
from tests.op_table import TEXT_AND_IMAGES

NUMPYS_DRAWS = "it expects the very numbers of NumPy's generator, which the specification does not ask for"
EXPECTED_FAILURES = {
    **{f"test_bernoulli{a}{b}": NUMPYS_DRAWS for a in ("", "_double", "_seed") for b in ("", "_expanded")},
    **{f"test_training_dropout{a}{b}": NUMPYS_DRAWS for a in ("", "_default") for b in ("", "_mask")},
    **dict.fromkeys(
        ("test_dft_inverse", "test_dft_inverse_opset19"),
        "it expects rounding noise of 1.9e-7, to within 1e-7, where the exact result and ours are 0",
    ),
    "test_attention_4d_causal_fp16_expanded": (
        "it expects sums rounded to float16 at each step; in float32, two results differ by 2 units"
    ),
}
if Version(onnx.__version__) >= Version("1.24"):
    EXPECTED_FAILURES["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"] = (
        "it counts what ceil mode puts beyond the input as padding, of which the node has none"
    )
else:
    EXPECTED_FAILURES |= dict.fromkeys(
        (
            "test_maxunpool_export_with_output_shape",
            "test_resize_downsample_scales_linear_align_corners",
            "test_resize_downsample_scales_cubic_align_corners",
        ),
        "onnx 1.24 corrects what it expects",
    )
with np.errstate(invalid="ignore"):
    CASTS_WRAP = bool(np.float32([25]).astype(ml_dtypes.int4)[0])
if CASTS_WRAP:
    EXPECTED_FAILURES |= {
        f"test_{op}_{source}_to_{target}{suffix}": "it expects this ml_dtypes' result for an undefined cast"
        for op, suffix in (("cast", ""), ("castlike", ""), ("castlike", "_expanded"))
        for source in ("FLOAT", "FLOAT16")
        for target in ("INT4", "UINT4", "INT2", "UINT2")
    }


def may_use_the_cpu(case):
    graph = case.model.graph
    has_strings = any(port.type.tensor_type.elem_type == onnx.TensorProto.STRING for port in graph.input)
    return has_strings or any(
        node.domain.startswith("ai.onnx.") or node.op_type in TEXT_AND_IMAGES for node in graph.node
    )


def marks(name):
    if name in EXPECTED_FAILURES:
        yield pytest.mark.xfail(reason=EXPECTED_FAILURES[name])
    if "_expanded" in name:  # a case again, as the function that defines its op
        yield pytest.mark.full


REGEXES = [name for name in every_case() if name.startswith("test_regex_full_match")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=list(marks(name))) for name in every_case() if name not in REGEXES]
)
def test_node(provider, name, monkeypatch):
    monkeypatch.setattr(secrets, "randbits", lambda bits: 0)  # or a random op could pass by chance
    case = every_case()[name]
    fallback = run_case(case, "CUDA" if provider == "cuda" else "CPU")
    assert fallback is None or may_use_the_cpu(case), fallback


@pytest.mark.parametrize("name", REGEXES)
def test_regex_node(name):
    """Not a GPU test: it launches no kernel, and a machine with a GPU may lack google-re2."""
    run_case(every_case()[name], "CPU")


def cpu_marks(name):
    yield pytest.mark.full
    if reason := EXPECTED_FAILURES.get(name):
        yield pytest.mark.xfail(reason=reason, strict=reason != NUMPYS_DRAWS)  # those may pass by chance
    if re.fullmatch(r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?", name):
        yield pytest.mark.xfail(reason="node by node, the sum is rounded to 1 before Log sees it")


@pytest.mark.parametrize("name", [pytest.param(name, marks=list(cpu_marks(name))) for name in every_case()])
def test_node_on_the_cpu_provider(name):
    case = every_case()[name]
    session = ep_cuda.InferenceSession(case.model, "cpu")
    compare(case, lambda feeds: session.run(None, feeds))

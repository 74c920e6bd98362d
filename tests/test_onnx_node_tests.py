"""ONNX's own node tests, through ep_cuda.backend."""

import secrets

import onnx
import pytest

from tests.node_cases import every_case, run_case

NUMPYS_DRAWS = "it expects the very numbers of NumPy's generator, which the specification does not ask for"
EXPECTED_FAILURES = {
    **{f"test_bernoulli{a}{b}": NUMPYS_DRAWS for a in ("", "_double", "_seed") for b in ("", "_expanded")},
    **{f"test_training_dropout{a}{b}": NUMPYS_DRAWS for a in ("", "_default") for b in ("", "_mask")},
    **dict.fromkeys(
        ("test_dft_inverse", "test_dft_inverse_opset19"),
        "it expects rounding noise of 1.9e-7, to within 1e-7, where the exact result and ours are 0",
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what ceil mode puts beyond the input as padding, of which the node has none"
    ),
    "test_attention_4d_causal_fp16_expanded": (
        "it expects sums rounded to float16 at each step; in float32, two results differ by 2 units"
    ),
}
TEXT_AND_IMAGES = {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}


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


@pytest.mark.parametrize("name", [pytest.param(name, marks=list(marks(name))) for name in every_case()])
def test_node(provider, name, monkeypatch):
    monkeypatch.setattr(secrets, "randbits", lambda bits: 0)  # or a random op could pass by chance
    case = every_case()[name]
    fallback = run_case(case, "CUDA" if provider == "cuda" else "CPU")
    assert fallback is None or may_use_the_cpu(case), fallback

"""ONNX's own node tests, through ep_cuda.backend."""

import onnx
import pytest

from tests.node_cases import every_case, run_case

EXPECTED_FAILURES = {}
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
def test_node(provider, name):
    case = every_case()[name]
    fallback = run_case(case, "CUDA" if provider == "cuda" else "CPU")
    assert fallback is None or may_use_the_cpu(case), fallback

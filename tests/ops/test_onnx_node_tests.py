"""ONNX's own node tests, for every op that the registry has."""

import functools
import warnings

import numpy as np
import onnx
import pytest

import ep_cuda
from ep_cuda.registry.table import entries
from tests.harness import assert_same

OP_TYPES = sorted(name for _, name in entries())
# The types that have no kernel yet. Their cases must still be right, through the CPU provider.
NOT_AS_KERNELS = {"Cast": ("FLOAT8", "FLOAT6", "FLOAT4", "INT4", "INT2", "STRING")}


@functools.cache
def cases_by_op():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = {}
    for case in cases:
        op_types = {node.op_type for node in case.model.graph.node}
        if op_types - {"Constant"} <= set(OP_TYPES) and "expanded" not in case.name:
            for op_type in op_types:
                found.setdefault(op_type, []).append(case)
    return found


def as_value(example):
    if isinstance(example, onnx.TensorProto):
        return onnx.numpy_helper.to_array(example)
    if isinstance(example, list):
        return [as_value(item) for item in example]
    return None if example is None else np.asarray(example)


def run_cases(op_type, provider):
    cases = cases_by_op().get(op_type, [])
    for case in cases:
        may_fall_back = any(word in case.name for word in NOT_AS_KERNELS.get(op_type, ()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ep_cuda.FallbackWarning)
            session = ep_cuda.InferenceSession(
                case.model, provider, precision="fp32", cpu_fallback=may_fall_back
            )
        for inputs, outputs in case.data_sets:
            feeds = {
                port.name: as_value(value)
                for port, value in zip(case.model.graph.input, inputs, strict=False)
            }
            try:
                assert_same(session.run(None, feeds), as_value(list(outputs)), case.rtol, case.atol)
            except (AssertionError, ep_cuda.Error) as error:
                pytest.fail(f"{case.name}: {error}")
    return len(cases)


# One test, because ONNX takes long to generate its cases and each test process would do so again.
def test_node_tests(provider):
    counts = {op_type: run_cases(op_type, provider) for op_type in OP_TYPES}
    for op_type in (
        "Shrink",
        "Round",
        "ThresholdedRelu",
        "Resize",
        "Identity",
        "SequenceInsert",
        "SplitToSequence",
    ):
        assert counts[op_type] > 0

"""ONNX's node tests. `python -m tests.node_cases REGEX` runs those whose names or op types match."""

import functools
import os
import re
import sys
import warnings

import numpy as np
import onnx

import ep_cuda
import ep_cuda.backend
from tests.harness import assert_same


@functools.cache
def every_case():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases()}


def as_value(example):
    if isinstance(example, onnx.TensorProto):
        return onnx.numpy_helper.to_array(example)
    if isinstance(example, list):
        return [as_value(item) for item in example]
    return None if example is None else np.asarray(example)


def compare(case, run):
    for inputs, outputs in case.data_sets:
        feeds = {port.name: as_value(x) for port, x in zip(case.model.graph.input, inputs, strict=False)}
        for actual, expected in zip(run(feeds), as_value(list(outputs)), strict=True):
            is_bfloat16 = getattr(expected, "dtype", None) == "bfloat16"
            # ONNX's runner allows bfloat16 two units in the last place, whatever the case says.
            assert_same(actual, expected, max(case.rtol, 2**-6 * is_bfloat16), case.atol)


def run_case(case, device):
    """Returns the warning about nodes that ran on the CPU, if any did."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ep_cuda.FallbackWarning)
        prepared = ep_cuda.backend.prepare(case.model, device, precision="fp32")
    compare(case, prepared.run)
    return next((str(w.message) for w in caught if w.category is ep_cuda.FallbackWarning), None)


def main(pattern):
    os.environ.setdefault("EP_CUDA_EMULATOR_CHECK", "1")
    passed = on_cpu = failed = 0
    for name, case in every_case().items():
        if any(re.fullmatch(pattern, text) for text in (name, *(n.op_type for n in case.model.graph.node))):
            try:
                fallback = run_case(case, "CPU")
            except Exception as error:
                failed += 1
                print(f"FAILED {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
                continue
            passed, on_cpu = passed + 1, on_cpu + bool(fallback)
            if fallback:
                print(f"on the CPU {name}: {fallback.partition('them: ')[2][:200]}")
    print(f"{passed} passed, {on_cpu} of them with nodes on the CPU; {failed} failed")


if __name__ == "__main__":
    main(sys.argv[1])

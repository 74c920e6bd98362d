"""Small graphs whose constants are spelled by their names, and onnxruntime's answers for them."""

import re

import numpy as np
import onnxruntime

from tests.harness import launches
from tests.models import build, i64


def graph(nodes, feeds, outputs="y", constants=None, **options):
    """In `nodes`, {1,-2} is a list of integers, and #0.5 a scalar of the first feed's type."""
    constants, dtype = dict(constants or {}), next(iter(feeds.values())).dtype

    def named(array):
        constants[name := f"literal_{len(constants)}"] = array
        return name

    nodes = re.sub(r"\{([-\d, ]+)\}", lambda found: named(i64(list(map(int, found[1].split(","))))), nodes)
    nodes = re.sub(r"#([-\w.]+)", lambda found: named(np.array(float(found[1]), dtype)), nodes)
    return build(nodes, feeds, outputs, constants, **({"opset": 20} | options))


def expected(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def verify(check, model, feeds, count=None, tolerance=2e-5):
    """It gives onnxruntime's results, in `count` launches."""
    if count is not None:
        assert len(kernels := launches(model, feeds)) == count, kernels
    check(model, feeds, expected(model, feeds), rtol=tolerance, atol=tolerance)

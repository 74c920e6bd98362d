"""What the tests of the recurrent and attention ops share."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ep_cuda
from tests.models import FLOATS, build

# Twice the error of one rounding for the half types, and room for the order of the sums for the others.
_TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5, "float64": 1e-13}


def tolerances(dtype):
    return {"rtol": _TOLERANCES[dtype], "atol": min(_TOLERANCES[dtype], 1e-5)}


def sparse_node(op_type, order, feeds, outputs, opset, *, symbolic=False, **attributes):
    """One node that omits the inputs of `order` which are not fed, and the outputs that are named "_"."""
    inputs = ",".join(name if name in feeds else "" for name in order.split()).rstrip(",").split(",")
    node = helper.make_node(
        op_type, inputs, [name.strip("_") for name in outputs.split()], "node", **attributes
    )
    shapes = {name: [None] * x.ndim for name, x in feeds.items()} if symbolic else None
    return build([node], feeds, " ".join(node.output), shapes=shapes, opset=opset)


def widened(feeds):
    return {name: x.astype(float) if x.dtype.name in FLOATS else x for name, x in feeds.items()}


def by_reference(model, feeds, dtype):
    """What ONNX's evaluator gives in float64, rounded once."""
    with np.errstate(all="ignore"):
        return [y.astype(dtype) for y in ReferenceEvaluator(model).run(None, widened(feeds))]


def by_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def assert_refused(provider, model, feeds, complaint):
    with pytest.raises(ep_cuda.Error, match=f"'node'.*{complaint}"):
        ep_cuda.InferenceSession(model, provider, cpu_fallback=False).run(None, feeds)


def explained(provider, model, feeds):
    return ep_cuda.InferenceSession(model, provider).explain(feeds).to_dict()

"""SmolLM2, as onnxruntime's quantiser leaves it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import session_on
from tests.workloads import exports

pytestmark = [pytest.mark.workload, pytest.mark.download]


@pytest.fixture(scope="module", params=["torchscript", "dynamo"])
def path(request):
    """It is kept beside the export."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = Path(exports.SMOLLM2.exported(request.param))
    path = source.parent / f"four-bits-onnxruntime-{onnxruntime.__version__}.onnx"
    if not path.exists():
        # For a Gather it raises the opset without converting the nodes, which breaks older ones.
        ops = ("MatMul", "Gather") if request.param == "dynamo" else ("MatMul",)
        quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, op_types_to_quantize=ops)
        quantiser.process()
        onnx.save(quantiser.model.model, unfinished := path.with_suffix(".part"), format="protobuf")
        unfinished.replace(path)
    return str(path)


def test_it_gives_onnxruntimes_logits(provider, path):
    session = ep_cuda.InferenceSession(path, provider, precision="fp32", cpu_fallback=False)
    oracle = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for sizes in ((1, 1, 6), (2, 13, 0)):  # one row, and several
        feeds = exports.SMOLLM2.feeds(*sizes)
        for actual, expected in zip(session.run(None, feeds), oracle.run(None, feeds), strict=True):
            assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_layer_takes_four_packed_products_for_a_token(path, precision):
    session, feeds = session_on(RecordingDevice(), path, precision=precision), exports.SMOLLM2.feeds(1, 1, 20)
    report = session.explain(feeds, donate=[name for name in feeds if "past" in name]).to_dict()
    kernels = [launch["kernel"] for launch in report["launches"]]
    assert sum(kernel.startswith("matvec") for kernel in kernels) == 4 * 30 + 1
    assert sum(kernel.startswith("matvec_packed") for kernel in kernels) >= 4 * 30
    assert len(kernels) <= 160

import numpy as np
import onnx

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


def model(graph, header=""):
    """Bytes, from ONNX's text syntax."""
    head = f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3] {header}>'
    return onnx.parser.parse_model(f"{head} {graph}").SerializeToString()


# y is -x, and z is its absolute value.
TWO = model("g (float[batch, 4] x) => (float[batch, 4] y, float[batch, 4] z) { y = Neg(x) z = Abs(y) }")
SUM = model("g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add(a, b) }")
WEIGHTED = model("g (float[n, 4] x) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) }")

"""Loading, validation and passes over the model. Private."""

from ep_cuda.graph.lazy_sympy import import_onnx_ir

import_onnx_ir()

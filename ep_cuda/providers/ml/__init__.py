"""The ops of classical machine learning for the CPU provider, in NumPy."""

from onnx.reference.op_run import OpRun

from ep_cuda.providers.ml.maps import ZipMap

ML_OPS: list[type[OpRun]] = [ZipMap]

"""Turns a model into programs and runs them. Private."""

import ep_cuda.graph  # noqa: F401  # it imports onnx-ir the quick way

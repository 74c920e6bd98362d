"""The ops that take or give maps."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from ep_cuda.core.dtypes import Array


class ZipMap(OpRun):
    """The reference lacks it, and scikit-learn's classifiers end in it."""

    op_domain = "ai.onnx.ml"

    def _run(self, x: Array, **labels: Any) -> tuple[list[dict[Any, float]]]:
        keys = labels.get("classlabels_int64s") or labels["classlabels_strings"]
        return ([dict(zip(keys, row, strict=True)) for row in np.atleast_2d(x).tolist()],)

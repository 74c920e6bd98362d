"""Under `--restored`, every session runs on an analysis that has been stored and read back."""

import numpy as np
import pytest

from ep_cuda.executor import model_cache
from ep_cuda.executor.analysis.decoding import decode
from ep_cuda.executor.analysis.encoding import encode
from ep_cuda.executor.analysis.stored_form import Unstorable


class RoundTrip(model_cache.ModelCache):
    """In memory, and for models of any size. One that cannot be stored fails its test."""

    def get(self, model, settings, weights, run, make):
        if self._policy != "none":  # a test of the real cache
            return super().get(model, settings, weights, run, make)
        is_first, self._is_used = not self._is_used, True
        analysis = make(run)
        if not (is_first and settings.device_provider) or model_cache._may_use_registered_ops(model):
            return analysis
        try:
            table, arrays = encode(analysis, weights, run)
        except Unstorable as error:
            pytest.fail(f"The model cache cannot store {error}.")
        data = np.frombuffer(b"".join(arrays.pieces()), np.uint8)
        vars(weights).clear()
        return decode(table, data, model, weights, run, settings.host_provider)

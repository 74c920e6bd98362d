"""Vocabulary shared by every layer: errors, dtypes, sizes and tensors. Private."""

import ep_cuda.core.own_code  # noqa: F401  # it notes the time, before any other module is read

"""Vocabulary shared by every layer: errors, dtypes, sizes and tensors. Private."""

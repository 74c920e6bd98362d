"""The SAMPLES of every module in tests/ops."""

import importlib
import pkgutil

import pytest

from tests import ops

EVERY_SAMPLE = [
    pytest.param(sample, dtype, id=f"{module.name.removeprefix('test_')}-{number}-{dtype}")
    for module in pkgutil.iter_modules(ops.__path__)
    for number, sample in enumerate(
        getattr(importlib.import_module(f"tests.ops.{module.name}"), "SAMPLES", ())
    )
    for dtype in sample.dtypes
]

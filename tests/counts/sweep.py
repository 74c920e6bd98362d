"""Runs requests whose counts differ in one session, beside onnxruntime."""

from collections import Counter
from unittest import mock

import numpy as np
import onnxruntime

import ep_cuda
from ep_cuda.executor.compile import program_cache
from tests.harness import assert_same
from tests.models import build, f32, i64, random

ROWS = 300
# The first is a constant of its program. The others lie in two ranges, at whose ends some of them are.
COUNTS = 7, 40, 0, 300, 2, 1, 257, 256, 3, 33, 7, 299, 0, 5
# `rows` are those of x that `mask` chooses, and `n` is their number.
CHOOSING = """
    found = NonZero(mask)  at = Squeeze(found, zero)  rows = Gather(x, at)  n = Shape(at)
"""
CONSTANTS = {
    "zero": i64([0]),
    "one": i64([1]),
    "two": i64([2]),
    "ten": i64([10]),
    "last": i64([-1]),
    "far": i64([2**31]),
    "origin": i64(0),
    "unit": i64(1),
    "half": f32(0.5),
}


def mask_of(count, size=ROWS, seed=0):
    return np.random.default_rng([count, seed]).permutation(size) < count


def requests(counts=COUNTS, width=8, dtype="float32"):
    return [{"x": random((ROWS, width), dtype, n), "mask": mask_of(n)} for n in counts]


def choosing(nodes, outputs="y", constants=None, feeds=None, opset=20):
    text, known = CHOOSING + nodes, CONSTANTS | (constants or {})
    used = {name: value for name, value in known.items() if name in text}
    return build(text, feeds or requests()[0], outputs, used, opset=opset)


class Sweep:
    """`built` counts the segments, the programs, which are the segments that end a run, and the failures."""

    def __init__(self, model, provider="emulator", precision="fp32", **options):
        self.session = ep_cuda.InferenceSession(model, provider, precision=precision, **options)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.oracle = onnxruntime.InferenceSession(model.SerializeToString(), settings)
        self.built, self.segments = Counter(), []
        self._specialise = program_cache.specialise

    def _counted(self, *arguments):
        self.built["failures"] += 1
        self.segments.append(segment := self._specialise(*arguments))
        self.built.update(failures=-1, segments=1, programs=int(segment.pause is None))
        return segment

    def run(self, feeds, **manner):
        with mock.patch.object(program_cache, "specialise", self._counted):
            return self.session.run(None, feeds, **manner)

    def check(self, every, tolerance=0.0, **manner):
        """The results are read after the last run, so that one which a later run overwrites shows."""
        results = [self.run(feeds, **manner) for feeds in every]
        for found, feeds in zip(results, every, strict=True):
            on_host = [x.numpy() if isinstance(x, ep_cuda.DeviceArray) else x for x in found]
            assert_same(on_host, self.oracle.run(None, feeds), tolerance, tolerance)
        return self.built

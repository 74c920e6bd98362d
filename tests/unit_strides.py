"""Gives each axis of length 1 a stride that no kernel may depend on.

`pytest -p tests.unit_strides` does so in every test; those that count launches may then fail.
"""

import contextlib
import itertools

import pytest

from ep_cuda.core.tensor import each_tensor
from ep_cuda.executor.compile.specialiser import Specialiser
from tests.generated.sabotage import replaced

# 0 and 1 look like a broadcast and like contiguity, and multiples of 8 like alignment.
STRIDES = (1_000_003, -7, 0, 4096, 1, -64, 3)


@contextlib.contextmanager
def scrambled(strides=STRIDES):
    """In the inputs of every node that is lowered meanwhile."""

    def scrambled_step(step_of, specialiser, task):
        step, source = step_of(specialiser, task), itertools.cycle(strides)

        def scramble(tensor):
            axes = zip(tensor.shape, tensor.strides, strict=True)
            return tensor.view(tensor.shape, [next(source) if n == 1 else stride for n, stride in axes])

        step.inputs = [each_tensor(x, scramble) if hasattr(x, "strides") else x for x in step.inputs]
        return step

    with replaced(Specialiser._step, scrambled_step):
        yield


@pytest.fixture(autouse=True)
def _in_every_test(request):
    first = sum(request.node.nodeid.encode()) % len(STRIDES)
    with scrambled(STRIDES[first:] + STRIDES[:first]):
        yield

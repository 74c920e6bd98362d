"""The race detector's summaries against the definition of a race, on random programs."""

import itertools
import os
import random
from typing import NamedTuple

import numpy as np
import pytest

from ep_cuda.device.emulator import FaultKind, KernelFault
from tests.emulator.harness import load, run, source_of, updated

READ, WRITE, ATOMIC, WARP_BARRIER, BARRIER = range(5)
INTERPRETER = """struct Step { int action, block, thread, offset, width; };
#define ACCESS(load, store, value)                                               \\
  if (step.action == 0) asm volatile("{.reg .b64 x, y;" load ", [%0];}" :: "l"(at)); \\
  else asm volatile(store " [%0], " value ";" :: "l"(at));
__global__ void kernel(const Step* steps, int count, char* global, int in_shared) {
  __shared__ __align__(16) char shared[32];
  if (threadIdx.x < 2) ((int4*)shared)[threadIdx.x] = {};
  __syncthreads();
  for (int i = 0; i < count; ++i) {
    const Step step = steps[i];
    char* at = (in_shared ? shared : global) + step.offset;
    if (step.action == 4) __syncthreads();
    else if (step.action == 3) __syncwarp();
    else if (step.block != blockIdx.x || step.thread != threadIdx.x) continue;
    else if (step.action == 2) atomicAdd((int*)at, 1);
    else if (step.width == 1) { ACCESS("ld.u8 x", "st.u8", "0") }
    else if (step.width == 2) { ACCESS("ld.u16 x", "st.u16", "0") }
    else if (step.width == 4) { ACCESS("ld.u32 x", "st.u32", "0") }
    else if (step.width == 8) { ACCESS("ld.u64 x", "st.u64", "0") }
    else { ACCESS("ld.v2.u64 {x, y}", "st.v2.u64", "{0, 0}") }
  }
}"""


class Step(NamedTuple):
    action: int
    block: int
    thread: int
    offset: int
    width: int


def random_step(generator):
    (action,) = generator.choices(range(5), weights=(9, 2, 1, 2, 1))
    width = 4 if action == ATOMIC else generator.choice([1, 2, 4, 8, 16, 16, 16])
    block, thread = int(generator.random() < 0.1), generator.choice([0, 0, 1, 2, 32, 33])
    return Step(action, block, thread, generator.randrange(0, 32, width), width)


def has_race(steps, in_shared):
    for (i, a), (j, b) in itertools.combinations(enumerate(steps), 2):
        if max(a.action, b.action) > ATOMIC or a.action == b.action != WRITE:
            continue
        if a.offset >= b.offset + b.width or b.offset >= a.offset + a.width:
            continue
        between = {step.action for step in steps[i:j]}
        same_warp = a.thread // 32 == b.thread // 32
        ordered = a.thread == b.thread or BARRIER in between or (same_warp and WARP_BARRIER in between)
        if not (ordered if a.block == b.block else in_shared):
            return True
    return False


@pytest.mark.parametrize("in_shared", [False, True])
def test_exactly_the_programs_that_race_are_reported(checked, monkeypatch, in_shared):
    # With one worker no two accesses are simultaneous, and the detector is exact.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    function, generator, verdicts = load(checked, INTERPRETER), random.Random(0), []
    for _ in range(2000):
        steps = [random_step(generator) for _ in range(generator.randrange(2, 16))]
        arguments = (source_of(np.int32(steps)), np.int32(len(steps)), updated(np.zeros(32, np.uint8)))
        found = None
        try:
            run(checked, function, 2, 34, *arguments, np.int32(in_shared))
        except KernelFault as fault:
            found = fault.kind
        race = FaultKind.SHARED_RACE if in_shared else FaultKind.GLOBAL_RACE
        assert found == (race if has_race(steps, in_shared) else None), steps
        verdicts.append(found is None)
    assert 0.25 < np.mean(verdicts) < 0.75

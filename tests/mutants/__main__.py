"""Fuzzes the loader. A case is a number, from which its model and its mutations follow."""

import argparse
import collections
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np

import ep_cuda
from ep_cuda.core import limits
from tests.mutants import seeds as corpus
from tests.mutants.mutations import mutant
from tests.mutants.trial import Verdict, try_model

_SPARE_BYTES = 1 << 30
_CPU_SECONDS = 10
_WALL_SECONDS = 180  # for a case that waits for ever


def make_case(number, groups):
    rng = random.Random(number)
    seed = rng.choice(rng.choice(groups))
    data, feeds, mutations = mutant(seed, rng)
    return data, feeds, rng.choice(["tf32", "tf32", "fp16"]), f"{seed.name} after {', '.join(mutations)}"


def work(numbers, groups, provider, pipe):
    """In a child process, whose address space may grow only so far."""
    if provider == "emulator":  # it reserves its heap, which memory_limit bounds, once for all sessions
        keeper = ep_cuda.InferenceSession(groups[0][0].model, provider)
        keeper.run(None, groups[0][0].feeds)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limits.HOST_BYTES = _SPARE_BYTES // 4  # as on a host with no more memory than that
    for number in numbers:
        data, feeds, precision, _ = make_case(number, groups)
        # This signal kills, so it also ends a case that is stuck outside Python.
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * _CPU_SECONDS + 1)
        pipe.send(try_model(data, feeds, provider, precision, _CPU_SECONDS))


def verdicts(numbers, groups, provider):
    """A child that dies or hangs is replaced, and its case is a fault."""
    context = multiprocessing.get_context("fork")
    while numbers:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(numbers, groups, provider, theirs))
        child.start()
        theirs.close()
        try:
            while numbers:
                number, numbers = numbers[0], numbers[1:]
                if not ours.poll(_WALL_SECONDS):
                    yield number, Verdict("fault", "a hang")
                    break
                yield number, ours.recv()
        except EOFError:
            child.join()
            yield number, Verdict("fault", f"a dead process, with status {child.exitcode}")
        finally:
            child.kill()
            child.join()


def main():
    parser = argparse.ArgumentParser("python -m tests.mutants", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first case")
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--provider", choices=["plan", "emulator", "cpu"], default="plan")
    parser.add_argument("--node-tests", action="store_true", help="also start from ONNX's node tests")
    parser.add_argument("--vague", action="store_true", help="also list the vague refusals")
    parser.add_argument("--save", type=Path, help="a folder for the models that are listed")
    options = parser.parse_args()
    os.environ.setdefault("EP_CUDA_EMULATOR_CHECK", "1")
    np.random.seed(0)  # some node tests draw their inputs
    groups = [corpus.structured_seeds(), corpus.sample_seeds()]
    groups += [corpus.node_test_seeds()] * 4 if options.node_tests else []

    counts, listed, deadline = collections.Counter(), set(), time.monotonic() + options.seconds
    numbers = range(options.first, options.first + options.cases)
    for number, verdict in verdicts(numbers, groups, options.provider):
        counts[verdict.kind] += 1
        if verdict.kind in ("fault", "vague" * options.vague) and verdict.place not in listed:
            listed.add(verdict.place)
            data, _, _, story = make_case(number, groups)
            print(f"{verdict.kind} {number}, {story}: {verdict.place}\n{verdict.detail}", flush=True)
            if options.save:
                (options.save / f"{number}.onnx").write_bytes(data)
        if time.monotonic() > deadline:
            break
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("accepted", "refused", "vague", "fault")))
    return bool(counts["fault"])


if __name__ == "__main__":
    sys.exit(main())

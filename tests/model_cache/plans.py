"""Prints what sessions would upload and launch, and whether each came from the model cache.

python -m tests.model_cache.plans PRECISION MODEL ...
"""

import contextlib
import hashlib
import itertools
import json
import sys
import warnings
from unittest import mock

from ep_cuda.core.arrays import pieces
from ep_cuda.core.errors import InputError
from ep_cuda.device.recording import RecordingDevice
from ep_cuda.executor import model_cache
from ep_cuda.executor.analysis import analysis
from ep_cuda.executor.compile.precompile import _requests
from ep_cuda.executor.report.report import Report
from tests.harness import session_on


def plan(path, precision):
    device = RecordingDevice()
    device.compiles_ahead = False
    with mock.patch.object(analysis, "_analyse", wraps=analysis._analyse) as analyse:
        session = session_on(device, path, precision=precision)
    programs = session._executor.programs
    subgraph, weights, reports = programs.subgraph(None, {}), hashlib.sha256(), []
    for buffer in subgraph.analysis.weights:
        for piece in pieces(buffer.contents):
            weights.update(piece)
    for request in itertools.islice(_requests(subgraph), 3):
        with contextlib.suppress(InputError):  # the sizes are made up
            segments = list(programs.dry_run(request, 1, 64 << 20))
            kernels = [launch.kernel for segment in segments for launch, _ in segment.every_launch]
            reports += (
                Report(segments, device.name).to_dict(),
                hashlib.sha256(repr(kernels).encode()).hexdigest(),
            )
    source = session._executor.model_cache.why_not or ("analysed" if analyse.called else "restored")
    return {"model": path, "source": source, "weights": weights.hexdigest(), "reports": reports}


if __name__ == "__main__":
    model_cache._FEWEST_NODES = 0
    warnings.simplefilter("ignore")
    print(json.dumps([plan(path, sys.argv[1]) for path in sys.argv[2:]]))

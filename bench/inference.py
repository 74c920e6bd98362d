"""Group `model`: whole encoders, beside torch and onnxruntime-gpu with the same weights and inputs."""

import functools
from collections.abc import Iterator

import onnx

from bench import onnxruntime_peer, torch_peer
from bench.checks import oracle
from bench.models import BERT_BASE, MINILM, TINY, Config, encoder, encoder_feeds
from bench.record import Row, Timing
from bench.rig import Rig, SessionOn
from ep_cuda.core.dtypes import Array

_TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3}


class _Workload:
    """What the rows of one model share. It is built on first use, so that a failure falls to a row."""

    def __init__(self, rig: Rig, config: Config) -> None:
        self._rig, self._config = rig, config
        self.tokens = 8 if rig.rehearsal else 128
        self._expected: dict[int, Array] = {}
        self._sessions: dict[str, SessionOn] = {}

    @functools.cached_property
    def _model(self) -> onnx.ModelProto:
        return encoder(self._config)

    def measure(self, precision: str, batch: int) -> Timing:
        rig, config, model = self._rig, self._config, self._model
        feeds = encoder_feeds(config, batch, self.tokens)
        if batch not in self._expected:
            self._expected[batch] = oracle(model)(feeds)
        if precision not in self._sessions:
            self._sessions = {precision: SessionOn(rig.device, model, precision)}
        expected, tolerance = self._expected[batch], _TOLERANCES[precision]
        ours = rig.time_ours(self._sessions[precision], feeds, expected, tolerance)

        in_torch = functools.partial(torch_peer.encoder, rig, config, model, feeds, precision)
        peers = {
            "torch": lambda: in_torch(captured=False),
            "torch-graph": lambda: in_torch(captured=True),
            "onnxruntime-gpu": lambda: onnxruntime_peer.session(rig, model, feeds, precision),
        }
        times, absent = rig.time_peers(peers, expected, tolerance)
        return Timing(ours, times, f"{1000 * batch / ours:,.0f} sentences/s", absent)


def rows(rig: Rig) -> Iterator[Row]:
    for config in (TINY,) if rig.rehearsal else (MINILM, BERT_BASE):
        workload = _Workload(rig, config)
        for precision in _TOLERANCES:
            for batch in (1, 2) if rig.rehearsal else (1, 32):
                measure = functools.partial(workload.measure, precision, batch)
                yield Row(
                    "model", f"{config.name}, {workload.tokens} tokens", precision, measure, {"batch": batch}
                )

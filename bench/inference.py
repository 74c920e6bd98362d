"""Group `model`: whole networks, beside their peers with the same weights, inputs and precision."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx

from bench import models, onnxruntime_peer, resnet, tensorrt_peer, torch_peer
from bench.checks import oracle
from bench.record import Row, Timing
from bench.rig import Contender, Problem, Rig
from ep_cuda.core.dtypes import Array

BATCHES = (1, 32)
TOKENS, _REHEARSED_TOKENS = 128, 8
UNTUNED, TENSORRT = "ours-untuned", "TensorRT"
_TOLERANCES = {"tf32": 1e-2, "fp16": 2e-2}
PRECISIONS = tuple(_TOLERANCES)


@dataclass
class Workload:
    """What the rows of one model share. It is built on first use, so that a failure falls to a row."""

    name: str
    items: str  # what a batch holds
    build: Callable[[], onnx.ModelProto]
    feeds: Callable[[int], Mapping[str, Array]]
    in_torch: Callable[[torch_peer.Torch, Problem], torch_peer.Forward]
    _expected: dict[int, Array] = field(default_factory=dict)

    @functools.cached_property
    def _model(self) -> onnx.ModelProto:
        return self.build()

    def measure(self, rig: Rig, precision: str, batch: int) -> Timing:
        feeds = self.feeds(batch)
        if batch not in self._expected:
            self._expected[batch] = oracle(self._model)(feeds)
        problem = Problem(self._model, feeds, self._expected[batch], precision, _TOLERANCES[precision])
        untuned, ours = rig.time_tuned(problem)

        peers: dict[str, Callable[[], Contender]] = {
            mode: functools.partial(torch_peer.model, rig, problem, self.in_torch, mode)
            for mode in torch_peer.MODES
        }
        peers |= {
            "onnxruntime-gpu": lambda: onnxruntime_peer.session(rig, problem, captured=False),
            "onnxruntime-gpu-graph": lambda: onnxruntime_peer.session(rig, problem, captured=True),
            TENSORRT: lambda: tensorrt_peer.engine(rig, problem),
        }
        times, absent = rig.time_peers(peers, problem)
        context = {UNTUNED: untuned} | ({TENSORRT: times.pop(TENSORRT)} if TENSORRT in times else {})
        return Timing(ours, times, f"{1000 * batch / ours:,.0f} {self.items}/s", absent, context)


def _encoder(config: models.Config, tokens: int) -> Workload:
    return Workload(
        config.name,
        "sentences",
        lambda: models.encoder(config),
        lambda batch: models.encoder_feeds(config, batch, tokens),
        functools.partial(torch_peer.encoder, config),
    )


def _resnet(config: resnet.Config) -> Workload:
    return Workload(
        config.name,
        "images",
        lambda: resnet.resnet(config),
        lambda batch: resnet.resnet_feeds(config, batch),
        torch_peer.resnet,
    )


def workloads(tokens: int, *, rehearsal: bool) -> list[Workload]:
    if rehearsal:
        return [_encoder(models.TINY, tokens), _resnet(resnet.TINY)]
    return [_encoder(models.MINILM, tokens), _encoder(models.BERT_BASE, tokens), _resnet(resnet.RESNET_50)]


def rows(rig: Rig) -> Iterator[Row]:
    for workload in workloads(_REHEARSED_TOKENS if rig.rehearsal else TOKENS, rehearsal=rig.rehearsal):
        for precision in PRECISIONS:
            for batch in BATCHES:
                measure = functools.partial(workload.measure, rig, precision, batch)
                yield Row("model", workload.name, precision, measure, {"batch": batch})

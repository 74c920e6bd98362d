"""Group `traffic`: the emulator's counts for each kernel of whole models, the same on any machine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from bench import decoders, models, resnet
from bench.rig import SessionOn
from ep_cuda.core.dtypes import Array
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.emulator.profile import LaunchProfile

_PRECISIONS = ("tf32", "fp16")
_TOKENS = 128
_CACHED_TOKENS = 255
_WIDEST_ACCESS = 16


def _profiles(
    model: onnx.ModelProto, precision: str, feeds: Mapping[str, Array], caches: Mapping[str, Array]
) -> list[LaunchProfile]:
    device = EmulatorDevice(profile=True)
    with SessionOn(device, model, precision) as session:
        donated = {name: session.to_device(cache) for name, cache in caches.items()}
        device.profiles.clear()
        session.run(None, {**feeds, **donated}, donate=donated.keys())
    return device.profiles


def _runs(rehearsal: bool) -> Iterator[tuple[str, list[LaunchProfile]]]:
    for encoder in [models.TINY] if rehearsal else [models.MINILM, models.BERT_BASE]:
        model, feeds = models.encoder(encoder), models.encoder_feeds(encoder, 1, _TOKENS)
        for precision in _PRECISIONS:
            yield f"{encoder.name} in {precision}", _profiles(model, precision, feeds, {})

    network = resnet.TINY if rehearsal else resnet.RESNET_50
    model, pixels = resnet.resnet(network), resnet.resnet_feeds(network, 1)
    for precision in _PRECISIONS:
        yield f"{network.name} in {precision}", _profiles(model, precision, pixels, {})

    decoder = decoders.TINY if rehearsal else decoders.SMOLLM2
    model = decoders.decoder(decoder, decoders.decoder_weights(decoder), "float16")
    cache = np.zeros((1, decoder.cache_heads, _CACHED_TOKENS, decoder.width), np.float16)
    token, caches = decoders.token_feeds([0], _CACHED_TOKENS), dict.fromkeys(decoder.caches(), cache)
    yield f"a token of {decoder.name}", _profiles(model, "fp32", token, caches)


def _bytes(launches: Sequence[LaunchProfile]) -> int:
    return sum(launch.bytes_read + launch.bytes_written for launch in launches)


def _row(name: str, launches: Sequence[LaunchProfile], all_bytes: int) -> str:
    sectors = sum(each.sectors for each in launches) / sum(each.least_sectors for each in launches)
    wide = _WIDEST_ACCESS * sum(each.global_widths.get(_WIDEST_ACCESS, 0) for each in launches)
    conflicts = sum(each.bank_conflicts for each in launches)
    shared_requests = max(sum(each.shared_requests for each in launches), 1)
    return (
        f"| {name} | {len(launches)} | {_bytes(launches) / all_bytes:.1%} | {sectors:.2f} "
        f"| {wide / _bytes(launches):.0%} | {conflicts / shared_requests:.3f} |"
    )


def report(*, rehearsal: bool) -> None:
    for subject, launches in _runs(rehearsal):
        by_template = defaultdict(list)
        for launch in launches:
            by_template[launch.kernel.partition("<")[0]].append(launch)
        print(f"\nTraffic of {subject}:\n")
        print("| kernel | launches | bytes | sectors | 16-byte accesses | bank conflicts |")
        print("| --- | --- | --- | --- | --- | --- |")
        for template, group in sorted(by_template.items(), key=lambda item: -_bytes(item[1])):
            print(_row(template, group, _bytes(launches)))
        print(_row("all", launches, _bytes(launches)), flush=True)

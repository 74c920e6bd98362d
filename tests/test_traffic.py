"""The profiler's counts for each sample: coalescing, access widths and bank conflicts."""

import pytest

from ep_cuda.device.emulator import EmulatorDevice
from tests.harness import session_on
from tests.samples import EVERY_SAMPLE


@pytest.mark.parametrize(("sample", "dtype"), EVERY_SAMPLE)
def test_memory_traffic(sample, dtype):
    model, feeds = sample.build(dtype)
    device = EmulatorDevice(check=True, profile=True)
    session_on(device, model, cpu_fallback=False, precision=sample.precision).run(None, feeds)

    def total(field):
        return sum(getattr(profile, field) for profile in device.profiles)

    wide_bytes = 16 * sum(profile.global_widths.get(16, 0) for profile in device.profiles)
    measured = {
        "sectors": total("sectors") / total("least_sectors"),
        "wide": wide_bytes / (total("bytes_read") + total("bytes_written")),
        "conflicts": total("bank_conflicts") / max(total("shared_requests"), 1),
    }
    assert measured["sectors"] <= sample.sectors, measured
    assert measured["wide"] >= sample.wide, measured
    assert measured["conflicts"] <= sample.conflicts, measured

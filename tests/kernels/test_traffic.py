"""The profiler's counts for each sample: coalescing, access widths and bank conflicts."""

import pytest

from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.emulator.profile import traffic_of
from tests.harness import session_on
from tests.samples import EVERY_SAMPLE


@pytest.mark.full
@pytest.mark.parametrize(("sample", "dtype"), EVERY_SAMPLE)
def test_memory_traffic(sample, dtype):
    model, feeds = sample.build(dtype)
    device = EmulatorDevice(check=True, profile=True)
    session_on(device, model, cpu_fallback=False, precision=sample.precision).run(None, feeds)

    measured = traffic_of(device.profiles)
    assert measured.sectors <= sample.sectors, measured
    assert measured.wide >= sample.wide, measured
    assert measured.conflicts <= sample.conflicts, measured

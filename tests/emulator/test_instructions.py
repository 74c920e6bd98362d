"""Each instruction on its own: against the ISA on the emulator, and against a GPU where there is one."""

import numpy as np
import pytest

from ep_cuda.device.compiler import compile_kernel
from tests.emulator.float_probes import FLOAT_PROBES
from tests.emulator.harness import output, run, source_of
from tests.emulator.integer_probes import INTEGER_PROBES
from tests.emulator.probe import CASES, execute, kernel_for

GROUPS = INTEGER_PROBES | FLOAT_PROBES


@pytest.mark.parametrize("group", GROUPS)
def test_instructions_follow_the_isa(unchecked, group):
    wrong = {}
    for probe, cases in zip(GROUPS[group], execute(unchecked, GROUPS[group]), strict=True):
        compared = [(sources, result, probe.reference(*sources)) for sources, result in cases]
        compared = [case for case in compared if case[2] is not None]
        assert len(compared) > CASES // 2, probe.ptx
        if disagreements := [case for case in compared if not probe.agrees(*case[1:])]:
            wrong[probe.ptx] = disagreements[0]
    assert not wrong


@pytest.mark.parametrize("group", GROUPS)
def test_the_probes_are_valid_ptx(group):
    assert compile_kernel(kernel_for(GROUPS[group]), 90, cubin=True).cubin


@pytest.mark.gpu
@pytest.mark.parametrize("group", GROUPS)
def test_instructions_match_the_gpu(unchecked, hopper, group):
    probes, wrong = GROUPS[group], {}
    for probe, ours, theirs in zip(probes, execute(unchecked, probes), execute(hopper, probes), strict=True):
        for (sources, emulated), (_, real) in zip(ours, theirs, strict=True):
            # Each of the two may be off by the documented error.
            if probe.reference(*sources) is not None and not probe.agrees(emulated, real, slack=2):
                wrong[probe.ptx] = (sources, emulated, real)
    assert not wrong


LANE = np.arange(32)
VALUES = np.random.default_rng(0).integers(-4, 5, 32).astype(np.int32)


def _ballot(flags):
    return np.uint32((flags << LANE).sum()).view(np.int32)


WARP_OPERATIONS = {
    "__shfl_sync(~0u, x, 37)": VALUES[5],
    "__shfl_sync(~0u, x, 3 * t, 8)": VALUES[LANE // 8 * 8 + 3 * LANE % 8],
    "__shfl_up_sync(~0u, x, 3)": VALUES[np.where(LANE < 3, LANE, LANE - 3)],
    "__shfl_up_sync(~0u, x, 3, 8)": VALUES[np.where(LANE % 8 < 3, LANE, LANE - 3)],
    "__shfl_down_sync(~0u, x, 5)": VALUES[np.where(LANE > 26, LANE, LANE + 5)],
    "__shfl_down_sync(~0u, x, 5, 16)": VALUES[np.where(LANE % 16 > 10, LANE, LANE + 5)],
    "__shfl_xor_sync(~0u, x, 21)": VALUES[LANE ^ 21],
    # A lane may read from an earlier group of 8, but not from a later one.
    "__shfl_xor_sync(~0u, x, 8, 8)": VALUES[LANE & ~8],
    "__ballot_sync(~0u, x > 0)": _ballot(VALUES > 0),
    "__any_sync(~0u, t == 31) + 2 * __any_sync(~0u, x > 9)": 1,
    "__all_sync(~0u, t < 31) + 2 * __all_sync(~0u, x < 9)": 2,
    "__uni_sync(~0u, t < 31) + 2 * __uni_sync(~0u, x > 9)": 2,
    "__match_any_sync(~0u, (long long)x << 32)": [_ballot(value == VALUES) for value in VALUES],
    "__match_all_sync(~0u, x, &same) + same": 0,
    "__match_all_sync(~0u, x > 9, &same) * 2 + same": -1,
    "__reduce_add_sync(~0u, x)": VALUES.sum(),
    "__reduce_min_sync(~0u, x)": VALUES.min(),
    "__reduce_max_sync(~0u, x)": VALUES.max(),
    "__reduce_max_sync(~0u, unsigned(x))": VALUES.view(np.uint32).max().view(np.int32),
    "__reduce_xor_sync(~0u, x)": np.bitwise_xor.reduce(VALUES),
    "__activemask()": -1,
}


@pytest.mark.parametrize("device", ["checked", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_warp_operations(request, device):
    device = request.getfixturevalue(device)
    stores = "".join(f"out[{32 * row} + t] = {call};\n" for row, call in enumerate(WARP_OPERATIONS))
    text = f"""__global__ void kernel(const int* in, int* out) {{
      int t = threadIdx.x, x = in[t], same;
      {stores}
    }}"""
    result = output((len(WARP_OPERATIONS), 32), np.int32)
    run(device, text, 1, 32, source_of(VALUES), result)
    for (call, expected), row in zip(WARP_OPERATIONS.items(), result.array, strict=True):
        np.testing.assert_array_equal(row, expected, call)

"""What the machine code of a kernel does before it waits for its predecessors."""

import re

import pytest

from bench.groups.sass import disassemble
from ep_cuda.device.compiler import compile_kernel
from ep_cuda.device.kernel import HOPPER, uses_pdl
from tests.harness import launched_kernels
from tests.models import build, random
from tests.samples import EVERY_SAMPLE

WRITE, LOAD, READ_ONLY_LOAD = r"(STG?|ATOMG?|REDG?)(\..*)?", r"(LDG?|LDGSTS)(\..*)?", r"LDG\..*CONSTANT.*"


def before_the_wait(code):
    """The opcodes that a thread can reach without passing one."""
    waits, found, pending = code.matching("ACQBULK"), set(), [0]
    while pending:
        if (position := pending.pop()) not in found and position not in waits:
            found.add(position)
            pending += code._successors(position)
    return code._part(found)


@pytest.mark.disassembly
@pytest.mark.parametrize(("sample", "dtype"), EVERY_SAMPLE)
def test_ptxas_moves_no_access_above_the_wait(sample, dtype):
    """The emulator sees only the PTX, and ptxas may hoist a load that it takes to be read-only."""
    for kernel in launched_kernels(*sample.build(dtype), cubins=True, precision=sample.precision):
        if uses_pdl(compiled := compile_kernel(kernel, HOPPER, cubin=True)):
            # A kernel may first wait only if its weights are no constants.
            first, *others = compiled.ptx.split("griddepcontrol.wait")[:-1]
            loads_weights = "ld.global" in first or re.search(r"cp\.async\.c", "".join([first, *others]))
            early = before_the_wait(disassemble(kernel))
            found = early.matching(f"{WRITE}|{READ_ONLY_LOAD}")
            assert not [early[n].opcode for n in found], kernel.expression
            if not loads_weights:
                assert len(early.matching(LOAD)) <= "".join(others).count("ld.global"), kernel.expression


@pytest.mark.disassembly
def test_a_matvec_asks_for_its_weights_before_the_wait():
    feeds = {"x": random((1, 256), "float16")}
    model = build("y = MatMul(x, w)", feeds, "y", {"w": random((256, 96), "float16")})
    (kernel,) = launched_kernels(model, feeds, cubins=True)
    assert len(before_the_wait(disassemble(kernel)).matching(r"LDG\..*128.*")) >= 4

import itertools

import numpy as np
import pytest

from ep_cuda.device.interface import ALIGNMENT
from ep_cuda.memory.packing import Block, pack, peak_bytes


@pytest.mark.parametrize("seed", range(20))
def test_live_blocks_never_overlap(seed):
    generator = np.random.default_rng(seed)
    blocks = [Block(1000, -1, 9, offset=2048), Block(10, -1, 30, offset=512)]
    for _ in range(80):
        first = int(generator.integers(40))
        blocks.append(Block(int(generator.integers(5000)), first, first + int(generator.integers(8))))
    offsets = pack(blocks)

    assert [offsets[block] for block in blocks[:2]] == [2048, 512]
    assert all(offset % ALIGNMENT == 0 for offset in offsets.values())
    for a, b in itertools.combinations(blocks, 2):
        if a.first <= b.last and b.first <= a.last:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
    alive = [
        sum(block.nbytes for block in blocks if block.first <= time <= block.last) for time in range(-1, 50)
    ]
    assert peak_bytes(blocks) == max(alive)


def test_a_chain_needs_two_buffers():
    assert set(pack([Block(1024, time, time + 1) for time in range(10)]).values()) == {0, 1024}

"""All entries, by domain and name."""

from collections import defaultdict

from ep_cuda.registry import elementwise, movement, products, reductions, resize, sequences, views
from ep_cuda.registry.op import Op

ENTRIES: dict[tuple[str, str], list[Op]] = defaultdict(list)
for _family in (elementwise, movement, products, reductions, resize, sequences, views):
    for _op in _family.OPS:
        ENTRIES[_op.domain, _op.name].append(_op)

"""Under precision="fp16", each launch that may narrow a float reports if it was too large."""

from dataclasses import replace

from ep_cuda.core.dtypes import INT32
from ep_cuda.core.tensor import Tensor
from ep_cuda.device.launch import ERROR_WORDS, Launch, update
from ep_cuda.executor.program.segments import Segment
from ep_cuda.graph.passes.precision.narrowing import Narrowed
from ep_cuda.registry.base.overflow import may_narrow, with_overflow_check
from ep_cuda.registry.control.conditions import watch_error_words


def with_overflow_checks(segment: Segment, narrowed: Narrowed) -> Segment:
    """After fusion and planning, neither of which an error word changes. The words follow the faults'."""
    half, launches, checked = narrowed.narrowing.dtype, list[Launch](), list[int]()
    for position, (launch, nodes) in enumerate(segment.every_launch):
        if may_narrow(launch.kernel, half) and narrowed.is_checked(nodes):
            number = len(segment.faults) + len(checked)
            word = update(Tensor(ERROR_WORDS, INT32, (), (), number)), number + 1
            launch = launch.followed_by(with_overflow_check(launch.kernel, half), word)
            checked.append(position)
        launches.append(launch)
    first = len(segment.setup_launches)
    setup = segment.setup and segment.setup._replace(launches=tuple(launches[:first]))
    del launches[:first]
    if not narrowed.narrowing.is_probe:  # which goes on, to find all overflows at once
        watch_error_words(launches, segment.conditionals, len(segment.faults) + len(checked))
    return replace(segment, setup=setup, launches=tuple(launches), checked=tuple(checked))

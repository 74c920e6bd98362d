"""Phrases that the terminal's explanation and the page share."""

import onnx_ir as ir

from ep_cuda.cli.common.output import abbreviate
from ep_cuda.executor.program.segments import Segment
from ep_cuda.executor.report.placement import NodePlacement

PLACES = {
    NodePlacement.DEVICE: "in kernels",
    NodePlacement.VIEW: "views, with no launch",
    NodePlacement.HOST: "on the host, while planning",
    NodePlacement.FOLDED: "folded at load",
    NodePlacement.CONSTANT: "constants",
    NodePlacement.CONTROL: "control flow",
    NodePlacement.SKIPPED: "skipped",
    NodePlacement.CPU: "on the CPU",
}


def ending(segment: Segment) -> str:
    """Why the segment ends."""
    pause = segment.pause
    if pause is None:
        return "The outputs are returned."
    if pause.tasks:
        return f"The CPU runs {abbreviate([task.node.label for task in pause.tasks])}."
    if pause.reads:
        return f"The host reads {abbreviate(list(map(_value_name, pause.reads)))}, to plan what follows."
    return "A long loop is cut here."


def _value_name(value: ir.Value) -> str:
    """One that is not the model's has a description for a name."""
    return f"'{value.name}'" if value.graph else f"the {value.name}"

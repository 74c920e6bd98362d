"""Tiles the weights of each QMoE, so that only the tiles reach the device."""

from contextlib import suppress

import onnx_ir as ir

from ep_cuda.core.sizes import Undecided
from ep_cuda.graph.ir.editor import Editor
from ep_cuda.registry.base.call import RuleError
from ep_cuda.registry.experts.layer import Layer
from ep_cuda.registry.experts.qmoe import QMOE, tiled_qmoe
from ep_cuda.registry.experts.tiles import tile_experts


def tile_expert_weights(editor: Editor) -> None:
    for task in editor:
        if task.op is not QMOE or not editor.is_on_device(task):
            continue
        with suppress(Undecided, RuleError):  # a run that reaches the node will tile it, or complain
            call = editor.call(task)
            layer = Layer.of(call)
            formats, arrays = tile_experts(call, layer)
            inputs: dict[int, ir.Value | None] = dict(enumerate(task.node.inputs))
            for position, array in arrays.items():
                name = f"weights of {task.node.name}"
                inputs[position] = None if array is None else editor.constant(array, name)
            listed = map(inputs.get, range(max(inputs) + 1))
            editor.add_fused(tiled_qmoe(layer, formats), *listed, like=task, outputs=task.node.outputs)

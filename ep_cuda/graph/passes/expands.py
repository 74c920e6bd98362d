"""Has arithmetic read past an Expand that its broadcasting makes needless, so that both sides can fuse."""

from ep_cuda.core.sizes import are_same
from ep_cuda.graph.editor import Editor


def skip_expands(editor: Editor) -> None:
    for task in editor:
        if not editor.is_op(task, "Add", "Sub", "Mul", "Div"):
            continue
        inputs, shape = list(task.node.inputs), editor.shape(task.node.outputs[0])
        for index, other in enumerate(reversed(inputs)):
            expand = editor.producer(inputs[index], "Expand")
            if expand and other and are_same(editor.shape(other), shape):
                inputs[index] = expand.node.inputs[0]
                editor.rewire(task, inputs)
                break

"""How values enter and leave a body that the device repeats or skips. See ep_cuda/memory/handovers.py."""

from collections.abc import Collection, Sequence

from ep_cuda.core.tensor import Buffer, Tensor, Value
from ep_cuda.registry.base.conditionals import Handover
from ep_cuda.registry.base.step import InplaceCandidate, Step
from ep_cuda.registry.control.bodies import NeedsHost
from ep_cuda.registry.elementwise.launches import copied, copy_into


def tensors(values: Sequence[Value]) -> list[Tensor]:
    found = [value for value in values if isinstance(value, Tensor)]
    if len(found) < len(values):
        raise NeedsHost("a sequence or an empty optional passes through it")
    if any(tensor.changes for tensor in found):
        raise NeedsHost("a size that passes through it changes between runs")
    return found


def like(tensor: Tensor, name: str) -> Tensor:
    """A new tensor, with the same order of axes in memory."""
    order = tensor.memory_order if tensor.is_packed and not tensor.is_dense else None
    return Tensor.in_order(name, tensor.dtype, tensor.shape, order)


def hand_over(step: Step, target: Tensor, source: Tensor, anchor: Tensor | None) -> Handover:
    """The copy stays a launch of its own: only the planner knows what else lies in the target's place."""
    position = len(step.recording.launches)
    copy_into(step, *_in_memory_order(target, source))
    step.recording.elementwise.pop(position, None)
    return Handover(target.buffer, anchor.buffer if anchor else None)


class Carried:
    """A loop's carried values. Each has one place, in which an iteration finds it and leaves the next."""

    def __init__(self, step: Step, initial: Sequence[Value], unchanged: Collection[int]) -> None:
        self._step, self.inputs = step, tensors(initial)
        self._changing = [n for n, x in enumerate(self.inputs) if n not in unchanged and x.size]
        for n in self._changing:
            own = like(self.inputs[n], f"value {n} carried by {step.label}")
            target, source = _in_memory_order(own, self.inputs[n])
            copy_into(step, target, source)
            step.recording.inplace_candidates.append(InplaceCandidate(target, [source], [], [], None))
            self.inputs[n] = own
        self._places = {self.inputs[n].buffer for n in self._changing}
        self.outputs = list(self.inputs)

    def detached(self, tensor: Tensor) -> Tensor:
        """A tensor that can still be read once the next iteration's values are in place."""
        return copied(self._step, tensor) if tensor.buffer in self._places else tensor

    def changes_layout(self, results: Sequence[Tensor]) -> bool:
        """Whether each iteration would have to transpose a result."""
        pairs = [(self.inputs[n], results[n]) for n in self._changing]
        return any(
            a.shape == b.shape and b.is_packed and not _in_memory_order(a, b)[1].is_dense for a, b in pairs
        )

    def carry_on(self, results: Sequence[Tensor]) -> list[Handover]:
        for before, after in zip(self.inputs, results, strict=True):
            if before.shape != after.shape:
                raise NeedsHost(f"an iteration changes a shape from {before.shape} to {after.shape}")
        # All at once, since they may swap.
        sources = {n: self.detached(results[n]) for n in self._changing if results[n] != self.inputs[n]}
        for n in sources:
            self.outputs[n] = self.inputs[n].on(
                Buffer(self.inputs[n].buffer.name, self.inputs[n].buffer.nbytes)
            )
        return [hand_over(self._step, self.outputs[n], x, self.inputs[n]) for n, x in sources.items()]


def _in_memory_order(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    order = range(len(target.shape)) if target.is_dense else target.memory_order
    return target.permuted(order), source.permuted(order)

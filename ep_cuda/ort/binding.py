"""IOBinding: the inputs and outputs of a run, given beforehand and perhaps by address."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ep_cuda.core.dtypes import Array
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.device.pending import PendingRun, clear_raised_failure
from ep_cuda.executor.io.feeds import check_names
from ep_cuda.ort import memory
from ep_cuda.ort.engine import Engine
from ep_cuda.ort.environment import CUDA
from ep_cuda.ort.exceptions import bad_argument, translating
from ep_cuda.ort.options import RunOptions
from ep_cuda.ort.values import OrtValue, overwrite


class _Session(Protocol):
    _engine: Engine


@dataclass(slots=True)
class _Output:
    value: OrtValue
    is_on_device: bool
    is_preallocated: bool
    is_handed_out: bool = False

    def takes(self, result: Any) -> bool:
        """Whether the result goes into the value's memory, where a caller who holds it sees later runs."""
        held = self.value._content
        if not (self.value.is_tensor() and isinstance(result, np.ndarray | DeviceArray)):
            return False
        if self.is_preallocated:  # onnxruntime 1.32 takes a buffer of shape [1] for a scalar
            return bool(result.dtype == held.dtype and held.shape in (result.shape, result.shape or (1,)))
        return self.is_handed_out and (result.dtype, result.shape) == (held.dtype, held.shape)


class IOBinding:
    """For one thread at a time. Memory that is bound by address must outlive the runs that use it."""

    def __init__(self, session: _Session) -> None:
        self._engine = session._engine
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        # onnxruntime's CUDA provider uploads the array now, so its clients may reuse or free it at once.
        is_copied = self._engine.config.names[0] == CUDA and isinstance(arr_on_cpu, np.ndarray)
        self._bind_input(name, arr_on_cpu.copy() if is_copied else arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        tensor = self._value_at(device_type, device_id, element_type, shape, buffer_ptr)._content
        (self._bind_input if isinstance(tensor, DeviceArray) else self.bind_cpu_input)(name, tensor)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _checked(ortvalue)._content)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr` the run allocates the output, on the host or on the session's GPU."""
        if buffer_ptr is None:
            gpu = self._gpu(device_type, self._engine.config.settings["device_id"])
            self._bind_output(name, _Output(OrtValue(None), gpu is not None, False))
        elif element_type is None or shape is None:
            raise bad_argument(
                f"The buffer for output {name!r} needs an element_type and a shape.", ValueError
            )
        else:
            self.bind_ortvalue_output(
                name, self._value_at(device_type, device_id, element_type, shape, buffer_ptr)
            )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        is_on_device = _checked(ortvalue).device_name() == "cuda"
        self._bind_output(name, _Output(ortvalue, is_on_device, ortvalue.is_tensor()))

    def synchronize_inputs(self) -> None:
        """Waits for all work on the device, if a tensor there is bound that other libraries can reach."""
        bound = [*self._inputs.values(), *(output.value._content for output in self._outputs.values())]
        storages = [array._live_storage() for array in bound if isinstance(array, DeviceArray)]
        with translating(RuntimeError):
            for device in {storage.device for storage in storages if storage.consumers}:
                device.synchronize()

    def synchronize_outputs(self) -> None:
        """Waits for the session's runs that were only queued, and raises what they have run into."""
        with translating(RuntimeError):
            self._engine.session.synchronize()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        for output in self._outputs.values():
            output.is_handed_out = True
        return [output.value for output in self._outputs.values()]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        with translating(RuntimeError):
            return [_on_host(output.value._content) for output in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    @property
    def _iobinding(self) -> Self:
        """Clients reach for onnxruntime's inner object, which has `get_outputs`."""
        return self

    def _run(self, options: RunOptions | None) -> None:
        """Only a KV cache is written before the model has run, so an output may lie over any input."""
        if not self._outputs:
            raise bad_argument("No output is bound. Call bind_output first.")
        engine, outputs = self._engine, self._outputs
        staying = [name for name, output in outputs.items() if output.is_on_device]
        shared = self._shared_buffers()
        for name, fed in self._inputs.items() if PendingRun.any_exists else ():
            if type(fed) is DeviceArray and (name in shared or fed._live_storage().consumers):
                clear_raised_failure(fed._live_storage())
        feeds = self._inputs | shared if shared else self._inputs
        stream = engine.stream_to_queue_behind(options) if len(staying) == len(outputs) else None
        found = engine.run(list(outputs), feeds, options, staying, shared, stream)
        results = dict(zip(outputs, found, strict=True))
        copies, allocated = [], []
        for name, output in outputs.items():
            if output.takes(result := results[name]):
                if engine.buffers.get(name) not in shared or not _coincide(output.value._content, result):
                    copies.append((output.value, result))
            elif output.is_preallocated:
                raise bad_argument(
                    f"Output {name!r} is {_described(result)}, but the memory bound to it is "
                    f"{_described(output.value._content)}. Bind it again."
                )
            else:
                allocated.append((output, engine.wrap(name, result)))
        with translating(RuntimeError):
            overwrite(copies, None if stream is None else functools.partial(self._copy_behind, stream))
        for output, value in allocated:
            output.value, output.is_handed_out = value, False

    def _copy_behind(self, stream: int, gpu: memory.Gpu, pairs: Sequence[tuple[DeviceArray, Any]]) -> None:
        executor = self._engine.session._executor
        is_own = executor.device is not None and executor.device.memory_space is gpu.device.memory_space
        if is_own and all(type(source) is DeviceArray for _, source in pairs):
            executor.copy_behind(stream, pairs)
        else:
            gpu.copy(pairs)

    def _shared_buffers(self) -> dict[str, DeviceArray]:
        """A twin, for the run to be given, of each past that is bound to the memory of its present."""
        shared = {}
        for present, name in self._engine.buffers.items():
            past, output = self._inputs.get(name), self._outputs.get(present)
            is_shared = output and output.is_preallocated and _coincide(past, output.value._content)
            if is_shared and past and not memory.is_read_only(past):
                shared[name] = past._twin()
        return shared

    def _bind_input(self, name: str, content: Any) -> None:
        with translating(RuntimeError):
            check_names([name], self._engine.model.inputs, "input")
        self._inputs[name] = content

    def _bind_output(self, name: str, output: _Output) -> None:
        with translating(RuntimeError):
            check_names([name], self._engine.model.outputs, "output")
        self._outputs[name] = output

    def _gpu(self, device_type: str, device_id: int) -> memory.Gpu | None:
        with translating(RuntimeError):
            return memory.find_gpu(device_type, device_id, self._engine.config.settings["provider"])

    def _value_at(
        self, device_type: str, device_id: int, element_type: Any, shape: Any, address: int
    ) -> OrtValue:
        gpu = self._gpu(device_type, device_id)
        return OrtValue(
            memory.tensor_at(gpu, address, memory.shape_of(shape), memory.dtype_of(element_type)), gpu
        )


def _coincide(a: Any, b: Any) -> bool:
    are_alike = type(a) is type(b) is DeviceArray and (a.shape, a.dtype) == (b.shape, b.dtype)
    return are_alike and (a is b or memory.address_of(a) == memory.address_of(b))


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise bad_argument(f"An ep_cuda.ort.OrtValue is needed, not {type(value)}.", TypeError)
    return value


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if hasattr(value, "shape") else "not a tensor"


def _on_host(content: Any) -> Any:
    if isinstance(content, list):
        return [_on_host(item) for item in content]
    if isinstance(content, DeviceArray):
        return content.numpy()
    return content.copy() if isinstance(content, np.ndarray) else content

"""OrtValue: a tensor on the host or the device, a sequence, or an empty optional."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ep_cuda.core.dtypes import ONNX_CODES, Array, ValueType
from ep_cuda.core.tensor import Buffer, Tensor
from ep_cuda.device import dlpack
from ep_cuda.device.arrays import DeviceArray
from ep_cuda.ort import memory
from ep_cuda.ort.allocators import OrtMemoryInfo
from ep_cuda.ort.exceptions import bad_argument, translating
from ep_cuda.ort.memory import Gpu, dtype_of, find_gpu, shape_of


class OrtValue:
    """Made by the class methods, and by runs. One on the host shares its memory with its NumPy array."""

    def __init__(self, content: Any, gpu: Gpu | None = None, type_name: str | None = None) -> None:
        """Private, except that clients wrap one OrtValue in another, as onnxruntime has two such classes."""
        if isinstance(content, OrtValue):
            content, gpu, type_name = content._content, content._gpu, content._type_name
        self._content: Any = content
        self._gpu: Gpu | None = gpu if isinstance(content, DeviceArray) else None
        self._type_name: str | None = type_name

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        array = _array(numpy_obj)
        array = array.astype(dtype_of(array.dtype.newbyteorder("=")), copy=False)
        if device_type == "cpu":
            return cls(array.view())  # its owner may give the array another shape
        with translating(RuntimeError):
            gpu = find_gpu(device_type, device_id)
            value = cls((gpu or np).empty(array.shape, array.dtype), gpu)
        value.update_inplace(array)
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        """Takes the bits of `data` as another type of the same size, such as uint16 as bfloat16."""
        data, dtype = _array(data), dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise bad_argument(f"An array of {data.dtype} cannot stand for one of {dtype}: the sizes differ.")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """It holds zeros. `element_type` is a NumPy type or an ONNX code."""
        if memory_info is not None:
            device_type, device_id = "cuda" if memory_info.name == "Cuda" else "cpu", memory_info.device_id
        with translating(RuntimeError):
            gpu = find_gpu(device_type, device_id)
            return cls((gpu or np).zeros(shape_of(shape), dtype_of(element_type)), gpu)

    @classmethod
    def from_dlpack(cls, data: Any, is_bool_tensor: bool = False) -> Self:
        """Shares the memory of a contiguous array, or of a capsule."""
        array = data if hasattr(data, "__dlpack__") else dlpack.Capsule(data)
        with translating(RuntimeError):
            try:
                kind, number = array.__dlpack_device__()
                if gpu := None if kind in dlpack.HOST_DEVICES else find_gpu("cuda", number):
                    tensor: Any = gpu.borrow(array)
                    strides = tensor._layout.strides
                else:
                    capsule, address, dtype, shape, strides, is_read_only = dlpack.borrow(array, None)
                    tensor = memory.tensor_at(None, address, shape, dtype, capsule)
                    tensor.flags.writeable = not is_read_only
            except (BufferError, ValueError) as error:
                raise bad_argument(
                    f"The {type(data).__name__} cannot be read through DLPack: {error}"
                ) from error
        if 0 not in tensor.shape and not Tensor(Buffer("", 0), tensor.dtype, tensor.shape, strides).is_dense:
            raise bad_argument("An OrtValue can only share a contiguous array. Make a contiguous copy first.")
        if is_bool_tensor and tensor.dtype == np.uint8:
            tensor = memory.tensor_at(gpu, memory.address_of(tensor), tensor.shape, dtype_of(bool), tensor)
        return cls(tensor, gpu)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and not any(isinstance(item, dict) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return "cuda" if self._gpu else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        """Such as tensor(float)."""
        if self._type_name and not self.is_tensor():
            return self._type_name
        return str(ValueType(self._tensor.dtype))

    def element_type(self) -> int:
        """ONNX's code."""
        return ONNX_CODES[self._tensor.dtype]

    def tensor_size_in_bytes(self) -> int:
        return memory.nbytes_of(self._tensor)

    def data_ptr(self) -> int:
        tensor = self._tensor
        return memory.address_of(memory.exposed(tensor) if isinstance(tensor, DeviceArray) else tensor)

    def numpy(self) -> Array:
        """A view of a tensor on the host, and a copy of one on the device."""
        tensor = self._tensor
        with translating(RuntimeError):
            return tensor.numpy() if isinstance(tensor, DeviceArray) else tensor.view()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrites the tensor where it lies, with as many elements of the same dtype."""
        target = self._tensor
        source = data._tensor if isinstance(data, OrtValue) else _array(data)
        if source.dtype != target.dtype or memory.nbytes_of(source) != memory.nbytes_of(target):
            raise bad_argument(
                f"An OrtValue of {target.dtype} and shape {list(target.shape)} cannot be updated with "
                f"an array of {source.dtype} and shape {list(source.shape)}."
            )
        with translating(RuntimeError):
            overwrite([(self, source)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._tensor, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(tensor := self._tensor, DeviceArray):
            return tensor.__dlpack__(**options)
        return dlpack.lend(tensor.dtype, lambda passed: tensor.view(passed).__dlpack__(**options))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    @property
    def _ortvalue(self) -> Self:
        """Clients reach for onnxruntime's inner object, which has `to_dlpack`."""
        return self

    @property
    def _tensor(self) -> memory.Tensor:
        if not isinstance(self._content, np.ndarray | DeviceArray):
            held = "nothing" if self._content is None else f"a {self._type_name or 'sequence'}"
            raise bad_argument(f"This OrtValue holds {held}, not a tensor.")
        return self._content


def overwrite(
    pairs: Sequence[tuple[OrtValue, memory.Tensor]], copy: Callable[..., None] | None = None
) -> None:
    """Each target gets the bytes of its source. Those on one device go together, by Gpu.copy or `copy`."""
    if any(memory.is_read_only(target._tensor) for target, _ in pairs):
        raise bad_argument("The OrtValue shares a read-only array, so it cannot be written.")
    copies: dict[Gpu, list[tuple[DeviceArray, memory.Tensor]]] = {}
    for target, source in pairs:
        if (gpu := target._gpu) is None:
            target._content[...] = np.asarray(source).reshape(target._content.shape)
            continue
        space = gpu.device.memory_space
        if isinstance(source, DeviceArray) and source._live_storage().device.memory_space is not space:
            source = source.numpy()
        copies.setdefault(gpu, []).append((target._content, source))
    for gpu, queued in copies.items():
        (copy or Gpu.copy)(gpu, queued)


def _array(data: Any) -> Array:
    try:
        return np.asarray(data, order="C")
    except (TypeError, ValueError) as error:
        raise bad_argument(f"A NumPy array is needed, not this {type(data).__name__}: {error}") from error

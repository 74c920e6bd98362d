"""Converts an array on the device to another float type, outside any program."""

import math

from ep_cuda.core.dtypes import FLOAT32, INT32
from ep_cuda.core.tensor import Buffer, Tensor, dense_strides
from ep_cuda.device.arrays import ArrayLayout, ArrayStorage, DeviceArray
from ep_cuda.device.interface import Stream
from ep_cuda.device.launch import ERROR_WORDS, bind, update
from ep_cuda.device.pending import wait_for_contents
from ep_cuda.registry.base.formula import CONVERSION
from ep_cuda.registry.base.overflow import with_overflow_check
from ep_cuda.registry.base.step import SegmentRecording, Step
from ep_cuda.registry.base.target import Target
from ep_cuda.registry.elementwise.launches import map_into


def recast(
    stream: Stream, target: DeviceArray, source: DeviceArray, overflow_word: int | None = None
) -> None:
    """Only queues it. `overflow_word` is the address at which to report a value that is too large."""
    device, tensors, addresses = target._live_storage().device, [], {ERROR_WORDS: overflow_word or 0}
    for array in target, source:
        dtype, strides, offset, nbytes, _ = array._layout
        tensors.append(Tensor(Buffer("a KV cache", nbytes), dtype, array.shape, strides, offset))
        addresses[tensors[-1].buffer] = array._live_storage().address
    card = Target(device.multiprocessors, device.architecture, False)
    step = Step("", 0, {}, (), (), card, recording=SegmentRecording(), label="the conversion of a KV cache")
    map_into(step, CONVERSION, tensors[0], tensors[1:])
    for launch in step.recording.launches:
        if overflow_word is not None:
            kernel = with_overflow_check(launch.kernel, tensors[0].dtype)
            launch = launch.followed_by(kernel, (update(Tensor(ERROR_WORDS, INT32, (), (), 0)), 1))
        stream.launch(bind(launch, device.load([launch.kernel])[0], addresses.__getitem__))


def widened(array: DeviceArray) -> DeviceArray:
    """A dense float32 copy of a KV cache that is held in a half type. It is the caller's, not a session's."""
    wait_for_contents(array._live_storage())
    device, nbytes = array._live_storage().device, math.prod(array.shape) * FLOAT32.itemsize
    memory, stream = device.allocate(nbytes), device.create_stream()
    layout = ArrayLayout(FLOAT32, dense_strides(array.shape), 0, nbytes)
    copy = DeviceArray(ArrayStorage(device, memory.address, memory), layout, array.shape)
    recast(stream, copy, array)
    stream.synchronize()
    return copy

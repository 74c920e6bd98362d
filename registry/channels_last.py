"""Images whose channels are neighbours in memory. Their shape stays [image, channel, ...]: only strides tell.

graph/passes/image_layouts.py leaves its choices in attributes, under names that no schema admits.
"""

from ep_cuda.core.tensor import Tensor
from ep_cuda.registry.call import Call

EXPECTS_CHANNELS_LAST = "expects channels last"
WRITES_CHANNELS_LAST = "writes channels last"


def channels_last(rank: int) -> list[int]:
    """The order of the axes in memory."""
    return [0, *range(2, rank), 1]


def expects_channels_last(call: Call) -> bool:
    """A forecast for input 0, which decides what is prepared at load and never what is right."""
    return bool(call.attributes.get(EXPECTS_CHANNELS_LAST))


def writes_channels_last(call: Call) -> bool:
    return bool(call.attributes.get(WRITES_CHANNELS_LAST))


def pixel_rows(image: Tensor) -> Tensor | None:
    """A view as [pixels of all images, channels] with contiguous rows, if there is one."""
    channels = image.shape[1]
    if channels < 2 or image.strides[1] != 1:
        return None
    return image.permuted(channels_last(len(image.shape))).reshaped((image.size // channels, channels))

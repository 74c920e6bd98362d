"""How clients share onnxruntime's allocators and threads between sessions. None of it has an effect."""

from enum import IntEnum
from typing import Any


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfo:
    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        self.name, self.device_id, self.mem_type = name, device_id, mem_type


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        """The provider option gpu_mem_limit bounds a session's memory."""


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """No effect: each session plans its own arena."""


def create_and_register_allocator_v2(
    provider: str, mem_info: OrtMemoryInfo, options: dict[str, str], arena_cfg: OrtArenaCfg | None
) -> None:
    """No effect."""


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """No effect: a run uses the thread that calls it."""

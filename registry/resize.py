"""Resize."""

from ep_cuda.registry.op import Op

OPS: list[Op] = []

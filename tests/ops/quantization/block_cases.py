"""Weights that are quantised in blocks, and what they stand for."""

import numpy as np
import onnxruntime

from ep_cuda.device.recording import RecordingDevice
from tests.harness import session_on
from tests.models import random


def packed(codes, bits):
    """Along the last axis, from the low bits up."""
    in_byte = 8 // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % in_byte)])
    return sum(padded[..., n::in_byte] << n * bits for n in range(in_byte)).astype(np.uint8)


def layer(
    name, source, k, columns, *, bits=4, block=32, zeros="packed", bias=False, dtype="float32", groups=None
):
    """A MatMulNBits whose result is `name`: its text, its constants, and the function that it computes."""
    seed, blocks = sum(name.encode()), -(-k // block)
    codes = random((columns, blocks, block), "uint8", seed) >> 8 - bits
    scales = (random((columns, blocks), seed=seed) / 2**bits / k**0.5).astype(dtype)
    points = {
        None: np.full(scales.shape, 2 ** (bits - 1)),
        "packed": random(scales.shape, "uint8", seed) >> 8 - bits,
        "float": (random(scales.shape, seed=seed + 1) + 2 ** (bits - 1)).astype(dtype),
    }[zeros]
    addend = random((columns,), dtype, seed) if bias else np.zeros(columns)
    inputs = {
        "codes": packed(codes, bits),
        "scales": scales,
        "zeros": {"packed": lambda: packed(points, bits), "float": lambda: points}.get(zeros, lambda: None)(),
        "groups": groups,
        "bias": addend if bias else None,
    }
    names = ", ".join("" if value is None else f"{name}_{key}" for key, value in inputs.items()).rstrip(", ")
    attributes = f"K = {k}, N = {columns}, bits = {bits}, block_size = {block}"
    own = np.arange(k) // block if groups is None else groups[:k]
    weights = (codes.reshape(columns, -1)[:, :k] - points.astype(float)[:, own]) * scales.astype(float)[
        :, own
    ]
    return (
        f"{name} = com.microsoft.MatMulNBits <{attributes}> ({source}, {names}) ",
        {f"{name}_{key}": value for key, value in inputs.items() if value is not None},
        lambda x: x.astype(float) @ weights.T + addend.astype(float),
    )


def planned(model, feeds, **options):
    """The report of a run on an H100."""
    return session_on(RecordingDevice(), model, cpu_fallback=False, **options).explain(feeds).to_dict()


def oracle(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
        None, feeds
    )

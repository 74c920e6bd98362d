"""QMoE's weights as files hold them, brought into one form: K-major codes, with a scale for each block."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from ep_cuda.core.dtypes import FLOAT32, FLOATS, UINT8, Array, DType
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import require_shape
from ep_cuda.registry.base.launching import ceil_div
from ep_cuda.registry.experts.layer import Layer, Matrices, bits_of, shapes_of
from ep_cuda.registry.quantization.packed_codes import packed, unpacked
from ep_cuda.registry.quantization.prepacked import SM80, k_multiple, unprepacked

E2M1, E4M3, E8M0 = map(np.dtype, ("float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"))
# By quant_type: what a code is, and the block and the scales' type that it prescribes.
# wfp4afp8 permits rounding the activations to float8, which is never done.
KINDS: dict[str, tuple[DType, int, DType | None]] = {
    "int": (UINT8, 0, None),
    "fp8": (E4M3, 0, None),
    "fp4": (E2M1, 32, E8M0),
    "wfp4afp8": (E2M1, 32, E8M0),
    "nvfp4": (E2M1, 16, E4M3),
}
_SHORTEST_BLOCK = 16


class Order(Enum):
    K_MAJOR, N_MAJOR, PREPACKED = range(3)


class Quantised(NamedTuple):
    """One expert's matrix. weight = (code - zero point) * scale, where a float code has no zero point."""

    codes: Array  # bytes, packed along K from the low bits up
    scales: Array  # [n, blocks]
    zeros: Array | None  # likewise, a byte each


class Stored(NamedTuple):
    """How one of a node's matrices is quantised and laid out."""

    matrices: Matrices
    code: DType
    bits: int
    block: int  # 0 for all of K
    order: Order

    @staticmethod
    def of(call: Call, layer: Layer, matrices: Matrices) -> "Stored":
        kind, bits = call.attributes["quant_type"], bits_of(call, matrices.name)
        (code, fixed_block, _), block = KINDS[kind], max(call.attributes.get("block_size", 0), 0)
        call.require(code != E2M1 or bits == 4, f"quant_type {kind} needs 4 bits, not {bits}")
        is_legal = (
            block == fixed_block if fixed_block else block >= _SHORTEST_BLOCK and block.bit_count() == 1
        )
        wanted = fixed_block or f"a power of two from {_SHORTEST_BLOCK} on"
        call.require(not block or is_legal, f"block_size is {block}, and must be {wanted}")
        is_same = bits_of(call, layer.first[-1].name) == bits_of(call, "fc1")
        call.require(is_same, "fc1 and fc3 must have as many bits")
        call.require(matrices.k * bits % 8 == 0, f"the rows of {matrices.name} are not whole bytes")
        stored = Stored(matrices, code, bits, fixed_block or block, _order(call, layer))
        stored._check(call, layer.experts)
        return stored

    @property
    def blocks(self) -> int:
        return ceil_div(self.matrices.k, self.block) if self.block else 1

    @property
    def held_bits(self) -> int:
        """Codes of 3 bits are held in 4."""
        return self.bits + (self.bits == 3)

    def of_expert(self, call: Call, expert: int) -> Quantised:
        matrices, n = self.matrices, self.matrices.n
        codes = call.data(matrices.weights)[expert].view(UINT8)
        if self.order is Order.N_MAJOR:  # a byte holds two columns
            even, odd = codes[::2], codes[1::2]
            codes = np.stack([(even & 15 | odd << 4).T, (even >> 4 | odd & 0xF0).T], axis=1)
        codes = codes.reshape(n, -1)
        if self.order is Order.PREPACKED:
            codes = unprepacked(codes, self.bits, SM80)
        if self.bits == 3:
            codes = packed(_fields(codes, 3), self.held_bits)
        scales, zeros = np.ones((n, 1), FLOAT32), None
        if self.code != E4M3:
            scales = call.data(matrices.scales)[expert].reshape(n, -1)
        elif self.block:  # its blocks are squares
            scales = call.data(matrices.scales)[expert][np.arange(n) // self.block]
        if call.has(matrices.zeros):
            fields = _fields(call.data(matrices.zeros)[expert], self.bits)
            zeros = fields[:, : self.blocks] if fields.ndim == 2 else fields[:n, None]
        return Quantised(codes, scales, zeros)

    def decoded(self, call: Call, expert: int) -> Array:
        """In float32, for the CPU provider."""
        codes, scales, zeros = self.of_expert(call, expert)
        blocks = np.arange(self.matrices.k) // (self.block or self.matrices.k)
        weights: Array = unpacked(codes, self.held_bits).view(self.code).astype(FLOAT32)
        if self.code == UINT8:
            weights -= 2 ** (self.held_bits - 1) if zeros is None else zeros[:, blocks]
        weights *= scales.astype(FLOAT32)[:, blocks]
        if self.has_expert_scales:
            weights *= call.data(self.matrices.expert_scales)[expert]
        return weights

    @property
    def has_expert_scales(self) -> bool:
        return self.code == E2M1 or (self.code == E4M3 and not self.block)

    def _check(self, call: Call, experts: int) -> None:
        matrices, kind = self.matrices, call.attributes["quant_type"]
        name, n, scale_type = matrices.name, matrices.n, KINDS[kind][2]
        container = E4M3 if self.code == E4M3 else UINT8
        call.require(
            call.dtype(matrices.weights) == container, f"quant_type {kind} needs {container} weights"
        )
        if self.has_expert_scales:
            call.require(call.has(matrices.expert_scales), f"quant_type {kind} needs the global scales")
            require_shape(call, matrices.expert_scales, f"{name}_global_scale", (experts,))
        if self.block or self.code != E4M3:
            call.require(call.has(matrices.scales), f"{name}_scales is missing")
            dtype = call.dtype(matrices.scales)
            fits = dtype in FLOATS if scale_type is None else dtype == scale_type
            call.require(fits, f"{name}_scales is {dtype}, which quant_type {kind} does not take")
            rows = ceil_div(n, self.block) if self.code == E4M3 else n
            is_flat = not self.block and len(call.shape(matrices.scales)) != 3
            shape = (experts, n) if is_flat else (experts, rows, self.blocks)
            require_shape(call, matrices.scales, f"{name}_scales", shape)
        if call.has(matrices.zeros):
            call.require(self.code == UINT8, f"quant_type {kind} takes no zero points")
            rows_bytes = (
                (n, ceil_div(self.blocks * self.bits, 8)) if self.block else (ceil_div(n * self.bits, 8),)
            )
            require_shape(call, matrices.zeros, f"{name}_zero_points", (experts, *rows_bytes))


def _order(call: Call, layer: Layer) -> Order:
    kind, given = call.attributes["quant_type"], call.attributes["weights_prepacked"]
    shapes = [(call.shape(each.weights), *shapes_of(call, layer.experts, each)) for each in layer.matrices]
    is_plain = all(shape == plain for shape, plain, _ in shapes)
    is_transposed = all(shape == transposed for shape, _, transposed in shapes)
    if KINDS[kind][0] == E2M1:
        call.require(
            is_transposed, f"quant_type {kind} needs weights of shape (experts, inputs, outputs / 2)"
        )
        return Order.K_MAJOR if kind == "nvfp4" and given == 1 else Order.N_MAJOR
    widths = [(each, bits_of(call, each.name)) for each in layer.matrices]
    fits = all(bits != 3 and each.k % k_multiple(SM80) == each.n * bits % 64 == 0 for each, bits in widths)
    if kind != "int" or given == 0 or (given == -1 and not fits):
        return Order.K_MAJOR
    call.require(fits, "the experts have sizes or bits that cannot have been prepacked")
    if given == 1:
        return Order.PREPACKED
    # Unless told, onnxruntime's CPU provider takes codes for plain and its CUDA provider for prepacked.
    # The builder gives prepacked ones the transposed shape, but before 0.15 not if a column was one block.
    is_for_cpu = call.has(layer.second.scales) and call.dtype(layer.second.scales) == FLOAT32
    has_blocks = call.attributes.get("block_size", 0) > 0
    if is_plain and (is_for_cpu or (has_blocks and not is_transposed)):
        return Order.K_MAJOR
    call.require(
        is_transposed and not is_plain and not is_for_cpu,
        "the file does not say how the experts' weights are laid out. Set the attribute weights_prepacked "
        "to 1 if the model was built for CUDA, and else to 0",
    )
    return Order.PREPACKED


def _fields(codes: Array, bits: int) -> Array:
    """A byte for each, along the last axis. Those of 3 bits get 4 added, so that the middle one is 8."""
    if bits != 3:
        return unpacked(codes, bits)
    stream = np.unpackbits(codes, axis=-1, bitorder="little")
    triples = stream[..., : stream.shape[-1] // 3 * 3].reshape(*codes.shape[:-1], -1, 3)
    return np.packbits(triples, axis=-1, bitorder="little")[..., 0] + 4

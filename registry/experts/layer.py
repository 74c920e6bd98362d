"""What a MoE or QMoE node computes: its sizes, which inputs hold its matrices, and its activation."""

import math
from enum import Enum, IntEnum
from typing import NamedTuple

from ep_cuda.core.sizes import Shape, Undecided
from ep_cuda.registry.base.call import Call
from ep_cuda.registry.base.checks import assume_equal, require_shape

X, LOGITS, GIVEN_WEIGHTS = 0, 1, 14
_NO_INPUT = 99
# For fc1, fc2 and fc3: the weights, bias, scales, zero points and the scale of each expert.
_POSITIONS = {
    "MoE": ((2, 3), (4, 5), (6, 7)),
    "QMoE": ((2, 4, 3, 11, 15), (5, 7, 6, 12, 16), (8, 10, 9, 13, 15)),
}


class Nonlinearity(IntEnum):
    """As in kernels/experts/results.cuh."""

    IDENTITY, RELU, SQUARED_RELU, TANH_GELU, SWISH = range(5)


ACTIVATIONS = {
    "identity": Nonlinearity.IDENTITY,
    "relu": Nonlinearity.RELU,
    "relu2": Nonlinearity.SQUARED_RELU,
    "gelu": Nonlinearity.TANH_GELU,
    "geglu": Nonlinearity.TANH_GELU,
    "silu": Nonlinearity.SWISH,
    "swiglu": Nonlinearity.SWISH,
}


class Gating(Enum):
    """Where the values lie that the activated gates multiply."""

    NONE, INTERLEAVED, SECOND_HALF, FC3 = range(4)


class Activation(NamedTuple):
    """min(f(min(gate, most_gate)), most_activated) * (clamp(value, most_value) + beta), or only f(gate)."""

    nonlinearity: Nonlinearity
    alpha: float = 1
    beta: float = 0
    most_gate: float = math.inf
    most_activated: float = math.inf
    most_value: float = math.inf

    @staticmethod
    def of(call: Call) -> "Activation":
        given = call.attributes
        if given["activation_type"] != "swiglu":
            return Activation(ACTIVATIONS[given["activation_type"]])
        limit = given.get("swiglu_limit", math.inf)
        gate, activated = (math.inf, limit) if given["swiglu_limit_after_activation"] else (limit, math.inf)
        alpha, beta = given["activation_alpha"], given["activation_beta"]
        return Activation(Nonlinearity.SWISH, alpha, beta, gate, activated, limit)


class Matrices(NamedTuple):
    """One [n, k] for each expert. The other numbers are positions among the node's inputs."""

    name: str
    n: int
    k: int
    weights: int
    bias: int
    scales: int = _NO_INPUT
    zeros: int = _NO_INPUT
    expert_scales: int = _NO_INPUT


class Layer(NamedTuple):
    experts: int
    gating: Gating
    first: tuple[Matrices, ...]  # fc1, and fc3 if there is one
    second: Matrices

    @staticmethod
    def of(call: Call) -> "Layer":
        """The sizes come from the weights where they can, so that they are known at load."""
        fc1, fc2, fc3 = (Matrices("", 0, 0, *positions) for positions in _POSITIONS[call.op_type])
        gating, shape = _gating(call, call.has(fc3.weights)), _fixed(call.shape(fc2.weights))
        call.require(len(shape) == 3, f"fc2_experts_weights has shape {shape}, and needs three axes")
        has_rows = call.has(fc2.scales) and call.attributes["quant_type"] != "fp8"  # a row of scales each
        sizes = _fixed(call.shape(fc2.scales)[1:2] if has_rows else call.shape(X)[-1:])
        hidden = sizes[0] if sizes else 0
        call.require(hidden > 0 and math.prod(shape) > 0, "the experts have no weights")
        inner = shape[1] * shape[2] * 8 // bits_of(call, "fc2") // hidden
        call.require(inner > 0, f"fc2_experts_weights has shape {shape}, but the hidden size is {hidden}")
        is_fused = gating in (Gating.INTERLEAVED, Gating.SECOND_HALF)
        first = [fc1._replace(name="fc1", n=inner * (1 + is_fused), k=hidden)]
        if gating is Gating.FC3:
            first.append(fc3._replace(name="fc3", n=inner, k=hidden))
        else:
            call.require(not any(map(call.has, fc3[4:7])), "fc3 has a bias, scales or zeros, but no weights")
        layer = Layer(shape[0], gating, tuple(first), fc2._replace(name="fc2", n=hidden, k=inner))
        for matrices in layer.matrices:
            _check(call, layer.experts, matrices)
        return layer

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        return *self.first, self.second

    def output_shape(self, call: Call) -> Shape:
        shape, k = call.shape(X), call.attributes["k"]
        call.require(len(shape) in (2, 3), f"the input has shape {shape}, not 2 or 3 axes")
        complaint = f"the input has shape {shape}, but the experts' hidden size is {self.second.n}"
        call.require(shape[-1] == self.second.n, complaint)
        for index, name in ((LOGITS, "router_probs"), (GIVEN_WEIGHTS, "router_weights")):
            require_shape(call, index, name, (math.prod(shape[:-1]), self.experts))
        call.require(0 < k <= self.experts, f"k is {k}, but there are {self.experts} experts")
        call.require(
            k == 2 or not call.attributes["use_sparse_mixer"], f"the sparse mixer needs k = 2, not {k}"
        )
        return shape


def quantised_positions() -> list[int]:
    """Those of QMoE's inputs that make up its weights."""
    return [position for weights, _, *others in _POSITIONS["QMoE"] for position in (weights, *others)]


def bits_of(call: Call, name: str) -> int:
    """Of a code. A float counts as 8, since each takes one element of its tensor."""
    is_packed = call.op_type == "QMoE" and call.attributes["quant_type"] != "fp8"
    given = call.attributes
    return int(given.get(f"{name}_expert_weight_bits", given["expert_weight_bits"])) if is_packed else 8


def shapes_of(call: Call, experts: int, matrices: Matrices) -> tuple[Shape, Shape]:
    """The schema's shape of the weights, and the transposed one that onnxruntime accepts too."""
    bits, n, k = bits_of(call, matrices.name), matrices.n, matrices.k
    return (experts, n, k * bits // 8), (experts, k, n * bits // 8)


def _fixed(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(size for size in shape if isinstance(size, int))
    if len(sizes) < len(shape):
        raise Undecided
    return sizes


def _gating(call: Call, has_fc3: bool) -> Gating:
    fusion, is_gated = call.attributes["swiglu_fusion"], call.attributes["activation_type"].endswith("glu")
    if has_fc3:
        call.require(not (is_gated and fusion), f"swiglu_fusion is {fusion}, but there are weights for fc3")
        return Gating.FC3
    # The first exports of gpt-oss interleave without saying so, which onnxruntime accepts.
    return Gating.NONE if not is_gated else Gating.SECOND_HALF if fusion == 2 else Gating.INTERLEAVED


def _check(call: Call, experts: int, matrices: Matrices) -> None:
    shape, allowed = _fixed(call.shape(matrices.weights)), shapes_of(call, experts, matrices)
    is_whole = math.prod(shape) * 8 == experts * matrices.n * matrices.k * bits_of(call, matrices.name)
    fits = is_whole and math.prod(allowed[0]) == math.prod(shape)
    call.require(
        fits and any(assume_equal(call, shape, other) for other in allowed),
        f"{matrices.name}_experts_weights has shape {shape}, but must have shape {allowed[0]}",
    )
    require_shape(call, matrices.bias, f"{matrices.name}_experts_bias", (experts, matrices.n))

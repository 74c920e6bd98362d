"""Runs single PTX instructions over edge values, on any device."""

import functools
import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ep_cuda.device.kernel import Kernel, Source
from tests.emulator.formats import FORMATS
from tests.emulator.harness import output, run, source_of

CASES = 512
_FLOAT_DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


@dataclass(frozen=True)
class Probe:
    """In `ptx`, %0 is the result and %1 onwards are the sources."""

    ptx: str
    types: str  # of the result, then of each source; "count" is a small u32
    reference: Callable  # gives None where the ISA does not define the result
    # An approximate instruction's documented error.
    relative: float = 0
    absolute: float = 0

    def agrees(self, actual, expected, slack=1):
        result = self.types.split()[0]
        if result not in FORMATS:
            return (actual - expected) % (1 << width(result)) == 0
        if expected != expected or actual != actual:
            return expected != expected and actual != actual
        if (self.relative or self.absolute) and math.isfinite(expected):
            return abs(actual - expected) <= slack * (self.relative * abs(expected) + self.absolute)
        return actual == expected and math.copysign(1, actual) == math.copysign(1, expected)


def instruction(mnemonic, types, reference, **error):
    operands = ", ".join(f"%{index}" for index in range(len(types.split())))
    return Probe(f"{mnemonic} {operands};", types, reference, **error)


def width(type_):
    return 32 if type_ == "count" else int(re.sub(r"\D", "", type_))


def decode(bits, type_):
    bits %= 1 << width(type_)
    if type_ in FORMATS:
        return FORMATS[type_].decode(bits)
    return bits - (bits >> width(type_) - 1 << width(type_)) if type_[0] == "s" else bits


@functools.cache
def _edges(type_):
    """Bit patterns, the most important first."""
    bits = width(type_)
    if type_ == "count":
        return [0, 1, 31, 32, 5, 15, 16, 33, 63, 64, 8, 24, 255]
    if type_ not in FORMATS:
        top = 1 << bits - 1
        values = [0, -1, top, top - 1, 1, 2, -7, 127, 128, 255, 256, -129, 32768, 65519, 65520]
        values += [2**24 + 1, 2**31, 2**53 + 1, 2**62 + 2**38 + 1, 2**62 + 2**54 + 1]
        return [value % (1 << bits) for value in values]
    format_ = FORMATS[type_]
    values = [0.0, math.nan, math.inf, 1.0, format_.decode(1), format_.largest, format_.smallest_normal, 0.1]
    values += [
        0.5,
        1.5,
        2.5,
        127.5,
        255.5,
        448,
        464,
        57344,
        61440,
        65504,
        65519.996,
        65520,
        2.0**-25,
        3 * 2.0**-25,
    ]
    values += [1 + 2.0**-n for n in (3, 4, 8, 11, 24)] + [
        1 + 2.0**-11 + 2.0**-40,
        2.0**31,
        2.0**32,
        2.0**63,
        2.0**64,
    ]
    with np.errstate(all="ignore"):
        signed = np.array([(value, -value) for value in values]).astype(_FLOAT_DTYPES[type_])
    return signed.ravel().view(f"u{bits // 8}").tolist()


def _random_bits(generator, type_):
    if type_ == "count":
        return generator.randrange(70)
    if type_ in FORMATS and generator.random() < 0.7:
        value = generator.gauss(0, 1) * 2.0 ** generator.randrange(-8, 8)
        return int(np.array(value).astype(_FLOAT_DTYPES[type_]).view(f"u{width(type_) // 8}"))
    return generator.getrandbits(width(type_)) >> generator.choice([0, 0, width(type_) // 2])


@functools.cache
def operands(*types):
    """CASES rows of bit patterns: each combination of the leading edge values, then random ones."""
    generator = random.Random(0)
    leading = {1: None, 2: 16, 3: 6, 4: 4}[len(types)]
    rows = list(itertools.product(*(_edges(type_)[:leading] for type_ in types)))
    return rows + [tuple(_random_bits(generator, type_) for type_ in types) for _ in range(CASES - len(rows))]


def _cuda_operand(type_):
    """The constraint, the C++ type, and how to get it from and to bits."""
    if type_ == "f32":
        return "f", "float", "__uint_as_float", "__float_as_uint"
    if type_ == "f64":
        return "d", "double", "__longlong_as_double", "__double_as_longlong"
    constraint, name = {32: ("r", "unsigned"), 64: ("l", "u64")}.get(width(type_), ("h", "unsigned short"))
    return constraint, name, f"({name})", ""


def kernel_for(probes):
    """One kernel holds them all, and a block runs one of them."""
    cases = []
    for number, probe in enumerate(probes):
        (constraint, name, _, to_bits), *sources = map(_cuda_operand, probe.types.split())
        inputs = ", ".join(f'"{s[0]}"({s[2]}(in[{index}]))' for index, s in enumerate(sources))
        statement = f'asm volatile("{{{probe.ptx}}}" : "={constraint}"(d) : {inputs});'
        cases.append(f"case {number}: {{ {name} d; {statement} *out = {to_bits}(d); break; }}")
    lines = [
        "using u64 = unsigned long long;",
        "__global__ void kernel(const u64* all_in, u64* all_out) {",
        "const int i = blockIdx.x * blockDim.x + threadIdx.x;",
        "const u64 in[] = {all_in[4 * i], all_in[4 * i + 1], all_in[4 * i + 2], all_in[4 * i + 3]};",
        "u64* out = all_out + i;",
        "switch (blockIdx.x) {",
        *cases,
        "}}",
    ]
    return Kernel(Source("probes.cu", "\n".join(lines)), "kernel")


def execute(device, probes):
    """For each probe, a list of (decoded sources, decoded result)."""
    inputs = np.zeros((len(probes), CASES, 4), np.uint64)
    for rows, probe in zip(inputs, probes, strict=True):
        sources = probe.types.split()[1:]
        rows[:, : len(sources)] = np.array(operands(*sources), np.uint64)
    results = output(inputs.shape[:2], np.uint64)
    run(device, device.load([kernel_for(probes)])[0], len(probes), CASES, source_of(inputs), results)
    return [
        list(zip(_decoded_operands(*probe.types.split()[1:]), _decoded(row, probe), strict=True))
        for probe, row in zip(probes, results.array.tolist(), strict=True)
    ]


def _decoded(results, probe):
    type_ = probe.types.split()[0]
    return [decode(bits, type_) for bits in results]


@functools.cache
def _decoded_operands(*types):
    return [tuple(map(decode, row, types)) for row in operands(*types)]

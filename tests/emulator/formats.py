"""Floating-point formats in exact arithmetic, as a reference that shares nothing with the emulator."""

import math
from dataclasses import dataclass
from fractions import Fraction

TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
_TIES_AWAY = {"rna": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2))}


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True

    @property
    def smallest_normal(self):
        return 2.0 ** (2 - 2 ** (self.exponent_bits - 1))

    @property
    def largest(self):
        magnitudes = 1 << self.exponent_bits + self.fraction_bits
        return self.decode(magnitudes - (1 << self.fraction_bits if self.has_infinity else 1) - 1)

    def decode(self, bits):
        rest, fraction = divmod(bits, 1 << self.fraction_bits)
        negative, exponent = divmod(rest, 1 << self.exponent_bits)
        top = exponent == (1 << self.exponent_bits) - 1
        if top and (self.has_infinity or fraction == (1 << self.fraction_bits) - 1):
            value = math.nan if fraction else math.inf
        else:
            significand = fraction / (1 << self.fraction_bits) + bool(exponent)
            value = math.ldexp(significand * self.smallest_normal, max(exponent - 1, 0))
        return -value if negative else value

    def round(self, value, mode="rn", finite=False):
        """`value` is a float, an int or a Fraction; the result is a float that the format holds."""
        if value == 0 or value != value:
            return float(value)
        sign = 1.0 if value > 0 else -1.0
        if abs(value) == math.inf:
            return sign * self.largest if finite else value
        exact = Fraction(value)
        exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
        exponent -= Fraction(2) ** exponent > abs(exact)
        step = max(Fraction(2) ** exponent, Fraction(self.smallest_normal)) / (1 << self.fraction_bits)
        rounded = abs((TO_WHOLE | _TIES_AWAY)[mode](exact / step) * step)
        if rounded > self.largest:
            inward = mode in ("rz", "rm" if sign > 0 else "rp")
            return sign * (self.largest if finite or inward else math.inf)
        return sign * float(rounded)

    def flush(self, value):
        return math.copysign(0, value) if abs(value) < self.smallest_normal else value


FORMATS = {
    "f64": Format(11, 52),
    "f32": Format(8, 23),
    "tf32": Format(8, 10),
    "f16": Format(5, 10),
    "bf16": Format(8, 7),
    "e5m2": Format(5, 2),
    "e4m3": Format(4, 3, has_infinity=False),
}

"""What the ISA says of floating-point instructions, in exact arithmetic."""

import dataclasses
import math
import operator
from fractions import Fraction

import numpy as np

from tests.emulator.formats import FORMATS, TO_WHOLE
from tests.emulator.integer_probes import NUMBERS, RELATIONS, comparison, saturated
from tests.emulator.probe import Probe, instruction, width

FLOATS = ("f16", "bf16", "f32", "f64")
F32 = FORMATS["f32"]


def _ieee(function, *values):
    with np.errstate(all="ignore"):
        return float(function(*map(np.longdouble, values)))


def _rounded(function, type_, mode, adds=False):
    def reference(*values):
        try:
            exact = function(*map(Fraction, values))
        except (ValueError, OverflowError, ZeroDivisionError):  # a NaN, an infinity or a zero divisor
            return _ieee(function, *values)
        if exact:
            return FORMATS[type_].round(exact, mode)
        if adds and mode == "rm":  # rounding down, a sum is -0 unless both terms are +0
            return -_ieee(lambda *x: function(-x[0], *x[1:-1], -x[-1]), *values)
        return _ieee(function, *values)

    return reference


def _root(type_, mode):
    def reference(x):
        if not 0 < x < math.inf:
            return _ieee(np.sqrt, x)
        scaled = int(Fraction(x) * 4**1200)
        root = math.isqrt(scaled)
        return FORMATS[type_].round(Fraction(2 * root + (root * root != scaled), 2**1201), mode)

    return reference


def _extreme(choose, propagates=False):
    def reference(a, b):
        if a != a or b != b:
            return math.nan if propagates else b if a != a else a
        return choose(a, b, key=lambda x: (x, math.copysign(1, x)))

    return reference


def _fused(a, b, c):
    return a * b + c


def _unit(x):
    return min(x, 1.0) if x > 0 else 0.0


def _arithmetic(t):
    one, two, three = (" ".join([t] * count) for count in (2, 3, 4))
    for mode in TO_WHOLE if width(t) > 16 else ["rn"]:
        yield instruction(f"add.{mode}.{t}", two, _rounded(operator.add, t, mode, adds=True))
        yield instruction(f"sub.{mode}.{t}", two, _rounded(operator.sub, t, mode, adds=True))
        yield instruction(f"mul.{mode}.{t}", two, _rounded(operator.mul, t, mode))
        yield instruction(f"fma.{mode}.{t}", three, _rounded(_fused, t, mode, adds=True))
        if width(t) > 16:
            yield instruction(f"div.{mode}.{t}", two, _rounded(operator.truediv, t, mode))
            yield instruction(f"rcp.{mode}.{t}", one, _rounded(lambda x: 1 / x, t, mode))
            yield instruction(f"sqrt.{mode}.{t}", one, _root(t, mode))
    yield instruction(f"abs.{t}", one, abs)
    yield instruction(f"neg.{t}", one, operator.neg)
    for name, choose in (("min", min), ("max", max)):
        yield instruction(f"{name}.{t}", two, _extreme(choose))
        if t != "f64":
            yield instruction(f"{name}.NaN.{t}", two, _extreme(choose, propagates=True))
    for name, f in RELATIONS.items():
        yield comparison(name, t, lambda a, b, f=f: a == a and b == b and f(a, b))
        yield comparison(f"{name}u", t, lambda a, b, f=f: a != a or b != b or f(a, b))
    yield comparison("nan", t, lambda a, b: a != a or b != b)
    yield comparison("num", t, lambda a, b: a == a and b == b)


def _modifiers():
    add, multiply = _rounded(operator.add, "f32", "rn"), _rounded(operator.mul, "f32", "rn")
    yield instruction("add.ftz.f32", "f32 f32 f32", lambda a, b: F32.flush(add(F32.flush(a), F32.flush(b))))
    yield instruction("add.sat.f32", "f32 f32 f32", lambda a, b: _unit(add(a, b)))
    yield instruction("cvt.sat.f32.f32", "f32 f32", _unit)
    yield instruction("copysign.f32", "f32 f32 f32", lambda a, b: math.copysign(b, a) if a == a else None)
    yield instruction("set.gt.f32.f32", "f32 f32 f32", lambda a, b: float(a > b))
    yield Probe(
        ".reg .f32 t; mul.rn.f32 t, %1, %2; add.rn.f32 %0, t, %3;",
        "f32 f32 f32 f32",
        lambda a, b, c: add(multiply(a, b), c),
    )
    tests = {
        "finite": math.isfinite,
        "infinite": math.isinf,
        "notanumber": math.isnan,
        "subnormal": lambda x: 0 < abs(x) < F32.smallest_normal,
    }
    for name, test in tests.items():
        yield Probe(f".reg .pred p; testp.{name}.f32 p, %1; selp.u32 %0, 1, 0, p;", "u32 f32", test)
    for t in ("f16", "bf16"):
        subtract = _rounded(operator.sub, t, "rn")
        for half, reference in (("low", subtract), ("high", lambda a, b, f=subtract: f(b, a))):
            ptx = ".reg .b32 x, y; .reg .b16 low, high; mov.b32 x, {%1, %2}; mov.b32 y, {%2, %1};"
            ptx += f"sub.rn.{t}x2 x, x, y; mov.b32 {{low, high}}, x; mov.b16 %0, {half};"
            yield Probe(ptx, f"{t} {t} {t}", reference)


def _to_integer(target, source, mode):
    def reference(x):
        if x != x:
            return 1 << width(target) - 1 if "64" in source + target else 0
        return saturated(x if math.isinf(x) else TO_WHOLE[mode](x), target)

    return reference


def _to_whole(mode):
    return lambda x: math.copysign(TO_WHOLE[mode](x), x) if math.isfinite(x) else x


def _conversions(t):
    for mode in TO_WHOLE:
        yield instruction(f"cvt.{mode}i.{t}.{t}", f"{t} {t}", _to_whole(mode))
        # With bfloat16, ptxas refuses a byte in a 16-bit register, the narrowest that asm() offers.
        for integer in NUMBERS if t == "bf16" else ("u8", "s8", *NUMBERS):
            yield instruction(f"cvt.{mode}i.{integer}.{t}", f"{integer} {t}", _to_integer(integer, t, mode))
        for source in (*NUMBERS, *(wider for wider in FLOATS if width(wider) > width(t))):
            yield instruction(
                f"cvt.{mode}.{t}.{source}", f"{t} {source}", lambda x, m=mode: FORMATS[t].round(x, m)
            )
    for source in FLOATS:
        if width(source) < width(t):
            yield instruction(f"cvt.{t}.{source}", f"{t} {source}", lambda x: x)


def _packed_conversions():
    for t in ("f16", "bf16"):
        format_ = FORMATS[t]
        yield instruction(
            f"cvt.rn.satfinite.{t}.f32", f"{t} f32", lambda x, f=format_: f.round(x, finite=True)
        )
        yield instruction(
            f"cvt.rn.relu.{t}.f32", f"{t} f32", lambda x, f=format_: 0.0 if x <= 0 else f.round(x)
        )
        ptx = f".reg .b32 x; .reg .b16 low; cvt.rn.{t}x2.f32 x, %1, %2; mov.b32 {{low, %0}}, x;"
        yield Probe(ptx, f"{t} f32 f32", lambda a, b, f=format_: f.round(a))
    for t in ("e4m3", "e5m2"):
        ptx = f".reg .b16 x; .reg .b32 y; cvt.rn.satfinite.{t}x2.f32 x, 0f3F800000, %1;"
        ptx += f"cvt.rn.f16x2.{t}x2 y, x; mov.b32 {{%0, x}}, y;"
        yield Probe(ptx, "f16 f32", lambda x, f=FORMATS[t]: f.round(x, finite=True))
    for mode in ("rna", "rn"):
        ptx = f".reg .b32 x; cvt.{mode}.tf32.f32 x, %1; and.b32 x, x, 0xffffe000; mov.b32 %0, x;"
        yield Probe(ptx, "f32 f32", lambda x, mode=mode: FORMATS["tf32"].round(x, mode) if x == x else None)


def _approximate(mnemonic, function, within=lambda *x: True, **error):
    """The documented error holds `within` a domain. A denormal result has a step of its own."""
    flush = F32.flush if ".ftz" in mnemonic else float

    def reference(*values):
        exact = _ieee(function, *map(flush, values))
        return (flush(exact) if abs(exact) < F32.largest else F32.round(exact)) if within(*values) else None

    probe = instruction(
        f"{mnemonic}.f32", "f32 f32" + " f32" * mnemonic.startswith("div"), reference, **error
    )
    return dataclasses.replace(probe, absolute=probe.absolute + 2 * F32.decode(1))


ULP = 2.0**-23
FLOAT_PROBES = {
    **{f"{type_} arithmetic": list(_arithmetic(type_)) for type_ in FLOATS},
    **{f"{type_} conversion": list(_conversions(type_)) for type_ in FLOATS},
    "float modifiers": [*_modifiers(), *_packed_conversions()],
    "approximations": [
        _approximate("ex2.approx", np.exp2, relative=2 * ULP),
        _approximate("ex2.approx.ftz", np.exp2, relative=2 * ULP),
        _approximate("lg2.approx", np.log2, relative=2.0**-22, absolute=2.0**-22),
        _approximate("rcp.approx", np.reciprocal, relative=ULP),
        _approximate("rcp.approx.ftz", np.reciprocal, relative=ULP),
        _approximate("sqrt.approx", np.sqrt, relative=ULP),
        _approximate("rsqrt.approx", lambda x: 1 / np.sqrt(x), relative=2**-22.9),
        _approximate("tanh.approx", np.tanh, relative=2.0**-11),
        _approximate("sin.approx", np.sin, lambda x: abs(x) <= 2 * math.pi, absolute=2**-20.5),
        _approximate("cos.approx", np.cos, lambda x: abs(x) <= 2 * math.pi, absolute=2**-20.5),
        _approximate("div.full", np.divide, relative=2 * ULP),
        _approximate("div.approx", np.divide, lambda a, b: 2.0**-126 <= abs(b) <= 2.0**126, relative=2 * ULP),
    ],
}

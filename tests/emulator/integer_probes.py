"""What the ISA says of integer instructions, in Python's unbounded integers."""

import operator

from tests.emulator.probe import Probe, instruction, width

NUMBERS = ("u16", "s16", "u32", "s32", "u64", "s64")
RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def limits(type_):
    bits = width(type_)
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if type_[0] == "s" else (0, (1 << bits) - 1)


def saturated(value, type_):
    low, high = limits(type_)
    return min(max(value, low), high)


def comparison(name, type_, reference):
    ptx = f".reg .pred p; setp.{name}.{type_} p, %1, %2; selp.u32 %0, 1, 0, p;"
    return Probe(ptx, f"u32 {type_} {type_}", reference)


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else None


def _arithmetic(t):
    bits = width(t)
    binary = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": _quotient,
        # The ISA leaves the sign of a remainder to the machine, and C++ needs the dividend's.
        "rem": lambda a, b: a - b * _quotient(a, b) if b else None,
        "min": min,
        "max": max,
    }
    yield from (instruction(f"{name}.{t}", f"{t} {t} {t}", f) for name, f in binary.items())
    yield from (comparison(name, t, f) for name, f in RELATIONS.items())
    yield instruction(f"mad.lo.{t}", f"{t} {t} {t} {t}", lambda a, b, c: a * b + c)
    yield instruction(f"mad.hi.{t}", f"{t} {t} {t} {t}", lambda a, b, c: (a * b >> bits) + c)
    yield instruction(f"sad.{t}", f"{t} {t} {t} {t}", lambda a, b, c: abs(a - b) + c)
    yield instruction(f"shr.{t}", f"{t} {t} count", operator.rshift)
    if bits < 64:
        wide = f"{t[0]}{2 * bits}"
        yield instruction(f"mul.wide.{t}", f"{wide} {t} {t}", operator.mul)
        yield instruction(f"mad.wide.{t}", f"{wide} {t} {t} {wide}", lambda a, b, c: a * b + c)
    if t[0] == "s":
        yield instruction(f"abs.{t}", f"{t} {t}", abs)
        yield instruction(f"neg.{t}", f"{t} {t}", operator.neg)
    if bits > 16:
        yield instruction(f"bfe.{t}", f"{t} {t} count count", lambda *x: _extract(t, *x))
        yield instruction(f"bfind.{t}", f"u32 {t}", lambda a: max(a, ~a).bit_length() - 1)


def _extract(type_, value, start, length):
    if max(start, length) > 255 or length == 0:
        return 0 if length == 0 else None
    field = value >> start & (1 << length) - 1
    return field - (field >> length - 1 << length) if type_[0] == "s" else field


def _insert(field, value, start, length):
    mask = (1 << length) - 1 << start
    return value & ~mask | field << start & mask


def _logic(bits):
    t, u = f"b{bits}", f"u{bits}"
    for name, f in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
        yield instruction(f"{name}.{t}", f"{u} {u} {u}", f)
    yield instruction(f"not.{t}", f"{u} {u}", operator.invert)
    yield instruction(f"cnot.{t}", f"{u} {u}", operator.not_)
    yield instruction(f"shl.{t}", f"{u} {u} count", operator.lshift)
    if bits > 16:
        yield instruction(f"popc.{t}", f"u32 {u}", int.bit_count)
        yield instruction(f"clz.{t}", f"u32 {u}", lambda a: bits - a.bit_length())
        yield instruction(f"brev.{t}", f"{u} {u}", lambda a: int(f"{a:0{bits}b}"[::-1], 2))
        yield instruction(f"bfi.{t}", f"{u} {u} {u} count count", _insert)
        yield instruction(f"bfind.shiftamt.{u}", f"u32 {u}", lambda a: bits - a.bit_length() if a else -1)


def _permute(low, high, selector):
    pool = (high << 32 | low).to_bytes(8, "little")
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes(bytes(pool[n] if n < 8 else 255 * (pool[n - 8] > 127) for n in nibbles), "little")


def _parts(word, bits, signed):
    parts = [word >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)]
    return [part - (part >> bits - 1 << bits) * signed for part in parts]


def _dot(left, right):
    return sum(map(operator.mul, left, right))


def _wide_sum(first, second):
    """A 64-bit operation from two 32-bit halves and the carry flag."""
    return f""".reg .b32 a, b, c, d; mov.b64 {{a, b}}, %1; mov.b64 {{c, d}}, %2;
        {first}; {second}; mov.b64 %0, {{a, b}};""".replace("\n", "")


def _conversions():
    for target in ("u8", "s8", *NUMBERS):
        for source in ("u8", "s8", *NUMBERS):
            yield instruction(f"cvt.{target}.{source}", f"{target} {source}", lambda a: a)
            if any(saturated(limit, target) != limit for limit in limits(source)):
                yield instruction(
                    f"cvt.sat.{target}.{source}", f"{target} {source}", lambda a, t=target: saturated(a, t)
                )


WORDS = "u32 u32 u32 u32"
LOW = (1 << 32) - 1
INTEGER_PROBES = {
    "integer arithmetic": [probe for type_ in NUMBERS for probe in _arithmetic(type_)],
    "integer conversion": list(_conversions()),
    "bits": [
        *(probe for bits in (16, 32, 64) for probe in _logic(bits)),
        instruction("prmt.b32", WORDS, _permute),
        instruction("shf.l.wrap.b32", "u32 u32 u32 count", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
        instruction("shf.r.wrap.b32", "u32 u32 u32 count", lambda a, b, n: (b << 32 | a) >> n % 32),
        instruction(
            "shf.l.clamp.b32", "u32 u32 u32 count", lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32
        ),
        instruction("shf.r.clamp.b32", "u32 u32 u32 count", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
        Probe("lop3.b32 %0, %1, %2, %3, 0x1A;", WORDS, lambda a, b, c: (a & b | c) ^ a),
        instruction("add.sat.s32", "s32 s32 s32", lambda a, b: saturated(a + b, "s32")),
        instruction("sub.sat.s32", "s32 s32 s32", lambda a, b: saturated(a - b, "s32")),
        instruction("mul24.lo.u32", "u32 u32 u32", lambda a, b: a % 2**24 * (b % 2**24)),
        instruction("mul24.hi.u32", "u32 u32 u32", lambda a, b: a % 2**24 * (b % 2**24) >> 16),
        instruction("dp4a.s32.u32", WORDS, lambda a, b, c: c + _dot(_parts(a, 8, True), _parts(b, 8, False))),
        instruction(
            "dp2a.hi.u32.s32", WORDS, lambda a, b, c: c + _dot(_parts(a, 16, False), _parts(b, 8, True)[2:])
        ),
        Probe(_wide_sum("add.cc.u32 a, a, c", "addc.u32 b, b, d"), "u64 u64 u64", operator.add),
        Probe(_wide_sum("sub.cc.u32 a, a, c", "subc.u32 b, b, d"), "u64 u64 u64", operator.sub),
        Probe(
            _wide_sum("mad.lo.cc.u32 a, c, d, a", "madc.hi.u32 b, c, d, b"),
            "u64 u64 u64",
            lambda a, b: a + (b & LOW) * (b >> 32),
        ),
        Probe(
            ".reg .pred p, q, r; setp.ne.u32 r, %3, 0; setp.lo.xor.u32 p|q, %1, %2, !r;"
            "selp.u32 %0, 1, 0, p; @q add.u32 %0, %0, 2;",
            WORDS,
            lambda a, b, c: 1 if (a < b) != (c == 0) else 2,
        ),
        instruction("set.lt.u32.s32", "u32 s32 s32", lambda a, b: -(a < b)),
    ],
}

"""A parsed PTX module."""

import re
import struct
from dataclasses import dataclass, field

from ep_cuda.device.emulator.faults import SourceLine, UnsupportedPtxError

INTEGER_TYPES = tuple(f"{family}{bits}" for family in "bus" for bits in (8, 16, 32, 64))
FLOAT_TYPES = ("f32", "f64", "f16", "f16x2", "bf16", "bf16x2")
TYPE_BITS = {name: int(name[1:]) for name in (*INTEGER_TYPES, "f16", "f32", "f64")} | {
    "pred": 1,
    "bf16": 16,
    "f16x2": 32,
    "bf16x2": 32,
    "tf32": 32,
    "e4m3x2": 16,
    "e5m2x2": 16,
    "s16x2": 32,
    "u16x2": 32,
}


@dataclass(frozen=True, slots=True)
class Register:
    name: str  # unique in the module, and a C++ identifier
    type: str


@dataclass(frozen=True, slots=True)
class Label:
    name: str  # as for Register


@dataclass(frozen=True, eq=False, slots=True)
class Variable:
    name: str
    space: str  # "param" is a kernel's parameter; those of calls are "local", which is where they live
    alignment: int
    nbytes: int  # 0 for dynamic shared memory
    initial: bytes = b""


Symbol = Register | Label | Variable
_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass(slots=True)
class Scope:
    """The names declared between a pair of braces."""

    number: int
    parent: "Scope | None"
    symbols: dict[str, Symbol] = field(default_factory=dict)
    # `.reg .b32 %r<9>` declares a family: "%r" to its first identifier part, type and count.
    families: dict[str, tuple[str, str, int]] = field(default_factory=dict)

    def new_identifier(self, name: str) -> str:
        readable = re.sub(r"[^A-Za-z0-9]", "", name)
        return f"v{self.number}_{len(self.symbols) + len(self.families)}_{readable}"

    def find(self, name: str) -> Symbol | None:
        if name in self.symbols:
            return self.symbols[name]
        if self.families and (numbered := _NUMBERED.fullmatch(name)) and numbered[1] in self.families:
            stem, type_, count = self.families[numbered[1]]
            if int(numbered[2]) < count:
                self.symbols[name] = register = Register(stem + numbered[2], type_)
                return register
        return self.parent.find(name) if self.parent else None


@dataclass(frozen=True, slots=True)
class Instruction:
    site: int  # its index in Module.instructions, by which the runtime reports a fault
    mnemonic: str  # with modifiers: "ld.global.f32"
    operands: tuple[str, ...]
    guard: str | None  # "%p1" or "!%p1"
    scope: Scope
    inlined_through: tuple[SourceLine, ...]  # where it was written, then each call that inlined it

    def source(self) -> tuple[SourceLine | None, SourceLine | None]:
        """The nearest line in the function's own file, and the header's line if it came from one."""
        if not self.inlined_through:
            return None, None
        written, *_ = self.inlined_through
        own = next(line for line in self.inlined_through if line.file == self.inlined_through[-1].file)
        return own, None if own is written else written


@dataclass(slots=True)
class Routine:
    """An .entry or a .func."""

    name: str
    number: int  # its position in the module
    results: list[Variable]
    parameters: list[Variable]
    body: list[Instruction | Label] = field(default_factory=list)
    max_threads: int | None = None
    required_block: tuple[int, ...] | None = None
    cluster_size: int = 1  # blocks along x


@dataclass(slots=True)
class Module:
    routines: dict[str, Routine] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)


def cpp_type(type_: str) -> str:
    """Narrow and packed floats travel as their bits."""
    if type_ == "pred":
        return "bool"
    return type_ if type_ in ("f32", "f64") or type_[0] == "s" else f"u{TYPE_BITS[type_]}"


def literal_bits(text: str, type_: str) -> int:
    """The bit pattern of a constant used as `type_`."""
    layout = {"f32": "<f", "f64": "<d"}.get(type_)
    value: float
    try:
        if text[:2].lower() in ("0f", "0d"):
            written = "<f" if text[1] in "fF" else "<d"
            bits = int(text[2:], 16)
            if layout in (None, written):
                return bits
            (value,) = struct.unpack(written, bits.to_bytes(struct.calcsize(written), "little"))
        elif layout:
            value = float(text)
        else:
            digits = text.removesuffix("U")
            return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0) % (1 << 64)
    except ValueError:
        raise UnsupportedPtxError(f"the operand {text}") from None
    return int.from_bytes(struct.pack(layout or "", value), "little")

"""One instruction on its way to C++: its modifiers, its operands and the code emitted for it."""

import math
import re
import struct
from collections.abc import Callable

from ep_cuda.device.emulator.faults import UnsupportedPtxError
from ep_cuda.device.emulator.translate.flow import Snippet
from ep_cuda.device.emulator.translate.layout import Layout
from ep_cuda.device.emulator.translate.ptx import (
    Instruction,
    Register,
    Symbol,
    Variable,
    cpp_type,
    literal_bits,
)

_SPECIAL_REGISTERS = {
    **{
        f"%{name}.{axis}": f"{field}[{index}]"
        for name, field in (
            ("tid", "thread->index"),
            ("ntid", "block->size"),
            ("ctaid", "block->index"),
            ("nctaid", "block->grid"),
        )
        for index, axis in enumerate("xyz")
    },
    # A cluster is a run of blocks along x.
    **dict.fromkeys(("%cluster_ctarank", "%cluster_ctaid.x"), "block->cluster_rank"),
    **dict.fromkeys(("%cluster_nctarank", "%cluster_nctaid.x"), "block->cluster_size"),
    **dict.fromkeys(("%cluster_ctaid.y", "%cluster_ctaid.z"), "0"),
    **dict.fromkeys(("%cluster_nctaid.y", "%cluster_nctaid.z"), "1"),
    **{
        f"%{name}.{axis}": f"({field}[{index}] / {'1' if index else 'block->cluster_size'})"
        for name, field in (("clusterid", "block->index"), ("nclusterid", "block->grid"))
        for index, axis in enumerate("xyz")
    },
    "%laneid": "(thread->rank % 32)",
    "%warpid": "(thread->rank / 32)",
    "%lanemask_eq": "(1u << thread->rank % 32)",
    "%lanemask_lt": "((1u << thread->rank % 32) - 1)",
    "%lanemask_le": "((2u << thread->rank % 32) - 1)",
    "%lanemask_gt": "(-2u << thread->rank % 32)",
    "%lanemask_ge": "(-1u << thread->rank % 32)",
    "%dynamic_smem_size": "block->dynamic_shared_bytes",
    "%globaltimer": "block->nanoseconds",
    "%globaltimer_lo": "block->nanoseconds",
    "WARP_SZ": "32",
}
ALL_LANES = "0xffffffffu"
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")


def reinterpret(value: str, source: str, target: str) -> str:
    """Move bits between C++ types: integers are cut or extended, floats are never converted."""
    if source == target:
        return value
    if source[0] == "f":
        value = f"BITS(u{source[1:]}, {value})"
    return f"BITS({target}, (u{target[1:]}){value})" if target[0] == "f" else f"({target}){value}"


def elements(operand: str) -> list[str]:
    """The members of `{a,b}` or `(a,b)`; a scalar operand is its own only member."""
    return [member for member in operand.strip("{}()").split(",") if member]


class Operation:
    """A handler takes every modifier that it implements. Any that is left over refuses the instruction."""

    def __init__(self, instruction: Instruction, layout: Layout, *, instrumented: bool) -> None:
        self.opcode, *self.modifiers = instruction.mnemonic.split(".")
        self.operands = instruction.operands
        self.site = instruction.site
        self.layout = layout
        self.instrumented = instrumented
        self.snippets = [Snippet()]
        self.is_warp_specialised = False  # whether it needs the runtime's state of warps and barriers
        self._instruction = instruction

    def refuse(self, what: str = "this form") -> UnsupportedPtxError:
        source, _ = self._instruction.source()
        return UnsupportedPtxError(
            f"{what} of `{self._instruction.mnemonic}`" + f" ({source})" * bool(source)
        )

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is among `choices`, or return ""."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def require(self, *choices: str) -> str:
        if taken := self.take(*choices):
            return taken
        raise self.refuse()

    def require_all(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.require(modifier)

    def expect_operands(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            raise self.refuse(f"the form with {len(self.operands)} operands")

    def symbol(self, name: str) -> Symbol | None:
        return self._instruction.scope.find(name)

    def read(self, operand: str | Register, type_: str) -> str:
        """A C++ expression of cpp_type(type_)."""
        if isinstance(operand, str) and operand[0] == "!":
            return f"(!{self.read(operand[1:], 'pred')})"
        target = cpp_type(type_)
        symbol = self.symbol(operand) if isinstance(operand, str) else operand
        if isinstance(symbol, Register):
            self.snippets[-1].reads.append(symbol)
            return reinterpret(symbol.name, cpp_type(symbol.type), target)
        text = str(operand)
        if text in _SPECIAL_REGISTERS:
            return f"({target}){_SPECIAL_REGISTERS[text]}"
        name, _, offset = text.partition("+")
        if isinstance(variable := self.symbol(name), Variable):
            return f"({target})({self.layout.address(variable)} + {literal_bits(offset or '0', 'u64')}ull)"
        bits = literal_bits(text, type_)
        if target[0] == "f":
            layout = "<f" if target == "f32" else "<d"
            (value,) = struct.unpack(layout, bits.to_bytes(struct.calcsize(layout), "little"))
            if math.isfinite(value):
                return f"({value.hex()}{'f' * (target == 'f32')})"
        return reinterpret(f"{bits}ull", "u64", target)

    def sources(self, *types: str) -> list[str]:
        """Read all the operands after the destination."""
        self.expect_operands(len(types) + 1)
        return [self.read(operand, type_) for operand, type_ in zip(self.operands[1:], types, strict=True)]

    def address(self, operand: str) -> tuple[str | Variable, int]:
        """Split `[base+offset]` into a variable or a u64 expression, and the offset."""
        match = _ADDRESS.fullmatch(operand)
        if match is None:
            raise self.refuse(f"the address {operand}")
        symbol = self.symbol(match[1])
        base = symbol if isinstance(symbol, Variable) else self.read(match[1], "u64")
        return base, int(match[2] or "0", 0)

    def write(self, operand: str | Register, type_: str, value: str) -> None:
        if operand == "_":
            return
        register = self.symbol(operand) if isinstance(operand, str) else operand
        if not isinstance(register, Register):
            raise self.refuse(f"the destination {operand}")
        self.snippets[-1].writes.append(register)
        source = cpp_type(type_)
        self.emit(
            f"{register.name} = {reinterpret(f'({source})({value})', source, cpp_type(register.type))};"
        )

    def result(self, type_: str, value: str) -> None:
        self.write(self.operands[0], type_, value)

    def emit(self, code: str) -> None:
        self.snippets[-1].code += code

    def call(self, function: str, *arguments: object) -> None:
        """A function of the runtime that may report a fault at this instruction."""
        self.emit(f"{function}({', '.join(map(str, ('thread', *arguments, self.site)))});")

    def suspend(self, wait: str, *operands: str, mask: str = "") -> None:
        """Return to the scheduler, which resumes the thread once `wait` has been served for the `mask`."""
        if mask:
            self.emit(f"thread->mask = {mask};")
        for slot, operand in enumerate(operands):
            self.emit(f"thread->operands[{slot}] = {operand};")
        self.emit(f"thread->wait = {wait}; thread->site = {self.site}; goto leave;")
        self.snippets.append(Snippet(label=f"resume{self.site}", resumes=True))


Handler = Callable[[Operation], None]

"""A PTX entry, with the functions it calls, to one C++ function that advances one thread."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ep_cuda.device.emulator.faults import UnsupportedPtxError
from ep_cuda.device.emulator.translate import (
    op_cluster,
    op_collective,
    op_compare,
    op_convert,
    op_float,
    op_integer,
    op_memory,
    op_mma,
    op_tma,
)
from ep_cuda.device.emulator.translate.flow import Snippet, assemble
from ep_cuda.device.emulator.translate.layout import Layout
from ep_cuda.device.emulator.translate.operation import Handler, Operation, elements
from ep_cuda.device.emulator.translate.pending_registers import premature_uses
from ep_cuda.device.emulator.translate.ptx import (
    FLOAT_TYPES,
    Instruction,
    Label,
    Module,
    Register,
    Routine,
    Variable,
)

_FAMILIES = op_float, op_integer, op_compare, op_convert, op_memory, op_collective, op_cluster, op_tma, op_mma
# Where integers and floats share an opcode, this has the integers' handler.
_HANDLERS: dict[str, Handler] = {name: h for family in _FAMILIES for name, h in family.HANDLERS.items()}
# Instructions of their own, though they start with another's opcode.
_COMPOUNDS = "cp.async.bulk", "barrier.cluster", "st.async"


@dataclass(frozen=True, slots=True)
class KernelInfo:
    """What a launch must know about a kernel. Holds only what survives a trip through JSON."""

    local_bytes: int
    static_shared_bytes: int
    shared_spans: Sequence[Sequence[int]]  # each variable's start and end; the first is the dynamic part
    module_image: str  # the initial bytes of its .global and .const variables, in hexadecimal
    max_threads: int | None
    required_block: Sequence[int] | None
    cluster_size: int
    is_warp_specialised: bool  # it uses named barriers, mbarriers, TMA, wgmma or clusters


def translate(module: Module, symbol: str, *, instrumented: bool) -> tuple[str, KernelInfo]:
    """When `instrumented`, every access to memory goes through the runtime."""
    entry = module.routines[symbol]
    translator = _Translator(module, entry, instrumented)
    layout = translator.layout
    for snippet in premature_uses(translator.snippets) if instrumented else ():
        snippet.code = f"touch_pending_register(thread, {snippet.site}); {snippet.code}"
    source = f"""#include "numerics.h"
    using namespace ep_emulator;
    constexpr u32 kDynamicSharedStart = {layout.dynamic_shared_start};
    {assemble(translator.snippets, layout.sizes["local"])}"""
    info = KernelInfo(
        local_bytes=layout.sizes["local"],
        static_shared_bytes=layout.sizes["shared"],
        shared_spans=[[layout.dynamic_shared_start] * 2, *layout.shared_spans[1:]],
        module_image=layout.module_image.hex(),
        max_threads=entry.max_threads,
        required_block=entry.required_block,
        cluster_size=entry.cluster_size,
        is_warp_specialised=translator.is_warp_specialised or entry.cluster_size > 1,
    )
    return source, info


class _Translator:
    """Control flow. A called function is part of the same body, so a thread can be suspended inside it."""

    def __init__(self, module: Module, entry: Routine, instrumented: bool) -> None:
        self.layout = Layout(entry.parameters)
        self.snippets: list[Snippet] = []
        self.is_warp_specialised = False
        self._module = module
        self._instrumented = instrumented
        self._routines = [entry]
        self._callees: dict[str, set[str]] = defaultdict(set)
        self._call_sites: dict[str, list[int]] = defaultdict(list)
        self._labels_passed: set[Label] = set()
        self._control: dict[str, Handler] = {
            "bra": self._branch,
            "call": self._call,
            "ret": lambda op: self._jump(op, self._end),
            "exit": lambda op: self._jump(op, "finish"),
            "trap": lambda op: op.call("trap"),
        }
        for routine in self._routines:  # grows as calls are found
            self._add_routine(routine)
        for routine in self._routines[1:]:
            self._add_return_dispatch(routine)
        self.snippets.append(Snippet("thread->wait = kExited;", label="finish"))

    def _add_routine(self, routine: Routine) -> None:
        self._routine = routine
        self._end = "finish" if routine is self._routines[0] else f"return{routine.number}"
        self.snippets.append(Snippet(label=f"enter{routine.number}"))
        for statement in routine.body:
            if isinstance(statement, Label):
                self._labels_passed.add(statement)
                self.snippets.append(Snippet(label=statement.name))
            else:
                self._add_instruction(statement)
        self.snippets.append(Snippet(f"goto {self._end};", targets=[self._end], falls_through=False))

    def _add_return_dispatch(self, routine: Routine) -> None:
        link, sites = _link_register(routine), self._call_sites[routine.name]
        cases = "".join(f"case {site}: goto back{site};" for site in sites)
        label, targets = f"return{routine.number}", [f"back{site}" for site in sites]
        code = f"switch ({link.name}) {{ default: {cases} }}"
        self.snippets.append(Snippet(code, [link], label=label, targets=targets, falls_through=False))

    def _add_instruction(self, instruction: Instruction) -> None:
        op = Operation(instruction, self.layout, instrumented=self._instrumented)
        name = next(filter(instruction.mnemonic.startswith, _COMPOUNDS), op.opcode)
        handler = self._control.get(name) or _HANDLERS.get(name)
        if op.opcode in op_float.HANDLERS and any(type_ in op.modifiers for type_ in FLOAT_TYPES):
            handler = op_float.HANDLERS[op.opcode]
        if handler is None:
            raise op.refuse("any form")
        guard = op.read(instruction.guard, "pred") if instruction.guard else ""
        guard_reads = list(op.snippets[0].reads)
        handler(op)
        if op.modifiers:
            raise op.refuse(f"the modifier .{op.modifiers[0]}")
        self.is_warp_specialised |= op.is_warp_specialised
        snippets = op.snippets
        for snippet in snippets:
            snippet.site = op.site
            if snippet.code.count(";") > 1:  # a scope for its temporaries; each one slows the compiler
                snippet.code = f"{{{snippet.code}}}"
        if guard and len(snippets) == 1:
            snippets[0].code = f"if ({guard}) {snippets[0].code or ';'}"
            snippets[0].reads += snippets[0].writes  # they keep their old values when the guard is false
            snippets[0].falls_through = True
        elif guard:
            skip = f"skip{op.site}"
            snippets = [Snippet(f"if (!{guard}) goto {skip};", guard_reads, targets=[skip]), *snippets]
            snippets.append(Snippet(label=skip))
        self.snippets += snippets

    def _jump(self, op: Operation, target: str) -> None:
        op.take("uni")
        op.emit(f"goto {target};")
        op.snippets[-1].targets.append(target)
        op.snippets[-1].falls_through = False

    def _branch(self, op: Operation) -> None:
        op.expect_operands(1)
        label = op.symbol(op.operands[0])
        if not isinstance(label, Label):
            raise op.refuse(f"the target {op.operands[0]}")
        if label in self._labels_passed:  # every loop has a backward branch
            op.emit(f"COUNT_ITERATION({op.site});")
        self._jump(op, label.name)

    def _call(self, op: Operation) -> None:
        operands = list(op.operands)
        results = elements(operands.pop(0)) if operands[0].startswith("(") else []
        name, *arguments = operands
        if name == "cudaGraphSetConditional":
            self._set_conditional(op, *map(op.symbol, elements("".join(arguments))))
            return
        callee = self._module.routines.get(name)
        if callee is None or len(arguments) > 1:
            raise op.refuse(f"the external or indirect target {name}")
        self._callees[self._routine.name].add(name)
        if self._reaches(name, self._routine.name):
            raise UnsupportedPtxError(f"the recursive call of {name}")
        if not self._call_sites[name]:
            self._routines.append(callee)
        self._call_sites[name].append(op.site)

        for formal, actual in zip(callee.parameters, elements("".join(arguments)), strict=True):
            self._copy_parameter(op, formal, op.symbol(actual))
        op.write(_link_register(callee), "u32", str(op.site))
        op.snippets.append(Snippet())  # the link must reach the frame before the jump
        self._jump(op, f"enter{callee.number}")
        op.snippets.append(Snippet(label=f"back{op.site}"))
        for actual, formal in zip(results, callee.results, strict=True):
            self._copy_parameter(op, op.symbol(actual), formal)

    def _set_conditional(self, op: Operation, *arguments: object) -> None:
        """The driver supplies this function. Here a handle is the address of its value."""
        if len(variables := [x for x in arguments if isinstance(x, Variable)]) != 2:
            raise op.refuse("these arguments")
        op.take("uni")
        handle, value = (f"frame->local + {self.layout.offset(variable)}" for variable in variables)
        op.emit(f"u64 handle; __builtin_memcpy(&handle, {handle}, 8);")
        op.emit(f"__builtin_memcpy(resolve_global<kWrite, 4>(thread, handle, {op.site}), {value}, 4);")

    def _copy_parameter(self, op: Operation, target: object, source: object) -> None:
        if not (isinstance(target, Variable) and isinstance(source, Variable)):
            raise op.refuse("an argument outside .param space")
        to, from_ = (f"frame->local + {self.layout.offset(variable)}" for variable in (target, source))
        op.emit(f"__builtin_memcpy({to}, {from_}, {min(target.nbytes, source.nbytes)});")

    def _reaches(self, caller: str, callee: str) -> bool:
        return caller == callee or any(self._reaches(next_, callee) for next_ in self._callees[caller])


def _link_register(routine: Routine) -> Register:
    return Register(f"link{routine.number}", "u32")

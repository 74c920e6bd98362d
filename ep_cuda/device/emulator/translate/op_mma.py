"""The tensor cores: ldmatrix, stmatrix, mma.sync and wgmma. Operands take the slots of runtime/mma.h."""

import re

from ep_cuda.device.emulator.translate.flow import WgmmaEffect
from ep_cuda.device.emulator.translate.op_memory import host_pointer, take_space
from ep_cuda.device.emulator.translate.operation import ALL_LANES, Handler, Operation, elements
from ep_cuda.device.emulator.translate.ptx import Register

# The shape, and then the types of D, A, B and C, which wgmma does not name.
_MMA_FORMS = re.compile(
    r"""m16n8k(8|16) \. (f32\.f16\.f16\.f32 | f16\.f16\.f16\.f16 | f32\.bf16\.bf16\.f32)
      | m16n8k8 \. f32\.tf32\.tf32\.f32
      | m16n8k32 \. f32(\.e4m3|\.e5m2){2}\.f32
      | (m16n8k32|m8n8k16) \. s32\.[su]8\.[su]8\.s32""",
    re.VERBOSE,
)
_WGMMA_FORMS = re.compile(
    r"m64n\d+(k16\.f32(\.b?f16){2}|k8\.f32(\.tf32){2}|k32\.s32(\.[su]8){2}|k32\.f32(\.e4m3|\.e5m2){2})"
)


def _take_form(op: Operation, forms: re.Pattern[str]) -> list[object]:
    """The fields of MmaForm up to `saturates`."""
    saturates = (op.opcode == "wgmma" or "s32" in op.modifiers) and bool(op.take("satfinite"))
    if not forms.fullmatch(".".join(op.modifiers)):
        raise op.refuse()
    shape, *types = op.modifiers[:4]
    op.modifiers.clear()
    _, n, k = map(int, re.findall(r"\d+", shape))
    return [n, k, *(f"k{type_.upper()}" for type_ in types), int(saturates)]


def _emit_form(op: Operation, fields: list[object]) -> None:
    op.emit(f"static const MmaForm form = {{{', '.join(map(str, fields))}}}; thread->form = &form;")


def _store_fragment(op: Operation, operand: str, array: str, first: int = 0) -> None:
    for slot, word in enumerate(elements(operand), first):
        op.emit(f"thread->{array}[{slot}] = {op.read(word, 'b32')};")


def _write_fragment(op: Operation) -> None:
    for slot, target in enumerate(elements(op.operands[0])):
        op.write(target, "b32", f"thread->results[{slot}]")


def _ldmatrix(op: Operation) -> None:
    op.require_all("sync", "aligned", "m8n8", "b16")
    count = int(op.require("x1", "x2", "x4")[1:])
    op.expect_operands(2)
    row = host_pointer(op, op.operands[1], take_space(op), "kRead", 16)
    op.emit(f"if (thread->rank % 32 < {8 * count}) __builtin_memcpy(thread->operands, {row}, 16);")
    op.suspend("kLdmatrixTrans" if op.take("trans") else "kLdmatrix", mask=ALL_LANES)
    _write_fragment(op)


def _stmatrix(op: Operation) -> None:
    op.require_all("sync", "aligned", "m8n8", "b16")
    count = int(op.require("x1", "x2", "x4")[1:])
    op.expect_operands(2)
    _store_fragment(op, op.operands[1], "operands")
    op.suspend("kStmatrixTrans" if op.take("trans") else "kStmatrix", mask=ALL_LANES)
    row = host_pointer(op, op.operands[0], take_space(op), "kWrite", 16)
    op.emit(f"if (thread->rank % 32 < {8 * count}) __builtin_memcpy({row}, thread->results, 16);")


def _mma(op: Operation) -> None:
    """An m8n8k16 runs as the upper half of an m16n8k16, whose lower half nobody reads."""
    op.require_all("sync", "aligned")
    if (op.take("row", "col"), op.take("row", "col")) != ("row", "col"):
        raise op.refuse("this layout")
    _emit_form(op, _take_form(op, _MMA_FORMS))
    op.expect_operands(4)
    _, a, b, c = op.operands
    _store_fragment(op, a, "operands")
    _store_fragment(op, b, "operands", 4)
    _store_fragment(op, c, "results")
    op.suspend("kMma", mask=ALL_LANES)
    _write_fragment(op)


def _registers(op: Operation, operand: str) -> list[Register]:
    found = [register for name in elements(operand) if isinstance(register := op.symbol(name), Register)]
    if len(found) != len(elements(operand)):
        raise op.refuse(f"the operand {operand}")
    return found


def _mma_async(op: Operation) -> None:
    """Each warp runs its own 16 rows, and the runtime updates the accumulators in the threads' frames."""
    form = _take_form(op, _WGMMA_FORMS)
    d, a, b, scale_d, *options = op.operands
    a_in_registers, accumulators = a.startswith("{"), _registers(op, d)
    scales, transposes = options[:2], ["0"] * a_in_registers + options[2:]
    if set(scales) - {"1"} or 2 * len(accumulators) != form[0]:
        raise op.refuse()
    if a_in_registers:
        _store_fragment(op, a, "operands")
    else:
        op.emit(f"*(u64*)thread->operands = {op.read(a, 'u64')};")
    op.emit(f"*(u64*)(thread->operands + 4) = {op.read(b, 'u64')};")
    op.emit(f"thread->operands[6] = {op.read(scale_d, 'pred')};")
    offsets = ", ".join(f"__builtin_offsetof(Frame, {register.name})" for register in accumulators)
    op.emit(f"static const u32 offsets[] = {{{offsets}}};")
    _emit_form(op, [*form, int(a_in_registers), *(*transposes, "0", "0")[:2], "offsets"])
    op.snippets[-1].effect = WgmmaEffect("issue", accumulators, _registers(op, a) if a_in_registers else [])
    op.suspend("kWgmma", mask=ALL_LANES)
    op.snippets[-1].updated_in_frame = accumulators


def _wgmma(op: Operation) -> None:
    op.is_warp_specialised = True
    op.require_all("sync", "aligned")
    step = op.require("mma_async", "fence", "commit_group", "wait_group")
    if step == "mma_async":
        _mma_async(op)
        return
    op.expect_operands(int(step == "wait_group"))
    if step == "wait_group":
        op.snippets[-1].effect = WgmmaEffect("wait", groups_left=int(op.operands[0], 0))
    elif step == "commit_group":
        op.snippets[-1].effect = WgmmaEffect("commit")
    op.suspend(f"kWgmma{step.partition('_')[0].title()}", *op.operands, mask=ALL_LANES)


def _setmaxnreg(op: Operation) -> None:
    """Registers cost nothing here."""
    op.require_all("sync", "aligned", "u32")
    op.require("inc", "dec")


HANDLERS: dict[str, Handler] = {
    "ldmatrix": _ldmatrix,
    "stmatrix": _stmatrix,
    "mma": _mma,
    "wgmma": _wgmma,
    "setmaxnreg": _setmaxnreg,
}

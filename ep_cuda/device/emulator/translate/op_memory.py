"""Loads, stores, atomics, asynchronous copies and address conversion."""

from ep_cuda.device.emulator.translate.operation import Handler, Operation, elements, reinterpret
from ep_cuda.device.emulator.translate.ptx import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    TYPE_BITS,
    Variable,
    cpp_type,
    literal_bits,
)

_SPACES = ("global", "const", "shared", "shared::cta", "local", "param", "param::entry", "param::func")
_WINDOWS = {
    "shared": "kSharedWindow",
    "cluster": "kSharedWindow",
    "local": "kLocalWindow",
    "param": "kParameterWindow",
}
_SCOPES = ("cta", "cluster", "gpu", "sys")
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
# Advice to caches, which cannot change what a correct program reads.
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{priority}" for level in ("L1", "L2") for priority in _PRIORITIES),
)


def take_space(op: Operation) -> str:
    """Constants are kept in global memory, so their addresses are global ones."""
    if op.take("shared::cluster"):
        return "cluster"
    space = op.take(*_SPACES).partition("::")[0]
    return "global" if space == "const" else space or "generic"


def take_cache_hints(op: Operation) -> int:
    """Returns how many operands the hints add."""
    while op.take(*_CACHE_HINTS):
        pass
    return bool(op.take("L2::cache_hint"))


def address_value(op: Operation, operand: str, space: str) -> str:
    base, offset = op.address(operand)
    if isinstance(base, Variable):
        window = _WINDOWS.get(base.space, "0") if space == "generic" else "0"
        base = f"{window} + {op.layout.address(base)}"
    return f"{base} + {offset}ll" if offset else base


def host_pointer(op: Operation, operand: str, space: str, access: str, width: int) -> str:
    """A C++ expression for the host's `u8*` to `width` bytes at a PTX address."""
    base, offset = op.address(operand)
    if isinstance(base, Variable) and base.space in ("param", "local") and 0 <= offset <= base.nbytes - width:
        if base.space == "param" and access != "kRead":
            raise op.refuse("a write to a kernel's parameter")
        storage = "(u8*)parameters" if base.space == "param" else "frame->local"
        return f"{storage} + {op.layout.offset(base) + offset}"
    if isinstance(base, Variable) and base.space == "local":
        space = "local"
    address = address_value(op, operand, space)
    if not op.instrumented and space in ("global", "shared") and access != "kAtomic":
        return f"{space.upper()}_AT({address})"
    return f"resolve_{space}<{access}, {width}>(thread, {address}, {op.site})"


def _load_or_store(op: Operation) -> None:
    loads = op.opcode != "st"
    space, type_ = take_space(op), op.require(*INTEGER_TYPES, "f32", "f64")
    count = int(op.take("v2", "v4")[1:] or 1)
    op.expect_operands(2 + take_cache_hints(op))
    order = op.take("weak", "volatile", "relaxed", "acquire" if loads else "release")
    if order in ("relaxed", "acquire", "release"):
        op.require(*_SCOPES)
    # Lanes of a warp do not run in step, so volatile does not make an exchange through shared memory safe.
    strong = order not in ("", "weak") and not (order == "volatile" and space in ("shared", "cluster"))
    access = f"k{'Strong' * strong}{'Read' if loads else 'Write'}"
    if loads and (op.take("nc") or op.opcode == "ldu"):
        access = "kCachedRead"
    values, address = op.operands[:2] if loads else op.operands[1::-1]
    width = count * TYPE_BITS[type_] // 8
    if len(elements(values)) != count or width > 16:
        raise op.refuse()
    if order == "release":
        op.emit("fence(thread);")
    element = "volatile " * strong + cpp_type(type_)
    op.emit(f"{element}* at = ({element}*)({host_pointer(op, address, space, access, width)});")
    for index, value in enumerate(elements(values)):
        if loads:
            op.write(value, type_, f"at[{index}]")
        else:
            op.emit(f"at[{index}] = {op.read(value, type_)};")
    if strong and loads:
        op.emit("__atomic_thread_fence(__ATOMIC_ACQUIRE);")


_ATOMIC_UPDATES = {
    "add": "old + b",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "min": "old < b ? old : b",
    "max": "old > b ? old : b",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "exch": "b",
    "cas": "old == b ? c : old",
}


def _atomic_float_sum(op: Operation, type_: str, space: str, address: str) -> str:
    if type_ == "f64":
        return "old + b"
    if type_ == "f32":  # the adder at global memory flushes denormals, and that at shared memory does not
        in_shared = (
            f"({address}) >> 32 == kSharedWindow >> 32" if space == "generic" else int(space != "global")
        )
        return f"{in_shared} ? old + b : flush(flush(old) + flush(b))"
    op.require("noftz")
    element = type_.removesuffix("x2")
    return " | ".join(
        f"narrow((f64)from_{element}(old >> {shift}) + from_{element}(b >> {shift}), k{element.upper()},"
        f" kNearest) << {shift}"
        for shift in range(0, TYPE_BITS[type_], 16)
    )


def _atomic(op: Operation) -> None:
    space, name = take_space(op), op.require(*_ATOMIC_UPDATES)
    type_ = op.require(*INTEGER_TYPES, *FLOAT_TYPES * (name == "add"))
    op.take(*_SCOPES)
    if op.take("relaxed", "acquire", "release", "acq_rel") in ("release", "acq_rel"):
        op.emit("fence(thread);")
    returns = op.opcode == "atom"
    op.expect_operands(returns + 2 + (name == "cas") + take_cache_hints(op))
    address, *sources = op.operands[returns:]
    value, bits = cpp_type(type_), f"u{TYPE_BITS[type_]}"
    if type_ in INTEGER_TYPES:
        update = _ATOMIC_UPDATES[name]
    else:
        update = _atomic_float_sum(op, type_, space, address_value(op, address, space))
    op.emit(f"{value} old, b = {op.read(sources[0], type_)};")
    if name == "cas":
        op.emit(f"{value} c = {op.read(sources[1], type_)};")
    op.emit(
        f"{bits}* at = ({bits}*)({host_pointer(op, address, space, 'kAtomic', TYPE_BITS[type_] // 8)});"
        f"{bits} seen = __atomic_load_n(at, __ATOMIC_RELAXED);"
        f"do old = {reinterpret('seen', bits, value)};"
        f"while (!__atomic_compare_exchange_n(at, &seen, {reinterpret(f'({value})({update})', value, bits)},"
        " true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));"
    )
    if returns:
        op.result(type_, "old")


def _convert_address(op: Operation) -> None:
    sign = "-" if op.take("to") else "+"
    window = _WINDOWS.get(take_space(op), "0")
    op.result("u64", f"{op.sources(op.require('u64'))[0]} {sign} {window}")


def _test_space(op: Operation) -> None:
    window = _WINDOWS.get(op.require("global", "shared", "local"))
    (address,) = op.sources("u64")
    op.result("pred", f"{address} >> 32 == {window} >> 32" if window else f"!in_window({address})")


def _cp_async(op: Operation) -> None:
    op.require("async")
    step = op.take("commit_group", "wait_group", "wait_all")
    if step:
        op.expect_operands(int(step == "wait_group"))
        if step != "wait_group":
            op.emit("cp_async_commit(thread);")
        if step != "commit_group":
            op.call("cp_async_wait", op.operands[0] if op.operands else 0)
        return
    op.require("ca", "cg")
    op.require("shared", "shared::cta")
    op.require("global")
    hints = take_cache_hints(op)
    op.expect_operands(3 + hints, 4 + hints)
    target, source, size, *limit = op.operands[: len(op.operands) - hints]
    width = literal_bits(size, "u32")
    if not limit:
        taken = str(width)
    elif getattr(op.symbol(limit[0].lstrip("!")), "type", "") == "pred":
        taken = f"{op.read(limit[0], 'pred')} ? 0 : {width}"
    else:
        taken = op.read(limit[0], "u32")
    op.call(
        "cp_async", address_value(op, target, "shared"), address_value(op, source, "global"), width, taken
    )


def _fence(op: Operation) -> None:
    if op.take("proxy"):  # the emulator has one view of memory
        op.require("async")
        op.take("global", "shared::cta", "shared::cluster")
    elif op.take("mbarrier_init"):
        op.require_all("release", "cluster")
        op.emit("fence_mbarrier_init(thread);")
    else:
        op.take("sc", "acq_rel")
        op.emit("" if op.require(*_SCOPES, "gl") == "cta" else "fence(thread);")


def _prefetch(op: Operation) -> None:
    """A prefetch has no effect on a result and never faults."""
    take_space(op)
    op.require("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")


def _create_policy(op: Operation) -> None:
    """A cache policy is opaque, and nothing here reads it."""
    if op.require("fractional", "range", "cvt") == "cvt":
        op.require("L2")
    op.take("global")
    take_cache_hints(op)
    op.result(op.require("b64"), "0")


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("ld", "ldu", "st"), _load_or_store),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("membar", "fence"), _fence),
    "cvta": _convert_address,
    "isspacep": _test_space,
    "cp": _cp_async,
    "prefetch": _prefetch,
    "createpolicy": _create_policy,
}

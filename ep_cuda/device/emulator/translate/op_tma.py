"""mbarriers, and TMA: the loads that complete on them, prefetches and stores."""

from ep_cuda.device.emulator.translate.op_memory import address_value, take_cache_hints
from ep_cuda.device.emulator.translate.operation import Handler, Operation, elements


def _mbarrier(op: Operation) -> None:
    op.is_warp_specialised = True
    op.require("b64")
    name = op.require("init", "inval", "arrive", "try_wait")
    may_be_remote = name == "arrive" and bool(op.take("shared::cluster"))
    if not may_be_remote:
        op.require("shared", "shared::cta")
    op.take("cta", "cluster")  # CUTLASS reaches across a cluster with either scope
    if name == "try_wait":
        op.require("parity")
        op.take("acquire")
        op.expect_operands(3, 4)  # the last is a hint of how long to sleep
        address = address_value(op, op.operands[1], "shared")
        op.suspend("kPolling", address, op.read(op.operands[2], "u32"))
        op.result("pred", "thread->results[0]")
    elif name == "arrive":
        op.take("release")
        op.expect_operands(2, 3)
        if op.operands[0] != "_":
            raise op.refuse("the state")
        given = [op.read(operand, "u32") for operand in op.operands[2:]]
        count, nbytes = ("1", given[0]) if op.take("expect_tx") else ((*given, "1")[0], "0")
        op.call(
            "mbarrier_arrive", address_value(op, op.operands[1], "shared"), count, nbytes, int(may_be_remote)
        )
    else:
        op.expect_operands(1 + (name == "init"))
        arrivals = (op.read(n, "u32") for n in op.operands[1:])
        op.call(f"mbarrier_{name}", address_value(op, op.operands[0], "shared"), *arrivals)


def _take_box(op: Operation, operand: str, rank: int, offsets: str = "") -> str:
    """Declares `coordinates`, followed by an im2col copy's offsets, and returns the tensor map's address."""
    tensor_map, _, start = operand.strip("[]").partition(",")
    if len(elements(start)) != rank or len(elements(offsets)) != (rank - 2) * bool(offsets):
        raise op.refuse()
    values = [*(op.read(n, "s32") for n in elements(start)), *(op.read(n, "u16") for n in elements(offsets))]
    op.emit(f"const s32 coordinates[] = {{{', '.join(values)}}};")
    return address_value(op, f"[{tensor_map}]", "generic")


def _take_rank(op: Operation) -> int:
    op.require("tensor")
    return int(op.require("1d", "2d", "3d", "4d", "5d")[0])


def _prefetch(op: Operation) -> None:
    op.require_all("L2", "global")
    if "tensor" not in op.modifiers:
        op.expect_operands(2 + take_cache_hints(op))
        op.call("bulk_prefetch", address_value(op, op.operands[0], "global"), op.read(op.operands[1], "u32"))
        return
    rank, is_im2col = _take_rank(op), op.take("tile", "im2col") == "im2col"
    op.expect_operands(1 + is_im2col + take_cache_hints(op))
    tensor_map = _take_box(op, op.operands[0], rank, op.operands[1] if is_im2col else "")
    op.call("tma_prefetch", tensor_map, "coordinates", rank, int(is_im2col))


def _load_bytes(op: Operation) -> None:
    op.require_all("shared::cta", "global", "mbarrier::complete_tx::bytes")
    op.expect_operands(4 + take_cache_hints(op))
    target, source, nbytes, barrier, *_ = op.operands
    addresses = address_value(op, target, "shared"), address_value(op, source, "global")
    op.call("bulk_load", *addresses, op.read(nbytes, "u32"), address_value(op, barrier, "shared"))


def _load(op: Operation) -> None:
    if "tensor" not in op.modifiers:
        _load_bytes(op)
        return
    rank, is_im2col = _take_rank(op), op.take("tile", "im2col") == "im2col"
    in_cluster = op.require("shared::cluster", "shared::cta") == "shared::cluster"
    op.require_all("global", "mbarrier::complete_tx::bytes")
    multicasts = in_cluster and bool(op.take("multicast::cluster"))
    op.expect_operands(3 + is_im2col + multicasts + take_cache_hints(op))
    target, source, barrier, *rest = op.operands
    tensor_map = _take_box(op, source, rank, rest[0] if is_im2col else "")
    target, barrier = address_value(op, target, "shared"), address_value(op, barrier, "shared")
    blocks = op.read(rest[is_im2col], "u16") if multicasts else "kNoMulticast"
    op.call("tma_load", target, tensor_map, barrier, "coordinates", rank, int(is_im2col), blocks)


def _store(op: Operation) -> None:
    rank = _take_rank(op)
    op.require_all("global", "shared::cta")
    op.take("tile")
    op.expect_operands(2 + take_cache_hints(op))
    tensor_map = _take_box(op, op.operands[0], rank)
    op.call("tma_store", tensor_map, "coordinates", rank, address_value(op, op.operands[1], "shared"))


def _cp_async_bulk(op: Operation) -> None:
    op.require_all("async", "bulk")
    step = op.take("prefetch", "bulk_group", "commit_group", "wait_group")
    op.is_warp_specialised = step != "prefetch"
    if step == "commit_group":
        op.expect_operands(0)
        op.emit("bulk_commit(thread);")
    elif step == "wait_group":
        op.expect_operands(1)
        op.emit(f"bulk_wait(thread, {op.read(op.operands[0], 'u32')}, {int(bool(op.take('read')))});")
    else:
        {"prefetch": _prefetch, "bulk_group": _store}.get(step, _load)(op)


HANDLERS: dict[str, Handler] = {"mbarrier": _mbarrier, "cp.async.bulk": _cp_async_bulk}

"""Thread block clusters: their barrier, addresses in another block, and asynchronous stores there."""

from ep_cuda.device.emulator.translate.op_memory import address_value
from ep_cuda.device.emulator.translate.operation import ALL_LANES, Handler, Operation, elements
from ep_cuda.device.emulator.translate.ptx import TYPE_BITS, cpp_type


def _cluster_barrier(op: Operation) -> None:
    op.is_warp_specialised = True
    op.require("cluster")
    op.expect_operands(0)
    is_aligned = op.take("aligned")
    if op.require("arrive", "wait") == "arrive":
        if is_aligned:
            op.suspend("kAlignedClusterArrive", mask=ALL_LANES)
        op.call("cluster_arrive", int(op.take("release", "relaxed") != "relaxed"))
    else:
        op.take("acquire")
        op.suspend("kAlignedClusterWait" if is_aligned else "kInClusterBarrier", mask=ALL_LANES)
        op.call("cluster_acquire")


def _map_address(op: Operation) -> None:
    op.take("shared::cluster")
    type_ = op.require("u32", "u64")
    address, rank = op.sources(type_, "u32")
    op.result(type_, f"map_to_peer({address}, {rank})")


def _store_async(op: Operation) -> None:
    op.is_warp_specialised = True
    op.require_all("async", "mbarrier::complete_tx::bytes")
    op.take("weak")
    op.take("shared::cluster")  # a generic address has the same lower half
    type_ = op.require(*(family + bits for family in "busf" for bits in ("32", "64")))
    count = int(op.take("v2", "v4")[1:] or 1)
    op.expect_operands(3)
    target, values, barrier = op.operands
    if len(elements(values)) != count or count * TYPE_BITS[type_] > 128:
        raise op.refuse()
    op.emit(f"const {cpp_type(type_)} data[] = {{{', '.join(op.read(v, type_) for v in elements(values))}}};")
    target, barrier = address_value(op, target, "cluster"), address_value(op, barrier, "cluster")
    op.call("store_async", target, "data", "sizeof data", barrier)


HANDLERS: dict[str, Handler] = {
    "barrier.cluster": _cluster_barrier,
    "mapa": _map_address,
    "st.async": _store_async,
}

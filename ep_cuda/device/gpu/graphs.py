"""CUDA graphs, built node by node.

Stream capture would give a chain, and while it lasted, any thread's wait for the whole GPU would fail.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ep_cuda.core.errors import DeviceError, VoidCaptureError
from ep_cuda.device.conditionals import setter_launch
from ep_cuda.device.gpu.calls import Calls, checked
from ep_cuda.device.gpu.cublaslt import CublasLtFunction
from ep_cuda.device.gpu.function import GpuFunction
from ep_cuda.device.interface import BoundLaunch, Function, Order

_FIRST_DRIVER_WITH_EDGE_DATA = 12030
_PROGRAMMATIC_PORT = _PROGRAMMATIC_TYPE = 1  # CU_GRAPH_KERNEL_NODE_PORT_ and CU_GRAPH_DEPENDENCY_TYPE_
_WIDEST_COPY = 1 << 30  # a copy node is a row, whose pitch has 31 bits


class Copy(NamedTuple):
    target: int
    source: int
    nbytes: int
    kind: int  # a cudaMemcpyKind


class Conditional(NamedTuple):
    flag: int
    repeats: bool
    setter: Function
    bodies: Sequence[tuple[Sequence["Work"], Order]]  # for a flag that is set, and for one that is not


Work: TypeAlias = BoundLaunch | Copy | Conditional


class Executable:
    """An instantiated graph. `stream` serves to capture a library's calls."""

    def __init__(self, calls: Calls, stream: int, work: Sequence[Work], after: Order) -> None:
        with calls.to("build a graph"):
            graph = checked(calls.driver.cuGraphCreate(0))
            try:
                _Builder(calls, stream, graph).add(work, after)
                self.handle: int = calls.runtime.graphInstantiate(int(graph))
                calls.release_with(self, calls.runtime.graphExecDestroy, self.handle)
            finally:
                calls.release(calls.runtime.graphDestroy, int(graph))


class _Builder:
    def __init__(self, calls: Calls, stream: int, graph: Any) -> None:
        self._calls, self._driver, self._stream, self._graph = calls, calls.driver, stream, graph

    def add(self, work: Sequence[Work], after: Order) -> None:
        """Of the edges into a kernel at most one is programmatic: that which ends the longest chain."""
        is_allowed = self._calls.driver_version >= _FIRST_DRIVER_WITH_EDGE_DATA
        uses_pdl = [is_allowed and _uses_pdl(item) for item in work]
        nodes: list[Any] = []
        depths: list[int] = []
        programmatic: list[tuple[int, int]] = []
        for index, (item, awaited) in enumerate(zip(work, after, strict=True)):
            depths.append(1 + max((depths[n] for n in awaited), default=0))
            candidates = [(depths[n], n) for n in awaited if uses_pdl[index] and uses_pdl[n]]
            overlapped = max(candidates)[1] if candidates else None
            if overlapped is not None:
                programmatic.append((overlapped, index))
            nodes.append(self._add_node(item, [nodes[n] for n in awaited if n != overlapped]))
        if programmatic:
            self._add_programmatic([nodes[n] for n, _ in programmatic], [nodes[n] for _, n in programmatic])

    def _add_node(self, item: Work, awaited: list[Any]) -> Any:
        if isinstance(item, Copy):
            for done in range(0, item.nbytes, _WIDEST_COPY):
                awaited = [self._add_copy(item, done, awaited)]
            return awaited[0]
        if isinstance(item, Conditional):
            return self._add_conditional(item, awaited)
        if isinstance(function := item.function, CublasLtFunction):
            return self._add_library_call(function, item.arguments, awaited)
        assert isinstance(function, GpuFunction)
        node, table = self._driver.CUDA_KERNEL_NODE_PARAMS(), function.kernel_params(item.arguments)
        node.func, node.sharedMemBytes = function.handle, item.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = item.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = item.block
        node.kernelParams = ctypes.addressof(table)
        return checked(self._driver.cuGraphAddKernelNode(self._graph, awaited, len(awaited), node))

    def _add_conditional(self, item: Conditional, awaited: list[Any]) -> Any:
        """A kernel sets the handles in each launch of the graph, so they need no default.

        An else is an IF node of its own, since one with two bodies takes CUDA 12.8.
        """
        driver = self._driver
        context = driver.CUcontext(self._calls.cuda.driver.ctxGetCurrent())
        # A handle without a node may fail the instantiation.
        handles = [
            int(checked(driver.cuGraphConditionalHandleCreate(self._graph, context, 0, 0))) if work else None
            for work, _ in item.bodies
        ]
        setter = setter_launch(item.setter, item.flag, *handles)
        last = self._add_node(setter, awaited)
        for handle, (work, after) in zip(handles, item.bodies, strict=True):
            if handle is not None:
                last, body = self._add_conditional_node(handle, item.repeats, context, last)
                if item.repeats:
                    work, after = [*work, setter], [*after, (len(work) - 1,)]
                _Builder(self._calls, self._stream, body).add(work, after)
        return last

    def _add_conditional_node(
        self, handle: int, repeats: bool, context: Any, awaited: Any
    ) -> tuple[Any, Any]:
        """The node, and its body, which the driver owns."""
        driver, node = self._driver, self._driver.CUgraphNodeParams()
        node.type, kinds = (
            driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL,
            driver.CUgraphConditionalNodeType,
        )
        node.conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if repeats else kinds.CU_GRAPH_COND_TYPE_IF
        node.conditional.handle = driver.CUgraphConditionalHandle(handle)
        node.conditional.size, node.conditional.ctx = 1, context
        add = getattr(driver, "cuGraphAddNode_v2", None) or driver.cuGraphAddNode
        edge = driver.CUgraphEdgeData()  # an ordinary one, for which cuda-bindings 12.8 refuses None
        return checked(add(self._graph, [awaited], [edge], 1, node)), node.conditional.phGraph_out[0]

    def _add_copy(self, copy: Copy, done: int, awaited: list[Any]) -> Any:
        node, kinds = self._driver.CUDA_MEMCPY3D(), self._driver.CUmemorytype
        if copy.kind == self._calls.runtime.memcpyHostToDevice:
            node.srcMemoryType, node.srcHost = kinds.CU_MEMORYTYPE_HOST, copy.source + done
        else:
            node.srcMemoryType, node.srcDevice = kinds.CU_MEMORYTYPE_DEVICE, copy.source + done
        if copy.kind == self._calls.runtime.memcpyDeviceToHost:
            node.dstMemoryType, node.dstHost = kinds.CU_MEMORYTYPE_HOST, copy.target + done
        else:
            node.dstMemoryType, node.dstDevice = kinds.CU_MEMORYTYPE_DEVICE, copy.target + done
        node.WidthInBytes = node.srcPitch = node.dstPitch = min(copy.nbytes - done, _WIDEST_COPY)
        node.Height = node.Depth = node.srcHeight = node.dstHeight = 1
        context = self._calls.cuda.driver.ctxGetCurrent()
        return checked(self._driver.cuGraphAddMemcpyNode(self._graph, awaited, len(awaited), node, context))

    def _add_library_call(self, function: CublasLtFunction, arguments: bytes, awaited: list[Any]) -> Any:
        """A library's kernels can only be captured. The capture lasts for this one call."""
        calls = self._calls
        child = calls.capturing(functools.partial(self._capture, function, arguments))
        try:
            return checked(self._driver.cuGraphAddChildGraphNode(self._graph, awaited, len(awaited), child))
        finally:
            calls.release(calls.runtime.graphDestroy, child)

    def _capture(self, function: CublasLtFunction, arguments: bytes) -> int:
        calls, runtime = self._calls, self._calls.runtime
        try:
            runtime.streamBeginCapture(self._stream, runtime.streamCaptureModeThreadLocal)
            function.enqueue(arguments, self._stream)
            return int(runtime.streamEndCapture(self._stream))
        except BaseException as failure:
            # Ending a voided capture fails, but it does take the stream out of capture mode.
            try:
                calls.release(runtime.graphDestroy, runtime.streamEndCapture(self._stream))
            except runtime.CUDARuntimeError as error:
                ending = calls.translate("capture a graph", error)
                # The library reports a voided capture as a failure of its own.
                if isinstance(ending, VoidCaptureError) and type(failure) is DeviceError:
                    raise ending from failure
            raise

    def _add_programmatic(self, sources: list[Any], targets: list[Any]) -> None:
        driver, count = self._driver, len(sources)
        edge = driver.CUgraphEdgeData()
        edge.from_port, edge.type = _PROGRAMMATIC_PORT, _PROGRAMMATIC_TYPE
        # cuda-bindings 13 dropped the suffix.
        add = getattr(driver, "cuGraphAddDependencies_v2", None) or driver.cuGraphAddDependencies
        checked(add(self._graph, sources, targets, [edge] * count, count))


def _uses_pdl(item: Work) -> bool:
    function = item.function if isinstance(item, BoundLaunch) else None
    return isinstance(function, GpuFunction) and function.uses_pdl

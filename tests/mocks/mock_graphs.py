"""The driver's calls for building graphs, for tests/mocks/mock_cupy.py. The rules are those of cuda.h."""

import ctypes
import random
import weakref
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver
from cupy.cuda.runtime import CUDARuntimeError

from ep_cuda.device.emulator.graph import in_steps, shuffled
from ep_cuda.device.kernel import uses_pdl

INVALID_VALUE, NOT_SUPPORTED = 1, 801
IF, WHILE = (getattr(driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{x}") for x in ("IF", "WHILE"))
UNDEFINED = np.full(4, 0xFF, np.uint8)
BODIES_AT = 16  # the offset of phGraph_out in CUDA_CONDITIONAL_NODE_PARAMS
HOST, DEVICE = driver.CUmemorytype.CU_MEMORYTYPE_HOST, driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
COPY_KINDS = {(HOST, DEVICE): 1, (DEVICE, HOST): 2, (DEVICE, DEVICE): 3}
PROGRAMMATIC = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, 1  # from_port, to_port and type


def require(condition, status):
    if not condition:
        raise CUDARuntimeError(status)


def dimensions(parameters):
    grid, block = ([getattr(parameters, f"{of}Dim{axis}") for axis in "XYZ"] for of in ("grid", "block"))
    return *grid, *block, parameters.sharedMemBytes


def described(nodes):
    return [SimpleNamespace(kind=node.kind, edges=node.edges, body=described(node.body)) for node in nodes]


def conditional_values(nodes):
    return [value for node in nodes if node.body for value in (node.value, *conditional_values(node.body))]


class MockGraph(dict):
    """Its nodes by handle. A node's `edges` say whether each is programmatic."""

    def __init__(self, *nodes):
        super().__init__(enumerate(nodes))
        self.memories = {}  # the memory of each conditional handle that was made for it
        self.unused = set()  # of those handles
        self.executable = None


class MockGraphs:
    """Conditional nodes, by the same header and the programming guide:

    - A handle belongs to the graph that holds its one node, and to a context. One without a node fails the
      instantiation. Without a default, its value is undefined at the start of each launch.
    - A body belongs to its node. It holds only kernels, copies, child graphs and conditional nodes.
    - A graph that has any can be no child, and has one instantiation at a time.
    - No programmatic edge leads to or from such a node, and no edge into or out of its body.
    """

    def __init__(self):
        self.instantiated = []  # the nodes of each graph, in a list, with their edges by position
        self._random = random.Random(0)
        self._bodies = weakref.WeakValueDictionary()
        self.conditional_values = weakref.WeakValueDictionary()  # kernels may write them

    def _graph(self, handle):
        body = self._bodies.get(int(handle))
        return self._get("graph", int(handle)) if body is None else body

    def _add_node(self, graph, awaited, count, kind, works, function=None):
        nodes, edges = self._graph(graph), dict.fromkeys(map(int, awaited), False)
        require(len(edges) == len(awaited) == count and edges.keys() <= nodes.keys(), INVALID_VALUE)
        handle = next(self._handles)
        nodes[handle] = SimpleNamespace(kind=kind, works=works, function=function, edges=edges)
        return driver.CUgraphNode(handle)

    def _captured_graph(self, works):
        return self._add("graph", MockGraph(SimpleNamespace(kind="captured", works=works, edges={})))

    def cuGraphCreate(self, flags):
        require(not flags, INVALID_VALUE)
        return driver.CUgraph(self._add("graph", MockGraph()))

    def cuGraphAddKernelNode(self, graph, awaited, count, node):
        require(not node.extra, INVALID_VALUE)
        work = self._kernel_work(int(node.func), dimensions(node), node.kernelParams)
        return self._add_node(graph, awaited, count, "kernel", [work], self._get("function", int(node.func)))

    def cuGraphAddMemcpyNode(self, graph, awaited, count, node, context):
        require(context == self.ctxGetCurrent() and node.Height == node.Depth == 1, INVALID_VALUE)
        require(0 < node.WidthInBytes <= min(node.srcPitch, node.dstPitch) < 2**31, INVALID_VALUE)
        source = node.srcHost if node.srcMemoryType == HOST else node.srcDevice
        target = node.dstHost if node.dstMemoryType == HOST else node.dstDevice
        kind = COPY_KINDS[node.srcMemoryType, node.dstMemoryType]
        work = self._copy_work(int(target), int(source), node.WidthInBytes, kind)
        return self._add_node(graph, awaited, count, "copy", [work])

    def cuGraphAddChildGraphNode(self, graph, awaited, count, child):
        require(not self._get("graph", child).memories, NOT_SUPPORTED)
        works = [work for node in self._get("graph", child).values() for work in node.works]
        return self._add_node(graph, awaited, count, "child", works)

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        assert self.driver_version >= 12030, "the driver lacks this function"
        require(int(context) == self.ctxGetCurrent(), INVALID_VALUE)
        assert not (default or flags), "the mock has no default values"
        memory, owner = self._emulator.allocate(4), self._graph(graph)
        owner.memories[memory.address] = self.conditional_values[memory.address] = memory
        owner.unused.add(memory.address)
        return driver.CUgraphConditionalHandle(memory.address)

    def cuGraphAddNode(self, graph, awaited, data, count, node):
        given, owner = node.conditional, self._graph(graph)
        assert node.type == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        if count > len(data or ()):  # cuda.h allows null here, but cuda-bindings 12.8 does not
            raise RuntimeError("List is too small")
        require(not any(edge.from_port or edge.to_port or edge.type for edge in data or ()), INVALID_VALUE)
        require(self.driver_version >= {IF: 12030, WHILE: 12040}[given.type], NOT_SUPPORTED)
        assert given.size == 1, "the mock has no second bodies, which take CUDA 12.8"
        require(int(given.ctx) == self.ctxGetCurrent() and int(given.handle) in owner.unused, INVALID_VALUE)
        owner.unused.remove(int(given.handle))
        added = self._add_node(graph, awaited, count, "while" if given.type == WHILE else "if", [])
        made = owner[int(added)]
        made.value, made.bodies = (
            owner.memories[int(given.handle)],
            (ctypes.c_uint64 * 1)(next(self._handles)),
        )
        made.body = self._bodies[made.bodies[0]] = MockGraph()
        ctypes.c_void_p.from_address(given.getPtr() + BODIES_AT).value = ctypes.addressof(made.bodies)
        return added

    cuGraphAddNode_v2 = cuGraphAddNode

    def cuGraphAddDependencies(self, graph, sources, targets, data, count):
        assert self.driver_version >= 12030, "the driver lacks this function"
        nodes = self._graph(graph)
        require(len(sources) == len(targets) == len(data) == count, INVALID_VALUE)
        for source, target, edge in zip(map(int, sources), map(int, targets), data, strict=True):
            require((edge.from_port, edge.to_port, edge.type) == PROGRAMMATIC, INVALID_VALUE)
            require(nodes[source].kind == nodes[target].kind == "kernel", INVALID_VALUE)
            require(source not in nodes[target].edges, INVALID_VALUE)
            self._require_a_wait(nodes[target].function)
            nodes[target].edges[source] = True

    cuGraphAddDependencies_v2 = cuGraphAddDependencies

    def _require_a_wait(self, function):
        assert self.architecture >= 90 and uses_pdl(function.native.compiled), "it would race"

    def graphInstantiate(self, graph):
        nodes = self._get("graph", graph)
        require(not (nodes.memories and nodes.executable in self.live), NOT_SUPPORTED)
        nodes.executable = self._add("executable", listed := self._listed(nodes))
        self.instantiated.append(described(listed))
        return nodes.executable

    def _listed(self, nodes):
        require(not nodes.unused, INVALID_VALUE)
        positions, listed = {handle: position for position, handle in enumerate(nodes)}, []
        for node in nodes.values():
            edges = {positions[handle]: x for handle, x in node.edges.items()}
            listed.append(own := SimpleNamespace(kind=node.kind, works=node.works, edges=edges, body=[]))
            if node.kind in ("if", "while"):
                own.value, own.body = node.value, self._listed(node.body)
                assert own.body, "nothing says that a body may be empty"
        return listed

    def graphDestroy(self, graph):
        self._remove("graph", graph)

    def graphLaunch(self, executable, handle):
        nodes = self._get("executable", executable)
        for value in conditional_values(nodes):
            self._enqueue(handle, lambda stream, value=value: stream.upload(value.address, UNDEFINED))
        for work in self._works(nodes):
            self._enqueue(handle, work)

    def _works(self, nodes):
        for position in shuffled([node.edges for node in nodes], self._random):
            node = nodes[position]
            yield from node.works
            if node.body:
                yield lambda stream, node=node: stream.queue.append(lambda: self._decide(node))

    def _decide(self, node):
        while self._emulator._heap.view(node.value.address, 4).any():
            inner = self._emulator.create_stream()
            for work in self._works(node.body):
                work(inner)
            yield from in_steps(inner.queue)
            if node.kind == "if":
                break

    def graphExecDestroy(self, executable):
        self._remove("executable", executable)

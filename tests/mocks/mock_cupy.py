"""CuPy's bindings and cuda-bindings over the emulator, so that the GPU device runs where there is no GPU.

Names, constants and classes are the real ones. Without a GPU each call also goes to the real
binding, which converts its arguments before it finds that there is no driver. The rules for contexts and
captures are those of CUDA's documentation:

- A thread that is capturing may not allocate, free, load a module or wait, and nor may any thread while
  another captures in global mode. Such a call fails, and voids the capture.
- Waiting for a whole GPU fails if any of its streams is being captured, and voids those captures.
- Work for a voided capture is refused. Only the thread that began a capture can end it.
- A graph's nodes run in a shuffled order.
- After a sticky error, and in a forked child, every call fails.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import os
import threading
from types import SimpleNamespace

import cupy
import numpy as np
from cuda.bindings import driver as bindings

from ep_cuda.device import compiler, dlpack
from ep_cuda.device.compiler import compile_kernel
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.gpu import device as gpu
from ep_cuda.device.interface import Access, BoundLaunch, Region
from tests.mocks.mock_graphs import MockGraphs, dimensions, require
from tests.mocks.mock_tensor_maps import MockTensorMaps

INVALID_VALUE, OUT_OF_MEMORY, NO_CONTEXT, BAD_HANDLE = 1, 2, 201, 400
NOT_INITIALISED, ILLEGAL_STATE, ILLEGAL_ADDRESS, UNKNOWN = 3, 401, 700, 999
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_WRONG_THREAD = 900, 901, 908
NOT_FOUND, NOT_READY = 500, 600
GLOBAL, THREAD_LOCAL = 0, 1
RUNTIME, DRIVER = cupy.cuda.runtime, cupy.cuda.driver

# Without a driver, each call of cuda-bindings looks for one under a lock that is not reentrant. The collector
# may start in there, so what its finalisers call must stay out of the real bindings.
_collector = SimpleNamespace(phase="stop")
gc.callbacks.append(lambda phase, _, collector=_collector: setattr(collector, "phase", phase))


class Binding:
    def __init__(self, real, cuda):
        self._real, self._cuda = real, cuda

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not callable(real) or isinstance(real, type):
            return real

        def call(*arguments):
            if self._cuda.checks_arguments and _collector.phase == "stop":
                with contextlib.suppress(RuntimeError):
                    real(*arguments)
            self._cuda.admit(name)
            return getattr(self._cuda, name)(*arguments)

        return call


class DriverBinding(Binding):
    """cuda-bindings returns the status first, and raises nothing."""

    def __getattr__(self, name):
        found = super().__getattr__(name)
        if isinstance(found, type) or not callable(found):
            return found

        def call(*arguments):
            try:
                result = found(*arguments)
            except RUNTIME.CUDARuntimeError as error:
                return bindings.CUresult(error.status), None
            return bindings.CUresult.CUDA_SUCCESS, *(() if result is None else (result,))

        return call


class MockArray:
    """cupy.ndarray over unowned memory, with the faults that CuPy 14.0 has in DLPack.

    A type's code follows from NumPy's `kind`, which is "f" for float8_e5m2 and "V" for its kin. A stride is
    divided as an unsigned number.
    """

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = shape, np.dtype(dtype), memptr, strides

    def view(self, dtype):
        assert np.dtype(dtype).itemsize == self.dtype.itemsize
        return MockArray(self.shape, dtype, self.data, self.strides)

    def __dlpack_device__(self):
        return dlpack.CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None):
        codes = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6, "V": 4 if self.dtype.name == "bfloat16" else None}
        if (code := codes[self.dtype.kind]) is None:
            raise BufferError("dtype is not supported for dlpack export")
        size = self.dtype.itemsize
        (holder := (ctypes.c_uint8 * size)()).array = self
        capsule = np.ndarray(self.shape, f"u{size}", holder, 0, [0] * len(self.shape)).__dlpack__(
            max_version=max_version
        )
        tensor, _ = dlpack.contents(capsule)
        tensor.data, tensor.code = self.data.ptr, code
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        for axis, stride in enumerate(self.strides):
            tensor.strides[axis] = stride % 2**64 // size
        return capsule


class MockCuda(MockGraphs):
    """Two GPUs. The context of GPU n is n + 1."""

    def __init__(self):
        super().__init__()
        self.checks_arguments = not cupy.cuda.is_available()
        self.module = SimpleNamespace(
            ndarray=MockArray,
            cuda=SimpleNamespace(
                runtime=Binding(RUNTIME, self),
                driver=Binding(DRIVER, self),
                nvrtc=cupy.cuda.nvrtc,
                UnownedMemory=cupy.cuda.UnownedMemory,
                MemoryPointer=cupy.cuda.MemoryPointer,
            ),
        )
        self.driver = DriverBinding(bindings, self)
        self.tensor_maps = MockTensorMaps(self)
        self.failures = {}  # the status with which a function's next call fails
        self.before_call = lambda name: None  # may raise, or do what another thread would at that moment
        self.sticky = None  # the status of every call from now on
        self.capacity = 2**62  # bytes of device memory
        self.captures = {}  # by stream
        self.contexts = set()
        self.cubins = {}  # the CompiledKernel of each image
        self.live = {}  # (kind, context, object) by handle
        self.architecture = 90
        self.driver_version = 13000
        self._emulator = EmulatorDevice(check=True)
        self.default_stream = self._emulator.create_stream()
        self._mapped = {}  # what kernels see of mapped host memory, by its address on the host
        self._handles = itertools.count(2**46)
        self._thread = threading.local()
        self._process = os.getpid()

    def install(self, monkeypatch):
        def compile_and_remember(*arguments, **options):
            compiled = compile_kernel(*arguments, **options)
            self.cubins[compiled.cubin] = compiled
            return compiled

        monkeypatch.setattr(gpu, "import_cupy", lambda: self.module)
        monkeypatch.setattr(gpu, "import_driver", lambda: self.driver)
        monkeypatch.setattr(compiler, "compile_kernel", compile_and_remember)
        monkeypatch.setattr(gpu, "open_gpu", gpu.open_gpu.__wrapped__)  # without its cache
        return self

    def admit(self, name):
        self.before_call(name)
        require(os.getpid() == self._process, NOT_INITIALISED)
        status = self.sticky or self.failures.pop(name, None)
        require(not status, status)

    def held(self):
        """How many things of each kind exist, without those that last as long as the process."""
        kinds = (kind for kind, _, _ in self.live.copy().values())
        return collections.Counter(kind for kind in kinds if kind not in ("module", "function", "cublasLt"))

    def bytes_in_use(self):
        return sum(memory.nbytes for memory in self._all("memory").values())

    def _add(self, kind, thing, handle=None):
        handle = handle or next(self._handles)
        require(self.ctxGetCurrent(), NO_CONTEXT)
        self.live[handle] = kind, self.ctxGetCurrent(), thing
        return handle

    def _get(self, kind, handle):
        require(self.live.get(handle, ())[:2] == (kind, self.ctxGetCurrent()), BAD_HANDLE)
        return self.live[handle][2]

    def _remove(self, kind, handle):
        self._get(kind, handle)
        return self.live.pop(handle)[2]

    def _all(self, kind):
        return {handle: thing for handle, (found, _, thing) in self.live.copy().items() if found == kind}

    def _refuse_in_capture(self):
        self._void(lambda capture: capture.mode == GLOBAL or capture.thread == threading.get_ident())

    def _void(self, is_affected):
        affected = list(filter(is_affected, list(self.captures.values())))
        for capture in affected:
            capture.is_void = True
        require(not affected, CAPTURE_UNSUPPORTED)

    def _enqueue(self, handle, work):
        stream = self._get("stream", handle)
        if capture := self.captures.get(handle):
            require(not capture.is_void, CAPTURE_INVALIDATED)
            capture.work.append(work)
        else:
            work(stream)

    def deviceSynchronize(self):
        self._void(lambda capture: capture.context == self.ctxGetCurrent())
        # The other streams belong to threads, which wait for them themselves.
        self.default_stream.synchronize()

    def driverGetVersion(self):
        return self.driver_version

    def cuGetProcAddress(self, name, version, flags):
        require(12000 <= version <= self.driver_version and not flags, INVALID_VALUE)
        return ctypes.cast(self.tensor_maps.functions[name], ctypes.c_void_p).value

    def getDeviceCount(self):
        return 2

    def getDeviceProperties(self, device):
        major, minor = divmod(self.architecture, 10)
        sizes = {"multiProcessorCount": 132, "totalGlobalMem": 80 << 30}
        return {"name": b"Mock GPU", "major": major, "minor": minor, **sizes}

    def ctxGetCurrent(self):
        return getattr(self._thread, "context", 0)

    def ctxSetCurrent(self, context):
        self._thread.context = context

    def setDevice(self, device):
        self.contexts.add(device + 1)
        self.ctxSetCurrent(device + 1)

    def malloc(self, nbytes):
        self._refuse_in_capture()
        require(self.bytes_in_use() + nbytes <= self.capacity, OUT_OF_MEMORY)
        memory = self._emulator.allocate(nbytes)
        return self._add("memory", memory, memory.address)

    def free(self, address):
        self._refuse_in_capture()
        self._remove("memory", address)  # it goes once no launch holds it, as cudaFree waits for those

    def hostAlloc(self, nbytes, flags):
        self._refuse_in_capture()
        if not flags & RUNTIME.hostAllocMapped:
            array = self._emulator.allocate_pinned(nbytes)
            return self._add("pinned", array, array.ctypes.data)
        array, address = self._emulator.allocate_mapped(nbytes)
        self._mapped[array.ctypes.data] = SimpleNamespace(address=address, nbytes=nbytes, array=array)
        return self._add("pinned", array, array.ctypes.data)

    def cuMemHostGetDevicePointer(self, address, flags):
        require(address in self._mapped and not flags, INVALID_VALUE)
        return bindings.CUdeviceptr(self._mapped[address].address)

    def freeHost(self, address):
        self._refuse_in_capture()
        self._remove("pinned", address)
        self._mapped.pop(address, None)

    def streamCreateWithFlags(self, flags):
        assert flags == 1  # cudaStreamNonBlocking
        return self._add("stream", self._emulator.create_stream())

    def streamDestroy(self, handle):
        self._remove("stream", handle)

    def streamSynchronize(self, handle):
        self._void(lambda capture: capture.stream == handle)
        self._refuse_in_capture()
        self._get("stream", handle).synchronize()
        self._thread.reached = None

    def streamQuery(self, handle):
        """The device gets on a little with each question."""
        stream = self._get("stream", handle)
        is_done = any(stream.poll(0) for _ in range(64))
        self._thread.reached = None
        return 0 if is_done else NOT_READY

    def _host(self, address, nbytes):
        for start, array in self._all("pinned").items():
            if start <= address <= start + array.nbytes - nbytes:
                return array[address - start :][:nbytes]
        self._refuse_in_capture()
        return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), "uint8")

    def _copy_work(self, target, source, nbytes, kind):
        work = {
            1: lambda stream: stream.upload(target, self._host(source, nbytes)),
            2: lambda stream: stream.download(self._host(target, nbytes), source),
            3: lambda stream: stream.copy(target, source, nbytes),
        }
        if kind != 3:
            self._host(source if kind == 1 else target, nbytes)
        return work[kind]

    def memcpyAsync(self, target, source, nbytes, kind, handle):
        self._enqueue(handle, self._copy_work(target, source, nbytes, kind))

    def memcpy2DAsync(self, target, target_pitch, source, source_pitch, nbytes, rows, kind, handle):
        require(kind == 3 and nbytes <= min(target_pitch, source_pitch), INVALID_VALUE)
        self._enqueue(
            handle, lambda s: s.copy_rows((target, target_pitch), (source, source_pitch), nbytes, rows)
        )

    def moduleLoadData(self, image):
        self._refuse_in_capture()
        require(
            self.driver_version >= 12030 or "cudaGraphSetConditional" not in self.cubins[image].ptx, NOT_FOUND
        )
        return self._add("module", self.cubins[image])

    def moduleUnload(self, module):
        self._refuse_in_capture()
        self._remove("module", module)

    def moduleGetFunction(self, module, symbol):
        compiled = self._get("module", module)
        require(symbol == compiled.symbol, INVALID_VALUE)
        return self._add("function", self._emulator.load_compiled(compiled))

    def funcSetAttribute(self, handle, attribute, value):
        assert attribute == DRIVER.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._get("function", handle).allow_shared(value)

    def _kernel_work(self, handle, dimensions, table):
        function, packed = self._get("function", handle), b""
        addresses = (ctypes.c_void_p * len(function.signature)).from_address(table)
        for parameter, address in zip(function.signature, addresses, strict=True):
            packed = packed.ljust(parameter.offset, b"\0") + ctypes.string_at(address, parameter.nbytes)

        def regions():
            """A generator, so that it lists what exists when the kernel runs."""
            reached = [*self._all("memory").values(), *list(self._mapped.values())]
            reached += filter(None, [value() for value in self.conditional_values.valuerefs()])
            self._thread.reached = reached
            yield from (Region("memory", m.address, m.nbytes, Access.UPDATE, None, True) for m in reached)

        launch = BoundLaunch(
            function, dimensions[:3], dimensions[3:6], dimensions[6], packed, (), (), regions
        )
        return lambda stream: stream.launch(launch)

    def launchKernel(self, handle, gx, gy, gz, bx, by, bz, shared_bytes, stream, table, extra):
        assert (
            not extra and "cudaGraphSetConditional" not in self._get("function", handle).native.compiled.ptx
        )
        self._enqueue(stream, self._kernel_work(handle, (gx, gy, gz, bx, by, bz, shared_bytes), table))

    def cuLaunchKernelEx(self, config, handle, table, extra):
        (attribute,) = config.attrs
        assert not extra and config.numAttrs == 1
        assert attribute.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
        assert attribute.value.programmaticStreamSerializationAllowed == 1
        self._require_a_wait(self._get("function", handle))
        self._enqueue(int(config.hStream), self._kernel_work(handle, dimensions(config), table))

    def streamBeginCapture(self, handle, mode):
        assert mode in (GLOBAL, THREAD_LOCAL)
        self._get("stream", handle)
        require(handle not in self.captures, ILLEGAL_STATE)
        owner = {"thread": threading.get_ident(), "context": self.ctxGetCurrent()}
        self.captures[handle] = SimpleNamespace(stream=handle, mode=mode, work=[], is_void=False, **owner)

    def streamEndCapture(self, handle):
        require(handle in self.captures, ILLEGAL_STATE)
        require(self.captures[handle].thread == threading.get_ident(), CAPTURE_WRONG_THREAD)
        capture = self.captures.pop(handle)
        require(not capture.is_void, CAPTURE_INVALIDATED)
        return self._captured_graph(capture.work)

    def eventCreate(self):
        return self._add("event", [])

    def eventCreateWithFlags(self, flags):
        assert flags == 2  # cudaEventDisableTiming
        return self.eventCreate()

    def streamWaitEvent(self, handle, event):
        awaited, position = self._get("event", event)

        def wait(stream):
            stream.queue.append(functools.partial(awaited.run_until, position))

        return wait(self.default_stream) if handle == RUNTIME.streamLegacy else self._enqueue(handle, wait)

    def streamIsCapturing(self, handle):
        self._get("stream", handle)
        return handle in self.captures

    def eventRecord(self, event, handle):
        stream = self.default_stream if handle == RUNTIME.streamLegacy else self._get("stream", handle)
        self._get("event", event)[:] = stream, stream.position

    def eventQuery(self, event):
        stream, position = self._get("event", event)
        return NOT_READY if stream.position - len(stream.queue) < position else 0

    def eventSynchronize(self, event):
        self._refuse_in_capture()
        stream, position = self._get("event", event)
        stream.run_until(position)
        self._thread.reached = None

    def eventElapsedTime(self, start, end):
        """A millisecond for each piece of work."""
        (_, first), (stream, last) = self._get("event", start), self._get("event", end)
        assert not stream.queue
        return float(last - first)

    def eventDestroy(self, event):
        self._remove("event", event)

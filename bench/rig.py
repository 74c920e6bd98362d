"""The device that a run measures, and its clock."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import onnx
from onnx import helper, numpy_helper

import ep_cuda
from bench import kernel_times
from bench.checks import CheckError, require_close
from ep_cuda.core.dtypes import Array
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.gpu import open_gpu
from ep_cuda.device.interface import Device

_Peer = TypeVar("_Peer")


class SessionOn(ep_cuda.InferenceSession):
    """A session on a given Device. Nothing falls back to the CPU, and it starts as if never tuned."""

    def __init__(self, device: Device, model: onnx.ModelProto | str, precision: str = "fp32") -> None:
        self._device = device
        super().__init__(model, precision=precision, cpu_fallback=False)
        assert self._executor._device_provider is not None
        self._provider = self._executor._device_provider
        self._tuned_choices, self._provider.choices = self._provider.choices, None

    def tune(self, input_feed: Mapping[str, Any]) -> list[dict[str, Any]]:
        self._provider.choices = self._tuned_choices
        return super().tune(input_feed)

    @property
    def programs(self) -> int:
        return len(self._executor.catalogue.segments)

    def _open_device(self, provider: str, device_id: int) -> Device:
        return self._device

    def time_on_device(
        self, feeds: Mapping[str, Array], repeats: int, launches: int | None = None
    ) -> list[float]:
        return self._executor.time_on_device(feeds, repeats, launches)


def one_node(
    op_type: str, feeds: Mapping[str, Array], constants: Mapping[str, Array], **attributes: Any
) -> onnx.ModelProto:
    """The node takes the feeds and then the constants. A constant named "" is an input left out."""
    graph = helper.make_graph(
        [helper.make_node(op_type, [*feeds, *constants], ["y"], **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(array, name) for name, array in constants.items() if name],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])


@dataclass(frozen=True)
class Problem:
    """What we and the peers are to compute."""

    model: onnx.ModelProto
    feeds: Mapping[str, Array]
    expected: Array
    precision: str  # the row's
    tolerance: float


@dataclass(frozen=True)
class Contender:
    """A peer that is ready to run, with its inputs on the device."""

    enqueue: Callable[[], object]  # onto the rig's stream
    fetch: Callable[[], Array]  # the output of the last run
    owners: object = None  # of memory that a captured graph knows only by its address


class PeerMissingError(Exception):
    """The peer is not installed, or not for this device."""


class Rig:
    """The first GPU. A rehearsal takes the emulator instead, with the peers on the CPU."""

    def __init__(self, *, rehearsal: bool, by_kernel: bool = False) -> None:
        """With `by_kernel` it prints the time of each of our launches, and times no peer."""
        self.rehearsal, self._by_kernel = rehearsal, by_kernel
        self.device: Device = EmulatorDevice() if rehearsal else open_gpu(0)
        # All peers run on this stream, so that the same events time them as time us.
        self.stream = self.device.create_stream()
        self._warm_ups, self._repeats = (1, 1) if rehearsal else (5, 25)

    @property
    def stream_handle(self) -> int:
        """The cudaStream_t. Only a GPU's stream has one."""
        return int(vars(self.stream)["handle"])

    @contextlib.contextmanager
    def own_kernels_only(self) -> Iterator[None]:
        """Meanwhile it is as if cuBLASLt were not installed."""
        with mock.patch.object(self.device, "library", return_value=None):
            yield

    def time_ours(self, problem: Problem) -> float:
        return self._time_finally(self._load(problem), problem)

    def time_tuned(self, problem: Problem) -> tuple[float, float]:
        """The times before and after tuning."""
        session = self._load(problem)
        untuned = self._time_checked(session, problem)
        session.tune(problem.feeds)
        return untuned, self._time_finally(session, problem)

    def _load(self, problem: Problem) -> SessionOn:
        """For any other precision, the model itself has that type."""
        precision = problem.precision if problem.precision in ("tf32", "fp16") else "fp32"
        return SessionOn(self.device, problem.model, precision)

    def _time_finally(self, session: SessionOn, problem: Problem) -> float:
        total = self._time_checked(session, problem)
        if self._by_kernel:
            launches = session.explain(problem.feeds).to_dict()["launches"]
            finished = [self._time(session, problem, count + 1) for count in range(len(launches))]
            print(*kernel_times.table(launches, finished), sep="\n")
        return total

    def _time_checked(self, session: SessionOn, problem: Problem) -> float:
        for _ in range(2):  # launch by launch, and then as the graph that is timed
            require_close(session.run(None, problem.feeds)[0], problem.expected, problem.tolerance)
        if not session.explain(problem.feeds).to_dict()["launches"]:
            raise CheckError("the model launches nothing, so there is nothing to time")
        return self._time(session, problem)

    def _time(self, session: SessionOn, problem: Problem, launches: int | None = None) -> float:
        return self._median(session.time_on_device(problem.feeds, self._warm_ups + self._repeats, launches))

    def time_work(self, enqueue: Callable[[], object]) -> float:
        def work() -> None:
            enqueue()

        times = []
        for _ in range(self._warm_ups + self._repeats):
            work()  # keeps the device busy, so that the timed call's way through Python is not counted
            times.append(self.stream.elapsed_ms(work))
        return self._median(times)

    def time_peers(
        self, peers: Mapping[str, Callable[[], Contender]], problem: Problem
    ) -> tuple[dict[str, float], dict[str, str]]:
        """The time of each peer that gives the right result, and why each of the others has none."""
        return self.try_peers(peers, lambda contender: self._time_peer(contender, problem))

    def try_peers(
        self, peers: Mapping[str, Callable[[], _Peer]], check_and_time: Callable[[_Peer], float]
    ) -> tuple[dict[str, float], dict[str, str]]:
        times, absent = {}, {}
        for name, prepare in () if self._by_kernel else peers.items():
            try:
                times[name] = check_and_time(prepare())
            except (PeerMissingError, ModuleNotFoundError) as error:
                absent[name] = f"skipped: {error}"
            except Exception as error:
                absent[name] = f"failed: {type(error).__name__}: {error}"
        return times, absent

    def _time_peer(self, contender: Contender, problem: Problem) -> float:
        contender.enqueue()
        self.stream.synchronize()
        require_close(contender.fetch(), problem.expected, problem.tolerance)
        return self.time_work(contender.enqueue)

    def _median(self, times: list[float]) -> float:
        return statistics.median(times[self._warm_ups :])

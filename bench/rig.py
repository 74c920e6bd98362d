"""The device that a run measures, and its clock."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper

import ep_cuda
from bench.checks import CheckError, require_close
from ep_cuda.core.dtypes import Array
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.gpu import open_gpu
from ep_cuda.device.interface import Device


class SessionOn(ep_cuda.InferenceSession):
    """A session on a given Device. Nothing falls back to the CPU."""

    def __init__(self, device: Device, model: onnx.ModelProto | str, precision: str = "fp32") -> None:
        self._device = device
        super().__init__(model, precision=precision, cpu_fallback=False)

    def _open_device(self, provider: str, device_id: int) -> Device:
        return self._device

    def time_on_device(self, feeds: Mapping[str, Array], repeats: int) -> list[float]:
        return self._executor.time_on_device(feeds, repeats)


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
class Contender:
    """A peer that is ready to run, with its inputs on the device."""

    enqueue: Callable[[], object]  # onto the rig's stream
    fetch: Callable[[], Array]  # the output of the last run


class PeerMissingError(Exception):
    """The peer is not installed, or not for this device."""


class Rig:
    """The first GPU. A rehearsal takes the emulator instead, with the peers on the CPU."""

    def __init__(self, *, rehearsal: bool) -> None:
        self.rehearsal = rehearsal
        self.device: Device = EmulatorDevice() if rehearsal else open_gpu(0)
        # All peers run on this stream, so that the same events time them as time us.
        self.stream = self.device.create_stream()
        self._warm_ups, self._repeats = (1, 1) if rehearsal else (5, 25)

    @property
    def stream_handle(self) -> int:
        """The cudaStream_t. Only a GPU's stream has one."""
        return int(vars(self.stream)["handle"])

    def time_ours(
        self, session: SessionOn, feeds: Mapping[str, Array], expected: Array, tolerance: float
    ) -> float:
        require_close(session.run(None, feeds)[0], expected, tolerance)
        if not session.explain(feeds).to_dict()["launches"]:
            raise CheckError("the model launches nothing, so there is nothing to time")
        return self._median(session.time_on_device(feeds, self._warm_ups + self._repeats))

    def time_work(self, enqueue: Callable[[], object]) -> float:
        def work() -> None:
            enqueue()

        times = []
        for _ in range(self._warm_ups + self._repeats):
            work()  # keeps the device busy, so that the timed call's way through Python is not counted
            times.append(self.stream.elapsed_ms(work))
        return self._median(times)

    def time_peers(
        self, peers: Mapping[str, Callable[[], Contender]], expected: Array, tolerance: float
    ) -> tuple[dict[str, float], dict[str, str]]:
        """The time of each peer that gives the right result, and why each of the others has none."""
        times, absent = {}, {}
        for name, prepare in peers.items():
            try:
                times[name] = self._time_peer(prepare(), expected, tolerance)
            except (PeerMissingError, ModuleNotFoundError) as error:
                absent[name] = f"skipped: {error}"
            except Exception as error:
                absent[name] = f"failed: {type(error).__name__}: {error}"
        return times, absent

    def _time_peer(self, contender: Contender, expected: Array, tolerance: float) -> float:
        contender.enqueue()
        self.stream.synchronize()
        require_close(contender.fetch(), expected, tolerance)
        return self.time_work(contender.enqueue)

    def _median(self, times: list[float]) -> float:
        return statistics.median(times[self._warm_ups :])

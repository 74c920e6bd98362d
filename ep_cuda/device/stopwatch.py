"""The device's time for some work, without the time that Python takes to enqueue it."""

from collections.abc import Callable

from ep_cuda.device.dlpack import CUDA
from ep_cuda.device.interface import BoundLaunch, Device, Stream
from ep_cuda.device.kernel import Kernel, Source
from ep_cuda.device.launch import Launch, bind

# Each step needs the one before, and the state never reaches zero, which the compiler cannot know.
_DELAY_SOURCE = """
__global__ void profiler_delay(unsigned state, unsigned rounds) {
  for (unsigned round = 0; round < rounds; ++round) {
    state ^= state << 13;
    state ^= state >> 17;
    state ^= state << 5;
  }
  if (state == 0) __trap();
}
"""
DELAY = Kernel(Source("profiler_delay.cu", _DELAY_SOURCE), "profiler_delay")
# A round is six dependent instructions of at least four cycles, so this is 0.4 ms or more at 3 GHz.
_ROUNDS = 50_000


class Stopwatch:
    """An idle GPU would pass the first event at once and then wait for Python, which takes longer than most
    kernels. So one thread keeps the stream busy, touching no memory, until the work and both events are
    queued behind it. The other devices start their clock when all is queued.
    """

    def __init__(self, device: Device) -> None:
        self._delay: BoundLaunch | None = None
        if device.dlpack_device[0] == CUDA:
            launch = Launch(DELAY, (1, 1, 1), (1, 1, 1), (1, _ROUNDS))
            self._delay = bind(launch, device.load([DELAY])[0], lambda buffer: 0)

    def milliseconds(self, stream: Stream, enqueue: Callable[[], None]) -> float:
        """Runs the work once. `enqueue` should make one call: a launch, or a graph's replay."""
        if self._delay:
            stream.launch(self._delay)
        return stream.elapsed_ms(enqueue)

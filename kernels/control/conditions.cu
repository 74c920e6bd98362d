// Decides on the device whether a loop's body runs again, or which branch of an If runs.
#include "base/arguments.cuh"

// registry/control/conditions.py has a view of each member.
struct Progress {
  i64 iteration;  // the one that is about to run
  u64 run;        // stands in for the run's number in the body's random streams
  u32 goes_on;    // what the conditional node or the host reads
  u32 condition;  // the last one, whatever else ended the loop
};

// In the host's memory. The host raises one to stop the loop, and kernels do to report a fault.
struct ErrorWords {
  Pointer<u32> first;
  i64 count;
};

// The finaliser of SplitMix64: it makes the numbers of a loop's iterations unrelated.
DEVICE u64 mixed(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

// One block, before the first iteration with its number as `first`, and after each with a negative one.
// `count`, `condition` and `outer_run` may be null.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) test_condition(Pointer<Progress> progress, i64 first, Size end, Pointer<i64> count,
                                                          Pointer<bool> condition, Pointer<u64> outer_run, ErrorWords errors) {
  constexpr u64 GOLDEN_RATIO = 0x9E3779B97F4A7C15ull;
  wait_for_predecessors();
  // Each of these loads crosses the bus, so the threads share them.
  u32 raised = 0;
  for (int word = threadIdx.x; word < errors.count; word += THREADS) raised |= static_cast<volatile u32*>(errors.first())[word];
  const bool is_stopped = __syncthreads_or(raised);
  if (threadIdx.x) return;

  const i64 iteration = first < 0 ? progress()->iteration + 1 : first;
  const bool holds = !condition.address.word || *condition();
  const bool has_trips_left = iteration < end() && (!count.address.word || iteration < *count());
  const u64 run = outer_run.address.word ? mixed(mixed(*outer_run()) + (iteration + 1) * GOLDEN_RATIO) | RandomStream::IS_LONG : 0;
  *progress() = {iteration, run, holds && has_trips_left && !is_stopped, holds};
}

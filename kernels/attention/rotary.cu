// RotaryEmbedding (RoPE). The output may be the input's buffer.
#include "attention/rotary.cuh"

// Rows are indexed as [batch, head, token] or [batch, token, head], whichever order the output has.
template <class T, class Angle, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS, 4)
    rotate_pairs(StridedRows<T, 3> out, StridedRows<T, 3> in, StridedRows<Angle, 3> cosines, StridedRows<Angle, 3> sines,
                 StridedRows<i64, 3> positions, Size cache_rows, Size cosine_stride, Size sine_stride, Size tasks,
                 Divisor row_tasks, Divisor inner_rows, Divisor outer_rows, Rotation rotation, ErrorWord bad_position) {
  Index batch = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (batch >= tasks()) return;
  const Index task = row_tasks.split(batch), inner = inner_rows.split(batch), outer = outer_rows.split(batch);
  wait_for_predecessors();
  const T* source = in(batch, outer, inner);
  T* target = out(batch, outer, inner);
  if (task >= rotation.rotating_tasks()) return rotation.copy(task, target, source);

  const i64 position = positions ? *positions(batch, outer, inner) : 0;
  const bool is_cached = u64(position) < u64(cache_rows());
  if (!is_cached) bad_position.raise();
  rotation.rotate(task, target, source, cosines(batch, outer, inner) + position * cosine_stride(),
                  sines(batch, outer, inner) + position * sine_stride(), is_cached);
}

// Elementwise work and reductions along rows in one launch. registry/row_program.py generates the Program.
//
// A group of neighbouring threads holds a row in registers, and neighbouring threads hold neighbouring vectors.
// A thread loads all its operands first, so a row waits for memory once. It stores only positions that it
// alone has read, so any output may be an operand's buffer.
#include "groups.cuh"
#include "reducers.cuh"

// The operands and then the outputs, over axes that they share. registry/row_launches.py fills this.
// Without row axes, the columns are cut into pieces that stand in for rows.
template <int TENSORS, int ROW_AXES, int COLUMN_AXES>
struct RowLayout {
  Size rows, length, log_lanes;
  Divisor sizes[COLUMN_AXES + ROW_AXES];  // innermost first
  struct {
    Size address, strides[COLUMN_AXES + ROW_AXES];
  } tensors[TENSORS];
};

// Left as it was loaded: unpacking would wait for each load before the next is issued.
template <class T, int N, int VECTORS>
struct Loaded {
  Word<N * sizeof(T)> words[VECTORS];

  DEVICE Compute<T> operator()(int v, int j) const {
    Vector<T, N> vector;
    memcpy(&vector, &words[v], sizeof(vector));
    return widen(vector.at[j % N]);
  }
};

// One thread's share of a row: up to VECTORS vectors of N elements. If N > 1, those lie side by side in
// each tensor, or else are all one element, which the tensor's bit in REPEATED says.
template <int N_, int VECTORS_, u32 REPEATED, class Index, int TENSORS, int ROW_AXES, int COLUMN_AXES>
struct RowShare {
  static constexpr int N = N_, VECTORS = VECTORS_;

  const RowLayout<TENSORS, ROW_AXES, COLUMN_AXES>& layout;
  const int lanes, lane, number;
  const bool exists;  // false for the last block's spare threads, which still attend its barriers
  Index starts[TENSORS];

  DEVICE explicit RowShare(const RowLayout<TENSORS, ROW_AXES, COLUMN_AXES>& layout)
      : layout(layout),
        lanes(1 << layout.log_lanes()),
        lane(threadIdx.x & (lanes - 1)),
        number(blockIdx.x * (blockDim.x >> layout.log_lanes()) + (threadIdx.x >> layout.log_lanes())),
        exists(number < int(layout.rows())) {
#pragma unroll
    for (int tensor = 0; tensor < TENSORS; ++tensor) starts[tensor] = offset<COLUMN_AXES, ROW_AXES, false>(tensor, exists ? number : 0);
  }

  DEVICE bool holds(int v) const { return exists && column(v) < int(layout.length()); }

  template <int TENSOR, class T>
  DEVICE auto load() const {
    constexpr int WIDTH = REPEATED >> TENSOR & 1 ? 1 : N;
    Loaded<T, WIDTH, VECTORS> loaded;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (holds(v)) loaded.words[v] = load_word(reinterpret_cast<const Word<WIDTH * sizeof(T)>*>(at<T, WIDTH>(TENSOR, v)));
    return loaded;
  }

  template <int TENSOR, class T>
  DEVICE Compute<T> load_for_row() const {
    return widen(*in_row<T>(TENSOR));
  }

  template <class T>
  DEVICE void store(int tensor, int v, const Vector<T, N>& vector) const {
    store_aligned(at<T, N>(tensor, v), vector);
  }

  template <class T>
  DEVICE void store_for_row(int tensor, T value) const {
    if (exists && lane == 0) *in_row<T>(tensor) = value;
  }

  // The row's result, from each thread's total.
  template <class Reducer>
  DEVICE auto finish(const Reducer& reducer, typename Reducer::Total total) const {
    return reducer.finish(combine_neighbours(total, lanes, reducer), int(layout.length()));
  }

 private:
  DEVICE int column(int v) const { return (((ROW_AXES ? 0 : number * VECTORS) + v) * lanes + lane) * N; }

  template <class T>
  DEVICE T* in_row(int tensor, Index along = 0) const {
    return global_pointer<T>(layout.tensors[tensor].address()) + (starts[tensor] + along);
  }

  template <class T, int WIDTH>
  DEVICE T* at(int tensor, int v) const {
    return in_row<T>(tensor, offset<0, COLUMN_AXES, (WIDTH > 1)>(tensor, column(v)));
  }

  // The divisions are the same for all tensors, so the compiler does them once.
  template <int FIRST, int COUNT, bool IS_CONTIGUOUS>
  DEVICE Index offset(int tensor, int position) const {
    Index sum = 0;
#pragma unroll
    for (int axis = FIRST; axis < FIRST + COUNT; ++axis) {
      const int coordinate = axis + 1 < FIRST + COUNT ? layout.sizes[axis].split(position) : position;
      sum += coordinate * (IS_CONTIGUOUS && axis == 0 ? 1 : Index(layout.tensors[tensor].strides[axis]()));
    }
    return sum;
  }
};

template <class Program, int N, int VECTORS, u32 REPEATED, class Index, int TENSORS, int ROW_AXES, int COLUMN_AXES, int MAX_THREADS>
__global__ void __launch_bounds__(MAX_THREADS, 1)
    fused_rows(Program program, const __grid_constant__ RowLayout<TENSORS, ROW_AXES, COLUMN_AXES> layout) {
  program(RowShare<N, VECTORS, REPEATED, Index, TENSORS, ROW_AXES, COLUMN_AXES>(layout));
}

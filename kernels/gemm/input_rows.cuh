// The few rows that a GEMV multiplies: in global memory, or computed by each block in a prologue.
// registry/gemm/input_rows.py fills these structs.
//
// Every thread calls `open`, which waits for the launches before. Then `vector(row, k)` of its View is 16 aligned
// bytes. A kernel may also take the `view` beforehand, and move its origin with `from`.
#pragma once
#include "base/pinned.cuh"
#include "reduction/block_reduce.cuh"
#include "reduction/reducers.cuh"

template <class T>
struct StoredRows {
  Pointer<const T> data;
  Size stride;

  struct View {
    const T* first;
    i64 stride;

    DEVICE View from(i32 row, i32 k) const { return {pinned<GLOBAL>(first + row * stride + k), stride}; }
    DEVICE uint4 vector(i32 row, i32 k) const { return load_word(reinterpret_cast<const uint4*>(first + row * stride + k)); }
  };

  DEVICE View view() const { return {data(), stride()}; }

  DEVICE View open() const {
    const View opened = view();
    wait_for_predecessors();
    return opened;
  }
};

extern __shared__ __align__(128) u8 computed_rows[];

// A row program, as registry/reduction/row_program.py generates it, such as a norm. Each block runs it on all rows and
// keeps tensor STAGED in shared memory. That takes less time than a launch, while the weights are on their way.
// The first block also stores the results that others need, so none of them may lie over an operand.
//
// A team of LANES threads, whole warps, holds a row as vectors of WIDTH elements.
template <class T, class Program, int TENSORS, int STAGED, int LENGTH, int LANES, int WIDTH>
struct ComputedRows {
  static constexpr int PITCH = (LENGTH * sizeof(T) + 127) / 128 * 128, MOST_WARPS = 16;

  Size rows, first_byte;  // of dynamic shared memory
  struct {
    Address address;  // null for a result that is not stored
    Size stride;
  } tensors[TENSORS];
  Program program;

  struct View {
    u8* first;
    i32 first_row = 0, first_k = 0;

    // Swizzled, so that lanes may read at any power of two apart, also in two rows.
    DEVICE u8* at(u32 row, u32 k) const {
      const u32 byte = k * sizeof(T);
      return first + (row * PITCH + (byte ^ (byte >> 3 & 0x70) ^ (row & 1) * 0x60));
    }

    DEVICE View from(i32 row, i32 k) const { return {first, first_row + row, first_k + k}; }
    DEVICE uint4 vector(i32 row, i32 k) const { return *reinterpret_cast<const uint4*>(at(first_row + row, first_k + k)); }
  };

  struct Row {
    static constexpr int N = WIDTH, VECTORS = (LENGTH / N + LANES - 1) / LANES, WARPS = LANES / 32;

    const ComputedRows& source;
    View staged;
    u32 team, lane, row;
    bool exists;  // false for spare threads, which still attend the barriers

    template <class Element>
    struct Loaded {
      Word<N * sizeof(Element)> words[VECTORS];

      DEVICE Compute<Element> operator()(int v, int j) const {
        Vector<Element, N> vector;
        memcpy(&vector, &words[v], sizeof(vector));
        return widen(vector.at[j]);
      }
    };

    DEVICE u32 column(int v) const { return (v * LANES + lane) * N; }
    DEVICE bool holds(int v) const { return exists && ((v + 1) * LANES * N <= LENGTH || column(v) < LENGTH); }

    template <class Element>
    DEVICE Element* at(int tensor, int v) const {
      const auto& [address, stride] = source.tensors[tensor];
      return global_pointer<Element>(address()) + (row * stride() + column(0)) + v * LANES * N;
    }

    template <int TENSOR, class Element>
    DEVICE Loaded<Element> load() const {
      Loaded<Element> loaded;
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (holds(v)) loaded.words[v] = load_word(reinterpret_cast<const Word<N * sizeof(Element)>*>(at<Element>(TENSOR, v)));
      return loaded;
    }

    template <class Element>
    DEVICE void store(int tensor, int v, const Vector<Element, N>& vector) const {
      if (tensor == STAGED) store_aligned<SHARED>(reinterpret_cast<Element*>(staged.at(row, column(v))), vector);
      if (blockIdx.x == 0 && source.tensors[tensor].address.word) store_aligned(at<Element>(tensor, v), vector);
    }

    template <class Reducer, class Total, class F>
    static DEVICE Total add(const Reducer& reducer, Total total, F x) {
      if constexpr (is_same<Reducer, reducer::MeanSquare<F>> && is_float<F>) return fma(x, x, total);
      else return reducer(total, reducer.lift(x, 0));
    }

    template <int REDUCTION, class Reducer, class Total>
    DEVICE Total post(const Reducer& reducer, Total total) const {
      total = warp_reduce(total, 32, reducer);
      if constexpr (WARPS > 1)
        if (exists && lane % 32 == 0) of_warp<REDUCTION, Total>(lane / 32) = total;
      return total;
    }

    DEVICE void meet() const {
      if constexpr (WARPS > 1) __syncthreads();
    }

    template <int REDUCTION, class Reducer, class Total>
    DEVICE auto finish(const Reducer& reducer, Total total) const {
      if constexpr (WARPS > 1) {
        total = of_warp<REDUCTION, Total>(0);
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) total = reducer(total, of_warp<REDUCTION, Total>(warp));
      }
      return reducer.finish(total, LENGTH);
    }

    template <int REDUCTION, class Total>
    DEVICE Total& of_warp(u32 warp) const {
      static_assert(sizeof(Total) <= sizeof(uint4));
      __shared__ __align__(16) u8 totals[MOST_WARPS * sizeof(Total)];
      return reinterpret_cast<Total*>(totals)[(exists ? team : 0) * WARPS + warp];
    }
  };

  DEVICE View view() const { return {pinned<SHARED>(computed_rows + u32(first_byte()))}; }

  DEVICE View open() const {
    const u32 thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    const u32 teams = blockDim.x * blockDim.y * blockDim.z / LANES, team = thread / LANES, count = rows();
    const View staged = view();
    u32 first = 0;
#pragma unroll 1
    do {
      program(Row{*this, staged, team, thread % LANES, first + team, team < teams && first + team < count});
      __syncthreads();
    } while ((first += teams) < count);
    return staged;
  }
};

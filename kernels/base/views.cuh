// Strided tensors, addressed by row-major position. registry/base/launching.py fills these structs.
//
// Index is i32 where every position and offset of a launch fits, and i64 otherwise.
#pragma once
#include "base/vectors.cuh"

// A GPU has no integer divider, so 32-bit positions are divided by a multiplication and a shift.
struct Divisor {
  Size size;
  Size reciprocal;  // the multiplier in the low half, the shift in the high half

  // Returns the remainder and leaves the quotient in `position`.
  template <class Index>
  DEVICE Index split(Index& position) const {
    const Index whole = position;
    if constexpr (sizeof(Index) == 4) {
      const u64 packed = reciprocal();
      position = (__umulhi(u32(whole), u32(packed)) + u32(whole)) >> u32(packed >> 32);
    } else {
      position = u64(whole) / u64(size());
    }
    return whole - position * Index(size());
  }
};

template <int MaxRank>
struct Layout {
  Size rank;  // at least 1
  struct {
    Divisor length;
    Size stride;
  } axes[MaxRank];  // innermost first, collapsed

  // The offset of a position. `room` receives the number of elements from it to the end of its row.
  template <class Offset, class Index>
  DEVICE Offset locate(Index position, Index& room) const {
    const int outermost = int(rank()) - 1;
    const Index column = outermost ? axes[0].length.split(position) : position;
    room = Index(axes[0].length.size()) - column;
    Offset offset = column * Offset(axes[0].stride());
#pragma unroll 1
    for (int axis = 1; axis <= outermost; ++axis) {
      const Index coordinate = axis < outermost ? axes[axis].length.split(position) : position;
      offset += coordinate * Offset(axes[axis].stride());
    }
    return offset;
  }

  template <class Offset, class Index>
  DEVICE Offset locate(Index position) const {
    Index room;
    return locate<Offset>(position, room);
  }
};

// Elements of one or two bytes that a loop can index without going to local memory, as an array would.
template <class T, int N>
struct ShiftRegister {
  static constexpr int WORDS = N * sizeof(T) / 4, WIDTH = 8 * sizeof(T);

  u32 words[WORDS];

  // Puts `x` behind the last element, and returns the first, which drops out.
  DEVICE T shift(T x) {
    Word<sizeof(T)> entering, leaving = words[0];
    memcpy(&entering, &x, sizeof(T));
#pragma unroll
    for (int w = 0; w < WORDS; ++w) words[w] = __funnelshift_r(words[w], w + 1 < WORDS ? words[w + 1] : entering, WIDTH);
    memcpy(&x, &leaving, sizeof(T));
    return x;
  }
};

// A vector that crosses rows searches for the next row at each element. Unrolled, that is much code for many
// narrow elements, so with IS_LOOP it is a loop through a ShiftRegister.
template <class T, int MaxRank>
struct View {
  Pointer<T> data;
  Layout<MaxRank> layout;

  // N elements from `position` on, of which those at `end` and beyond are junk.
  template <int N, bool IS_LOOP = false, class Index>
  DEVICE Vector<T, N> load(Index position, Index end) const {
    const Index step = layout.axes[0].stride();
    Index room;
    const T* p = data() + layout.template locate<Index>(position, room);
    if (room >= N && step == 1 && is_aligned<N>(p)) return load_aligned<N>(p);
    return gather<N, IS_LOOP>(p, room, position, end);
  }

  // The same, for a thread that has several loads to issue.
  template <int N, bool IS_LOOP, class Index>
  DEVICE Bits<T, N> load_bits(Index position, Index end) const {
    const Index step = layout.axes[0].stride();
    Index room;
    const T* p = data() + layout.template locate<Index>(position, room);
    if (room >= N && step == 1 && is_aligned<N>(p)) return Bits<T, N>::load(p);
    if (room >= N && step == 0) return Bits<T, N>::of(splat<N>(*p));
    return Bits<T, N>::of(gather<N, IS_LOOP>(p, room, position, end));
  }

  // Element by element, from `p` on.
  template <int N, bool IS_LOOP, class Index>
  DEVICE Vector<T, N> gather(const T* p, Index room, Index position, Index end) const {
    const Index step = layout.axes[0].stride();
    Vector<T, N> v = splat<N>(*p);
    if constexpr (!IS_LOOP) {
      if (room >= N && step == 0) return v;
#pragma unroll
      for (int j = 1; j < N; ++j) {
        if (position + j >= end) break;
        p = --room ? p + step : data() + layout.template locate<Index>(position + j, room);
        v.at[j] = *p;
      }
      return v;
    } else {
      if (room >= N) {
        if (step == 0) return v;
#pragma unroll
        for (int j = 1; j < N; ++j) v.at[j] = *(p += step);
        return v;
      }
      ShiftRegister<T, N> gathered = {};
      gathered.shift(v.at[0]);
#pragma unroll 1
      for (int j = 1; j < N; ++j) {
        if (position + j < end) p = --room ? p + step : data() + layout.template locate<Index>(position + j, room);
        gathered.shift(*p);
      }
      memcpy(&v, &gathered, sizeof(v));
      return v;
    }
  }

  template <bool IS_LOOP, int N, class Index>
  DEVICE void store(Index position, Index end, const Vector<T, N>& v) const {
    const Index step = layout.axes[0].stride();
    Index room;
    T* p = data() + layout.template locate<Index>(position, room);
    if (room >= N && step == 1 && is_aligned<N>(p)) return store_aligned(p, v);
    if constexpr (!IS_LOOP) {
      *p = v.at[0];
#pragma unroll
      for (int j = 1; j < N; ++j) {
        if (position + j >= end) break;
        p = --room ? p + step : data() + layout.template locate<Index>(position + j, room);
        *p = v.at[j];
      }
    } else if (room >= N) {
#pragma unroll
      for (int j = 0; j < N; ++j, p += step) *p = v.at[j];
    } else {
      ShiftRegister<T, N> pending;
      memcpy(&pending, &v, sizeof(v));
      *p = pending.shift(T());
#pragma unroll 1
      for (int j = 1; j < N && position + j < end; ++j) {
        p = --room ? p + step : data() + layout.template locate<Index>(position + j, room);
        *p = pending.shift(T());
      }
    }
  }
};

// What each pool makes of the taps of a window.
//
// A pool gives start(), take(total, element, offset in the plane), combine(total, total) and result(total, box).
#pragma once
#include "elementwise/functors.cuh"
#include "reduction/block_reduce.cuh"
#include "conv/window_axis.cuh"

// The taps of one window that lie inside the input.
template <int RANK, class Index>
struct Box {
  Index first[RANK], count[RANK];
  Index padded_count[RANK];  // with the taps in the padding, but not those that ceil mode puts beyond it

  // Takes the window's coordinates from `position`, and leaves its plane there.
  DEVICE Box(const Windows<RANK>& windows, Index& position) {
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const WindowAxis& axis = windows.axes[a];
      const Index start = axis.start(axis.output.split(position)), room = Index(axis.input.size()) - start;
      const Index skipped = axis.taps_within(-start);
      first[a] = start + skipped * Index(axis.dilation.size());
      count[a] = axis.taps_within(room) - skipped;
      padded_count[a] = axis.taps_within(room + Index(axis.after()));
    }
  }
};

template <class T, class Index>
struct MaxPool {
  using Total = Choose<is_float<T>, Compute<T>, i32>;
  Pointer<T> out;

  static DEVICE Total start() { return lowest<Compute<T>>(); }
  static DEVICE Total combine(Total a, Total b) { return Max()(a, b); }
  DEVICE Total take(Total total, T x, Index) const { return combine(total, convert<Total>(x)); }

  template <int RANK>
  DEVICE T result(Total total, const Box<RANK, Index>&) const {
    return convert<T>(total);
  }
};

// Four channels of bytes in each element, which is i32 or u32 after their sign. The larger of two 16-bit halves has the
// larger upper byte, so a word takes three instructions and not eight. From sm_90 on.
template <class T, class Index>
struct MaxPoolOfBytes {
  struct Total {
    u32 even, odd;  // in the upper bytes of the halves
  };
  Pointer<T> out;

  static DEVICE u32 larger_halves(u32 a, u32 b) {
    if constexpr (is_signed<T>) asm("max.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  static DEVICE Total start() { return is_signed<T> ? Total{0x80008000, 0x80008000} : Total{}; }
  DEVICE Total take(Total total, u32 x, Index) const { return {larger_halves(total.even, x << 8), larger_halves(total.odd, x)}; }

  template <int RANK>
  DEVICE T result(Total total, const Box<RANK, Index>&) const {
    return __byte_perm(total.even, total.odd, 0x7351);
  }
};

// Two channels of Half in each element, which is u32. From sm_80 on.
template <class Half>
struct PairsOf {
  template <class T, class Index>
  struct MaxPool {
    using Total = u32;
    Pointer<T> out;

    static DEVICE u32 start() { return is_same<Half, __half> ? 0xfc00fc00 : 0xff80ff80; }

    DEVICE u32 take(u32 total, u32 x, Index) const {
      if constexpr (is_same<Half, __half>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(total) : "r"(x));
      else asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(total) : "r"(x));
      return total;
    }

    template <int RANK>
    DEVICE T result(u32 total, const Box<RANK, Index>&) const {
      return total;
    }
  };
};

template <class Value, class Index>
struct Located {
  Value value;
  Index offset;  // -1 for none
};

template <class Value, class Index>
DEVICE Located<Value, Index> shuffle_xor(Located<Value, Index> x, int distance) {
  return {shuffle_xor(x.value, distance), shuffle_xor(x.offset, distance)};
}

template <class T, class Index>
struct MaxPoolWithIndices {
  using Value = typename MaxPool<T, Index>::Total;
  using Total = Located<Value, Index>;
  Pointer<T> out;
  Pointer<i64> indices;
  Size is_column_major;

  static DEVICE Total start() { return {MaxPool<T, Index>::start(), -1}; }

  // The first NaN wins, or else the first of the largest, in whatever order they meet.
  static DEVICE Total combine(Total a, Total b) {
    const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    const bool is_tie = a.value == b.value || (a_is_nan && b_is_nan);
    const bool a_wins = is_tie ? Wrapping<Index>(a.offset) < Wrapping<Index>(b.offset) : a_is_nan || a.value > b.value;
    return {a_wins ? a.value : b.value, a_wins ? a.offset : b.offset};
  }

  DEVICE Total take(Total total, T x, Index offset) const { return combine(total, {convert<Value>(x), offset}); }

  template <int RANK>
  DEVICE void store(Index target, Index plane_start, Total total, const Windows<RANK>& windows) const {
    Index offset = total.offset;
    if (is_column_major() && offset > 0) {
      Index rest = offset;
      offset = 0;
#pragma unroll
      for (int a = RANK - 1; a >= 0; --a) offset = offset * Index(windows.axes[a].input.size()) + windows.axes[a].input.split(rest);
    }
    out()[target] = convert<T>(total.value);
    indices()[target] = offset < 0 ? -1 : plane_start + offset;
  }
};

template <class Pool> constexpr bool has_indices = false;
template <class T, class Index> constexpr bool has_indices<MaxPoolWithIndices<T, Index>> = true;

template <class T>
struct SummingPool {
  using Total = Compute<T>;

  static DEVICE Total start() { return 0; }
  static DEVICE Total combine(Total a, Total b) { return a + b; }
};

template <class T, class Index>
struct AveragePool : SummingPool<T> {
  Pointer<T> out;
  Size counts_padding;

  DEVICE Compute<T> take(Compute<T> total, T x, Index) const { return total + widen(x); }

  template <int RANK>
  DEVICE T result(Compute<T> total, const Box<RANK, Index>& box) const {
    Compute<T> count = 1;
#pragma unroll
    for (int a = 0; a < RANK; ++a) count *= counts_padding() ? box.padded_count[a] : box.count[a];
    return convert<T>(total / count);
  }
};

template <class T, class Index>
struct LpPool : SummingPool<T> {
  Pointer<T> out;
  Size p;

  DEVICE Compute<T> take(Compute<T> total, T x, Index) const {
    Compute<T> base = fabs(widen(x)), power = 1;
    if (p() == 2) return total + base * base;
#pragma unroll 1
    for (u64 exponent = p(); exponent; exponent >>= 1, base *= base)
      if (exponent & 1) power *= base;
    return total + power;
  }

  template <int RANK>
  DEVICE T result(Compute<T> total, const Box<RANK, Index>&) const {
    return convert<T>(p() == 1 ? total : p() == 2 ? sqrt(total) : pow(total, 1 / Compute<T>(p())));
  }
};

template <class Pool, int RANK, class Index>
DEVICE void store(const Pool& pool, Index target, Index plane_start, typename Pool::Total total, const Box<RANK, Index>& box,
                  const Windows<RANK>& windows) {
  if constexpr (has_indices<Pool>) pool.store(target, plane_start, total, windows);
  else pool.out()[target] = pool.result(total, box);
}

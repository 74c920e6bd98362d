// The zero point of a padded image, for kernels that multiply its bytes as they are and pad with 0, as TMA does:
//   sum (x - z) w = sum x w - z sum w, both over the taps that lie inside the image.
// The last sum depends only on the filter, and on how many taps overhang each end of each axis. A table holds it.
// registry/conv/zero_points.py fills the struct.
#pragma once
#include "gemm/epilogue.cuh"

template <class Zero, int RANK>
struct Borders {
  Pointer<const Zero> zero;
  Pointer<const i32> table;  // [taps before, taps after] for each axis, and then the filters
  Size filters;
  struct {
    Divisor positions, dilation;
    Size stride, before;
    Size last_inside;  // where the last window that does not overhang the end starts, counting the padding
    Size most_before, most_after;
  } axes[RANK];  // innermost first

  template <class Index>
  DEVICE const i32* sums_of(Index window, Index filter) const {
    Index pitch = filters();
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const auto taps_within = [&](Index distance, Index most) {
        Index count = max(distance, Index(0)) + Index(axes[a].dilation.size()) - 1;
        axes[a].dilation.split(count);
        return min(count, most);
      };
      const Index start = axes[a].positions.split(window) * Index(axes[a].stride());
      filter += taps_within(start - Index(axes[a].last_inside()), axes[a].most_after()) * pitch;
      pitch *= Index(axes[a].most_after()) + 1;
      filter += taps_within(Index(axes[a].before()) - start, axes[a].most_before()) * pitch;
      pitch *= Index(axes[a].most_before()) + 1;
    }
    return table() + filter;
  }
};

// Corrects the sums on their way into an epilogue whose rows are the windows.
template <class Base, class Zero, int RANK>
struct Bordered : Borders<Zero, RANK>, Base {
  static constexpr int OPERAND_BYTES_IN_ROW = Base::OPERAND_BYTES_IN_ROW + sizeof(i32);
  static constexpr bool HAS_RUNS_OF_16 = false;  // the table takes the registers

  template <int N>
  struct Regular {
    typename Base::template Regular<N> operands;
    Vector<i32, N> of_weights;
    i32 zero;
  };

  template <int N, class Index>
  DEVICE void store(Index window, Index filter, int valid, const Vector<u32, N>& sums) const {
    Base::store(window, filter, valid, corrected(sums, *this->zero(), load_some<N>(this->sums_of(window, filter), valid, 0)));
  }

  template <int N, class Index>
  DEVICE auto locate(Index window, Index filter) const {
    return Base::template locate<N>(window, filter).with(this->sums_of(window, filter));
  }

  template <bool PER_COLUMN, int N, int COUNT>
  DEVICE void fetch_at(Regular<N>& regular, const Addresses<COUNT>& start, int columns) const {
    Base::template fetch_at<PER_COLUMN>(regular.operands, start, columns);
    if constexpr (PER_COLUMN) regular.zero = *this->zero();
    else regular.of_weights = load_aligned<N>(start.template at<const i32>(COUNT - 1) + columns);
  }

  template <bool PER_COLUMN, int N, class Index>
  DEVICE void fetch_some(Regular<N>& regular, Index window, Index filter) const {
    fetch_at<PER_COLUMN>(regular, locate<N>(window, filter), 0);
  }

  template <int N, class Index>
  DEVICE Regular<N> fetch_regular(Index window, Index filter) const {
    return {Base::template fetch_regular<N>(window, filter), load_aligned<N>(this->sums_of(window, filter)), *this->zero()};
  }

  template <int N>
  static DEVICE Regular<N> joined(Regular<N> of_row, Regular<N> of_columns) {
    return {Base::joined(of_row.operands, of_columns.operands), of_row.of_weights, of_columns.zero};
  }

  template <int N, class Index>
  DEVICE void store_regular(Index window, Index filter, const Vector<u32, N>& sums, const Regular<N>& regular, bool exists = true) const {
    Base::store_regular(window, filter, corrected(sums, regular.zero, regular.of_weights), regular.operands, exists);
  }

  template <int N, int COUNT>
  DEVICE void store_at(const Addresses<COUNT>& start, int columns, const Vector<u32, N>& sums, const Regular<N>& regular, bool exists) const {
    Base::store_at(start, columns, corrected(sums, regular.zero, regular.of_weights), regular.operands, exists);
  }

 private:
  template <int N>
  static DEVICE Vector<u32, N> corrected(Vector<u32, N> sums, i32 zero, const Vector<i32, N>& of_weights) {
#pragma unroll
    for (int j = 0; j < N; ++j) sums.at[j] += u32(-zero) * u32(of_weights.at[j]);
    return sums;
  }
};

// An epilogue that stores its results twice: as they are, for a residual, and quantised, for the next product.
// registry/gemm/epilogue.py fills the struct.
#pragma once
#include "gemm/epilogue.cuh"

template <class Quantise, class Level, class Op, class Out, class... Operands>
struct EpilogueWithLevels : Epilogue<Op, 1, Out, Operands...> {
  using Base = Epilogue<Op, 1, Out, Operands...>;

  Plane levels;
  Quantise quantise;

  template <int N>
  DEVICE bool is_regular(i64 columns) const {
    return Base::template is_regular<N>(columns) && levels.template has_vectors<Level, N>();
  }

  template <int N, class Index, class Sum>
  DEVICE void store(Index row, Index column, int valid, const Vector<Sum, N>& sums) const {
    const Both<N> both = computed(sums, loaded<Operands, N>(row, column, valid)...);
    this->planes[0].store(row, column, valid, both.results);
    levels.store(row, column, valid, both.levels);
  }

  template <int N, class Index, class Sum>
  DEVICE void store_regular(Index row, Index column, const Vector<Sum, N>& sums, const typename Base::template Regular<N>& regular,
                            bool exists = true) const {
    store_at(locate<N>(row, column), 0, sums, regular, exists);
  }

  template <int N, class Index>
  DEVICE auto locate(Index row, Index column) const {
    return Base::template locate<N>(row, column).with(levels.template at<Level, (N > 1)>(row, column));
  }

  template <int N, int COUNT, class Sum>
  DEVICE void store_at(const Addresses<COUNT>& start, int columns, const Vector<Sum, N>& sums,
                       const typename Base::template Regular<N>& regular, bool exists) const {
    const Both<N> both = computed(sums, static_cast<const typename Operands::template Regular<N>&>(regular).unpack()...);
    if (!exists) return;
    store_aligned(start.template at<Out>(0) + columns, both.results);
    store_aligned(start.template at<Level>(1 + sizeof...(Operands)) + columns, both.levels);
  }

 private:
  template <int N>
  struct Both {
    Vector<Out, N> results;
    Vector<Level, N> levels;
  };

  template <class Operand, int N, class Index>
  DEVICE auto loaded(Index row, Index column, int valid) const {
    typename Operand::template Fetched<N> fetched;
    fetched.load(this->planes, row, column, valid);
    return fetched;
  }

  template <int N, class Sum, class... Fetched>
  DEVICE Both<N> computed(const Vector<Sum, N>& sums, const Fetched&... operands) const {
    Both<N> both;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      both.results.at[j] = convert<Out>(this->op(sums.at[j], widen(operands.vector.at[j])...));
      both.levels.at[j] = convert<Level>(quantise(widen(both.results.at[j])));
    }
    return both;
  }
};

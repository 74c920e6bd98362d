// The epilogue of a GEMM or convolution: turns its sums into results and stores them.
// registry/gemm/epilogue.py fills these structs.
//
// A result may lie over an operand: each is read only by the thread that stores the same position.
#pragma once
#include "base/narrow.cuh"
#include "base/pinned.cuh"
#include "base/views.cuh"

// A tensor seen as rows and columns. The rows span up to two axes, and any stride may be zero.
struct Plane {
  Address address;
  Divisor inner_rows;
  Size outer_stride, inner_stride, column_stride;

  template <class T, bool IS_CONTIGUOUS = false, class Index>
  DEVICE T* at(Index row, Index column) const {
    const Index inner = inner_rows.split(row), across = IS_CONTIGUOUS ? column : column * Index(column_stride());
    return global_pointer<T>(address()) + (row * Index(outer_stride()) + inner * Index(inner_stride()) + across);
  }

  template <class T, int N, class Index>
  DEVICE Vector<T, N> load(Index row, Index column, int valid) const {
    const T* p = at<T>(row, column);
    if (column_stride() == 1 && valid >= N && is_aligned<N>(p)) return load_aligned<N>(p);
    Vector<T, N> v = splat<N>(*p);
    if (column_stride() == 0) return v;
#pragma unroll
    for (int j = 1; j < N; ++j)
      if (j < valid) v.at[j] = p[j * Index(column_stride())];
    return v;
  }

  template <class T, int N, class Index>
  DEVICE void store(Index row, Index column, int valid, const Vector<T, N>& v) const {
    T* p = at<T>(row, column);
    if (column_stride() == 1 && valid >= N && is_aligned<N>(p)) return store_aligned(p, v);
#pragma unroll
    for (int j = 0; j < N; ++j)
      if (j < valid) p[j * Index(column_stride())] = v.at[j];
  }

  // Whether each run of N columns, from a multiple of N on, is an aligned vector.
  template <class T, int N>
  DEVICE bool has_vectors() const {
    const u32 starts = u32(address()) | u32(outer_stride() | inner_stride()) * u32(sizeof(T));
    return column_stride() == 1 && starts % sizeof(Word<N * sizeof(T)>) == 0;
  }
};

// Addresses that several accesses start from. The optimiser would work each out again, in the branch that uses it.
template <int COUNT>
struct Addresses {
  i64 of[COUNT];

  template <class T> DEVICE T* at(int n) const { return global_pointer<T>(of[n]); }

  DEVICE Addresses<COUNT + 1> with(const void* last) const {
    Addresses<COUNT + 1> all;
    memcpy(&all, of, sizeof(of));
    all.of[COUNT] = i64(last);
    return all;
  }

  DEVICE Addresses kept() const {
    Addresses copy = *this;
#pragma unroll
    for (i64& address : copy.of) asm("" : "+l"(address));
    return copy;
  }
};

// What an instance may assume of how an operand is broadcast.
enum class Spread {
  ANY,
  SCALAR,      // the same everywhere
  PER_COLUMN,  // one contiguous row for all, as a bias is
  MATRIX,      // its columns are contiguous, as a residual's are
};

// Names the operand whose plane is planes[POSITION].
template <int POSITION, class T, Spread SPREAD = Spread::ANY>
struct EpilogueOperand {
  static constexpr bool IS_PER_COLUMN = SPREAD == Spread::PER_COLUMN || SPREAD == Spread::SCALAR;
  static constexpr bool IS_CONTIGUOUS = SPREAD == Spread::PER_COLUMN || SPREAD == Spread::MATRIX;
  static constexpr int BYTES_IN_ROW = IS_PER_COLUMN ? 0 : sizeof(T);  // that each further row needs, for a result
  static constexpr int BYTES_IN_COLUMN = SPREAD == Spread::PER_COLUMN ? sizeof(T) : 0;

  static DEVICE bool has_columns(const Plane* planes) { return SPREAD == Spread::ANY ? planes[POSITION].column_stride() : IS_CONTIGUOUS; }

  template <class Index>
  static DEVICE const T* at(const Plane* planes, Index row, Index column) {
    return planes[POSITION].template at<T, IS_CONTIGUOUS>(IS_PER_COLUMN ? 0 : row, SPREAD == Spread::SCALAR ? 0 : column);
  }

  // So many columns further than where `at` led.
  template <int COUNT>
  static DEVICE const T* beside(const Plane* planes, const Addresses<COUNT>& start, int columns) {
    return start.template at<const T>(POSITION) + (SPREAD == Spread::ANY ? columns * planes[POSITION].column_stride() : columns * IS_CONTIGUOUS);
  }

  template <int N>
  struct Fetched {
    Vector<T, N> vector;

    template <class Index>
    DEVICE void load(const Plane* planes, Index row, Index column, int valid) {
      vector = planes[POSITION].template load<T, N>(row, column, valid);
    }
  };

  template <class Index>
  static DEVICE void prefetch(const Plane* planes, Index row, Index column) {
    prefetch_to_l2(at(planes, row, column));
  }

  template <int N>
  static DEVICE bool is_regular(const Plane* planes) {
    return planes[POSITION].column_stride() == 0 || planes[POSITION].template has_vectors<T, N>();
  }

  // The bits stay as they arrive until they are needed, since to unpack them is to wait for them.
  template <int N>
  struct Regular {
    using W = Word<N * sizeof(T)>;
    static constexpr int WORDS = N * sizeof(T) / sizeof(W);

    W words[WORDS];
    Choose<sizeof(T) == 8, u64, Word<sizeof(T)>> only;

    DEVICE void load(const Plane* planes, const T* p) {
      only = has_columns(planes) ? 0 : *reinterpret_cast<const decltype(only)*>(p);
#pragma unroll
      for (int n = 0; n < WORDS; ++n)
        words[n] = has_columns(planes) ? load_word(reinterpret_cast<const W*>(p) + n) : W{};
    }

    DEVICE Fetched<N> unpack() const {
      Fetched<N> fetched;
      Vector<decltype(only), N> repeated = splat<N>(only);
      if constexpr (SPREAD == Spread::SCALAR) return memcpy(&fetched.vector, &repeated, sizeof(repeated)), fetched;
      Vector<Word<sizeof(W) < 4 ? sizeof(W) : 4>, N * sizeof(T) / (sizeof(W) < 4 ? sizeof(W) : 4)> chosen, other;
      memcpy(&chosen, words, sizeof(chosen));
      memcpy(&other, &repeated, sizeof(other));
#pragma unroll
      for (int n = 0; n < sizeof(chosen) / sizeof(chosen.at[0]); ++n) chosen.at[n] |= other.at[n];  // one of them is zero
      memcpy(&fetched.vector, &chosen, sizeof(chosen));
      return fetched;
    }
  };
};

// From sm_89 on, a float8 residual takes two instructions where the general way takes eight.
template <class T>
DEVICE Compute<T> widen_operand(T x) {
  if constexpr (is_same<T, f8e4m3fn> && __CUDA_ARCH__ >= 890) {
    float value;
    asm("{ .reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 pair, %1; mov.b32 {low, high}, pair; cvt.f32.f16 %0, low; }"
        : "=f"(value) : "h"(u16(x.bits)));
    return value;
  } else {
    return widen(x);
  }
}

// See gemm/requantise.cuh.
template <class Op, class Q> struct Packing;
template <class Op> constexpr bool is_packing = false;
template <class Op, class Q> constexpr bool is_packing<Packing<Op, Q>> = true;

// Each result is op(SUMS neighbouring sums, operands...). Columns, N and `valid` all count sums,
// and are multiples of SUMS. `valid` is at least SUMS, and may exceed N.
template <class Op, int SUMS, class Out, class... Operands>
struct Epilogue {
  using Result = Out;
  static constexpr int SUMS_PER_RESULT = SUMS, OPERAND_BYTES_IN_ROW = (Operands::BYTES_IN_ROW + ... + 0);
  static constexpr int OPERAND_BYTES_IN_COLUMN = (Operands::BYTES_IN_COLUMN + ... + 0);
  static constexpr bool IS_VECTORISED = false, HAS_RUNS_OF_16 = false;

  Plane planes[1 + sizeof...(Operands)];  // the output's first
  Op op;

  template <int N>
  struct Fetched : Operands::template Fetched<N / SUMS>... {};

  template <int N, class Index, class Sum>
  DEVICE void store(Index row, Index column, int valid, const Vector<Sum, N>& sums) const {
    Fetched<N> fetched;
    (part<Operands>(fetched).load(planes, row, column / SUMS, valid / SUMS), ...);
    planes[0].store(row, column / SUMS, valid / SUMS, results_of(sums, fetched));
  }

  // The usual case needs no branches: rows of whole vectors, and operands that are such rows or one value a row.
  // Single results, with N equal to SUMS, are regular in any layout.
  template <int N>
  DEVICE bool is_regular(i64 columns) const {
    const bool is_whole = columns % N == 0 && planes[0].template has_vectors<Out, N / SUMS>();
    return (is_whole && ... && Operands::template is_regular<N / SUMS>(planes));
  }

  template <int N>
  struct Regular : Operands::template Regular<N / SUMS>... {};

  // Apart from the store, so that a thread can have the loads of several rows in flight.
  template <int N, class Index>
  DEVICE Regular<N> fetch_regular(Index row, Index column) const {
    Regular<N> regular;
    (part<Operands>(regular).load(planes, Operands::at(planes, row, column / SUMS)), ...);
    return regular;
  }

  // Of a run of N sums in each plane. Other runs of that row lie `columns` further.
  template <int N, class Index>
  DEVICE auto locate(Index row, Index column) const {
    const Out* out = planes[0].template at<Out, (N > SUMS)>(row, column / SUMS);
    return Addresses<1 + sizeof...(Operands)>{{i64(out), i64(Operands::at(planes, row, column / SUMS))...}};
  }

  // Only the operands that are the same for all rows, or only the others.
  template <bool PER_COLUMN, int N, int COUNT>
  DEVICE void fetch_at(Regular<N>& regular, const Addresses<COUNT>& start, int columns) const {
    ((Operands::IS_PER_COLUMN == PER_COLUMN ? part<Operands>(regular).load(planes, Operands::beside(planes, start, columns / SUMS)) : void()), ...);
  }

  template <bool PER_COLUMN, int N, class Index>
  DEVICE void fetch_some(Regular<N>& regular, Index row, Index column) const {
    fetch_at<PER_COLUMN>(regular, locate<N>(row, column), 0);
  }

  template <int N>
  static DEVICE Regular<N> joined(Regular<N> of_row, Regular<N> of_columns) {
    return {part<Operands>(Operands::IS_PER_COLUMN ? of_columns : of_row)...};
  }

  template <int N, class Index, class Sum>
  DEVICE void store_regular(Index row, Index column, const Vector<Sum, N>& sums, const Regular<N>& regular, bool exists = true) const {
    store_at(locate<N>(row, column), 0, sums, regular, exists);
  }

  template <int N, int COUNT, class Sum>
  DEVICE void store_at(const Addresses<COUNT>& start, int columns, const Vector<Sum, N>& sums, const Regular<N>& regular, bool exists) const {
    Fetched<N> fetched{static_cast<const typename Operands::template Regular<N / SUMS>&>(regular).unpack()...};
    const Vector<Out, N / SUMS> results = results_of(sums, fetched);
    if constexpr (sizeof(results) % 4 == 0) {  // outside the branch, several rows share their work and overlap
      Vector<u32, sizeof(results) / 4> words;
      memcpy(&words, &results, sizeof(words));
#pragma unroll
      for (const u32 word : words.at) asm volatile("" ::"r"(word));
    }
    if (exists) store_aligned(start.template at<Out>(0) + columns / SUMS, results);
  }

  // Into L2. Operands that are the same for all rows come only with the `first`.
  template <class Index>
  DEVICE void prefetch(Index row, Index column, bool is_first) const {
    ((is_first || !Operands::IS_PER_COLUMN ? Operands::prefetch(planes, row, column / SUMS) : void()), ...);
  }

 private:
  template <int N, class Sum>
  DEVICE Vector<Out, N / SUMS> results_of(const Vector<Sum, N>& sums, Fetched<N>& fetched) const {
    using Each = Choose<is_packing<Op>, float, Out>;
    Vector<Each, N / SUMS> results;
#pragma unroll
    for (int j = 0; j < N / SUMS; ++j) {
      if constexpr (SUMS == 1) results.at[j] = convert<Each>(op(sums.at[j], widen_operand(part<Operands>(fetched).vector.at[j])...));
      else results.at[j] = convert<Each>(op(sums.at[2 * j], sums.at[2 * j + 1], widen_operand(part<Operands>(fetched).vector.at[j])...));
    }
    if constexpr (is_packing<Op>) return Op::pack(results);
    else return results;
  }

  template <class Operand, int N>
  static DEVICE auto& part(Fetched<N>& fetched) {
    return static_cast<typename Operand::template Fetched<N / SUMS>&>(fetched);
  }

  template <class Operand, int N>
  static DEVICE auto& part(Regular<N>& regular) {
    return static_cast<typename Operand::template Regular<N / SUMS>&>(regular);
  }
};

// One that the host has found to be regular, so that its kernel needs no code for other layouts.
// RUNS_OF_16 if that holds for 16 results at a time, which is what one-byte results need to fill a vector.
template <class Base, bool RUNS_OF_16 = false>
struct Vectorised : Base {
  static constexpr bool IS_VECTORISED = true, HAS_RUNS_OF_16 = RUNS_OF_16;

  template <int N> DEVICE bool is_regular(i64) const { return true; }
};

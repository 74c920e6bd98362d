// Dequantises the slices that indices pick from a tensor that is quantised in blocks along one axis.
#include "base/narrow.cuh"
#include "quantization/packed_codes.cuh"
#include "base/views.cuh"

// Elements as (outer, along the quantised axis, inner). Bytes that hold several codes need that axis to be the last.
template <class T, class Code, int BITS, ZeroPoint ZERO>
struct BlockTable {
  using Value = T;
  static constexpr int IN_BYTE = is_narrow<Code> ? 1 : 8 / BITS;

  Pointer<const Code> codes;
  Pointer<const T> scales;
  Pointer<const Choose<ZERO == FLOAT_ZERO, T, Code>> zeros;
  Size blocks, block_shift;
  Divisor length, inner;

  static DEVICE float decode(Code code, u32 position) {
    if constexpr (is_narrow<Code>) return convert<float>(code);
    else return code_in<BITS>(code, position);
  }

  // N neighbours in one block, from a multiple of N on.
  template <int N, class Index>
  DEVICE Vector<T, N> load(Index element) const {
    const auto bytes = load_aligned<(N + IN_BYTE - 1) / IN_BYTE>(codes() + element / IN_BYTE);
    Index outer = element;
    const Index within = N == 1 ? inner.split(outer) : 0, block = length.split(outer) >> block_shift();
    const auto place = [&](int together) {
      const Index number = outer * ((Index(blocks()) + together - 1) / together) + block / together;
      return N == 1 ? number * Index(inner.size()) + within : number;
    };
    const float scale = widen(scales()[place(1)]);
    float zero = is_narrow<Code> ? 0 : 1 << (BITS - 1);
    if constexpr (ZERO == FLOAT_ZERO) zero = widen(zeros()[place(1)]);
    if constexpr (ZERO == CODED_ZERO) zero = decode(zeros()[place(IN_BYTE)], block);
    Vector<T, N> values;
#pragma unroll
    for (int j = 0; j < N; ++j) values.at[j] = convert<T>((decode(bytes.at[j / IN_BYTE], N == 1 ? element : j) - zero) * scale);
    return values;
  }
};

// The output is (outer, index, slice), and the table (outer, choices, slice).
template <class Table, int N, class Index, class Chosen>
__global__ void __launch_bounds__(256, 4)
    gather_blocks(Pointer<typename Table::Value> out, Size count, const __grid_constant__ Table table, Pointer<const Chosen> indices,
                  Divisor index_count, Divisor slice, Size choices, ErrorWord error) {
  const Index position = (Index(blockIdx.x) * 256 + threadIdx.x) * N;
  if (position >= count()) return;
  Index outer = position;
  const Index within = slice.split(outer);
  wait_for_predecessors();
  i64 chosen = indices()[index_count.split(outer)];
  if (chosen < 0) chosen += choices();
  Vector<typename Table::Value, N> values = {};
  if (chosen < 0 || chosen >= choices()) error.raise();
  else values = table.template load<N>((outer * Index(choices()) + Index(chosen)) * Index(slice.size()) + within);
  store_aligned(out() + position, values);
}

// Batched matrix products on the tensor cores.
#define EP_STEADY_SIZES
#include "mma_zero_points.cuh"
#include "product_functors.cuh"

// Matrices whose contiguous axis is made of whole, aligned chunks.
template <class T, bool ALONG>
struct AlignedMatrices {
  View<const T, 3> matrices;  // the first element of each
  Size stride;                // of the other axis

  template <int LINES, class Tile>
  DEVICE auto loader(const TilePlace<Tile>& place, i32 first_line, i32 lines) const {
    const i64 within = ALONG ? first_line * stride() + place.first_depth : place.first_depth * stride() + first_line;
    const T* corner = matrices.data() + matrices.layout.template locate<i64>(place.matrix) + within;
    return MatrixLoader<T, LINES, Tile::THREADS, ALONG>(corner, stride(), lines, place.depth);
  }
};

template <class Tile, class Sums, class A, class B>
DEVICE void multiply_matrices(Sums& sums, const TilePlace<Tile>& place, const A& a, const B& b) {
  accumulate<Tile>(sums, a.template loader<Tile::ROWS>(place, place.first_row, place.rows),
                   b.template loader<Tile::COLUMNS>(place, place.first_column, place.columns), place.depth);
}

template <class T, bool A_ALONG, bool B_ALONG, class Tile, class Index, class Epilogue>
__global__ void __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
    matmul_mma(const __grid_constant__ MmaTiling tiling, const __grid_constant__ AlignedMatrices<T, A_ALONG> a,
               const __grid_constant__ AlignedMatrices<T, B_ALONG> b, const __grid_constant__ Epilogue epilogue) {
  const TilePlace<Tile> place(tiling);
  prefetch_bias(place, epilogue, place.matrix * Index(tiling.rows()));
  TileSums<Tile, T> sums;
  multiply_matrices(sums, place, a, b);
  deliver(sums, tiling, place, epilogue, place.matrix * Index(tiling.rows()));
}

// One for each line of each matrix, or none if the address is null.
template <class T>
struct ZeroPoints {
  View<const T, 3> matrices;
  Size stride;

  DEVICE auto of_tile(i32 matrix, i32 first_line, i32 lines) const {
    const T* first = matrices.data() + matrices.layout.template locate<i64>(matrix) + first_line * stride();
    return [=](i32 line) { return matrices.data.address() ? u32(first[min(line, lines - 1) * stride()]) : 0; };
  }
};

template <class A, class B, class Tile, class Index, class Epilogue>
__global__ void __launch_bounds__(Tile::THREADS, Tile::RESIDENT_BLOCKS)
    matmul_mma_bytes(const __grid_constant__ MmaTiling tiling, const __grid_constant__ AlignedMatrices<A, true> a,
                     const __grid_constant__ AlignedMatrices<B, true> b, const __grid_constant__ ZeroPoints<A> a_zeros,
                     const __grid_constant__ ZeroPoints<B> b_zeros, const __grid_constant__ Epilogue epilogue) {
  const TilePlace<Tile> place(tiling);
  QuantisedTileSums<Tile, A, B> sums;
  multiply_matrices(sums, place, a, b);
  sums.subtract_zero_points(place.depth, a_zeros.of_tile(place.matrix, place.first_row, place.rows),
                            b_zeros.of_tile(place.matrix, place.first_column, place.columns));
  deliver(sums, tiling, place, epilogue, place.matrix * Index(tiling.rows()));
}

// Copies matrices of any layout to dense lines of whole chunks, filled up with zeros. A thread writes one chunk.
// Neighbours take neighbouring chunks of a line, or else of neighbouring lines if it is those that are contiguous.
template <class T, int MaxRank>
__global__ void __launch_bounds__(256, 4)
    matmul_align(Pointer<T> out, const __grid_constant__ View<const T, MaxRank> lines, Size depth, Size depth_stride,
                 Divisor side_by_side, Divisor chunks_in_line, Size chunks) {
  constexpr int N = vector_length<T>;
  i64 line = i64(blockIdx.x) * 256 + threadIdx.x;
  if (line >= chunks()) return;
  const i64 beside = side_by_side.split(line), chunk = chunks_in_line.split(line);
  line = line * side_by_side.size() + beside;
  const T* source = lines.data() + lines.layout.template locate<i64>(line);
  Vector<T, N> elements;
#pragma unroll
  for (int j = 0; j < N; ++j) elements.at[j] = chunk * N + j < depth() ? source[(chunk * N + j) * depth_stride()] : 0;
  store_aligned(out() + (line * chunks_in_line.size() + chunk) * N, elements);
}

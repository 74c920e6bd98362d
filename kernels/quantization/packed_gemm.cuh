// The main loop of a GEMM with quantised weights. registry/quantization/packed_gemm.py has the tiles.
//
// Weights are dequantised in registers, straight into the A operand of the tensor cores. The rows are the B operand,
// whose narrow side wastes little on few rows, and which wgmma reads from shared memory. Both arrive through rings of
// cp.async stages. The warps of a block take neighbouring strips, and SLICES of each stage's K.
#pragma once
#include "arch/mbarrier.cuh"
#include "arch/wgmma.cuh"
#include "quantization/weight_tiles.cuh"

// The ring of rows and then that of weights. In the end, each slice's sums.
extern __shared__ __align__(1024) u8 packed_memory[];

enum Multiplier { BY_FMA, BY_MMA, BY_WGMMA };

template <int ROWS_, Multiplier MULTIPLIER_, int SLICES_, int STAGES_, int RESIDENT_BLOCKS_>
struct PackedTile {
  static constexpr Multiplier MULTIPLIER = MULTIPLIER_;
  static constexpr int ROWS = ROWS_, COLUMNS = 128, SLICES = SLICES_, STAGES = STAGES_, RESIDENT_BLOCKS = RESIDENT_BLOCKS_;
  static constexpr int STRIPS = MULTIPLIER == BY_WGMMA ? 1 : 2;  // of a warp, which share what it loads of the rows
  static constexpr int WARPS_ACROSS = COLUMNS / STRIP / STRIPS, THREADS = 32 * WARPS_ACROSS * SLICES;
  static constexpr int PITCH = COLUMNS + 4;  // of the sums, against bank conflicts

  static DEVICE u32 slice() { return SLICES == 1 ? 0 : threadIdx.x / 32 / WARPS_ACROSS; }
  static DEVICE u32 first_strip() { return threadIdx.x / 32 % WARPS_ACROSS * STRIPS; }

  static DEVICE float* sums_at(u32 row, u32 column, u32 slice = 0) {
    return reinterpret_cast<float*>(packed_memory) + (slice * ROWS + row) * PITCH + column;
  }
};

// Rows lie in panels of 128 bytes of K. Their chunks are permuted against bank conflicts, 16-bit types as wgmma wants it.
template <class T, int ROWS>
DEVICE u32 row_offset(u32 row, u32 k) {
  const u32 byte = k * sizeof(T);
  return (byte / 128 * ROWS + row) * 128 + (byte % 128 ^ (sizeof(T) == 2 ? row % 8 * 16 : row % 4 * 32));
}

template <class T, class Format, class Tile>
struct PackedRings {
  static constexpr int STAGE_K = PART_K * Tile::SLICES, STAGE_BYTES = Tile::ROWS * STAGE_K * sizeof(T);
  // wgmma still reads a stage while the next is decoded.
  static constexpr int AHEAD = Tile::STAGES - (Tile::MULTIPLIER == BY_WGMMA ? 2 : 1);
  // Weights come in slabs of whole tiles, each of which lasts for EVERY stages.
  static constexpr int SLAB_K = STAGE_K > Format::TILE_K ? STAGE_K : Format::TILE_K, EVERY = SLAB_K / STAGE_K;
  static constexpr int STRIP_BYTES = SLAB_K / Format::TILE_K * Format::TILE_BYTES, SLAB_BYTES = Tile::COLUMNS / STRIP * STRIP_BYTES;
  static constexpr int SLABS = (AHEAD + EVERY - 1) / EVERY + 1, FIRST_SLAB = Tile::STAGES * STAGE_BYTES;
  static constexpr int STRIP_LANES = Tile::THREADS * STRIP / Tile::COLUMNS, ROW_LANES = STAGE_K / vector_length<T>;
  static constexpr int ROWS_APART = Tile::THREADS / ROW_LANES, ROW_CHUNKS = (Tile::ROWS + ROWS_APART - 1) / ROWS_APART;
  static_assert(ROWS_APART % 8 == 0 || (sizeof(T) == 4 && ROWS_APART % 4 == 0), "a thread's chunks share one swizzle");

  const T* rows[ROW_CHUNKS];
  const u8* next_weights;
  const i8* codebook;
  i32 next_k, end_k, weights_left;
  // Offsets in the rings. The stages that are being read are AHEAD behind those that are being written.
  u32 rows_written = 0, rows_read = 0, slab_written = 0, slab_read = 0, stage = 0;

  template <class RowAddress>
  DEVICE PackedRings(const TiledWeights& weights, i64 first_strip, i32 strips, i32 first_k, i32 k, RowAddress row_address)
      : codebook(weights.codebook()), next_k(first_k + threadIdx.x % ROW_LANES * vector_length<T>), end_k(first_k + k) {
    const i32 strip = threadIdx.x / STRIP_LANES, within = threadIdx.x % STRIP_LANES * 16;
    next_weights = weights.tiles() + (first_strip + strip) * weights.strip_bytes() + (u32(first_k) / Format::TILE_K * Format::TILE_BYTES + within);
    weights_left = strip < strips ? u32(k + Format::TILE_K - 1) / Format::TILE_K * Format::TILE_BYTES - within : 0;
    if (!weights.is_constant()) wait_for_predecessors();
#pragma unroll 1
    for (int n = 0; n < SLABS - 1; ++n) copy_slab();
    wait_for_predecessors();
#pragma unroll
    for (int n = 0; n < ROW_CHUNKS; ++n) rows[n] = has_row(n) ? row_address(threadIdx.x / ROW_LANES + n * ROWS_APART) : nullptr;
#pragma unroll 1
    for (int n = 0; n < AHEAD; ++n) copy_rows();
  }

  // Waits for the next stage, and gives this warp's parts and rows of it.
  DEVICE const u8* open(typename Format::Part (&parts)[Tile::STRIPS]) {
    cp_async_wait<AHEAD - 1>();
    if constexpr (Tile::MULTIPLIER == BY_WGMMA) fence_async_proxy();
    __syncthreads();
    const u8* slab = packed_memory + FIRST_SLAB + slab_read + Tile::first_strip() * STRIP_BYTES;
#pragma unroll
    for (int s = 0; s < Tile::STRIPS; ++s) parts[s] = part_at<Format>(slab + s * STRIP_BYTES, stage % EVERY * Tile::SLICES + Tile::slice(), codebook);
    if ((stage + AHEAD) % EVERY == 0) copy_slab();
    copy_rows();
    const u8* found = packed_memory + rows_read + Tile::slice() * (STAGE_BYTES / Tile::SLICES);
    advance<STAGE_BYTES, Tile::STAGES>(rows_read);
    if (++stage % EVERY == 0) advance<SLAB_BYTES, SLABS>(slab_read);
    return found;
  }

 private:
  template <u32 BYTES, u32 COUNT>
  static DEVICE void advance(u32& offset) { offset = offset == (COUNT - 1) * BYTES ? 0 : offset + BYTES; }

  static DEVICE bool has_row(int n) { return (n + 1) * ROWS_APART <= Tile::ROWS || threadIdx.x / ROW_LANES < Tile::ROWS % ROWS_APART; }

  DEVICE void copy_slab() {
    const u32 within = threadIdx.x / STRIP_LANES * STRIP_BYTES + threadIdx.x % STRIP_LANES * 16;
    copy_tiles<STRIP_BYTES, STRIP_LANES>(packed_memory + FIRST_SLAB + slab_written + within, next_weights, weights_left);
    next_weights += STRIP_BYTES, weights_left -= STRIP_BYTES;
    advance<SLAB_BYTES, SLABS>(slab_written);
  }

  DEVICE void copy_rows() {
    u8* target = packed_memory + rows_written + row_offset<T, Tile::ROWS>(threadIdx.x / ROW_LANES, threadIdx.x % ROW_LANES * vector_length<T>);
    copy_chunks<ROW_CHUNKS>([&](int n) {
      const u64 address = mad_wide(reinterpret_cast<u64>(rows[n]), next_k, sizeof(T));
      return ChunkCopy{{reinterpret_cast<const void*>(address), rows[n] && next_k < end_k}, target + n * ROWS_APART * 128, has_row(n)};
    });
    cp_async_commit();
    next_k += STAGE_K;
    advance<STAGE_BYTES, Tile::STAGES>(rows_written);
  }
};

// A warp's sums on the tensor cores. float means TF32.
template <class T, class Tile, Multiplier = Tile::MULTIPLIER>
struct PackedSums {
  static constexpr int DOWN = Tile::ROWS / 8;

  Vector<float, 4> at[Tile::STRIPS * DOWN] = {};

  template <class Part>
  DEVICE void add(const Part (&parts)[Tile::STRIPS], const u8* rows) {
    const u32 lane = threadIdx.x % 32;
    u32 a[Tile::STRIPS][4];
    if constexpr (is_half<T>) {
      const u32 first = row_offset<T, Tile::ROWS>(lane / 16 * 8 + lane % 8, lane & 8);
#pragma unroll
      for (int step = 0; step < PART_K / 16; ++step) {
#pragma unroll
        for (int s = 0; s < Tile::STRIPS; ++s) fragment_of<T>(a[s], parts[s], step);
#pragma unroll
        for (int n = 0; n < DOWN; n += 2) {
          u32 b[4];
          ldmatrix<false>(b, shared_address(rows) + (first ^ step * 32) + n * 8 * 128);
#pragma unroll
          for (int i = 0; i < 2 * Tile::STRIPS; ++i) mma_sync<T>(at[i / 2 * DOWN + n + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
        }
      }
    } else {
      // Both operands give the mma a lane's pair as its elements t and t + 4.
#pragma unroll
      for (int j = 0; j < PAIRS_IN_PART; ++j) {
#pragma unroll
        for (int i = 0; i < 2 * Tile::STRIPS; ++i) {
          const float2 both = weights_of(parts[i / 2], i % 2, j);
          a[i / 2][i % 2] = round_to_tf32(__float_as_uint(both.x)), a[i / 2][i % 2 + 2] = round_to_tf32(__float_as_uint(both.y));
        }
#pragma unroll
        for (int n = 0; n < DOWN; ++n) {
          const uint2 b = *reinterpret_cast<const uint2*>(rows + row_offset<T, Tile::ROWS>(lane / 4, 8 * j + lane % 4 * 2) + n * 8 * 128);
#pragma unroll
          for (int s = 0; s < Tile::STRIPS; ++s) mma_sync<T>(at[s * DOWN + n], a[s], round_to_tf32(b.x), round_to_tf32(b.y));
        }
      }
    }
  }

  DEVICE void stage() const {
    float* first = Tile::sums_at(threadIdx.x % 4 * 2, Tile::first_strip() * STRIP + threadIdx.x % 32 / 4, Tile::slice());
#pragma unroll
    for (int n = 0; n < Tile::STRIPS * DOWN; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i) first[(n % DOWN * 8 + i % 2) * Tile::PITCH + n / DOWN * STRIP + i / 2 * 8] = at[n].at[i];
  }
};

// On the CUDA cores, with all of float's digits.
template <class T, class Tile>
struct PackedSums<T, Tile, BY_FMA> {
  static constexpr int COLUMNS = 2 * Tile::STRIPS;

  float at[Tile::ROWS][COLUMNS] = {};

  template <class Part>
  DEVICE void add(const Part (&parts)[Tile::STRIPS], const u8* rows) {
#pragma unroll
    for (int j = 0; j < PAIRS_IN_PART; ++j) {
      float2 weights[COLUMNS];
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) weights[i] = weights_of(parts[i / 2], i % 2, j);
#pragma unroll
      for (int row = 0; row < Tile::ROWS; ++row) {
        const auto x = load_aligned<2, SHARED>(reinterpret_cast<const T*>(rows + row_offset<T, Tile::ROWS>(row, 8 * j)) + threadIdx.x % 4 * 2);
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) at[row][i] = fmaf(weights[i].y, widen(x.at[1]), fmaf(weights[i].x, widen(x.at[0]), at[row][i]));
      }
    }
  }

  DEVICE void stage() const {
    float* first = Tile::sums_at(0, Tile::first_strip() * STRIP + threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4, Tile::slice());
#pragma unroll
    for (int row = 0; row < Tile::ROWS; ++row) {
      float own = 0;
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) {
        const float total = sum_over_quad(at[row][i]);
        if (i == threadIdx.x % 4) own = total;
      }
      first[row * Tile::PITCH] = own;
    }
  }
};

// Leaves the products of up to ROWS rows and `strips` strips, over `k` of K from `first_k` on, at Tile::sums_at.
// `first_k` is a multiple of SLAB_K, and `k` one of the vector length. `row_address(row)` gives the aligned start of a
// row of the tile, or null for zeros. It is called after the wait for the launches before this one.
template <class T, class Format, class Tile, class RowAddress>
DEVICE void packed_product(const TiledWeights& weights, i64 first_strip, i32 strips, i32 first_k, i32 k, RowAddress row_address) {
  using Rings = PackedRings<T, Format, Tile>;
  Rings rings(weights, first_strip, strips, first_k, k, row_address);
  PackedSums<T, Tile> sums;
  typename Format::Part parts[Tile::STRIPS];
  if constexpr (Tile::MULTIPLIER == BY_WGMMA) {
    // The tensor cores work on one set of fragments while the other is decoded.
    Vector<u32, 4> a[2][PART_K / 16];
#pragma unroll 1
    do {
#pragma unroll
      for (auto& fragments : a) {
        const auto rows = SharedMatrix<true>::at(shared_address(rings.open(parts)));
#pragma unroll
        for (int step = 0; step < PART_K / 16; ++step) fragment_of<T>(fragments[step].at, parts[0], step);
        pin(fragments);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < PART_K / 16; ++step) wgmma<T, T, Tile::ROWS>(sums.at, fragments[step], rows.after_steps(step), true);
        wgmma_commit();
        wgmma_wait<1>();
      }
    } while ((k -= 2 * Rings::STAGE_K) > 0);
    wgmma_wait<0>();
    pin(sums.at);
  } else {
#pragma unroll 1
    do {
      const u8* rows = rings.open(parts);
      sums.add(parts, rows);
    } while ((k -= Rings::STAGE_K) > 0);
  }
  cp_async_wait<0>();
  __syncthreads();
  sums.stage();
  __syncthreads();
  if constexpr (Tile::SLICES > 1) {
#pragma unroll
    for (u32 n = threadIdx.x; n < Tile::ROWS * Tile::COLUMNS; n += Tile::THREADS)
#pragma unroll
      for (int slice = 1; slice < Tile::SLICES; ++slice)
        *Tile::sums_at(n / Tile::COLUMNS, n % Tile::COLUMNS) += *Tile::sums_at(n / Tile::COLUMNS, n % Tile::COLUMNS, slice);
    __syncthreads();
  }
}

// Implicit-GEMM convolution over RANK axes on Hopper. TMA unfolds the channels-last image in its im2col mode, and fills
// in the padding. K runs through the taps, and within each through the channels, filled up to whole K tiles with zeros.
// With ROW_BYTES of 64 nothing is filled up: each half of a K tile is a copy of its own, and may belong to another tap.
// registry/conv/wgmma.py fills the structs.
#define EP_STEADY_SIZES
#include "conv/borders.cuh"
#include "conv/phases.cuh"
#include "gemm/functors.cuh"
#include "gemm/wgmma_tiles.cuh"

template <int RANK>
struct Im2colGeometry {
  Divisor groups, copies_in_tap;
  Size channels, filters;  // of a group
  Size has_constant_filters;
  // Window p starts at corner + p * stride, and its tap t lies first_tap + t * dilation further on.
  struct {
    Divisor positions, taps;
    Size corner, stride, first_tap, dilation;
  } axes[RANK];  // innermost first
};

// There is a matrix for each group, whose windows run through all images, or else one for each group of each image.
template <class T, int RANK, u32 ROW_BYTES_>
struct TmaWindows {
  using Element = T;
  static constexpr u32 ROW_BYTES = ROW_BYTES_, COPIES = 128 / ROW_BYTES;
  static constexpr bool K_MAJOR = true, is_constant = false;

  const TensorMap& map;
  const Im2colGeometry<RANK>& geometry;

  template <int TILE_MN, int PARTS>
  DEVICE auto loader(i32 matrix, i32 window, i32 first_k_tile) const {
    const i32 first_channel = geometry.groups.split(matrix) * i32(geometry.channels());
    i32 corner[RANK];
#pragma unroll
    for (int a = 0; a < RANK; ++a)
      corner[a] = i32(geometry.axes[a].corner()) + geometry.axes[a].positions.split(window) * i32(geometry.axes[a].stride());
    // Counters, since dividing for each K tile takes one thread longer than a small tile's wgmmas.
    i32 rest = first_k_tile * COPIES, within = geometry.copies_in_tap.split(rest), taps[RANK];
#pragma unroll
    for (int a = 0; a < RANK; ++a) taps[a] = a + 1 < RANK ? geometry.axes[a].taps.split(rest) : rest;
    return [=](u32 target, Mbarrier full, i32) mutable {
#pragma unroll
      for (int n = 0; n < COPIES; ++n) {
        const bool is_past_end = n && taps[RANK - 1] == i32(geometry.axes[RANK - 1].taps.size());  // so zeros
        const i32 channel = is_past_end ? i32(geometry.groups.size()) * i32(geometry.channels()) : first_channel + within * (ROW_BYTES / sizeof(T));
        u16 offsets[RANK];
#pragma unroll
        for (int a = 0; a < RANK; ++a) offsets[a] = i32(geometry.axes[a].first_tap()) + (is_past_end ? 0 : taps[a]) * i32(geometry.axes[a].dilation());
        map.load_windows<(PARTS > 1)>(target + n * TILE_MN * ROW_BYTES, full, channel, corner, matrix + window, offsets);
        bool carries = ++within == i32(geometry.copies_in_tap.size());
        within = carries ? 0 : within;
#pragma unroll
        for (int a = 0; a < RANK; ++a) {
          taps[a] += carries;
          carries = a + 1 < RANK && taps[a] == i32(geometry.axes[a].taps.size());
          taps[a] = carries ? 0 : taps[a];
        }
      }
    };
  }
};

// Their map is of [filter, tap, channel]. If their K tiles run on into the next tap, it has all of K as one tap.
template <class T, int RANK, bool RUNS_ON>
struct TmaFilters {
  using Element = T;
  static constexpr u32 ROW_BYTES = 128;
  static constexpr bool K_MAJOR = true;

  const TensorMap& map;
  const Im2colGeometry<RANK>& geometry;
  bool is_constant = geometry.has_constant_filters();

  template <int TILE_MN, int PARTS>
  DEVICE auto loader(i32 matrix, i32 first_mn, i32) const {
    const i32 filter = geometry.groups.split(matrix) * i32(geometry.filters()) + first_mn;
    return [=](u32 target, Mbarrier full, i32 k_tile) {
      const i32 within = RUNS_ON ? k_tile : geometry.copies_in_tap.split(k_tile);
      map.load<(PARTS > 1)>(target, full, within * (128 / sizeof(T)), RUNS_ON ? 0 : k_tile, filter);
    };
  }
};

// The columns are whatever is contiguous in the output: the filters if WINDOWS_ARE_ROWS, and else one image's windows.
template <class X, class W, int RANK, class Epilogue, bool WINDOWS_ARE_ROWS, class Tile, u32 ROW_BYTES>
__global__ void WGMMA_LAUNCH_BOUNDS
    conv_wgmma(const __grid_constant__ MmaTiling tiling, const __grid_constant__ TensorMap image,
               const __grid_constant__ TensorMap weights, const __grid_constant__ Im2colGeometry<RANK> geometry,
               const __grid_constant__ Epilogue epilogue) {
  const TmaWindows<X, RANK, ROW_BYTES> windows{image, geometry};
  const TmaFilters<W, RANK, ROW_BYTES == 64> filters{weights, geometry};
  const TmaShuffledRows<W, Tile::RUN> shuffled{weights, filters.is_constant, i32(geometry.filters()), &geometry.groups};
  if constexpr (Tile::RUN) run_pipeline<Tile, i32, true>(tiling, windows, shuffled, epilogue);
  else if constexpr (WINDOWS_ARE_ROWS) run_pipeline<Tile, i32, true>(tiling, windows, filters, epilogue);
  else run_pipeline<Tile, i32, false>(tiling, filters, windows, epilogue);
}

// Convolution over a few channels on the tensor cores, without padding them. registry/conv/stem.py plans the launch.
//
// A block takes FILTERS filters, and a tile of 8 strips of 16 neighbouring output pixels. It copies the patch of the image
// that they cover to shared memory, channels-last and in the filters' type. A row of a window is contiguous there, so
// each word of an mma's fragment is one load, at an offset that a table gives. Pixels of one-byte elements are
// padded to whole words, which still leaves them fewer mma instructions than halves have.
//
// A block that stores runs is persistent: it keeps its filters, and loads the next patch while it multiplies. The staged
// epilogues leave no registers for that.
#define EP_STEADY_SIZES
#include "conv/stem_patch.cuh"
#include "gemm/functors.cuh"
#include "gemm/warp_epilogue.cuh"

constexpr int STRIPS_IN_WARP = 2;

// How the sums reach the epilogue. Its columns are whatever is contiguous in the output.
enum class StemStore {
  RUNS,            // straight from the registers, for a vectorised epilogue whose columns are the filters
  STAGED_FILTERS,  // through shared memory
  STAGED_PIXELS,   // likewise, and the columns are one image's pixels
};

// K runs through each row of a window, padded to whole words or more. A step is 8 words.
struct StemFilters {
  Pointer<const uint4> data;  // [group, step, filter / 8, word / 4, filter % 8, word % 4]
  Size count;
  Divisor groups;
  Size words, elements_in_row;
  Divisor words_in_row;
};

// Where a word of K lies, from a window's start. The mask clears what pads K, since 0 times NaN is not 0.
struct StemWord {
  u32 offset, mask;
};

// An mma deals its columns to a quad's lanes two at a time. The filters are staged in an order that gives each lane runs
// of RUN neighbours instead.
template <int FILTERS, int RUN>
DEVICE void copy_filters(uint4* target, const uint4* source, int count) {
#pragma unroll 1
  for (u32 n = threadIdx.x; n < count; n += STEM_THREADS) {
    const u32 in_lane = n / 16 % (FILTERS / 8) * 2 + n % 2, filter = in_lane / RUN * 4 * RUN + n % 8 / 2 * RUN + in_lane % RUN;
    const uint4* chunk = source + (n - n % (2 * FILTERS) + filter / 8 * 16 + (n & 8) + filter % 8);
    if constexpr (HAS_CP_ASYNC) Chunk{chunk, true}.cp_async(shared_address(target + n));
    else target[n] = load_word(chunk);
  }
  cp_async_commit();
}

// Words t and t + 4 of a step, which one lane needs, are neighbours. One step more than there are is read ahead.
template <int STEPS, class T>
DEVICE void fill_table(StemWord* table, const StemFilters& filters, u32 row_bytes) {
#pragma unroll 1
  for (int n = threadIdx.x; n < 8 * (STEPS + 1); n += STEM_THREADS) {
    constexpr int IN_WORD = 4 / sizeof(T);
    const int word = (n & ~7) + n % 2 * 4 + n / 2 % 4, elements = filters.elements_in_row();
    int row = min(word, int(filters.words()) - 1);
    const int within = filters.words_in_row.split(row), used = word < int(filters.words()) ? elements - within * IN_WORD : 0;
    // Padding reads the word before it again, which costs no bank conflict.
    table[n] = {row * row_bytes + min(within, (elements - 1) / IN_WORD) * 4, used >= IN_WORD ? ~0u : used > 0 ? 0xffffu : 0};
  }
}

// A lane's two pixels of a strip.
struct LanePixels {
  int first, apart;
};

// `window` is that of the lane's first pixel. Its second pixel's is `to_pixel` bytes on, and the next strip's `to_strip`.
template <class T, class W, int FILTERS, int STEPS, bool PIXELS_ARE_ROWS>
DEVICE void multiply_windows(Vector<Wrapping<T>, 4> (&sums)[STRIPS_IN_WARP][FILTERS / 8], u32 window, u32 to_pixel, u32 to_strip,
                             const StemWord* table, const uint4* filters) {
  const u32 lane = threadIdx.x % 32;
  // An mma takes the four quarters of A in another order than those of two Bs.
  const u32 quarter = PIXELS_ARE_ROWS ? lane / 8 : lane / 8 % 2 * 2 + lane / 16;
  u32 filter_rows = shared_address(filters + quarter * 8 + lane % 8);
  table += lane % 4 * 2;
  Vector<StemWord, 2> next = load_aligned<2, SHARED>(table);
#pragma unroll(STEPS <= 12 ? STEPS : 2)
  for (int step = 0; step < STEPS; ++step, filter_rows += FILTERS * 32) {
    u32 pixels[STRIPS_IN_WARP][4];
#pragma unroll
    for (int n = 0; n < 4 * STRIPS_IN_WARP; ++n) {
      const StemWord word = next.at[n / 2 % 2];
      u32& pixel = pixels[n / 4][n % 4];
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(pixel) : "r"(window + word.offset + (n / 4 * to_strip + n % 2 * to_pixel)) : "memory");
      if constexpr (sizeof(T) > 1) pixel &= word.mask;
    }
    next = load_aligned<2, SHARED>(table += 8);
#pragma unroll
    for (int f = 0; f < FILTERS / 16; ++f) {
      u32 words[4];
      ldmatrix<false>(words, filter_rows + f * 16 * 32);
#pragma unroll
      for (int n = 0; n < 2 * STRIPS_IN_WARP; ++n) {
        const int strip = n / 2, half = n % 2;
        Vector<Wrapping<T>, 4>& sum = sums[strip][2 * f + half];
        if constexpr (PIXELS_ARE_ROWS) mma_sync<T, W>(sum, pixels[strip], words[2 * half], words[2 * half + 1]);
        else mma_sync<W, T>(sum, words, pixels[strip][half], pixels[strip][half + 2]);
      }
    }
  }
}

// Strips that ARE_WHOLE need no branch, so their rows overlap and their runs share addresses.
template <int RUN, bool ARE_WHOLE, class Epilogue, class Sum, int COLUMN_TILES>
DEVICE void store_runs(const Epilogue& epilogue, const Corner<i32> (&corners)[STRIPS_IN_WARP], LanePixels own,
                       const Vector<Sum, 4> (&sums)[STRIPS_IN_WARP][COLUMN_TILES]) {
  using Operands = typename Epilogue::template Regular<RUN>;
  constexpr int RUNS = 2 * COLUMN_TILES / RUN;
  // A bias comes for all runs at once. The registers hold a requantisation's operands only for one.
  constexpr bool FETCHES_ALL = RUNS * RUN * Epilogue::OPERAND_BYTES_IN_COLUMN <= 64;
  const auto row = [&](int n) { return own.first + n % 2 * own.apart; };
  const auto within = [&](int r) -> int { return (4 * r + threadIdx.x % 4) * RUN; };
  const auto has_run = [&](int r) { return ARE_WHOLE || within(r) < corners[0].columns; };
  Operands of_columns[RUNS] = {};
#pragma unroll
  for (int r = 0; r < RUNS; ++r)
    if (FETCHES_ALL && has_run(r)) epilogue.template fetch_some<true>(of_columns[r], corners[0].top, corners[0].left + within(r));
#pragma unroll
  for (int r = 0; r < RUNS; ++r) {
    if (!has_run(r)) break;
    const int first = r * RUN, column = corners[0].left + within(r);
    if constexpr (!FETCHES_ALL) epilogue.template fetch_some<true>(of_columns[r], corners[0].top, column);
    Operands of_rows[2 * STRIPS_IN_WARP] = {};
#pragma unroll
    for (int n = 0; n < 2 * STRIPS_IN_WARP; ++n) {
      const Corner<i32>& corner = corners[n / 2];
      const bool exists = ARE_WHOLE || row(n) < corner.rows;
      if (exists) epilogue.template fetch_some<false>(of_rows[n], corner.top + row(n), column);
      Vector<Sum, RUN> run;
#pragma unroll
      for (int j = 0; j < RUN; ++j) run.at[j] = sums[n / 2][(first + j) / 2].at[n % 2 * 2 + j % 2];
      epilogue.store_regular(corner.top + row(n), column, run, Epilogue::joined(of_rows[n], of_columns[r]), exists);
    }
  }
}

// `tasks` counts each tile once for each group of filters. The grid is a multiple of the groups.
template <class T, class W, int CHANNELS, int FILTERS, int STEPS, StemStore STORE, class In, class Epilogue, class Quantiser>
DEVICE void convolve_tiles(const StemImage<In>& image, const Patch& patch, const StemFilters& filters, int tasks, const Epilogue& epilogue,
                           const Quantiser& quantiser) {
  constexpr u32 PIXEL_BYTES = sizeof(T) == 1 ? (CHANNELS + 3) / 4 * 4 : CHANNELS * sizeof(T);
  constexpr bool STORES_RUNS = STORE == StemStore::RUNS, PIXELS_ARE_ROWS = STORE != StemStore::STAGED_PIXELS;
  using Results = Choose<PIXELS_ARE_ROWS, WarpEpilogue<1, 16, FILTERS, Epilogue, i32>, WarpEpilogue<FILTERS / 16, 16, 16, Epilogue, i32>>;
  static_assert(!STORES_RUNS || (Epilogue::IS_VECTORISED && Epilogue::SUMS_PER_RESULT == 1));
  constexpr int RUN = !STORES_RUNS ? 2 : sizeof(typename Epilogue::Result) <= 2 && FILTERS > 16 ? 8 : 4;
  extern __shared__ __align__(256) u8 stem_memory[];
  constexpr int CHUNKS = STEPS * FILTERS * 2;
  uint4* staged_filters = reinterpret_cast<uint4*>(stem_memory + (STORES_RUNS ? 0 : STEM_THREADS / 32 * Results::STAGING_BYTES));
  StemWord* table = reinterpret_cast<StemWord*>(staged_filters + CHUNKS);
  T* staged_patch = reinterpret_cast<T*>(table + 8 * (STEPS + 1));

  const StemAxis &down = image.down, &across = image.across;
  int first_tile = blockIdx.x;
  const int group = filters.groups.split(first_tile);
  copy_filters<FILTERS, RUN>(staged_filters, filters.data() + group * CHUNKS, CHUNKS);

  // Its first output pixel.
  const auto tile_of = [&](int task) -> PatchOrigin {
    filters.groups.split(task);
    const int left = across.tiles.split(task) * int(across.tile()), top = down.tiles.split(task) * int(down.tile());
    return {task, top, left};
  };
  const auto patch_of = [&](PatchOrigin tile) -> PatchOrigin {
    return {tile.image, tile.top * int(down.stride()) - int(down.padding()), tile.left * int(across.stride()) - int(across.padding())};
  };
  // Of a strip, within the tile.
  const auto row_of = [&](int strip) -> int { return strip >> u32(patch.log_strips_across()); };
  const auto column_of = [&](int strip) -> int { return strip * 16 & (int(across.tile()) - 1); };
  const int own_strips = threadIdx.x / 32 * STRIPS_IN_WARP;
  const auto corner_of = [&](PatchOrigin tile, int strip) -> Corner<i32> {
    const int y = tile.top + row_of(own_strips + strip), x = tile.left + column_of(own_strips + strip);
    const int height = down.positions(), width = across.positions();
    const int pixels = y < height ? width - x : 0, count = filters.count(), first = group * FILTERS;
    if constexpr (PIXELS_ARE_ROWS) return {(tile.image * height + y) * width + x, first, pixels, count - first};
    else return {tile.image * count + first, y * width + x, count - first, pixels};
  };
  const auto results_at = [&](Corner<i32> corner) { return Results(epilogue, corner, int(PIXELS_ARE_ROWS ? filters.count() : across.positions())); };
  PatchOrigin tile = tile_of(blockIdx.x);
  results_at(corner_of(tile, 0)).prefetch();

  const u32 row_bytes = u32(patch.width.size()) * PIXEL_BYTES;
  fill_table<STEPS, T>(table, filters, row_bytes);
  const auto bytes_to = [&](u32 row, u32 column) { return row * u32(down.stride()) * row_bytes + column * u32(across.stride()) * PIXEL_BYTES; };
  // Windows that start 6 words apart meet in the banks, and every second of them does not.
  const int quad = threadIdx.x % 32 / 4;
  const LanePixels own = STORES_RUNS && sizeof(T) == 4 && bytes_to(0, 1) % 16 == 8 ? LanePixels{2 * quad, 1} : LanePixels{quad, 8};
  const u32 start = bytes_to(row_of(own_strips), column_of(own_strips) + own.first);
  const u32 window = shared_address(staged_patch) + start + (start % 4 ? u32(patch.second_copy()) : 0);

  wait_for_predecessors();
  u32 padding = 0;
  if constexpr (sizeof(T) == 1)
    if (quantiser.padding.address()) padding = *quantiser.padding() * 0x01010101u;
  PatchPixels<CHANNELS, In> pixels;
  pixels.load(patch, image, patch_of(tile), threadIdx.x);
#pragma unroll 1
  for (int task = blockIdx.x; task < tasks;) {
    __syncthreads();
#pragma unroll 1
    for (int first = 0;;) {
      pixels.store(staged_patch, patch, quantiser, padding, first + threadIdx.x);
      if ((first += pixels.ROUND) >= int(patch.pixels())) break;
      pixels.load(patch, image, patch_of(tile), first + threadIdx.x);
    }
    cp_async_wait<0>();
    __syncthreads();
    const PatchOrigin next = tile_of(task += gridDim.x);
    if (STORES_RUNS && task < tasks) pixels.load(patch, image, patch_of(next), threadIdx.x);

    Vector<Wrapping<T>, 4> sums[STRIPS_IN_WARP][FILTERS / 8] = {};
    multiply_windows<T, W, FILTERS, STEPS, PIXELS_ARE_ROWS>(sums, window, bytes_to(0, own.apart), bytes_to(row_of(1), column_of(1)), table,
                                                            staged_filters);
    if constexpr (STORES_RUNS) {
      const Corner<i32> corners[] = {corner_of(tile, 0), corner_of(tile, 1)};
      if (min(corners[0].rows, corners[1].rows) >= 16 && corners[0].columns >= FILTERS) store_runs<RUN, true>(epilogue, corners, own, sums);
      else store_runs<RUN, false>(epilogue, corners, own, sums);
    } else {
#pragma unroll
      for (int strip = 0; strip < STRIPS_IN_WARP; ++strip) {
        Results results = results_at(corner_of(tile, strip));
        results.fetch_first();
        results.store(sums[strip], stem_memory + threadIdx.x / 32 * Results::STAGING_BYTES);
      }
      break;
    }
    tile = next;
  }
}

template <class In, class T, int CHANNELS, int FILTERS, int STEPS, StemStore STORE, class Epilogue>
__global__ void __launch_bounds__(STEM_THREADS, STORE == StemStore::RUNS ? 3 : 4)
    conv_stem(const __grid_constant__ StemImage<In> image, const __grid_constant__ Patch patch,
              const __grid_constant__ StemFilters filters, Size tasks, const __grid_constant__ Epilogue epilogue) {
  convolve_tiles<T, T, CHANNELS, FILTERS, STEPS, STORE>(image, patch, filters, tasks(), epilogue, NoQuantiser{});
}

// A requantising epilogue holds more operands, which take the registers of a fourth block.
template <class In, class T, int CHANNELS, int FILTERS, int STEPS, StemStore STORE, class Epilogue, class W, class Op>
__global__ void __launch_bounds__(STEM_THREADS, 3)
    conv_stem_bytes(const __grid_constant__ StemImage<In> image, const __grid_constant__ Patch patch,
                    const __grid_constant__ StemFilters filters, Size tasks, const __grid_constant__ Epilogue epilogue,
                    const __grid_constant__ Quantiser<T, Op> quantiser) {
  convolve_tiles<T, W, CHANNELS, FILTERS, STEPS, STORE>(image, patch, filters, tasks(), epilogue, quantiser);
}

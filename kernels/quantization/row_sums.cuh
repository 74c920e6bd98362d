// How a warp multiplies one row by a stage of tiles.
#pragma once
#include "quantization/float_codes.cuh"

// A lane's shares of the sums of columns g and g + 8. Each kind `add`s a stage of tiles, and says where in shared memory it
// wants a vector of the row (`place`), and from where on a lane reads it.
template <class T, class Format, int STAGE_K>
struct SimtRowSums {
  using Part = typename Format::Part;

  float sums[2] = {};

  static DEVICE u32 place(u32 k) { return k; }
  static DEVICE u32 first_k() { return threadIdx.x % 4 * 2; }

  DEVICE void add(const u8* tiles, const i8* codebook, const T* x) {
#pragma unroll
    for (int n = 0; n < STAGE_K / PART_K; ++n, x += PART_K) {
      const Part part = part_at<Format>(tiles, n, codebook);
#pragma unroll
      for (int first = 0; first < PAIRS_IN_PART; first += Part::RUN) {
        float unscaled[2] = {};
#pragma unroll
        for (int j = first; j < first + Part::RUN; ++j) {
          const auto both = load_aligned<2, SHARED>(x + 8 * j);
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const float2 weights = part.unscaled(h, j);
            unscaled[h] = fmaf(weights.y, widen(both.at[1]), fmaf(weights.x, widen(both.at[0]), unscaled[h]));
          }
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) sums[h] = fmaf(unscaled[h], part.scale(h, first), sums[h]);
      }
    }
  }

  DEVICE float share(int h) const { return sums[h]; }
};

// The row would fill only one of the B operand's columns. Column n holds it for step n of a part instead, so one
// load serves four mmas, and each has sums of its own of which only that column counts.
template <class T, class Format, int STAGE_K>
struct MmaRowSums {
  Vector<float, 4> steps[4] = {};

  static DEVICE u32 place(u32 k) { return k; }
  static DEVICE u32 first_k() { return threadIdx.x / 4 % 4 * 16 + threadIdx.x % 4 * 2; }

  DEVICE void add(const u8* tiles, const i8* codebook, const T* x) {
#pragma unroll
    for (int n = 0; n < STAGE_K / PART_K; ++n) {
      const auto part = part_at<Format>(tiles, n, codebook);
      const u32* words = reinterpret_cast<const u32*>(x + n * PART_K);
      const u32 b0 = words[0], b1 = words[4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        u32 a[4];
        fragment_of<T>(a, part, step);
        mma_sync<T>(steps[step], a, b0, b1);
      }
    }
  }

  DEVICE float share(int h) const {
    const u32 t = threadIdx.x % 4;
    return t == 0 ? steps[0].at[2 * h] + steps[1].at[2 * h + 1] : t == 1 ? steps[2].at[2 * h] + steps[3].at[2 * h + 1] : 0;
  }
};

// Whole codes are multiplied as they are, and their sums scaled, which saves a third of the arithmetic. Column n of the
// B operand holds the row for the stage's n-th 32 of K. So the sums that count for part n are in the lanes with t = n,
// and a lane needs the scales of that part alone.
template <class T, class Format, int STAGE_K>
struct CodeRowSums {
  static constexpr int PARTS = STAGE_K / PART_K;
  static_assert((PARTS == 2 || PARTS == 4) && Format::Part::RUN >= 4);

  float sums[2] = {};

  // Swizzled, since ldmatrix reads vectors that are 64 bytes apart.
  static DEVICE u32 place(u32 k) { return k ^ k / PART_K % PARTS * 8; }
  static DEVICE u32 first_k() { return place(threadIdx.x % (2 * PARTS) * 32 + threadIdx.x % 32 / 8 * 8); }

  DEVICE void add(const u8* tiles, const i8* codebook, const T* x) {
    u32 b[4];
    ldmatrix<false>(b, shared_address(x));
    const auto own = part_at<Format>(tiles, threadIdx.x % PARTS, codebook);
    const float scales[2][2] = {{own.scale(0, 0), own.scale(1, 0)}, {own.scale(0, 4), own.scale(1, 4)}};
#pragma unroll
    for (int n = 0; n < PARTS; ++n) {
      const auto part = part_at<Format>(tiles, n, codebook);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vector<float, 4> unscaled = {};
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const auto codes = [&](int h, int j) { return part.template centred<T>(h, 4 * half + 2 * step + j); };
          mma_sync<T>(unscaled, {codes(0, 0), codes(1, 0), codes(0, 1), codes(1, 1)}, b[2 * step], b[2 * step + 1]);
        }
#pragma unroll
        for (int h = 0; h < 2; ++h)
          if (threadIdx.x % 4 == n) sums[h] = fmaf(unscaled.at[2 * h + half], scales[half][h], sums[h]);
      }
    }
  }

  DEVICE float share(int h) const { return sums[h]; }
};

template <class T, class Format, int STAGE_K, bool SCALES_SUMS>
using RowSums = Choose<SCALES_SUMS, CodeRowSums<T, Format, STAGE_K>,
                       Choose<is_same<T, __half> || (is_half<T> && __CUDA_ARCH__ >= 800), MmaRowSums<T, Format, STAGE_K>,
                              SimtRowSums<T, Format, STAGE_K>>>;

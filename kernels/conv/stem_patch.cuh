// The patch of the image that a block of conv/stem.cu multiplies, on its way to shared memory.
#pragma once
#include "arch/mma.cuh"
#include "base/views.cuh"

constexpr int STEM_THREADS = 128;

struct StemAxis {
  Size size, pitch;  // of the image, where no pitch is negative
  Size positions, stride, padding;
  Divisor tiles;
  Size tile;  // positions in each
};

template <class In>
struct StemImage {
  Pointer<const In> data;
  Size image_pitch, channel_pitch;
  StemAxis down, across;
};

struct Patch {
  Divisor width;  // in pixels, and whole words
  Size pixels;
  // If windows can start in the middle of a word: the bytes to a second copy, where those are aligned. Or else 0.
  Size second_copy;
  Size log_strips_across;
};

// In C++, the address's arithmetic would move into a branch, and be done again for each channel.
template <class In>
DEVICE u32 bits_or_zero(u64 address, bool is_inside) {
  u32 bits = 0;
  if constexpr (sizeof(In) == 4)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }" : "+r"(bits) : "l"(address), "r"(u32(is_inside)) : "memory");
  else if constexpr (sizeof(In) == 1)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u8 %0, [%1]; }" : "+r"(bits) : "l"(address), "r"(u32(is_inside)) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }" : "+r"(bits) : "l"(address), "r"(u32(is_inside)) : "memory");
  return bits;
}

// Turns the image's elements into bytes, as the QuantizeLinear before the convolution would.
template <class T, class Op>
struct Quantiser {
  Pointer<const u8> padding;  // the zero point, or null for 0
  Op op;

  template <int CHANNELS, class In>
  DEVICE auto pixel(const u32 (&loaded)[CHANNELS]) const {
    Vector<u32, (CHANNELS + 3) / 4> words = {};
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      In element;
      memcpy(&element, &loaded[c], sizeof(In));
      const T level = convert<T>(op(widen(element)));
      words.at[c / 4] |= u32(reinterpret_cast<const u8&>(level)) << c % 4 * 8;
    }
    return words;
  }
};

struct NoQuantiser {};

// A patch's first pixel, which may lie in the padding.
struct PatchOrigin {
  int image, top, left;
};

// One round of loads, which is all that a usual patch needs. Neighbouring threads take neighbouring pixels.
template <int CHANNELS, class In>
struct PatchPixels {
  static constexpr int IN_FLIGHT = CHANNELS < 3 ? 7 : 21 / CHANNELS, ROUND = IN_FLIGHT * STEM_THREADS;

  u32 loaded[IN_FLIGHT][CHANNELS];
  u32 inside;  // a bit for each pixel

  DEVICE void load(const Patch& patch, const StemImage<In>& image, PatchOrigin origin, int first) {
    asm volatile("" : "+r"(first));  // or the pixels' coordinates stay in registers from tile to tile
    inside = 0;
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      int row = first + n * STEM_THREADS;
      const bool exists = row < int(patch.pixels());
      const u32 x = origin.left + patch.width.split(row), y = origin.top + row;
      const bool is_inside = exists & (x < u32(image.across.size())) & (y < u32(image.down.size()));
      const u32 offset = origin.image * u32(image.image_pitch()) + y * u32(image.down.pitch()) + x * u32(image.across.pitch());
      inside |= u32(is_inside) << n;
      const u64 address = reinterpret_cast<u64>(image.data() + i32(offset));
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) loaded[n][c] = bits_or_zero<In>(address + c * image.channel_pitch() * sizeof(In), is_inside);
    }
  }

  // `padding` is a word of the zero point, for bytes.
  template <class T, class Quantiser>
  DEVICE void store(T* target, const Patch& patch, const Quantiser& quantiser, u32 padding, int first) const {
    const auto exists = [&](int n) { return first + n * STEM_THREADS < int(patch.pixels()); };
    if constexpr (sizeof(T) == 1) {
      constexpr int WORDS = (CHANNELS + 3) / 4;
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n) {
        auto words = quantiser.template pixel<CHANNELS, In>(loaded[n]);
#pragma unroll
        for (u32& word : words.at) asm volatile("" : "+r"(word));  // outside the branch, the pixels overlap
        if (!(inside >> n & 1)) words = splat<WORDS>(padding);
        if (exists(n)) store_aligned<SHARED>(reinterpret_cast<u32*>(target) + (first + n * STEM_THREADS) * WORDS, words);
      }
    } else {
      T elements[IN_FLIGHT][CHANNELS];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT * CHANNELS; ++n) {
        const u32 bits = loaded[n / CHANNELS][n % CHANNELS];
        if constexpr (is_same<T, float>) elements[n / CHANNELS][n % CHANNELS] = __uint_as_float(round_to_tf32(bits));
        else elements[n / CHANNELS][n % CHANNELS] = convert<T>(Bits<In, 1>{Word<sizeof(In)>(bits)}.unpacked().at[0]);
      }
      const auto copy_to = [&](T* place) {
#pragma unroll
        for (int n = 0; n < IN_FLIGHT * CHANNELS; ++n)
          if (exists(n / CHANNELS)) place[n / CHANNELS * STEM_THREADS * CHANNELS + n % CHANNELS] = elements[n / CHANNELS][n % CHANNELS];
      };
      copy_to(target + first * CHANNELS);
      if (sizeof(T) == 2 && CHANNELS % 2 && patch.second_copy()) copy_to(target + first * CHANNELS + u32(patch.second_copy()) / 2);
    }
  }
};

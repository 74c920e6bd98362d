// Formats whose codes are small floats. Their tiles are laid out as those of integer codes without zero points.
//
// Moved to the bottom of the exponent of a half type, a code's magnitude is the same number times a power of two,
// subnormals included. So decoding takes only shifts and masks.
#pragma once
#include "quantization/weight_tiles.cuh"

// MXFP4 and NVFP4. Scale is a half type, and the scales are multiplied by the inverse of that power of two.
template <int BLOCK, class Scale>
struct E2M1Codes : BlockCodes<4, BLOCK, Scale, IMPLIED_ZERO> {
  using Integers = typename BlockCodes<4, BLOCK, Scale, IMPLIED_ZERO>::Part;

  struct Part : Integers {
    using Integers::Integers;

    DEVICE float scale(int h, int j) const { return Integers::scale(h, j) * (Pairs<Scale>::IS_BFLOAT ? 0x1p-112f : 1); }
    DEVICE float2 unscaled(int h, int j) const { return widen_float16_pair(shrunk<__half>(h, j)); }

    template <class T>
    DEVICE u32 pair(int h, int j) const {
      return Pairs<T>::multiply(shrunk<T>(h, j), Pairs<T>::twice(this->scales.at[j / Integers::RUN], h));
    }

   private:
    template <class T>
    DEVICE u32 shrunk(int h, int j) const {
      const u32 word = this->codes.at[2 * h + j / 4];
      if constexpr (Pairs<T>::IS_BFLOAT) {
        const u32 highest = word << (12 - j % 4 * 4);
        return masked_into(highest, 0x80008000, highest >> 6 & 0x01c001c0);
      } else {  // the result fits its high byte, so two pairs are made at once
        const u32 highest = j % 2 ? word : word << 4;
        return __byte_perm(masked_into(highest, 0x80808080, highest >> 3 & 0x0e0e0e0e), 0, j % 4 < 2 ? 0x2404 : 0x3414);
      }
    }
  };
};

// float8, whose scales keep all their digits.
template <int BLOCK>
struct E4M3Codes : BlockCodes<8, BLOCK, float, IMPLIED_ZERO> {
  using Integers = typename BlockCodes<8, BLOCK, float, IMPLIED_ZERO>::Part;

  struct Part : Integers {
    using Integers::Integers;
    template <class T> static constexpr bool HAS_PAIRS = false;

    DEVICE float scale(int h, int j) const { return Integers::scale(h, j) * 0x1p8f; }

    DEVICE float2 unscaled(int h, int j) const {
      const u32 highest = this->codes.at[4 * h + j / 2] << (j % 2 ? 0 : 8);
      return widen_float16_pair(masked_into(highest, 0x80008000, highest >> 1 & 0x3f803f80));
    }
  };
};

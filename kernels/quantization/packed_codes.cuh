// Weights that are quantised in blocks: weight = (code - zero point) * scale, with one of each for a block.
// Codes narrower than a byte are packed from the low bits up, and so are the zero points of one row.
#pragma once
#include "base/vectors.cuh"

enum ZeroPoint { IMPLIED_ZERO, CODED_ZERO, FLOAT_ZERO };

template <int BITS>
DEVICE u32 code_in(u32 byte, u32 position) {
  return byte >> position % (8 / BITS) * BITS & (1 << BITS) - 1;
}

// Quantised weights in the order in which a warp multiplies them. registry/quantization/weight_tiles.py lays them out.
//
// A strip is 16 columns, and its tiles follow each other along K. A tile is TILE_BYTES that hold all that is needed for
// TILE_K of K, so weights travel as one stream of 16-byte chunks whatever their format. A warp decodes a `Part` of a
// tile, 64 of K, at a time. As in the A operand of an mma, with g = lane / 4 and t = lane % 4, a lane's pair (h, j) is
// the weights of column g + 8 h at 8 j + 2 t and the next along K. A Part has:
//   unscaled(h, j), scale(h, j)   whose product is the pair, in float. RUN pairs in a row share their scale.
//   pair<T>(h, j)                 if HAS_PAIRS<T>: the same, rounded to T and in a word
#pragma once
#include "arch/mma.cuh"
#include "quantization/gguf_formats.cuh"
#include "quantization/half_pairs.cuh"
#include "quantization/packed_codes.cuh"

constexpr int STRIP = 16, PART_K = 64, PAIRS_IN_PART = 8;

struct TiledWeights {
  Pointer<const u8> tiles;
  Size strip_bytes;
  Pointer<const i8> codebook;
  Size is_constant;  // then it may be read while the launches before still run
};

// A pair of codes, each plus `bias`. They become numbers without a conversion: they stay where they are in the
// mantissa, under the exponent that makes their lowest bit worth one.
struct Biased {
  u32 pair;
  int bias;
};

template <class T, int BITS>
DEVICE Biased biased_field(u32 word, int index, int sign = 1) {
  using P = Pairs<T>;
  const int bit = index % (16 / BITS) * BITS, shift = bit % (P::IS_BFLOAT ? 4 : 8), bias = 1 << (P::MANTISSA - shift);
  word >>= bit - shift;
  // The eighth bit does not fit the mantissa. It lands in the exponent of a second number instead.
  if constexpr (BITS > P::MANTISSA)
    return {P::add(masked_into(word, 0x7f007f, P::whole(sign * 128)), masked_into(word, 0x800080, P::whole(sign * -256))), -128};
  else return {masked_into(word, ((1 << BITS) - 1 << shift) * 0x10001, P::whole(sign * bias)), bias};
}

template <int N>
DEVICE void load_words(Vector<u32, N>& words, const u8* all, u32 index) {
  words = load_aligned<N, SHARED>(reinterpret_cast<const u32*>(all) + index * N);
}

// weight = (code - zero point) * scale, with one of each for BLOCK of K. A tile holds:
//   codes   for each part and lane, its words of column g and then of g + 8. The halves of a word hold the halves of
//           FIELDS pairs, so one mask takes out a pair. With 8 bits, the two columns are 512 bytes apart.
//   scales  for each g and block, those of the two columns
//   zeros   floats as the scales are. Codes, for each g, as the pairs (0, block) are, with the columns as halves.
template <int BITS, int BLOCK, class Scale, ZeroPoint ZERO>
struct BlockCodes {
  static constexpr int TILE_K = BLOCK > PART_K ? BLOCK : PART_K, BLOCKS = TILE_K / BLOCK;
  static constexpr int FIELDS = 16 / BITS, ZERO_WORDS = (BLOCKS + FIELDS - 1) / FIELDS, MIDDLE = 1 << (BITS - 1);
  static constexpr int PART_BYTES = STRIP * PART_K * BITS / 8, SCALE_BYTES = STRIP * BLOCKS * sizeof(Scale);
  static constexpr int SCALES = TILE_K / PART_K * PART_BYTES, ZEROS = SCALES + SCALE_BYTES;
  static constexpr int TILE_BYTES = ZEROS + (ZERO == FLOAT_ZERO ? SCALE_BYTES : ZERO == CODED_ZERO ? 32 * ZERO_WORDS : 0);

  struct Part {
    static constexpr int RUN = PAIRS_IN_PART / BLOCKS;
    template <class T> static constexpr bool HAS_PAIRS = is_same<T, Scale>;

    using Factors = Vector<u32, BLOCKS * sizeof(Scale) / 2>;

    Vector<u32, BITS> codes;
    Factors scales;
    Choose<ZERO == FLOAT_ZERO, Factors, Vector<u32, ZERO_WORDS>> zeros;

    DEVICE Part() {}

    DEVICE Part(const u8* tile, u32 part, const i8*) {
      constexpr int TOGETHER = BITS < 4 ? BITS : 4;
      const u32 lane = threadIdx.x % 32;
      Vector<u32, TOGETHER> pieces[BITS / TOGETHER];
#pragma unroll
      for (int n = 0; n < BITS / TOGETHER; ++n) load_words(pieces[n], tile + part * PART_BYTES + n * 512, lane);
      memcpy(&codes, pieces, sizeof(codes));
      load_words(scales, tile + SCALES, lane / 4);
      if constexpr (ZERO != IMPLIED_ZERO) load_words(zeros, tile + ZEROS, lane / 4);
    }

    DEVICE float scale(int h, int j) const { return factor(scales, h, j); }

    DEVICE float2 unscaled(int h, int j) const {
      const float2 both = widen_float16_pair(centred<__half>(h, j));
      if constexpr (ZERO == FLOAT_ZERO) return {both.x + beyond_zero(h, j), both.y + beyond_zero(h, j)};
      else return both;
    }

    template <class T>
    DEVICE u32 pair(int h, int j) const {
      using P = Pairs<T>;
      const u32 factors = P::twice(scales.at[j / RUN], h);
      if constexpr (ZERO == FLOAT_ZERO) {
        const u32 offsets = P::rounded(beyond_zero(0, j) * scale(0, j), beyond_zero(1, j) * scale(1, j));
        return P::fma(centred<T>(h, j), factors, P::twice(offsets, h));
      } else {
        return P::multiply(centred<T>(h, j), factors);
      }
    }

    // Exactly the codes less their coded zero point, or else less the MIDDLE.
    template <class T>
    DEVICE u32 centred(int h, int j) const {
      using P = Pairs<T>;
      const Biased code = biased_field<T, BITS>(codes.at[h * BITS / 2 + j / FIELDS], j);
      if constexpr (ZERO == CODED_ZERO) {
        const Biased zero = biased_field<T, BITS>(zeros.at[j / RUN / FIELDS], j / RUN, -1);
        return P::add(code.pair, P::twice(zero.bias == code.bias ? zero.pair : P::add(zero.pair, P::whole(zero.bias - code.bias)), h));
      } else {
        return code.bias == -MIDDLE ? code.pair : P::add(code.pair, P::whole(-code.bias - MIDDLE));
      }
    }

   private:
    static DEVICE float factor(const Factors& words, int h, int j) {
      Vector<Scale, 2 * BLOCKS> factors;
      memcpy(&factors, &words, sizeof(factors));
      return widen(factors.at[j / RUN * 2 + h]);
    }

    DEVICE float beyond_zero(int h, int j) const { return MIDDLE - factor(zeros, h, j); }
  };
};

// weight = codebook[code] * scale, as bitsandbytes' NF4 and FP4 are. The tiles are those of 4-bit BlockCodes. Each lane
// holds one of the codebook's 16 floats, so a shuffle looks a code up, and ignores the codes above it.
template <int BLOCK, class Scale>
struct CodebookCodes {
  using Layout = BlockCodes<4, BLOCK, Scale, IMPLIED_ZERO>;
  static constexpr int TILE_K = Layout::TILE_K, TILE_BYTES = Layout::TILE_BYTES, BLOCKS = Layout::BLOCKS;

  struct Part {
    static constexpr int RUN = PAIRS_IN_PART / BLOCKS;
    template <class T> static constexpr bool HAS_PAIRS = false;

    Vector<u32, 4> codes;
    Vector<u32, BLOCKS * sizeof(Scale) / 2> scales;
    float entry;

    DEVICE Part() {}

    DEVICE Part(const u8* tile, u32 part, const i8* codebook) {
      const u32 lane = threadIdx.x % 32;
      // The compiler would load each word just before its shuffles, with bank conflicts.
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes.at[0]), "=r"(codes.at[1]), "=r"(codes.at[2]), "=r"(codes.at[3])
                   : "r"(shared_address(tile + part * Layout::PART_BYTES + 16 * lane)) : "memory");
      load_words(scales, tile + Layout::SCALES, lane / 4);
      entry = __ldg(reinterpret_cast<const float*>(codebook) + lane % 16);
    }

    DEVICE float scale(int h, int j) const {
      Vector<Scale, 2 * BLOCKS> factors;
      memcpy(&factors, &scales, sizeof(factors));
      return widen(factors.at[j / RUN * 2 + h]);
    }

    DEVICE float2 unscaled(int h, int j) const {
      const u32 both = codes.at[2 * h + j / 4] >> j % 4 * 4;
      return {__shfl_sync(~0u, entry, both, 16), __shfl_sync(~0u, entry, both >> 16, 16)};
    }
  };
};

// GGUF's Q4_K: weight = code * scale + offset for each 32 of K, where both are six bits times a float16 unit. A tile holds:
//   codes      as BlockCodes has them
//   multiples  for each part, g and block, a byte for each of the two columns' scales and then for their offsets
//   units      for each g, those of the two columns' scales and then of their offsets
template <int ELEMENTS>
struct TwoLevelCodes {
  static constexpr int TILE_K = ELEMENTS, PART_BYTES = STRIP * PART_K / 2;
  static constexpr int MULTIPLES = TILE_K / PART_K * PART_BYTES, UNITS = MULTIPLES + TILE_K, TILE_BYTES = UNITS + 4 * STRIP;

  struct Part {
    static constexpr int RUN = PAIRS_IN_PART / 2, SCALE = 0, OFFSET = 1;
    template <class T> static constexpr bool HAS_PAIRS = true;

    Vector<u32, 4> codes;
    Vector<u32, 2> multiples, units;

    DEVICE Part() {}

    DEVICE Part(const u8* tile, u32 part, const i8*) {
      const u32 lane = threadIdx.x % 32;
      load_words(codes, tile + part * PART_BYTES, lane);
      load_words(multiples, tile + MULTIPLES + part * PART_K, lane / 4);
      load_words(units, tile + UNITS, lane / 4);
    }

    DEVICE float scale(int, int) const { return 1; }

    DEVICE float2 unscaled(int h, int j) const {
      const float2 both = widen_float16_pair(code<__half>(h, j, 0));
      const float factor = exact(SCALE, h, j), offset = exact(OFFSET, h, j);
      return {fmaf(both.x, factor, offset), fmaf(both.y, factor, offset)};
    }

    template <class T>
    DEVICE u32 pair(int h, int j) const {
      using P = Pairs<T>;
      if constexpr (P::IS_BFLOAT) {  // with so few digits, the rounded offset must be that of the middle code
        const auto middle = [&](int h) { return fmaf(exact(SCALE, h, j), 8, exact(OFFSET, h, j)); };
        return P::fma(code<T>(h, j, 8), P::twice(P::rounded(exact(SCALE, 0, j), exact(SCALE, 1, j)), h), P::twice(P::rounded(middle(0), middle(1)), h));
      } else {
        const auto rounded = [&](int which) { return P::twice(P::multiply(multiple(which, j), units.at[which]), h); };
        return P::fma(code<T>(h, j, 0), rounded(SCALE), rounded(OFFSET));
      }
    }

   private:
    template <class T>
    DEVICE u32 code(int h, int j, int less) const {
      const Biased biased = biased_field<T, 4>(codes.at[2 * h + j / 4], j);
      return Pairs<T>::add(biased.pair, Pairs<T>::whole(-biased.bias - less));
    }

    // Of both columns, in float16.
    DEVICE u32 multiple(int which, int j) const {
      using P = Pairs<__half>;
      return P::add(__byte_perm(multiples.at[j / RUN], P::whole(1024), which ? 0x5352 : 0x5150), P::whole(-1024));
    }

    DEVICE float exact(int which, int h, int j) const {
      const float2 times = widen_float16_pair(multiple(which, j)), unit = widen_float16_pair(units.at[which]);
      return h ? times.y * unit.y : times.x * unit.x;
    }
  };
};

// A tile holds the blocks of each column in turn, as the file has them.
template <class Format, int ELEMENTS, int BYTES>
struct GgufBlocks {
  static constexpr int TILE_K = ELEMENTS > PART_K ? ELEMENTS : PART_K, COLUMN_BYTES = TILE_K / ELEMENTS * BYTES;
  static constexpr int TILE_BYTES = STRIP * COLUMN_BYTES;

  struct Part {
    static constexpr int RUN = PAIRS_IN_PART;
    template <class T> static constexpr bool HAS_PAIRS = Format::IS_LINEAR;

    Block column;
    u32 start;  // in a block

    DEVICE Part() {}

    DEVICE Part(const u8* tile, u32 part, const i8* codebook)
        : column{tile + threadIdx.x % 32 / 4 * COLUMN_BYTES, codebook}, start(part * PART_K) {}

    DEVICE float scale(int, int) const { return 1; }

    DEVICE float2 unscaled(int h, int j) const {
      const Block b = block(h, j);
      if constexpr (Format::IS_LINEAR) {
        const float2 both = widen_float16_pair(codes<__half>(h, j, Format::HAS_OFFSET ? 0 : Format::MIDDLE));
        const float factor = Format::scale(b, shared_by_lanes(j)), offset = Format::offset(b, shared_by_lanes(j));
        return Format::HAS_OFFSET ? float2{factor * both.x + offset, factor * both.y + offset} : float2{factor * both.x, factor * both.y};
      } else {
        return {Format::value(b, element(j, 0)), Format::value(b, element(j, 1))};
      }
    }

    template <class T>
    DEVICE u32 pair(int h, int j) const {
      using P = Pairs<T>;
      const auto factor = [&](int h) { return Format::scale(block(h, j), shared_by_lanes(j)); };
      const auto middle = [&](int h) { return factor(h) * Format::MIDDLE + Format::offset(block(h, j), shared_by_lanes(j)); };
      const u32 centred = codes<T>(h, j, Format::MIDDLE), factors = P::twice(P::rounded(factor(0), factor(1)), h);
      return Format::HAS_OFFSET ? P::fma(centred, factors, P::twice(P::rounded(middle(0), middle(1)), h)) : P::multiply(centred, factors);
    }

   private:
    DEVICE Block block(int h, int j) const { return {column.bytes + 8 * h * COLUMN_BYTES + 8 * j / ELEMENTS * BYTES, column.codebook}; }
    DEVICE Element element(int j, int second) const { return {start + threadIdx.x % 4 * 2, u32(8 * j % ELEMENTS + second)}; }
    DEVICE Element shared_by_lanes(int j) const { return {start, u32(8 * j % ELEMENTS)}; }

    template <class T>
    DEVICE u32 codes(int h, int j, int less) const {
      using P = Pairs<T>;
      constexpr int BIAS = 1 << P::MANTISSA;
      return P::add(Format::code(BlockInPairs{block(h, j).bytes}, element(j, 0)) | P::whole(BIAS), P::whole(-BIAS - less));
    }
  };
};

// Part `number` of those from the start of a tile on.
template <class Format>
DEVICE typename Format::Part part_at(const u8* tiles, u32 number, const i8* codebook) {
  constexpr u32 PARTS = Format::TILE_K / PART_K;
  return {tiles + number / PARTS * Format::TILE_BYTES, number % PARTS, codebook};
}

template <class Part>
DEVICE float2 weights_of(const Part& part, int h, int j) {
  const float2 both = part.unscaled(h, j);
  return {both.x * part.scale(h, j), both.y * part.scale(h, j)};
}

// The A operand of an mma for 16 of K, from 16 * step on.
template <class T, class Part>
DEVICE void fragment_of(u32 (&a)[4], const Part& part, int step) {
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    if constexpr (Part::template HAS_PAIRS<T>) {
      a[n] = part.template pair<T>(n % 2, 2 * step + n / 2);
    } else {
      const float2 both = weights_of(part, n % 2, 2 * step + n / 2);
      a[n] = Pairs<T>::rounded(both.x, both.y);
    }
  }
}

// On the CUDA cores, the four lanes of a column each hold a share of its sum.
DEVICE float sum_over_quad(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

struct ChunkCopy {
  Chunk source;
  u8* target;  // in shared memory
  bool exists = true;
};

// Starts this thread's copies. Before sm_80 they pass through registers, and are complete on return.
template <int COUNT, class CopyOf>
DEVICE void copy_chunks(CopyOf copy_of) {
  uint4 held[COUNT];
#pragma unroll
  for (int n = 0; n < COUNT; ++n) {
    const ChunkCopy copy = copy_of(n);
    if constexpr (!HAS_CP_ASYNC) held[n] = Chunk{copy.source.address, copy.exists && copy.source.is_inside}.load();
    else if (copy.exists) copy.source.cp_async(shared_address(copy.target));
  }
  if constexpr (!HAS_CP_ASYNC) {
#pragma unroll
    for (int n = 0; n < COUNT; ++n)
      if (copy_of(n).exists) *reinterpret_cast<uint4*>(copy_of(n).target) = held[n];
  }
}

// LANES threads copy BYTES. `source`, `target` and `left` count from this thread's first chunk, and what lies beyond
// `left` becomes zeros, which every format decodes to finite weights.
template <int BYTES, int LANES>
DEVICE void copy_tiles(u8* target, const u8* source, i32 left) {
  constexpr int APART = 16 * LANES;
  copy_chunks<(BYTES + APART - 1) / APART>([&](int n) {
    const bool exists = (n + 1) * APART <= BYTES || threadIdx.x % LANES * 16 < BYTES % APART;
    return ChunkCopy{{source + n * APART, n * APART < left}, target + n * APART, exists};
  });
}

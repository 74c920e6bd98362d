// The block formats of GGUF. A format's `value(block, e)` is element e of a block.
//
// Blocks have odd sizes, so they are read in bytes. Products of a scale and a code are exact in float wherever
// something is added to them, so fusing changes no result.
#pragma once
#include "base/vectors.cuh"

// An element's number, as that of its thread's first element and a constant, which have no bit in common. Dividing
// them apart, which is right for powers of two, shows the compiler which reads a thread's elements share.
struct Element {
  u32 first, within;

  DEVICE Element(u32 first, u32 within = 0) : first(first), within(within) {}
  DEVICE operator u32() const { return first + within; }
  DEVICE u32 operator/(int power_of_two) const { return first / power_of_two + within / power_of_two; }
  DEVICE u32 operator%(int power_of_two) const { return first % power_of_two + within % power_of_two; }
};

struct Block {
  const u8* bytes;
  const i8* codebook;

  DEVICE u32 operator[](u32 at) const { return bytes[at]; }
  DEVICE int signed_byte(u32 at) const { return i8(bytes[at]); }
  DEVICE u32 two_bytes(u32 at) const { return bytes[at] | bytes[at + 1] << 8; }
  DEVICE u32 four_bytes(u32 at) const { return two_bytes(at) | two_bytes(at + 2) << 16; }
  DEVICE float half(u32 at) const { return from_half(two_bytes(at)); }

  static DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  // Field e of an array whose fields fill the low bits of RUN bytes, then the next bits of those, and so on.
  template <int BITS, int RUN = 1>
  DEVICE int field(u32 at, Element e) const {
    constexpr int PER_BYTE = 8 / BITS;
    return bytes[at + e / (RUN * PER_BYTE) * RUN + e % RUN] >> e / RUN % PER_BYTE * BITS & (1 << BITS) - 1;
  }
};

#define FORMAT(name) \
  struct name { static constexpr bool IS_LINEAR = false; static DEVICE float value(Block b, Element e); }; \
  DEVICE float name::value(Block b, Element e)

// Gives the fields of element e, which is even, and of the next in the halves of a word. Its blocks lie at even addresses.
struct BlockInPairs {
  const u8* bytes;

  template <int BITS, int RUN = 1>
  DEVICE u32 field(u32 at, Element e) const {
    constexpr int PER_BYTE = 8 / BITS;
    const u8* first = bytes + (at + e / (RUN * PER_BYTE) * RUN + e % RUN);
    const u32 both = RUN == 1 ? *first | *first << (16 - BITS) : __byte_perm(*reinterpret_cast<const u16*>(first), 0, 0x4140);
    return both >> e / RUN % PER_BYTE * BITS & ((1 << BITS) - 1) * 0x10001;
  }
};

// Formats whose `code` is made of fields, and so can be read from a BlockInPairs too. MIDDLE is that of their range.
//   value = scale * (code - MIDDLE), or with HAS_OFFSET: scale * code + offset
#define LINEAR_FORMAT(name, middle, has_offset, code_is, scale_is, offset_is)         \
  struct name {                                                                       \
    static constexpr int MIDDLE = middle;                                             \
    static constexpr bool IS_LINEAR = true, HAS_OFFSET = has_offset;                  \
    template <class B> static DEVICE int code(B b, Element e) { return code_is; }     \
    static DEVICE float scale(Block b, Element e) { return scale_is; }                \
    static DEVICE float offset(Block b, Element e) { return offset_is; }              \
    static DEVICE float value(Block b, Element e) {                                   \
      return HAS_OFFSET ? scale(b, e) * code(b, e) + offset(b, e) : scale(b, e) * (code(b, e) - MIDDLE); \
    }                                                                                 \
  }
#define SYMMETRIC(name, middle, code, scale) LINEAR_FORMAT(name, middle, false, code, scale, 0)
#define ASYMMETRIC(name, middle, code, scale, offset) LINEAR_FORMAT(name, middle, true, code, scale, offset)
#define FIELD(bits, run, at) (b.template field<bits, run>(at, e))

// Each 32 elements have a scale and a minimum of six bits. The last four borrow the top bits of the first four.
DEVICE u32 six_bits(Block b, Element e, u32 which) {
  const u32 first = b[4 + 4 * which + e / 32 % 4];
  return e / 128 == 0 ? first & 63 : b.field<4, 4>(12, 4 * which + e / 32 % 4) + 16 * (first >> 6);
}

SYMMETRIC(Q2_0, 1, FIELD(2, 1, 2), b.half(0));
SYMMETRIC(Q4_0, 8, FIELD(4, 16, 2), b.half(0));
SYMMETRIC(Q5_0, 16, FIELD(4, 16, 6) | FIELD(1, 1, 2) << 4, b.half(0));
SYMMETRIC(TQ2_0, 1, FIELD(2, 32, 0), b.half(64));
SYMMETRIC(Q3_K, 4, FIELD(2, 32, 32) | FIELD(1, 32, 0) << 2, b.half(108) * (b.field<4, 8>(96, e / 16) + 16 * b.field<2, 4>(104, e / 16) - 32));
SYMMETRIC(Q6_K, 32, FIELD(4, 64, 0) | FIELD(2, 32, 128) << 4, b.half(208) * b.signed_byte(192 + e / 16));
ASYMMETRIC(Q4_1, 8, FIELD(4, 16, 4), b.half(0), b.half(2));
ASYMMETRIC(Q5_1, 16, FIELD(4, 16, 8) | FIELD(1, 1, 4) << 4, b.half(0), b.half(2));
ASYMMETRIC(Q2_K, 2, FIELD(2, 32, 16), b.half(80) * (b[e / 16] & 15), -(b.half(82) * (b[e / 16] >> 4)));
ASYMMETRIC(Q4_K, 8, FIELD(4, 32, 16), b.half(0) * six_bits(b, e, 0), -(b.half(2) * six_bits(b, e, 1)));
ASYMMETRIC(Q5_K, 16, FIELD(4, 32, 48) | FIELD(1, 32, 16) << 4, b.half(0) * six_bits(b, e, 0), -(b.half(2) * six_bits(b, e, 1)));

FORMAT(Q1_0) { return b.field<1>(2, e) ? b.half(0) : -b.half(0); }
FORMAT(Q8_0) { return b.half(0) * b.signed_byte(2 + e); }
FORMAT(Q8_1) { return b.half(0) * b.signed_byte(4 + e); }
FORMAT(Q8_K) { return __uint_as_float(b.four_bytes(0)) * b.signed_byte(4 + e); }

// A byte is a fraction with up to five ternary digits. The runs of bytes are 32, 16 and 4 long.
FORMAT(TQ1_0) {
  const u32 at = e < 160 ? e % 32 : e < 240 ? 32 + e % 16 : 48 + e % 4;
  const u32 digit = e < 160 ? e / 32 : e < 240 ? (e - 160) / 16 : (e - 240) / 4;
  const u32 power_of_3 = (digit & 1 ? 3 : 1) * (digit & 2 ? 9 : 1) * (digit & 4 ? 81 : 1);
  return b.half(52) * (int(b[at] * power_of_3 % 256 * 3 / 256) - 1);
}

// The codebook of these two holds twice the values of float4e2m1, so their scales are halved.
FORMAT(MXFP4) {
  return __uint_as_float(b[0] < 2 ? 1 << (21 + b[0]) : (b[0] - 1) << 23) * b.codebook[b.field<4, 16>(1, e)];
}

FORMAT(NVFP4) {
  const Element e4m3 = b[e / 16];
  const float scale = e4m3 == 127 ? 0 : Block::from_half((e4m3 & 127) << 7) * 128;
  return scale * b.codebook[b.field<4, 8>(4, e)];
}

FORMAT(IQ4_NL) { return b.half(0) * b.codebook[b.field<4, 16>(2, e)]; }

FORMAT(IQ4_XS) {
  const int scale = b.field<4>(4, e / 32) + 16 * b.field<2>(2, e / 32) - 32;
  return b.half(0) * scale * b.codebook[b.field<4, 16>(8, e)];
}

// In the other IQ formats, a code names a row of the codebook: WIDTH neighbouring magnitudes.
template <int WIDTH>
DEVICE float signed_entry(Block b, Element e, float scale, u32 row, u32 signs) {
  const float magnitude = scale * b.codebook[row * WIDTH + e % WIDTH];
  return signs >> e % 8 & 1 ? -magnitude : magnitude;
}

// Seven signs are stored, and the eighth makes their parity even.
DEVICE u32 with_parity(u32 signs) { return signs & 127 | __popc(signs & 127) << 7; }

// `word` holds the signs of 32 elements, and their scale on top.
template <int WIDTH>
DEVICE float entry_under_word(Block b, Element e, float unit, u32 row, u32 word) {
  return signed_entry<WIDTH>(b, e, b.half(0) * (0.5f + (word >> 28)) * unit, row, with_parity(word >> e / 8 % 4 * 7));
}

FORMAT(IQ2_XXS) { return entry_under_word<8>(b, e, 0.25f, b[2 + e / 32 * 8 + e / 8 % 4], b.four_bytes(6 + e / 32 * 8)); }
FORMAT(IQ3_XXS) { return entry_under_word<4>(b, e, 0.5f, b[2 + e / 4], b.four_bytes(66 + e / 32 * 4)); }

FORMAT(IQ2_XS) {
  const u32 code = b.two_bytes(2 + e / 8 * 2);
  return signed_entry<8>(b, e, b.half(0) * (0.5f + b.field<4>(66, e / 16)) * 0.25f, code & 511, with_parity(code >> 9));
}

FORMAT(IQ2_S) {
  const u32 row = b[2 + e / 8] + 256 * b.field<2>(66, e / 8);
  return signed_entry<8>(b, e, b.half(0) * (0.5f + b.field<4>(74, e / 16)) * 0.25f, row, b[34 + e / 8]);
}

FORMAT(IQ3_S) {
  const u32 row = b[2 + e / 4] + 256 * b.field<1>(66, e / 4);
  return signed_entry<4>(b, e, b.half(0) * (2 * b.field<4>(106, e / 32) + 1), row, b[74 + e / 8]);
}

// Of `high` and `multiplier`, three bits count.
DEVICE float shifted_entry(Block b, Element e, float scale, u32 multiplier, u32 low, u32 high, bool is_lowered) {
  const int entry = b.codebook[(low + 256 * (high & 7)) * 8 + e % 8];
  return scale * (2 * (multiplier & 7) + 1) * (entry + (is_lowered ? -0.125f : 0.125f));
}

FORMAT(IQ1_S) {
  const u32 word = b.two_bytes(34 + e / 32 * 2);
  return shifted_entry(b, e, b.half(0), word >> 12, b[2 + e / 8], word >> e / 8 % 4 * 3, word >> 15);
}

// The block's scale is spread over the top nibbles of the four words of multipliers.
FORMAT(IQ1_M) {
  const float scale = Block::from_half(b[49] >> 4 | b[51] >> 4 << 4 | b[53] >> 4 << 8 | b[55] >> 4 << 12);
  const u32 high = b.field<4>(32, e / 8);
  return shifted_entry(b, e, scale, b.two_bytes(48 + e / 64 * 2) >> e / 16 % 4 * 3, b[e / 8], high, high & 8);
}

#undef FIELD
#undef ASYMMETRIC
#undef SYMMETRIC
#undef LINEAR_FORMAT
#undef FORMAT

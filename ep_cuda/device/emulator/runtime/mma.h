// The tensor cores' arithmetic, and ldmatrix and mma.sync. A lane's place in a fragment is its quad (lane / 4) and
// its place in that quad.
#pragma once

#include "numerics.h"

namespace ep_emulator {

// Where op_mma.py puts the fragments, or wgmma's descriptors, among a thread's operands.
constexpr int kSlotA = 0, kSlotB = 4;
constexpr u32 kMaxK = 32;

// The rows of A, or the columns of B, by K first. A double holds every operand type exactly.
template <u32 Lines>
using Tile = f64[kMaxK][Lines];

static const f32* half_table() {
  static const f32* const table = [] {
    f32* values = new f32[1 << 16];
    for (u32 bits = 0; bits < 1 << 16; ++bits) values[bits] = from_f16(bits);
    return values;
  }();
  return table;
}

// Calls use(element, decode), with a value of the format's storage type and the function from that to a number.
template <class Use>
void with_decoder(Format format, Use use) {
  switch (format) {
    case kF16: return use(u16(), [table = half_table()](u16 bits) { return table[bits]; });
    case kBF16: return use(u16(), [](u16 bits) { return from_bf16(bits); });
    case kTF32: return use(u32(), [](u32 bits) { return BITS(f32, bits & ~0x1fffu); });
    case kE4M3: return use(u8(), [](u8 bits) { return from_e4m3(bits); });
    case kE5M2: return use(u8(), [](u8 bits) { return from_e5m2(bits); });
    case kS8: return use(s8(), [](s8 value) { return value; });
    default: return use(u8(), [](u8 value) { return value; });
  }
}

// A word holds neighbours along K. A lane's words go through its lines, 8 apart, and then along K.
template <u32 Lines>
void gather_fragments(Thread* const* lanes, int slot, Format format, u32 k, Tile<Lines>& tile) {
  with_decoder(format, [&](auto element, auto decode) {
    constexpr u32 per_word = 4 / sizeof element, per_lane = Lines / 8;
    for (u32 step = 0; step < k / (4 * per_word); ++step)
      for (u32 quad = 0; quad < 8; ++quad)
#pragma GCC unroll 32
        for (u32 n = 0; n < 4 * per_word * per_lane; ++n) {
          const u32 along = n / per_lane, half = n % per_lane;
          const u32* word = lanes[4 * quad + along / per_word]->operands + slot + step * per_lane + half;
          tile[4 * per_word * step + along][8 * half + quad] = decode(((const decltype(element)*)word)[along % per_word]);
        }
  });
}

// Sets each accumulator of a warp's 16 rows to add(accumulator, its element of A B). Most of an emulated network's
// time is spent here, so the loops are unrolled and work on half rows at once.
template <class T, u32 Lines, class Add>
void accumulate(Thread* const* lanes, const MmaForm& form, const Tile<16>& a, const Tile<Lines>& b, Add add) {
  typedef f64 Four __attribute__((vector_size(32), aligned(8)));
  constexpr bool is_wgmma = Lines > 8;
  for (u32 column = 0; column < (is_wgmma ? form.n : 8); column += 8)
    for (u32 quad = 0; quad < 8; quad += 2) {
      Four sums[8] = {};  // by quad, upper or lower row, and half of the columns
      for (u32 k = 0; k < form.k; ++k)
#pragma GCC unroll 8
        for (u32 n = 0; n < 8; ++n) sums[n] += a[k][quad + n / 4 + n / 2 % 2 * 8] * *(const Four*)&b[k][column + n % 2 * 4];
#pragma GCC unroll 8
      for (u32 lane = 0; lane < 8; ++lane) {
        Thread* thread = lanes[4 * quad + lane];
#pragma GCC unroll 4
        for (u32 n = 0; n < 4; ++n) {
          // Those of a wgmma are registers in the frame, and those of an mma.sync are the thread's results.
          T* accumulator = is_wgmma ? (T*)((u8*)thread + form.accumulators[column / 2 + n]) : (T*)thread->results + n;
          *accumulator = add(*accumulator, sums[lane / 4 * 4 + n / 2 * 2 + lane / 2 % 2][lane % 2 * 2 + n % 2]);
        }
      }
    }
}

// D += A B. The ISA leaves the order and rounding of the sum open. Here it is taken in double and rounded once.
// Hopper keeps only about 14 bits of a sum of float8 products, so there the others are cut off.
template <u32 Lines>
void multiply_add(Thread* const* lanes, const MmaForm form, const Tile<16>& a, const Tile<Lines>& b) {
  if (Lines > 8 && (form.a == kE4M3 || form.a == kE5M2))
    return accumulate<f32>(lanes, form, a, b, [](f32 old, f64 sum) { return BITS(f32, BITS(u32, f32(sum + old)) & ~0x3ffu); });
  if (form.d == kF32) return accumulate<f32>(lanes, form, a, b, [](f32 old, f64 sum) { return sum + old; });
  if (form.d == kF16)
    return accumulate<u16>(lanes, form, a, b, [](u16 old, f64 sum) { return narrow(sum + from_f16(old), kF16, kNearest); });
  accumulate<s32>(lanes, form, a, b, [&](s32 old, f64 sum) {
    const s64 exact = s64(sum) + old;
    return form.saturates ? clamp<s64>(exact, -0x80000000ll, 0x7fffffff) : exact;
  });
}

[[gnu::noinline, gnu::flatten]] static void mma_sync(Thread* const* lanes) {
  const MmaForm& form = *lanes[0]->form;
  Tile<16> a;
  Tile<8> b;
  gather_fragments(lanes, kSlotA, form.a, form.k, a);
  gather_fragments(lanes, kSlotB, form.b, form.k, b);
  multiply_add(lanes, form, a, b);
}

// Lane 8 m + r holds row r of matrix m. Each lane gets two neighbours of a row, or of a column.
static void ldmatrix(Thread* const* lanes, bool transposed) {
  for (u32 lane = 0; lane < 32; ++lane)
#pragma GCC unroll 4
    for (int matrix = 0; matrix < 4; ++matrix) {
      Thread* const* rows = lanes + 8 * matrix;
      const int quad = lane / 4, pair = lane % 4;
      const auto in_column = [&](int row) { return rows[row]->operands[quad / 2] >> quad % 2 * 16 & 0xffff; };
      lanes[lane]->results[matrix] =
          transposed ? in_column(2 * pair) | in_column(2 * pair + 1) << 16 : rows[quad]->operands[pair];
    }
}

// The reverse: lane 8 m + r gets row r of matrix m.
static void stmatrix(Thread* const* lanes, bool transposed) {
  for (u32 lane = 0; lane < 32; ++lane)
    for (u32 n = 0; n < 8; ++n) {
      const u32 row = transposed ? n : lane % 8, column = transposed ? lane % 8 : n;
      ((u16*)lanes[lane]->results)[n] = lanes[4 * row + column / 2]->operands[lane / 8] >> column % 2 * 16;
    }
}

}  // namespace ep_emulator

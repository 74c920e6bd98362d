// ldmatrix and mma.sync. A lane's place in a fragment is its quad (lane / 4) and its place in that quad.
#include "launch.h"
#include "numerics.h"

namespace ep_emulator {
namespace {

// Where op_collective.py posts the operands.
constexpr int kSlotA = 0, kSlotB = 4, kSlotC = 6, kSlotIntegerFlags = 10;

// D = A B + C, with A 16 by K and B K by 8. A word holds PerWord neighbours along K.
// Most of an emulated network's time is spent here, so the loops are unrolled and work on half rows at once.
template <class T, int K, int PerWord, class DecodeA, class DecodeB>
[[gnu::flatten]] void product(Thread* const* lanes, DecodeA decode_a, DecodeB decode_b, T (&sum)[16][8]) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
  T a[16][K], b[K][8];
  for (int quad = 0; quad < 8; ++quad)
#pragma GCC unroll 32
    for (int k = 0; k < K; ++k) {
      const u32* posted = lanes[4 * quad + k / PerWord % 4]->posted;
      const int step = k / (4 * PerWord), shift = k % PerWord * 32 / PerWord;
      a[quad][k] = decode_a(posted[kSlotA + 2 * step] >> shift);
      a[quad + 8][k] = decode_a(posted[kSlotA + 2 * step + 1] >> shift);
      b[k][quad] = decode_b(posted[kSlotB + step] >> shift);
    }
  for (int row = 0; row < 16; row += 4) {
    Four partial[8] = {};
    for (int k = 0; k < K; ++k)
#pragma GCC unroll 8
      for (int n = 0; n < 8; ++n) partial[n] += a[row + n / 2][k] * *(const Four*)&b[k][n % 2 * 4];
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) *(Four*)&sum[row + n / 2][n % 2 * 4] = partial[n];
  }
}

template <class T>
T element_of(const T (&sum)[16][8], u32 lane, u32 index) {
  return sum[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
}

// The ISA leaves the order and rounding of the sum open. Here it is taken in double and rounded once.
template <int K, int PerWord, class Decode>
void multiply_floats(Thread* const* lanes, Decode decode, bool half_sum = false) {
  f64 sum[16][8];
  product<f64, K, PerWord>(lanes, decode, decode, sum);
  for (int lane = 0; lane < 32; ++lane) {
    const u32* c = lanes[lane]->posted + kSlotC;
    u32* d = lanes[lane]->received;
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
      const f64 value = element_of(sum, lane, index);
      if (!half_sum) {
        d[index] = BITS(u32, f32(value + BITS(f32, c[index])));
        continue;
      }
      const u32 half = narrow(value + from_f16(c[index / 2] >> index % 2 * 16), kF16, kNearest);
      d[index / 2] = index % 2 ? d[index / 2] | half << 16 : half;
    }
  }
}

void multiply_integers(Thread* const* lanes) {
  const u32 flags = lanes[0]->posted[kSlotIntegerFlags];
  const auto decoder = [](bool is_signed) {
    return [=](u32 word) { return is_signed ? s32(s8(word)) : s32(u8(word)); };
  };
  s32 sum[16][8];
  product<s32, 32, 4>(lanes, decoder(flags & 1), decoder(flags & 2), sum);
  for (int lane = 0; lane < 32; ++lane)
    for (int index = 0; index < 4; ++index) {
      const s64 exact = s64(element_of(sum, lane, index)) + s32(lanes[lane]->posted[kSlotC + index]);
      lanes[lane]->received[index] = flags & 4 ? clamp<s64>(exact, -0x80000000ll, 0x7fffffff) : exact;
    }
}

}  // namespace

// Lane 8 m + r has posted row r of matrix m. Each lane gets two neighbours of a row, or of a column.
void load_matrices(Thread* const* lanes, bool transposed) {
  for (u32 lane = 0; lane < 32; ++lane)
#pragma GCC unroll 4
    for (int matrix = 0; matrix < 4; ++matrix) {
      Thread* const* rows = lanes + 8 * matrix;
      const int quad = lane / 4, pair = lane % 4;
      const auto in_column = [&](int row) { return rows[row]->posted[quad / 2] >> quad % 2 * 16 & 0xffff; };
      lanes[lane]->received[matrix] =
          transposed ? in_column(2 * pair) | in_column(2 * pair + 1) << 16 : rows[quad]->posted[pair];
    }
}

void multiply_matrices(Thread* const* lanes) {
  const auto f16 = [](u32 word) { return from_f16(word); };
  const auto bf16 = [](u32 word) { return from_bf16(word); };
  const auto tf32 = [](u32 word) { return BITS(f32, word & ~0x1fffu); };
  switch (const Wait form = lanes[0]->wait) {
    case kMmaF16K16:
    case kMmaHalfSumK16: return multiply_floats<16, 2>(lanes, f16, form == kMmaHalfSumK16);
    case kMmaF16K8:
    case kMmaHalfSumK8: return multiply_floats<8, 2>(lanes, f16, form == kMmaHalfSumK8);
    case kMmaBf16K16: return multiply_floats<16, 2>(lanes, bf16);
    case kMmaBf16K8: return multiply_floats<8, 2>(lanes, bf16);
    case kMmaTf32K8: return multiply_floats<8, 1>(lanes, tf32);
    default: return multiply_integers(lanes);
  }
}

}  // namespace ep_emulator

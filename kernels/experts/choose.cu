// The router: each token's k experts, and their shares in its result. A warp takes a token.
#include "elementwise/arithmetic.cuh"
#include "reduction/block_reduce.cuh"

enum Mixing { SOFTMAX, SPARSE_MIXER, GIVEN_WEIGHTS };

// Ordered by the logit, NaNs too, and of equal ones the first expert's is the largest.
DEVICE u64 key_of(float logit, i32 expert) {
  const u32 bits = __float_as_uint(logit + 0.f);
  return u64(bits ^ (i32(bits) >> 31 | 0x80000000u)) << 32 | u32(0x7fffffff - expert);
}

// A token's k shares are followed by the factor that normalises them.
template <class T, int THREADS>
__global__ void __launch_bounds__(THREADS, 1) choose_experts(Pointer<i32> choices, Pointer<float> shares, Pointer<T> logits,
                                                             Pointer<T> weights, Size tokens, int experts, int k, int mixing,
                                                             int normalises) {
  constexpr float JITTER = 0.01f;  // of the sparse mixer, as onnxruntime fixes it
  const i64 token = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  if (token >= tokens()) return;
  const T* row = logits() + token * experts;
  const auto over_experts = [&](auto result, auto combine, auto term) {
#pragma unroll 4
    for (i32 expert = lane; expert < experts; expert += 32) result = combine(result, term(widen(row[expert]), expert));
    return warp_reduce(result, 32, combine);
  };
  wait_for_predecessors();

  u64 bound = ~0ULL;  // the key of the last choice
  float top = 0, total = 0;
#pragma unroll 1
  for (int choice = 0; choice < k; ++choice) {
    const u64 below = bound;
    bound = over_experts(0ULL, [](u64 a, u64 b) { return max(a, b); }, [&](float logit, i32 expert) {
      const u64 key = key_of(logit, expert);
      return key < below ? key : 0;
    });
    const i32 chosen = 0x7fffffff - i32(bound);
    const float best = widen(row[chosen]);
    top = choice ? top : best;
    float share = mixing == GIVEN_WEIGHTS ? widen(weights()[token * experts + chosen]) : exp(best - top);
    if (mixing == SPARSE_MIXER)  // a softmax over the experts that are left, and nearly as good
      share = 1 / over_experts(0.f, Add(), [&](float logit, i32 expert) {
        const bool is_far = best - logit > 2 * JITTER * fmax(fabs(logit), best);
        return key_of(logit, expert) > bound || is_far ? 0 : exp(logit - best);
      });
    total += share;
    if (lane == 0) choices()[token * k + choice] = chosen, shares()[token * (k + 1) + choice] = share;
  }
  if (mixing == SPARSE_MIXER || (mixing == GIVEN_WEIGHTS && !normalises)) total = 1;
  else if (!normalises) total = over_experts(0.f, Add(), [&](float logit, i32) { return exp(logit - top); });
  if (lane == 0) shares()[token * (k + 1) + k] = total == 0 ? 0 : 1 / total;
}

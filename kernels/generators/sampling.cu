// From a decoder's logits to the inputs of its next step. registry/generators/sampling.py fills the structs.
//
// A draw is the largest logit after Gumbel noise is added, so it is the same reduction as greedy decoding. Top-k and
// top-p first list the few tokens that can pass, and find their thresholds in that list by radix selection.
// Sums are integers and noise follows the token, so the order of the list does not show.
#include "gemm/split_k.cuh"
#include "generators/philox.cuh"
#include "reduction/block_reduce.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, PER_THREAD = 8, COUNTERS = 3;
enum Status : i32 { RUNNING, STOPPED, NOT_A_NUMBER };

// Orders as the numbers do, with NaN largest.
DEVICE u32 key_of(float x) {
  const u32 bits = __float_as_uint(x + 0.f);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

// Of two equal scores, that of the lower token is larger.
DEVICE u64 ranked(float score, u32 token) { return u64(key_of(score)) << 32 | ~token; }

struct Larger {
  template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};
struct Plus {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

// log1p keeps the digits of the rare, large values, which let unlikely tokens win.
DEVICE float gumbel(u32 bits) { return -__logf(-log1pf(-fminf((bits + 0.5f) * 0x1p-32f, 0x1.fffffep-1f))); }

// A row has `blocks` blocks, and a thread takes PER_THREAD neighbouring tokens.
template <class T>
struct Logits {
  Pointer<T> data;
  Size vocabulary, blocks;
  Pointer<u8> seen;  // a byte for each thread and a bit for each token; null without a penalty
  float penalty;

  DEVICE Vector<float, PER_THREAD> load(u32 row, i32 first) const {
    const i32 valid = i32(vocabulary()) - first;
    const auto stored = load_some<PER_THREAD>(data() + row * vocabulary() + first, valid, T());
    const u32 repeats = seen.address() ? seen()[blockIdx.x * THREADS + threadIdx.x] : 0;
    Vector<float, PER_THREAD> scores;
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) {
      float x = convert<float>(stored.at[j]);
      if (repeats >> j & 1) x = x > 0 ? x / penalty : x * penalty;
      scores.at[j] = j < valid ? x : lowest<float>();
    }
    return scores;
  }
};

// Each row counts its own steps, since the rows of a launch end in any order.
struct Rows {
  Pointer<u64> steps;
  Pointer<i32> numbers;  // among the caller's prompts
  u64 seed;

  DEVICE RandomStream stream(u32 row) const { return {{{i64(steps() + row)}}, seed, u64(numbers()[row])}; }
};

// Integers of 32 or 64 bits. They stay small and positive, so only their low words change.
struct Integers {
  Pointer<u32> words;
  Size count, stride;
};

template <class T>
struct Mask {
  Pointer<T> data;       // null if the model takes none
  Pointer<i32> padding;  // for each row: the zeros before its tokens, and those after
  Size length;           // of the next mask, less the steps
};

// Leaves each warp's best token. It also writes the next attention mask, which does not depend on the token.
template <class T, class MaskElement>
__global__ void __launch_bounds__(THREADS, 2)
    rank_tokens(Logits<T> logits, Rows rows, Integers tokens, float noise, Pointer<u64> bests, Mask<MaskElement> mask) {
  const u32 blocks = logits.blocks(), row = blockIdx.x / blocks, thread = blockIdx.x % blocks * THREADS + threadIdx.x;
  const u32 first = thread * PER_THREAD;
  wait_for_predecessors();
  if (logits.seen.address()) {
    const u32 last = tokens.words()[row * tokens.stride()];
    if (last / PER_THREAD == thread) logits.seen()[blockIdx.x * THREADS + threadIdx.x] |= 1 << last % PER_THREAD;
  }
  auto scores = logits.load(row, first);
  if (noise > 0) {
#pragma unroll
    for (int j = 0; j < PER_THREAD; j += 4) {
      const Vector<u32, 4> bits = philox(rows.stream(row), (first + j) / 4);
#pragma unroll
      for (int n = 0; n < 4; ++n) scores.at[j + n] += noise * gumbel(bits.at[n]);
    }
  }
  u64 best = 0;
#pragma unroll
  for (int j = 0; j < PER_THREAD; ++j) best = max(best, ranked(scores.at[j], first + j));
  best = warp_reduce(best, 32, Larger());
  if (threadIdx.x % 32 == 0) bests()[blockIdx.x * WARPS + threadIdx.x / 32] = best;

  if (!mask.data.address()) return;
  const i64 length = mask.length() + rows.steps()[row];
  const i64 start = mask.padding()[2 * row], end = length - mask.padding()[2 * row + 1];
#pragma unroll 1
  for (i64 column = thread; column < length; column += blocks * THREADS)
    mask.data()[row * length + column] = convert<MaskElement>(start <= column && column < end);
}

// For the whole block: the smallest key up to which the weights of a list's scores add up to `target`.
template <class Key, class Weight>
DEVICE u32 radix_select(const float* scores, u32 count, u32 target, Key key_for, Weight weight_for) {
  __shared__ __align__(16) u32 histograms[4][THREADS];
  __syncthreads();  // an earlier call may still be reading them
#pragma unroll
  for (auto& bins : histograms) bins[threadIdx.x] = 0;
  __syncthreads();
  u32 prefix = 0;
#pragma unroll 1
  for (int pass = 0; pass < 4; ++pass) {
    walk_row(scores, count, threadIdx.x, THREADS, [&](i64, auto some) {
#pragma unroll
      for (const float score : some.at) {
        const u32 digits = key_for(score) >> (24 - 8 * pass);
        if (digits >> 8 == prefix) atomicAdd(&histograms[pass][digits & 255], weight_for(score));
      }
    });
    __syncthreads();
    // Each warp scans all the bins, which spares a barrier.
    const u32 lane = threadIdx.x % 32;
    auto sums = load_aligned<8, SHARED>(&histograms[pass][8 * lane]);
#pragma unroll
    for (int j = 1; j < 8; ++j) sums.at[j] += sums.at[j - 1];
    u32 through = sums.at[7];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0u, through, distance);
      if (lane >= distance) through += earlier;
    }
    u32 digit = 0, below = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (const u32 sum = through - sums.at[7] + sums.at[j]; sum < target) ++digit, below = sum;
    digit = warp_reduce(digit, 32, Plus());
    if (digit == 256) return ~0u;
    prefix = prefix << 8 | digit;
    target -= warp_reduce(below, 32, Larger());
  }
  return prefix;
}

struct NoFilter {
  DEVICE u32 blocks(u32) const { return 1; }
  template <class T> DEVICE bool draw(const Logits<T>&, const Rows&, u32, u64, u64&) const { return true; }
};

// Top-k and then top-p. Tokens that tie with the last one kept are kept too.
struct Filter {
  Pointer<float> scores;  // the list, with room for the whole vocabulary
  Pointer<u32> tokens;
  Pointer<u32> counts;  // for each row; zero before and after a launch
  Pointer<u64> tails;   // for each block, the weight that it left off the list
  SplitK arrivals;
  Size top_k;  // 0 for all
  float top_p, temperature;
  float reach;  // a logit that is further below the largest cannot be drawn

  DEVICE u32 blocks(u32 of_row) const { return of_row; }

  // The k-th largest of the threads' maxima, which at least k tokens reach. NaN if there are too few.
  DEVICE float bound_of_top_k(u32 own) const {
    __shared__ __align__(16) u32 maxima[THREADS];
    maxima[threadIdx.x] = own;
    __syncthreads();
    u32 larger = 0;
#pragma unroll 4
    for (int other = 0; other < THREADS; other += 4) {
      const auto some = load_aligned<4, SHARED>(maxima + other);
#pragma unroll
      for (const u32 key : some.at) larger += key > own;
    }
    return value_of(~block_reduce(larger < top_k() ? ~own : 0, THREADS, Larger()));
  }

  // `own` is the thread's share of the maximum `best`. Returns whether this block has put the draw into `best`.
  template <class T>
  DEVICE bool draw(const Logits<T>& logits, const Rows& rows, u32 row, u64 own, u64& best) const {
    const u32 blocks = logits.blocks(), block = blockIdx.x % blocks, first = (block * THREADS + threadIdx.x) * PER_THREAD;
    const float top = value_of(best >> 32), per_logit = 1 / temperature;
    if (!isfinite(top)) return block == 0;
    const auto loaded = logits.load(row, first);
    float bound = top - reach;
    if (0 < top_k() && top_k() <= THREADS) bound = fmaxf(bound, bound_of_top_k(own >> 32));
    const auto odds = [=](float score) { return __expf((score - top) * per_logit); };

    __shared__ u32 listed_here, listed_before;
    if (threadIdx.x == 0) listed_here = 0;
    __syncthreads();
    u32 listed = 0;
    u64 weight = 0;
#pragma unroll
    for (const float score : loaded.at) {
      if (score >= bound) ++listed;
      else weight += u64(odds(score) * 0x1p32f);
    }
    u32 place = listed ? atomicAdd(&listed_here, listed) : 0;
    weight = block_reduce(weight, THREADS, Plus());
    if (threadIdx.x == 0) {
      listed_before = atomicAdd(counts() + row, listed_here);
      tails()[blockIdx.x] = top_k() ? 0 : weight;
    }
    __syncthreads();
    float* list = scores() + row * logits.vocabulary();
    u32* names = tokens() + row * logits.vocabulary();
    place += listed_before;
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j)
      if (loaded.at[j] >= bound) list[place] = loaded.at[j], names[place++] = first + j;
    if (!arrivals.is_last_to_arrive(row)) return false;

    // Keys are spread evenly over the list's range, so that few atomics meet in a bin.
    const u32 count = counts()[row];
    const float spread = 0x1p32f / fmaxf(top - bound, 0x1p-90f);
    const auto key_for = [=](float score) { return __float2uint_rz((top - score) * spread); };
    u32 last = top_k() ? radix_select(list, count, top_k(), key_for, [](float) { return 1u; }) : ~0u;
    if (top_p < 1) {
      weight = 0;
#pragma unroll 1
      for (u32 other = threadIdx.x; other < blocks; other += THREADS) weight += tails()[row * blocks + other];
      walk_row(list, count, threadIdx.x, THREADS, [&](i64, auto some) {
#pragma unroll
        for (const float score : some.at)
          if (key_for(score) <= last) weight += u64(odds(score) * 0x1p32f);
      });
      const float scale = 0x1p63f / block_reduce(weight, THREADS, Plus());  // probabilities add up to 2^31
      const auto share = [=](float score) { return key_for(score) <= last ? __float2uint_rn(odds(score) * scale) : 0; };
      last = min(last, radix_select(list, count, __float2uint_ru(top_p * 0x1p31f), key_for, share));
    }
    best = 0;
#pragma unroll 2
    for (u32 n = threadIdx.x; n < count; n += THREADS) {
      const float score = list[n];
      const u32 token = names[n];
      if (key_for(score) <= last)
        best = max(best, ranked((score - top) * per_logit + gumbel(philox(rows.stream(row), token).at[0]), token));
    }
    best = block_reduce(best, THREADS, Larger());
    if (threadIdx.x == 0) counts()[row] = 0;
    return true;
  }
};

struct NextStep {
  Integers tokens;
  Integers counters[COUNTERS];  // such as positions, which grow by one
  Pointer<i32> stop_tokens;
  Size stop_count;
  Pointer<i32> statuses;
  Pointer<i32> reports;  // in the host's memory: [slots][2][rows], each row's token (-1 once it has ended) and status
  Size slots;
};

template <class T, class Narrowing>
__global__ void __launch_bounds__(THREADS, 2)
    pick_token(Logits<T> logits, Rows rows, Pointer<u64> bests, Narrowing filter, NextStep next) {
  const u32 warps = logits.blocks() * WARPS, row = blockIdx.x / filter.blocks(logits.blocks());
  wait_for_predecessors();
  u64 own = 0;
#pragma unroll 4
  for (u32 warp = threadIdx.x; warp < warps; warp += THREADS) own = max(own, bests()[row * warps + warp]);
  u64 best = block_reduce(own, THREADS, Larger());
  if (!filter.draw(logits, rows, row, own, best)) return;

  const u32 token = ~u32(best);
  bool stops = false;
#pragma unroll 1
  for (u32 n = threadIdx.x; n < next.stop_count(); n += THREADS) stops |= next.stop_tokens()[n] == token;
  stops = __syncthreads_or(stops);
  if (row == 0) {
#pragma unroll
    for (const Integers& counter : next.counters)
#pragma unroll 1
      for (u32 n = threadIdx.x; n < counter.count(); n += THREADS) ++counter.words()[n * counter.stride()];
  }
  if (threadIdx.x != 0) return;
  const i32 before = next.statuses()[row], count = next.tokens.count();
  const i32 status = before ? before : best >> 32 == ~0u ? NOT_A_NUMBER : stops ? STOPPED : RUNNING;
  i32* report = next.reports() + u32(rows.steps()[row]++) % u32(next.slots()) * 2 * count + row;
  report[0] = before ? -1 : token;
  report[count] = next.statuses()[row] = status;
  next.tokens.words()[row * next.tokens.stride()] = token;
}

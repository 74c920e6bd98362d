// Flash attention in float16 and bfloat16 on Hopper, after FlashAttention-3 (Shah et al., 2024).
//
// A block is persistent and warp-specialised. One warp loads Q, K and V by TMA, and two warpgroups take 64 rows each.
// A warpgroup starts Q times K for one tile of keys together with the weights times V for the tile before, and works on
// the softmax while those, and then the other warpgroup's GEMMs, run. That goes on without a break from one tile
// of rows into the next, so short sequences overlap as well as long ones.
#define EP_STEADY_SIZES
#include "attention/wgmma_masks.cuh"
#include "attention/wgmma_producer.cuh"
#include "attention/output_levels.cuh"
#include "arch/wgmma.cuh"

// Ping-pong scheduling: the two consumers start their GEMMs in turn, which keeps their softmaxes apart.
struct PingPong {
  u32 consumer;

  DEVICE void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory"); }
  DEVICE void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory"); }
};

template <class Tile, class Y, class T, class Rule>
DEVICE void consume(const Scoring<T, Rule>& scoring, const OutputRows<Y>& y, int value_size, float scale, u32 warp) {
  constexpr int KEYS = Tile::KEYS;
  using Softmax = OnlineSoftmax<T, Rule::UNDEFINED, 1, KEYS, Tile::VALUE_SIZE>;
  using Operands = typename Rule::template LoadedBy<OperandPairs, KEYS>;
  // The rows whose masks are on their way during the GEMMs, as far as the sums, scores and weights leave room.
  constexpr int ROOM = (Tile::VALUE_SIZE == 64 ? 192 : 176) - Tile::VALUE_SIZE / 2 - KEYS * 3 / 4;
  constexpr int ROW_REGISTERS = KEYS / 16 * Rule::OPERAND_BYTES, EARLY_ROWS = 2 * ROW_REGISTERS <= ROOM ? 2 : 1;

  Rings<Tile> rings;
  const PingPong ping_pong{warp / 4};
  const auto along_rows = SharedMatrix<true>::at(rings.start);
  const auto transposed = SharedMatrix<false, KEYS * 128>::at(rings.start);
  Softmax softmax;
  const int warp_row = 16 * warp, own_row = warp_row + softmax.lane / 4;

  // Of the work item before, whose second GEMM is yet to start.
  Vector<u32, 4> weights[KEYS / 16] = {};
  bool has_weights = false, keeps_sums = false, was_last = true;
  QueryRow owner = {};

  // The producer stays until the consumers have ended their last wait, and traps if they are late.
  const auto await = [](const auto& ring) { ring.full().wait_while_watched(ring.parity); };
  const auto add_values = [&] {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      wgmma<T, T, Tile::VALUE_SIZE>(softmax.sums[0], weights[step], transposed.after_bytes(rings.v_offset()).after_steps(step), keeps_sums || step);
    wgmma_commit();
  };
  const auto store = [&](const Vector<float, 2>& totals) {
    auto* out = y(owner.batch, owner.head, owner.query);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = softmax.whole_total(totals.at[i]);
      y.store(softmax, out + 8 * i * y.strides[2](), i, owner.query + 8 * i < int(scoring.queries()) ? value_size : 0,
              [&](auto sums) { return normalised<Rule::UNDEFINED>(sums, total); });
    }
  };

  if (ping_pong.consumer == 1) ping_pong.pass();
#pragma unroll 1
  for (;;) {
    await(rings.k);
    const WorkItem item = rings.item();
    const u32 flags = __shfl_sync(~0u, item.flags, 0);  // shows the compiler that warps do not diverge
    if (flags & WorkItem::IS_END) break;
    if (was_last) await(rings.q);

    ping_pong.wait();
    pin(softmax.sums[0]), pin(weights);
    wgmma_fence();
    const auto q = along_rows.after_bytes(rings.q_offset()).after_mn(64 * ping_pong.consumer), k = along_rows.after_bytes(rings.k_offset());
#pragma unroll
    for (int step = 0; step < Tile::HEAD_SIZE / 16; ++step)
      wgmma<T, T, KEYS>(softmax.scores[0], q.after_mn(step / 4 * Tile::ROWS).after_steps(step % 4),
                        k.after_mn(step / 4 * KEYS).after_steps(step % 4), step);
    wgmma_commit();
    if (has_weights) add_values();
    else wgmma_fence(), wgmma_commit();
    ping_pong.pass();

    Operands operands[2];
    const auto fetch = [&](int i) {
      const int query = min(item.first_query + own_row + 8 * i, int(scoring.queries()) - 1);
      operands[i].set_row(scoring.rule, {item.batch, item.head, query});
      operands[i].load(scoring.rule, item.first_key);
    };
    const auto await_scores = [&] {
      wgmma_wait<1>();
      pin(softmax.scores[0]);
      rings.k.empty().arrive_as_warp(), rings.k.advance();
      if (flags & WorkItem::IS_LAST) rings.q.empty().arrive_as_warp(), rings.q.advance();
    };
    if (flags & WorkItem::IS_PLAIN) {
      await_scores();
    } else if constexpr (Tile::MASK_BYTES > 0) {
      KeyMasks<Rule, KEYS> masks;
      const u8* staged = rings.masks();
      masks.each([&](auto& mask) { mask.read(staged), staged += mask.BYTES; });
      await_scores();
#pragma unroll
      for (int n = 0; n < 2 * Softmax::SCORES; ++n) softmax.score(n % 2, n / 2) = masks.score(scoring.rule, softmax.score(n % 2, n / 2), n / 2);
    } else {
#pragma unroll
      for (int i = 0; i < EARLY_ROWS; ++i) fetch(i);
      await_scores();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= EARLY_ROWS) fetch(i);
        operands[i].finish();
#pragma unroll
        for (int n = 0; n < Softmax::SCORES; ++n) softmax.score(i, n) = operands[i].score(scoring.rule, softmax.score(i, n), n);
      }
    }
    const auto hide = [&](auto is_hidden) {
#pragma unroll
      for (int n = 0; n < 2 * Softmax::SCORES; ++n)
        if (is_hidden(own_row + n % 2 * 8, n / 4 * 8 + n / 2 % 2)) softmax.score(n % 2, n / 2) = lowest<float>();
    };
    const int own_key = softmax.lane % 4 * 2;
    if (flags & WorkItem::HIDES_LATER_KEYS)
      hide([&](int row, int key) { return key > min(row + item.highest, item.last) - own_key; });
    if (flags & WorkItem::HIDES_EARLIER_KEYS) hide([&](int row, int key) { return key < row + item.lowest - own_key; });

    const Vector<float, 2> totals_before = softmax.totals;
    if (was_last) softmax.row_maxima = splat<2>(lowest<float>()), softmax.totals = {};
    const Vector<float, 2> factors = softmax.weigh(flags & WorkItem::IS_PLAIN ? scale : 1);
    pin(softmax.scores[0]);

    // Here, this loop also keeps ptxas from moving the next wait up before the exponentials.
    const Mbarrier used_values = rings.v.empty();
    if (has_weights) rings.v.advance();
    await(rings.v);
    wgmma_wait<0>();
    pin(softmax.sums[0]), pin(weights);
    if (has_weights) used_values.arrive_as_warp();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) weights[step] = softmax.packed_weights(0, 16 * step);
    if (!was_last) softmax.rescale_sums(factors);
    else if (has_weights) store(totals_before);
    has_weights = true, keeps_sums = !was_last, was_last = flags & WorkItem::IS_LAST;
    owner = {item.batch, item.head, item.first_query + own_row};
  }

  if (ping_pong.consumer == 0) ping_pong.wait();  // takes the turn that was passed last
  rings.k.empty().arrive_as_warp();
  pin(softmax.sums[0]), pin(weights);
  add_values();
  wgmma_wait<0>();
  pin(softmax.sums[0]);
  store(softmax.totals);
}

template <class T, class Y, class Rule, class Tile>
__global__ void __launch_bounds__(Tile::THREADS, 1)
    attend_wgmma(const __grid_constant__ Scoring<T, Rule> scoring, const __grid_constant__ TensorMap q_map,
                 const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map,
                 const __grid_constant__ TmaSources<T> sources, const __grid_constant__ Schedule schedule,
                 const __grid_constant__ MaskSummary summary, const __grid_constant__ OutputRows<Y> y) {
  const u32 warp = warp_number();
  if (warp == Tile::CONSUMER_WARPS && is_elected()) {
    q_map.prefetch(), k_map.prefetch(), v_map.prefetch();
    Rings<Tile>().create();
  }
  __syncthreads();

  // The threads start with 168 registers each.
  if (warp >= Tile::CONSUMER_WARPS) {
    shrink_registers<40>();
    if (warp == Tile::CONSUMER_WARPS) produce<Tile>(scoring, schedule, summary, sources, q_map, k_map, v_map);
  } else {
    grow_registers<232>();
    wait_for_predecessors();
    consume<Tile>(scoring, y, sources.v.columns(), summary.scale, warp);
  }
}

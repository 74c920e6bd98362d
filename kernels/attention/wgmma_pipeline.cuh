// What the producer and the consumers of attention/flash_wgmma.cu hand to each other. registry/attention/flash_wgmma.py has the sizes.
#pragma once
#include "arch/tma.cuh"

extern __shared__ __align__(1024) u8 attention_memory[];

// One tile of keys for one tile of rows. The producer does all the index arithmetic, and sends this along with K.
struct __align__(16) WorkItem {
  enum Flags : u32 {
    IS_PLAIN = 1,
    HIDES_EARLIER_KEYS = 2,  // by their position, as does the next
    HIDES_LATER_KEYS = 4,
    IS_LAST = 8,  // for these rows
    IS_END = 16,  // no item follows, and this is none
  };

  u32 flags;
  int lowest, highest, last;  // row r of the tile sees its keys from r + lowest to min(r + highest, last)
  int first_key, batch, head, first_query;
};

// Q, K and V lie in panels of 64 columns, as TMA leaves them. Each has a ring buffer of its own. A stage of K
// also has KEY_MASK_BYTES of masks for each key, if those are the same for all queries.
template <int HEAD_SIZE_, int VALUE_SIZE_, int KEYS_, int QUERY_STAGES_, int STAGES_, int KEY_MASK_BYTES>
struct AttentionTile {
  static constexpr int HEAD_SIZE = HEAD_SIZE_, VALUE_SIZE = VALUE_SIZE_, KEYS = KEYS_, QUERY_STAGES = QUERY_STAGES_, STAGES = STAGES_;
  static constexpr int ROWS = 128, CONSUMER_WARPS = ROWS / 16, THREADS = 32 * CONSUMER_WARPS + 128;
  static constexpr int HEAD_PANELS = (HEAD_SIZE + 63) / 64, VALUE_PANELS = VALUE_SIZE / 64;

  static constexpr u32 Q_BYTES = HEAD_PANELS * ROWS * 128, K_BYTES = HEAD_PANELS * KEYS * 128, V_BYTES = VALUE_PANELS * KEYS * 128;
  static constexpr u32 K_START = QUERY_STAGES * Q_BYTES, V_START = K_START + STAGES * K_BYTES;
  static constexpr u32 MASK_BYTES = KEYS * KEY_MASK_BYTES, MASKS = V_START + STAGES * V_BYTES;
  static constexpr u32 ITEMS = MASKS + STAGES * MASK_BYTES, MBARRIERS = ITEMS + STAGES * sizeof(WorkItem);
};

template <class Tile>
struct Rings {
  const u32 start = shared_address(attention_memory);
  Ring<Tile::QUERY_STAGES> q{{start + Tile::MBARRIERS}};
  Ring<Tile::STAGES> k{q.barriers[q.BARRIERS]}, v{k.barriers[k.BARRIERS]};

  // The current stages, from `start`.
  DEVICE u32 q_offset() const { return q.stage * Tile::Q_BYTES; }
  DEVICE u32 k_offset() const { return Tile::K_START + k.stage * Tile::K_BYTES; }
  DEVICE u32 v_offset() const { return Tile::V_START + v.stage * Tile::V_BYTES; }
  DEVICE u8* masks() const { return attention_memory + Tile::MASKS + k.stage * Tile::MASK_BYTES; }
  DEVICE WorkItem& item() const { return reinterpret_cast<WorkItem*>(attention_memory + Tile::ITEMS)[k.stage]; }

  DEVICE void create() const {
    create(q, 1), create(k, Tile::MASK_BYTES ? 2 : 1), create(v, 1);
    fence_async_proxy();
  }

  template <int STAGES>
  static DEVICE void create(const Ring<STAGES>& ring, u32 fills) {
#pragma unroll
    for (int n = 0; n < ring.BARRIERS; ++n) ring.barriers[n].create(n < STAGES ? fills : Tile::CONSUMER_WARPS);
  }
};

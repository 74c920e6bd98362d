// The warp of attention/flash_wgmma.cu that chooses the block's tiles and loads them, as far ahead as the rings allow.
#pragma once
#include "attention/masks.cuh"
#include "attention/wgmma_key_masks.cuh"
#include "attention/wgmma_pipeline.cuh"

// The order of the tiles of rows. Heads come in sections, whose K and V fit into the L2 cache together, and within a
// section the last rows come first, since a causal mask gives them the most work.
struct Schedule {
  Size count, in_first_section;  // tiles
  Divisor first_section, section;  // heads
  // If tiles differ in their work, a block claims its next one here. Zero before and after a launch.
  Pointer<u32> claims;

  // The index that a RowBlock takes.
  DEVICE int locate(int number, const Divisor& row_tiles) const {
    const bool is_first = number < int(in_first_section());
    if (!is_first) number -= int(in_first_section());
    const int member = is_first ? first_section.split(number) : int(first_section.size()) + section.split(number);
    const int row_tile = row_tiles.split(number);
    return (number * int(section.size()) + member) * int(row_tiles.size()) + row_tile;
  }

  // For lane 0. Each tile is followed by one claim, so the last of them wraps the counter around.
  DEVICE u32 after(u32 number) const {
    return gridDim.x + (claims.address() && threadIdx.x % 32 == 0 ? atomicInc(claims(), u32(count()) - 1) : number);
  }
};

// Q, K or V. Its map's axes are [element, position, head, batch].
template <class T>
struct TmaSource {
  StridedRows<T, 3> rows;
  Size columns, length;        // of the map
  Size head_step, batch_step;  // 0 along an axis that is broadcast, and else 1

  // Fills a stage with TILE_ROWS positions. All lanes make the call.
  template <int TILE_ROWS, int PANELS>
  DEVICE void load(const TensorMap& map, u32 target, Mbarrier full, int batch, int head, int first) const {
    if (!is_elected()) return;
    full.arrive_and_expect(PANELS * TILE_ROWS * 128);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      map.load(target + panel * TILE_ROWS * 128, full, 64 * panel, first, head * int(head_step()), batch * int(batch_step()));
  }

  // The same, but with zeros for what lies before `begin` or from `end` on: keys that no query sees may hold NaN, which
  // a weight of zero would spread. TMA clears only what lies outside its map, so the warp may have to copy the tile itself.
  template <int TILE_ROWS, int PANELS>
  DEVICE void load(const TensorMap& map, u32 target, Mbarrier full, int batch, int head, int first, int begin, int end) const {
    if (first >= begin && min(first + TILE_ROWS, int(length())) <= end) return load<TILE_ROWS, PANELS>(map, target, full, batch, head, first);
    const u32 chunk = threadIdx.x % 8;
#pragma unroll 1
    for (int row = threadIdx.x % 32 / 8; row < TILE_ROWS; row += 4)
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const int position = first + row, column = 64 * panel + 8 * chunk;
        const Chunk piece{rows(batch, head, position) + column, position >= begin && position < end && column < int(columns())};
        piece.cp_async(target + (panel * TILE_ROWS + row) * 128 + (chunk ^ row % 8) * 16);
      }
    cp_async_commit();
    cp_async_wait<0>();
    fence_async_proxy();
    full.arrive_as_warp();
  }
};

template <class T>
struct TmaSources {
  TmaSource<T> q, k, v;
  Divisor group;  // the heads of Q for each of K and V
};

// `scoring` counts each head of Q as a key head of its own.
template <class Tile, class T, class Rule>
DEVICE void produce(const Scoring<T, Rule>& scoring, const Schedule& schedule, const MaskSummary& summary, const TmaSources<T>& sources,
                    const TensorMap& q_map, const TensorMap& k_map, const TensorMap& v_map) {
  constexpr int ROWS = Tile::ROWS, KEYS = Tile::KEYS;
  Rings<Tile> rings;
  u32 number = blockIdx.x;
  int index = schedule.locate(number, scoring.row_tiles);
  wait_for_predecessors();
#pragma unroll 1
  do {
    const RowBlock<T, Rule, ROWS> block(scoring, index);
    const int batch = block.batch, head = block.key_head;
    rings.q.wait_until_empty();
    sources.q.template load<ROWS, Tile::HEAD_PANELS>(q_map, rings.start + rings.q_offset(), rings.q.full(), batch, head, block.first_row);
    rings.q.advance();

    int key_head = head;
    sources.group.split(key_head);
    const int end = block.last_visible(block.row(ROWS - 1)) + 1;
    const int head_begin = block.first_visible({}), head_end = block.last_visible({0, 0, int(scoring.queries()) - 1}) + 1;
    const KeyTiles<T, Rule, ROWS, KEYS> tiles(summary, block, key_head, end);
    KeyTile tile = tiles.from(u32(block.first_visible(block.row(0))) / KEYS * KEYS);
    // Rows that see nothing still need their result. They get a tile of zeros beyond all keys, which is hidden.
    if (tile.first_key >= end) tile = {int(u32(sources.k.length() + KEYS - 1) / KEYS * KEYS), false};
    bool is_last;
#pragma unroll 1
    do {
      const int first_key = tile.first_key;
      const KeyTile next = tiles.from(first_key + KEYS);
      // As late as can be, so that the tile goes to a block that is about to be free.
      if ((is_last = next.first_key >= end)) number = schedule.after(number);
      const int diagonal = block.offset + block.first_row - first_key, last = end - 1 - first_key;
      const int lowest = diagonal - int(scoring.left()), highest = diagonal + int(scoring.right());
      const u32 flags = tile.is_plain * WorkItem::IS_PLAIN | (lowest + block.rows > 1) * WorkItem::HIDES_EARLIER_KEYS |
                        (min(highest, last) < KEYS - 1) * WorkItem::HIDES_LATER_KEYS | is_last * WorkItem::IS_LAST;

      rings.k.wait_until_empty();
      if (threadIdx.x % 32 == 0) rings.item() = {flags, lowest, highest, last, first_key, batch, head, block.first_row};
      __syncwarp();
      sources.k.template load<KEYS, Tile::HEAD_PANELS>(k_map, rings.start + rings.k_offset(), rings.k.full(), batch, key_head, first_key,
                                                       head_begin, head_end);
      if constexpr (Tile::MASK_BYTES > 0) {
        if (!tile.is_plain) {
          KeyMasks<Rule, KEYS> masks;
          u8* target = rings.masks();
          masks.set_row(scoring.rule, {batch, head});
          masks.each([&](auto& mask) { mask.stage(target, scoring.rule.planes, first_key), target += mask.BYTES; });
        }
        rings.k.full().arrive_as_warp();
      }
      rings.v.wait_until_empty();
      sources.v.template load<KEYS, Tile::VALUE_PANELS>(v_map, rings.start + rings.v_offset(), rings.v.full(), batch, key_head, first_key,
                                                        head_begin, head_end);
      rings.k.advance(), rings.v.advance();
      tile = next;
    } while (!is_last);
    number = __shfl_sync(~0u, number, 0);
    index = schedule.locate(number, scoring.row_tiles);
  } while (number < u32(schedule.count()));

  rings.k.wait_until_empty();
  if (is_elected()) rings.item() = {WorkItem::IS_END}, rings.k.full().arrive();
  if constexpr (Tile::MASK_BYTES > 0) rings.k.full().arrive_as_warp();
  rings.k.empty().wait(rings.k.parity);  // bounds the consumers' last waits
}

// TMA loads, tiled and im2col, and prefetches. A box is read at once, and reaches shared memory at the wait on its mbarrier.
#pragma once

#include "barriers.h"

namespace ep_emulator {

constexpr u32 kTensorMapMagic = 0x70616d74;  // as tensor_maps.py writes it

// The bytes of a run along the innermost axis that lie inside the tensor. `address` is that of the whole run.
struct ClippedRow {
  u64 address;
  s64 first, end;
};

static ClippedRow clip_row(const TensorMap& map, const s64* at) {
  u64 address = map.address;
  for (u32 axis = 1; axis < map.rank; ++axis) {
    if (u64(at[axis]) >= map.sizes[axis]) return {};
    address += at[axis] * map.strides[axis - 1];
  }
  const s64 start = at[0] * map.element_bytes, length = map.box[0] * map.element_bytes;
  const s64 first = clamp<s64>(-start, 0, length);
  return {address + start, first, clamp<s64>(s64(map.sizes[0]) * map.element_bytes - start, first, length)};
}

// Into zeroed bytes.
static void read_row(Thread* thread, const TensorMap& map, const s64* at, u8* row, u32 site) {
  const auto [address, first, end] = clip_row(map, at);
  read_in_bulk(thread, row + first, address + first, end - first, site);
  if (map.rounds_to_tf32)
    for (u32* word = (u32*)(row + first); word < (u32*)(row + end); ++word) *word = to_tf32(BITS(f32, *word)) << 13;
}

// Calls visit(coordinates, offset in the box) for each row of a tiled box.
template <class Visit>
static void for_each_row(const TensorMap& map, const s32* start, u64 bytes, Visit visit) {
  s64 at[5];
  for (u32 axis = 0; axis < map.rank; ++axis) at[axis] = start[axis];
  for (u64 done = 0; done < bytes; done += map.box[0] * map.element_bytes) {
    visit(at, done);
    for (u32 axis = 1; axis < map.rank && ++at[axis] == s64(start[axis]) + map.box[axis]; ++axis) at[axis] = start[axis];
  }
}

static void read_tile(Thread* thread, const TensorMap& map, const s32* start, PendingBox& box, u32 site) {
  for_each_row(map, start, box.data.size(),
               [&](const s64* at, u64 done) { read_row(thread, map, at, &box.data[done], site); });
}

// Windows start between the corners, and the walk goes on into the next row, plane and image. The offsets, which
// follow the coordinates, pick one tap of each window.
static void read_windows(Thread* thread, const TensorMap& map, const s32* start, PendingBox& box, u32 site) {
  const u32 spatial = map.rank - 2;
  const s32* offsets = start + map.rank;
  const auto end = [&](u32 axis) { return s64(map.sizes[axis + 1]) + map.upper_corner[axis]; };
  s64 window[4];
  for (u32 axis = 0; axis <= spatial; ++axis) window[axis] = start[axis + 1];
  for (u32 axis = 0; axis < spatial; ++axis)
    if (window[axis] < map.lower_corner[axis] || window[axis] >= end(axis) || offsets[axis] >> 16 / spatial)
      raise(thread, "out-of-bounds", site, kNone, "an im2col copy cannot start at %lld with the offset %d", window[axis],
            offsets[axis]);
  for (u64 done = 0; done < box.data.size(); done += map.box[0] * map.element_bytes) {
    s64 at[5] = {start[0]};
    for (u32 axis = 0; axis <= spatial; ++axis) at[axis + 1] = window[axis] + (axis < spatial ? offsets[axis] : 0);
    read_row(thread, map, at, &box.data[done], site);
    u32 axis = 0;
    for (; axis < spatial && (window[axis] += map.steps[axis]) >= end(axis); ++axis) window[axis] = map.lower_corner[axis];
    window[spatial] += axis == spatial;
  }
}

static const TensorMap& map_at(Thread* thread, u64 map_address, const s32* coordinates, u32 rank, bool is_im2col, u32 site) {
  if (map_address % 64) report_misaligned(thread, map_address, 64, site);
  resolve_generic<kRead, 16>(thread, map_address + 112, site);
  const TensorMap& map = *(const TensorMap*)resolve_generic<kRead, 16>(thread, map_address, site);
  if (map.magic != kTensorMapMagic || map.rank != rank || is_im2col != (map.steps[0] != 0))
    raise(thread, "async-copy", site, kNone, "the operand is no %s tensor map of %u axes",
          is_im2col ? "im2col" : "tiled", rank);
  if (coordinates[0] * map.element_bytes % 16) report_misaligned(thread, coordinates[0] * map.element_bytes, 16, site);
  return map;
}

// Returns the size of a box at this shared address.
static u32 place_box(Thread* thread, const TensorMap& map, u32 address, u32 site) {
  // The hardware would take a swizzled box at any multiple of 128, but then start in the middle of the pattern.
  if (const u32 alignment = map.swizzle ? 8 * map.swizzle : 128; address % alignment)
    report_misaligned(thread, address, alignment, site);
  u64 bytes = map.element_bytes;
  for (u32 axis = 0; axis < (map.steps[0] ? 2 : map.rank); ++axis) bytes *= map.box[axis];
  return std::min<u64>(bytes, 2 * kSharedCapacity);
}

// `blocks` has a bit for each rank that a multicast reaches. Global memory is read once for all of them.
void tma_load(Thread* thread, u32 target, u64 map_address, u32 mbarrier, const s32* coordinates, u32 rank, bool is_im2col,
              u32 blocks, u32 site) {
  const TensorMap& map = map_at(thread, map_address, coordinates, rank, is_im2col, site);
  const u32 bytes = place_box(thread, map, target, site);
  if (blocks == kNoMulticast) blocks = 1u << owner_of_copy(thread, target, mbarrier, site).cluster_rank;
  if (!blocks) raise(thread, "absent-block", site, kNone, "the multicast's mask names no block");
  const PendingBox* first = nullptr;
  for_each_bit(blocks, [&](int block) {
    PendingBox& box = start_copy(thread, peer_of_rank(thread, block, site), target, bytes, mbarrier, site);
    box.swizzle = map.swizzle;
    if (first) box.data = first->data;
    else (is_im2col ? read_windows : read_tile)(thread, map, coordinates, box, site), first = &box;
  });
}

// A run of bytes, without a tensor map.
void bulk_load(Thread* thread, u32 target, u64 tagged, u32 bytes, u32 mbarrier, u32 site) {
  if (tagged % 16) report_misaligned(thread, tagged, 16, site);
  if (target % 16) report_misaligned(thread, target, 16, site);
  if (bytes % 16) raise(thread, "misaligned", site, kNone, "a copy of %u bytes is no multiple of 16", bytes);
  PendingBox& box = start_copy(thread, owner_of_copy(thread, target, mbarrier, site), target, bytes, mbarrier, site);
  box.swizzle = 0;
  read_in_bulk(thread, box.data.data(), tagged, bytes, site);
}

// A prefetch reads nothing that the kernel sees, so it may precede griddepcontrol.wait and the data's writer.
void tma_prefetch(Thread* thread, u64 map_address, const s32* coordinates, u32 rank, bool is_im2col, u32 site) {
  map_at(thread, map_address, coordinates, rank, is_im2col, site);
}

void bulk_prefetch(Thread* thread, u64 tagged, u32 bytes, u32 site) {
  const Launch& launch = *worker_of(thread).launch;
  if (tagged % 16) report_misaligned(thread, tagged, 16, site);
  if (bytes % 16) raise(thread, "misaligned", site, kNone, "a prefetch of %u bytes is no multiple of 16", bytes);
  if (!launch.check || !bytes) return;
  const u32 number = (tagged >> kRegionTagShift) - 1;
  if (number >= launch.region_count) find_region(thread, tagged, bytes, kRead, site);
  else if (!contains(launch.regions[number], tagged & kAddressMask, bytes))
    report_global(thread, number, tagged & kAddressMask, bytes, kRead, site);
}

}  // namespace ep_emulator

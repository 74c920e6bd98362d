// TMA stores. A box leaves shared memory at the wait for its reads, and reaches global memory at the full wait or
// the block's end. The target is checked at once, and holds junk until then.
#pragma once

#include "tma.h"

namespace ep_emulator {

static u32& bulk_groups_of(Thread* thread) {
  Worker& worker = worker_of(thread);
  worker.bulk_groups.resize(worker.thread_count);
  return worker.bulk_groups[thread->rank];
}

static void read_box(const Worker& worker, PendingBox& box) {
  for (u32 done = 0; done < box.data.size(); done += 16)
    memcpy(&box.data[done], worker.shared + swizzled(box.offset + done, box.swizzle), 16);
}

// `address` is a multiple of 16.
static u8* claim_in_bulk(Thread* thread, u64 address, u32 bytes, u32 site) {
  u32 done = 0;
  for (; done + 16 <= bytes; done += 16) memset(access_global<16>(thread, address + done, site, kWrite, false), 0xff, 16);
  for (; done < bytes; ++done) *access_global<1>(thread, address + done, site, kWrite, false) = 0xff;
  Worker& worker = worker_of(thread);
  if (worker.launch->sectors_seen) count_bulk(worker, kWrite, address & worker.heap_mask, bytes);
  return worker.heap + (address & worker.heap_mask);
}

void tma_store(Thread* thread, u64 map_address, const s32* coordinates, u32 rank, u32 source, u32 site) {
  Worker& worker = worker_of(thread);
  const TensorMap& map = map_at(thread, map_address, coordinates, rank, false, site);
  const u32 bytes = place_box(thread, map, source, site), offset = source % kSharedCapacity;
  if (!in_shared_variable(worker, source, bytes)) report_shared(thread, worker, source, bytes, kRead, site);
  for (u32 axis = 0; axis < rank; ++axis)
    if (coordinates[axis] < 0)
      raise(thread, "out-of-bounds", site, kNone, "a TMA store cannot start at %d", coordinates[axis]);
  PendingStore& store = worker.stores.emplace_back();
  store.rank = thread->rank, store.group = bulk_groups_of(thread);
  store.box = {offset, map.swizzle, site, std::vector<u8>(bytes)};
  read_box(worker, store.box);
  for_each_row(map, coordinates, bytes, [&](const s64* at, u32 done) {
    const ClippedRow row = clip_row(map, at);
    if (!row.end) return;
    // What the tensor's edge cuts off need not have been written.
    for (u32 byte = 0, width; worker.launch->check && byte < row.end; byte += width) {
      const u32 address = source - offset + swizzled(offset + done + byte, map.swizzle);
      width = row.end - byte < 16 ? 1 : 16;
      (width == 16 ? access_shared<16> : access_shared<1>)(thread, address, site, kRead, false);
    }
    store.rows.push_back({claim_in_bulk(thread, row.address, row.end, site), done, u32(row.end)});
  });
}

static void finish_reading(Thread* thread, PendingStore& store) {
  Worker& worker = worker_of(thread);
  PendingBox& box = store.box;
  store.is_read = true;
  if (!worker.launch->check) return read_box(worker, box);
  for (const PendingStore::Row& row : store.rows)
    for (u32 done = row.start, end = row.start + row.bytes; done < end; done += 16) {
      const u32 offset = swizzled(box.offset + done, box.swizzle), width = std::min(end - done, 16u);
      if (memcmp(worker.shared + offset, &box.data[done], width))
        raise(thread, "shared-race", box.site, kNone, "shared byte %u is overwritten before the wait for this store",
              offset);
      note_read(thread, worker, offset, width, "stores", box.site);
    }
}

static void write_rows(const PendingStore& store) {
  for (const PendingStore::Row& row : store.rows) memcpy(row.target, &store.box.data[row.start], row.bytes);
}

void bulk_commit(Thread* thread) { ++bulk_groups_of(thread); }

void bulk_wait(Thread* thread, u32 groups_left, bool only_reads) {
  std::vector<PendingStore>& stores = worker_of(thread).stores;
  const u32 committed = bulk_groups_of(thread);
  const auto is_due = [&](const PendingStore& store) {
    return store.rank == thread->rank && store.group + groups_left < committed;
  };
  for (PendingStore& store : stores) {
    if (!is_due(store)) continue;
    if (!store.is_read) finish_reading(thread, store);
    if (!only_reads) write_rows(store);
  }
  if (!only_reads) stores.erase(std::remove_if(stores.begin(), stores.end(), is_due), stores.end());
}

// Shared memory goes with the block, so it must have been read by now.
static void finish_stores(Worker& worker) {
  for (const PendingStore& store : worker.stores) {
    if (store.is_read) write_rows(store);
    else if (worker.launch->check)
      raise(worker.thread(store.rank), "async-copy", store.box.site, kNone, "the block ends without a wait for this store");
  }
}

}  // namespace ep_emulator

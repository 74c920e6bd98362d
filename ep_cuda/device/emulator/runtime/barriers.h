// Barriers that only some of a block's warps take part in: named barriers, and mbarriers in shared memory.
#pragma once

#include "access.h"

namespace ep_emulator {

constexpr u64 kMbarrierMark = 0x7261626dull << 32;
constexpr u32 kMostInMbarrier = (1 << 20) - 1;  // arrivals, or bytes

static void resume(Worker& worker, u32 warp, const u32 (&tally)[2]) {
  for (u32 rank = 32 * warp; rank < 32 * warp + 32 && rank < worker.thread_count; ++rank) {
    Thread* thread = worker.thread(rank);
    if (thread->wait == kExited) continue;
    thread->wait = kRunnable;
    memcpy(thread->results, tally, sizeof tally);
  }
}

static void deliver_boxes(Worker& worker, Mbarrier& barrier) {
  for (const PendingBox& box : barrier.boxes) {
    const u32 width = std::min<u32>(box.data.size(), 16);  // only st.async brings less
    if (!box.swizzle) memcpy(worker.shared + box.offset, box.data.data(), box.data.size());
    else
      for (u32 done = 0; done < box.data.size(); done += 16)
        memcpy(worker.shared + swizzled(box.offset + done, box.swizzle), &box.data[done], 16);
    barrier.bytes -= box.data.size();
    if (!worker.launch->check) continue;
    const u32 time = barrier.gathered.heard[barrier.agent] = ++worker.cluster->now;
    for (u32 done = 0; done < box.data.size(); done += 16)
      note_write(worker, box.offset + done, width, barrier.agent, time);
    memset(worker.shared_state + box.offset, kDefined, box.data.size());
  }
  barrier.boxes.clear();
}

// Copies arrive as late as they can: once their phase waits for nothing else, and somebody asks. So it does not
// matter whether a peer starts one before or after the owner's expect_tx.
static void try_complete_phase(Thread* thread, Worker& worker, Mbarrier& barrier, u32 site) {
  if (barrier.pending) return;
  deliver_boxes(worker, barrier);
  if (barrier.bytes < 0)
    raise(thread, "barrier-misuse", site, kNone, "the copies bring %lld bytes more than their mbarrier expects",
          -barrier.bytes);
  if (barrier.bytes) return;
  barrier.parity ^= 1;
  barrier.pending = barrier.count;
  barrier.released = barrier.gathered;
}

// A lane's operands are its predicate, the barrier's number and its count of threads.
static void arrive_at_named_barrier(Worker& worker, Thread* const* lanes, u32 group) {
  Thread* leader = lanes[__builtin_ctz(group)];
  const u32 number = leader->operands[1], count = leader->operands[2], warp = leader->rank / 32;
  if (number > 15 || count == 0 || count % 32)
    raise(leader, "barrier-misuse", leader->site, kNone, "there is no barrier %u of %u threads", number, count);
  NamedBarrier& barrier = worker.barriers[number];
  if (barrier.arrived && (barrier.count != count || barrier.arrived >> warp & 1))
    raise(leader, "barrier-misuse", leader->site, kNone, "barrier %u is still in use, with %u threads", number,
          barrier.count);
  barrier.count = count;
  barrier.arrived |= 1u << warp;
  const bool waits = leader->wait == kNamedBarrier;
  barrier.waiting |= u32(waits) << warp;
  for_each_bit(group, [&](int lane) {
    ++barrier.tally[!lanes[lane]->operands[0]];
    lanes[lane]->wait = waits ? kInNamedBarrier : kRunnable;
  });
  if (worker.has_clocks) publish(worker, warp, barrier.gathered);
  if (32 * __builtin_popcount(barrier.arrived) < count) return;
  for_each_bit(barrier.waiting, [&](int waiting) {
    resume(worker, waiting, barrier.tally);
    if (worker.has_clocks) worker.warps[waiting].clock.join(barrier.gathered);
  });
  barrier = {};
  worker.warp_epoch_start = ++worker.clock;
}

// Its eight bytes hold its place in the worker's list, so that a store over them shows.
void mbarrier_init(Thread* thread, u32 address, u32 count, u32 site) {
  Worker& worker = worker_of(thread);
  u64* word = (u64*)resolve_shared<kWrite, 8>(thread, address, site);
  if (count == 0 || count > kMostInMbarrier)
    raise(thread, "barrier-misuse", site, kNone, "an mbarrier cannot count %u arrivals", count);
  u32 number = 0;
  while (number < worker.mbarriers.size() && worker.mbarriers[number].address != address % kSharedCapacity) ++number;
  if (number == kMaxMbarriers)
    raise(thread, "barrier-misuse", site, kNone, "the emulator has room for %u mbarriers", kMaxMbarriers);
  if (number == worker.mbarriers.size()) worker.mbarriers.emplace_back();
  Mbarrier& barrier = worker.mbarriers[number];
  barrier = {address % kSharedCapacity, agent_in(worker, kFirstMbarrier + number), count, count};
  if (worker.has_clocks) barrier.creator = agent_of(thread), barrier.created = time_of(thread);
  *word = kMbarrierMark | number;
}

// It lets a relaxed arrival at the cluster's barrier pass on the mbarriers that exist by now, and nothing else.
void fence_mbarrier_init(Thread* thread) {
  if (!worker_of(thread).has_clocks) return;
  for (Mbarrier& barrier : worker_of(thread).mbarriers)
    if (!barrier.announced && barrier.created <= warp_of(thread).clock.heard[barrier.creator])
      barrier.announced = thread->cluster_arrivals + 1;
}

static Mbarrier& mbarrier_at(Thread* thread, Worker& owner, u32 address, u32 site) {
  const u32 offset = address % kSharedCapacity;
  const u64 number = *(const u64*)(owner.shared + offset) ^ kMbarrierMark;
  if (number >= owner.mbarriers.size() || owner.mbarriers[number].address != offset)
    raise(thread, "barrier-misuse", site, kNone, "%s holds no initialised mbarrier", name_byte(thread, owner, offset).text);
  Mbarrier& barrier = owner.mbarriers[number];
  if (!owner.has_clocks) return barrier;
  if (!barrier.announced || warp_of(thread).clock.heard[kClusterBarrier] < barrier.announced)
    check_writes(thread, owner, offset, 8, "uses the mbarrier at", site);
  stamp_read(thread, owner, offset, 8, thread->rank / 32, time_of(thread));
  return barrier;
}

inline Worker& own_block(Thread* thread, u32 address, u32 site) {
  if (&owner_of(thread, address, site) != &worker_of(thread))
    raise(thread, "barrier-misuse", site, kNone, "this instruction cannot use another block's mbarrier");
  return worker_of(thread);
}

void mbarrier_inval(Thread* thread, u32 address, u32 site) {
  mbarrier_at(thread, own_block(thread, address, site), address, site);
  *(u64*)resolve_shared<kWrite, 8>(thread, address, site) = ~0ull;
}

void mbarrier_arrive(Thread* thread, u32 address, u32 count, u32 bytes, bool may_be_remote, u32 site) {
  Worker& worker = worker_of(thread);
  Worker& owner = may_be_remote ? owner_of(thread, address, site) : own_block(thread, address, site);
  Mbarrier& barrier = mbarrier_at(thread, owner, address, site);
  if (worker.has_clocks) note_remote_access(thread, owner, site);
  if (!barrier.pending)
    raise(thread, "barrier-misuse", site, kNone, "arrives at an mbarrier whose phase may still wait for its copies");
  if (count > barrier.pending || barrier.bytes + bytes > kMostInMbarrier)
    raise(thread, "barrier-misuse", site, kNone, "an mbarrier that lacks %u arrivals cannot take %u, and %u bytes",
          barrier.pending, count, bytes);
  barrier.bytes += bytes;
  barrier.pending -= count;
  if (worker.has_clocks) publish(worker, thread->rank / 32, barrier.gathered);
  if (!barrier.bytes && barrier.boxes.empty()) try_complete_phase(thread, owner, barrier, site);
}

// The thread's operands are the mbarrier's address and the parity of a phase.
static bool mbarrier_try_wait(Thread* thread) {
  Worker& worker = own_block(thread, thread->operands[0], thread->site);
  Mbarrier& barrier = mbarrier_at(thread, worker, thread->operands[0], thread->site);
  if (barrier.parity == (thread->operands[1] & 1)) try_complete_phase(thread, worker, barrier, thread->site);
  if (barrier.parity == (thread->operands[1] & 1)) return false;
  if (worker.has_clocks) warp_of(thread).clock.join(barrier.released);
  return thread->results[0] = true;
}

// Returns the box that the mbarrier will deliver, for the caller to fill. Junk stands in for it until then.
static PendingBox& start_copy(Thread* thread, Worker& owner, u32 target, u32 bytes, u32 mbarrier, u32 site) {
  target &= kInBlockMask;
  const u32 offset = target % kSharedCapacity;
  if (!in_shared_variable(owner, target, bytes)) report_shared(thread, owner, target, bytes, kWrite, site);
  Mbarrier& barrier = mbarrier_at(thread, owner, mbarrier, site);
  if (owner.launch->check) {
    if (memchr(owner.shared_state + offset, kPending, bytes)) report_shared(thread, owner, target, bytes, kWrite, site);
    for (u32 done = 0; done < bytes; done += 16)
      check_overwrite(thread, owner, offset + done, std::min(bytes, 16u), "starts a copy over", site);
    memset(owner.shared_state + offset, kPending, bytes);
  }
  memset(owner.shared + offset, 0xff, bytes);
  PendingBox& box = barrier.boxes.emplace_back();
  box.offset = offset, box.site = site;
  box.data.resize(bytes);
  return box;
}

static Worker& owner_of_copy(Thread* thread, u32 target, u32 mbarrier, u32 site) {
  Worker& owner = owner_of(thread, target, site);
  if (&owner != &owner_of(thread, mbarrier, site))
    raise(thread, "barrier-misuse", site, kNone, "a copy's target and its mbarrier lie in different blocks");
  return owner;
}

void store_async(Thread* thread, u32 target, const void* data, u32 bytes, u32 mbarrier, u32 site) {
  if (target % bytes) report_misaligned(thread, target, bytes, site);
  Worker& owner = owner_of_copy(thread, target, mbarrier, site);
  memcpy(start_copy(thread, owner, target, bytes, mbarrier, site).data.data(), data, bytes);
  // Its complete_tx releases what the thread did before.
  if (owner.has_clocks) publish(worker_of(thread), thread->rank / 32, mbarrier_at(thread, owner, mbarrier, site).gathered);
  if (owner.launch->sectors_seen) trace_access(thread, true, kWrite, target % kSharedCapacity, bytes, site);
}

}  // namespace ep_emulator

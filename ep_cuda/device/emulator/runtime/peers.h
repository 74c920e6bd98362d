// Distributed shared memory: which block an address names, and whether that block is sure to be running.
#pragma once

#include "checker.h"

namespace ep_emulator {

static Worker& peer_of_rank(Thread* thread, u32 rank, u32 site) {
  Worker& worker = worker_of(thread);
  if (rank == worker.cluster_rank) return worker;
  if (rank >= worker.cluster_size)
    raise(thread, "absent-block", site, kNone, "names a block outside the cluster of %u", worker.cluster_size);
  Worker& peer = *worker.cluster->blocks[rank];
  if (worker.has_clocks && !warp_of(thread).clock.heard[kClusterBarrier])
    raise(thread, "absent-block", site, kNone,
          "accesses the block of rank %u, which may not have started: no cluster barrier comes before", rank);
  if (peer.has_exited) raise(thread, "absent-block", site, kNone, "accesses the block of rank %u, which has exited", rank);
  return peer;
}

inline Worker& owner_of(Thread* thread, u32 address, u32 site) {
  return address >> kPeerShift ? peer_of_rank(thread, (address >> kPeerShift) - 1, site) : worker_of(thread);
}

// A copy needs no such note, since the owner must wait for it anyway.
static void note_remote_access(Thread* thread, Worker& owner, u32 site) {
  const Worker& worker = worker_of(thread);
  if (&owner == &worker) return;
  owner.remote_accesses[worker.cluster_rank * kMaxWarps + thread->rank / 32] = {thread, site, time_of(thread),
                                                                                thread->cluster_arrivals + 1};
}

// At a block's end. That an access came first in this run is not enough: some warp must have waited for it.
static void check_remote_accesses(const Worker& owner) {
  for (const RemoteAccess& access : owner.remote_accesses) {
    const auto has_waited = [&](const Warp& warp) {
      return warp.clock.heard[agent_of(access.thread)] >= access.time || warp.clock.heard[kClusterBarrier] >= access.phase;
    };
    if (access.thread && std::none_of(owner.warps.begin(), owner.warps.end(), has_waited))
      raise(access.thread, "absent-block", access.site, kNone,
            "accesses the block of rank %u, which may have exited: it ends without a wait for this access",
            owner.cluster_rank);
  }
}

static void check_remote(Thread* thread, Worker& owner, u32 address, u32 width, Access access, u32 site) {
  if (!in_shared_variable(owner, address, width)) report_shared(thread, owner, address, width, access, site);
  const u32 offset = address % kSharedCapacity;
  u8* state = owner.shared_state + offset;
  if (memchr(state, kPending, width) || (reads(access) && memchr(state, 0, width)))
    report_shared(thread, owner, address, width, access, site);
  if (writes(access)) memset(state, kDefined, width);
  note_access(thread, owner, offset, width, access, site);
  note_remote_access(thread, owner, site);
}

}  // namespace ep_emulator

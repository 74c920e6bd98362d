// Finds races on shared memory in kernels whose warps meet at mbarriers and at named barriers.
//
// Each agent of a cluster (a warp, a warpgroup's wgmmas, or the copies that complete on one mbarrier) stamps its
// accesses with its own time. A vector clock says up to which time a warp has heard from each agent. The lanes of one
// warp are left to races.h. The `owner` is the block whose shared memory is accessed.
#pragma once

#include <stdlib.h>

#include "worker.h"

namespace ep_emulator {

inline u32 agent_in(const Worker& worker, u32 number) { return worker.cluster_rank * kAgents + number; }
inline u32 agent_of(Thread* thread) { return agent_in(worker_of(thread), thread->rank / 32); }
inline u32 time_of(Thread* thread) { return warp_of(thread).clock.heard[agent_of(thread)]; }

// For a report.
struct Name {
  char text[64];

  Name(const char* what, u32 number, u32 block, Thread* reporter) {
    const bool is_remote = block != worker_of(reporter).cluster_rank;
    snprintf(text, sizeof text, is_remote ? "%s %u of the block of rank %u" : "%s %u", what, number, block);
  }
};

static Name name_byte(Thread* thread, const Worker& owner, u32 offset) {
  return {"shared byte", offset, owner.cluster_rank, thread};
}

static Name name_agent(Thread* thread, u32 agent) {
  const u32 number = agent % kAgents;
  return {number < kFirstWarpgroup ? "warp" : "warpgroup", number % kFirstWarpgroup, agent / kAgents, thread};
}

// An access lies within one 16-byte chunk.
static u32 bytes_in_chunk(u32 offset, u32 width) { return ((1u << width) - 1) << offset % 16; }

[[noreturn, gnu::cold]]
static void report_write(Thread* thread, Worker& owner, u32 offset, u32 agent, const char* action, u32 site) {
  const Name byte = name_byte(thread, owner, offset);
  if (agent % kAgents >= kFirstMbarrier)
    raise(thread, "async-copy", site, kNone, "%s %s before the wait on the mbarrier of the copy that fills it", action,
          byte.text);
  raise(thread, "shared-race", site, kNone, "%s %s, which %s wrote, with no barrier between", action, byte.text,
        name_agent(thread, agent).text);
}

inline void check_writes(Thread* thread, Worker& owner, u32 offset, u32 width, const char* action, u32 site) {
  const u32* heard = warp_of(thread).clock.heard.data();
  u32 bytes = bytes_in_chunk(offset, width);
  for (const SharedHistory::Write& write : owner.history->writes[offset / 16]) {
    // The first test also passes what a larger cluster left, whose agents this clock lacks.
    if (write.time > owner.cluster->start && write.bytes & bytes && write.time > heard[write.agent])
      report_write(thread, owner, offset, write.agent, action, site);
    bytes >>= 4;
  }
}

static void forget_history(Worker& worker) { free(worker.history), worker.history = nullptr; }

static void begin_cluster_clocks(Cluster& cluster) {
  if (cluster.now >> 31) {
    for (Worker* worker : cluster.blocks)
      if (worker) forget_history(*worker);
    cluster.now = 0;
  }
  cluster.start = cluster.now;
  cluster.gathered.heard.assign(cluster.size * kAgents, 0);
}

static void begin_clocks(Worker& worker) {
  Cluster& cluster = *worker.cluster;
  if (!worker.history || worker.history->blocks < cluster.size) {
    forget_history(worker);
    const u64 reads = cluster.size * kReaders * kChunks;
    worker.history = (SharedHistory*)calloc(1, sizeof(SharedHistory) + reads * sizeof(SharedHistory::Read));
    worker.history->blocks = cluster.size;
  }
  for (u32 number = 0; number < worker.warps.size(); ++number) {
    std::vector<u32>& heard = worker.warps[number].clock.heard;
    heard.assign(cluster.size * kAgents, cluster.start);
    heard[kClusterBarrier] = 0;
    heard[agent_in(worker, number)] = ++cluster.now;
  }
  worker.remote_accesses.assign(cluster.size > 1 ? cluster.size * kMaxWarps : 0, {});
}

static void publish(Worker& worker, u32 warp, VectorClock& into) {
  into.join(worker.warps[warp].clock);
  worker.warps[warp].clock.heard[agent_in(worker, warp)] = ++worker.cluster->now;
}

// `reader` is a warp or a warpgroup of the thread's block.
inline void stamp_read(Thread* thread, Worker& owner, u32 offset, u32 width, u32 reader, u32 time) {
  SharedHistory::Read& read = owner.history->reads[worker_of(thread).cluster_rank * kReaders + reader][offset / 16];
  const u32 bytes = bytes_in_chunk(offset, width);
  if (read.time <= time) read = {time, read.time == time ? read.bytes | bytes : bytes};
}

inline void note_read(Thread* thread, Worker& owner, u32 offset, u32 width, const char* action, u32 site) {
  check_writes(thread, owner, offset, width, action, site);
  stamp_read(thread, owner, offset, width, thread->rank / 32, time_of(thread));
}

static void check_overwrite(Thread* thread, Worker& owner, u32 offset, u32 width, const char* action, u32 site) {
  check_writes(thread, owner, offset, width, action, site);
  const u32 bytes = bytes_in_chunk(offset, width), warps = owner.warps.size();
  const u32* heard = warp_of(thread).clock.heard.data();
  const auto check = [&](u32 block, u32 reader) {
    const SharedHistory::Read& read = owner.history->reads[block * kReaders + reader][offset / 16];
    if (read.bytes & bytes && read.time > heard[block * kAgents + reader])
      raise(thread, "shared-race", site, kNone,
            "%s %s, which %s read, with no barrier between (a wgmma reads until its wait)", action,
            name_byte(thread, owner, offset).text, name_agent(thread, block * kAgents + reader).text);
  };
  for (u32 block = 0; block < owner.cluster_size; ++block)
    for (u32 warp = 0; warp < warps; ++warp) check(block, warp);
  if (owner.cluster_size > 1)
    for (u32 group = 0; group < warps / 4; ++group) check(owner.cluster_rank, kFirstWarpgroup + group);
}

static void note_write(Worker& worker, u32 offset, u32 width, u32 agent, u32 time) {
  u32 bytes = bytes_in_chunk(offset, width);
  for (SharedHistory::Write& write : worker.history->writes[offset / 16]) {
    const u8 earlier = write.time == time ? write.bytes : 0;
    if (bytes & 15) write = {time, u16(agent), u8((bytes & 15) | earlier)};
    bytes >>= 4;
  }
}

// A load, store or atomic. Atomics commute, as reads do.
inline void note_access(Thread* thread, Worker& owner, u32 offset, u32 width, Access access, u32 site) {
  if (access != kWrite) return note_read(thread, owner, offset, width, "accesses", site);
  check_overwrite(thread, owner, offset, width, "writes", site);
  note_write(owner, offset, width, agent_of(thread), time_of(thread));
}

}  // namespace ep_emulator

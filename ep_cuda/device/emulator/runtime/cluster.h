// Runs one cluster: its blocks take turns on one host thread, and meet at barrier.cluster.
#pragma once

#include "block.h"

namespace ep_emulator {

void cluster_arrive(Thread* thread, bool releases, u32 site) {
  Worker& worker = worker_of(thread);
  Cluster& cluster = *worker.cluster;
  if (thread->owes_cluster_wait)
    raise(thread, "barrier-misuse", site, kNone, "arrives at the cluster's barrier twice, with no wait between");
  thread->owes_cluster_wait = cluster.has_arrivals = true;
  ++thread->cluster_arrivals;
  if (!worker.has_clocks) return;
  const VectorClock& fenced = warp_of(thread).fenced;
  cluster.has_release |= releases || !fenced.heard.empty();
  if (releases) publish(worker, thread->rank / 32, cluster.gathered);
  else cluster.gathered.join(fenced);
}

// The end of a wait.
void cluster_acquire(Thread* thread, u32 site) {
  Worker& worker = worker_of(thread);
  if (!thread->owes_cluster_wait)
    raise(thread, "barrier-misuse", site, kNone, "waits at the cluster's barrier without having arrived");
  thread->owes_cluster_wait = false;
  if (worker.has_clocks) warp_of(thread).clock.join(worker.cluster->released);
}

// A thread that has exited counts as arrived, but releases nothing.
static bool have_all_arrived(const Cluster& cluster) {
  for (u32 block = 0; block < cluster.size; ++block)
    for (u32 rank = 0; rank < cluster.blocks[block]->thread_count; ++rank) {
      const Thread* thread = cluster.blocks[block]->thread(rank);
      if (thread->wait != kExited && thread->cluster_arrivals <= cluster.phases) return false;
    }
  return true;
}

static void complete_cluster_phase(Cluster& cluster) {
  ++cluster.phases;
  if (cluster.blocks[0]->has_clocks) {
    cluster.gathered.heard[kClusterBarrier] = cluster.phases;
    cluster.released = cluster.gathered;
  }
  for (u32 block = 0; cluster.has_release && block < cluster.size; ++block) {
    Worker& worker = *cluster.blocks[block];
    worker.epoch_start = worker.cluster_epoch_start = ++worker.clock;
  }
  cluster.has_arrivals = cluster.has_release = false;
}

static void end_cluster_waits(Cluster& cluster, bool& has_moved) {
  for (u32 block = 0; block < cluster.size; ++block)
    for (u32 rank = 0; rank < cluster.blocks[block]->thread_count; ++rank) {
      Thread* thread = cluster.blocks[block]->thread(rank);
      if (thread->wait == kInClusterBarrier && thread->cluster_arrivals <= cluster.phases)
        thread->wait = kRunnable, has_moved = true;
    }
}

static void run_cluster(Cluster& cluster, u64 first_block) {
  cluster.phases = 0;
  cluster.has_arrivals = cluster.has_release = false;
  if (cluster.blocks[0]->has_clocks) begin_cluster_clocks(cluster);
  for (u32 block = 0; block < cluster.size; ++block) begin_block(*cluster.blocks[block], first_block + block);
  for (;;) {
    Waits waits = 0;
    bool has_moved = false;
    for (u32 block = 0; block < cluster.size; ++block)
      if (!cluster.blocks[block]->has_exited) waits |= run_turn(*cluster.blocks[block], has_moved);
    if (waits == bit(kExited)) return;
    if (cluster.has_arrivals && have_all_arrived(cluster)) complete_cluster_phase(cluster);
    if (waits & bit(kInClusterBarrier)) end_cluster_waits(cluster, has_moved);
    for (u32 block = 0; !has_moved && block < cluster.size; ++block) stall(*cluster.blocks[block], waits);
  }
}

}  // namespace ep_emulator

// Operations among the lanes of a warp.
#pragma once

#include "barriers.h"
#include "wgmma.h"

namespace ep_emulator {

static void shuffle(Worker& worker, Thread* const* lanes, u32 group, Wait mode) {
  for_each_bit(group, [&](int lane) {
    Thread* thread = lanes[lane];
    const int operand = thread->operands[1] & 31, segment = thread->operands[2] >> 8 & 31;
    const int bound = (lane & segment) | (thread->operands[2] & 31 & ~segment);
    int source = mode == kShuffleUp     ? lane - operand
                 : mode == kShuffleDown ? lane + operand
                 : mode == kShuffleBfly ? lane ^ operand
                                        : (lane & segment) | (operand & ~segment);
    const bool in_range = mode == kShuffleUp ? source >= bound : source <= bound;
    if (!in_range) source = lane;
    const bool present = group >> source & 1;
    if (!present && worker.launch->check)
      raise(thread, "missing-lanes", thread->site, kNone, "the shuffle reads lane %d, which takes no part in it", source);
    thread->results[0] = present ? lanes[source]->operands[0] : ~0u;
    thread->results[1] = in_range;
  });
}

static void broadcast(Thread* const* lanes, u32 group, u32 first, u32 second) {
  for_each_bit(group, [&](int lane) { lanes[lane]->results[0] = first, lanes[lane]->results[1] = second; });
}

static void vote(Thread* const* lanes, u32 group) {
  u32 ballot = 0;
  for_each_bit(group, [&](int lane) { ballot |= lanes[lane]->operands[0] << lane; });
  broadcast(lanes, group, ballot, group & ~ballot);
}

static void match(Thread* const* lanes, u32 group, bool all) {
  for_each_bit(group, [&](int lane) {
    const u32* mine = lanes[lane]->operands;
    u32 equal = 0;
    for_each_bit(group, [&](int other) {
      equal |= u32(lanes[other]->operands[0] == mine[0] && lanes[other]->operands[1] == mine[1]) << other;
    });
    broadcast(lanes, 1u << lane, all && equal != group ? 0 : equal, equal == group);
  });
}

static void reduce(Thread* const* lanes, u32 group, Wait kind) {
  u32 total = kind == kReduceMin || kind == kReduceAnd ? ~0u : 0;
  for_each_bit(group, [&](int lane) {
    const u32 value = lanes[lane]->operands[0];
    switch (kind) {
      case kReduceAdd: total += value; break;
      case kReduceMin: total = value < total ? value : total; break;
      case kReduceMax: total = value > total ? value : total; break;
      case kReduceAnd: total &= value; break;
      case kReduceOr: total |= value; break;
      default: total ^= value;
    }
  });
  broadcast(lanes, group, total, 0);
}

static void serve(Worker& worker, Thread* const* lanes, u32 group, Thread* leader) {
  const Wait wait = leader->wait;
  if (wait >= kLdmatrix && group != ~0u)
    raise(leader, "missing-lanes", leader->site, kNone, "a matrix instruction needs all 32 lanes, not %#010x", group);
  if (wait == kNamedBarrier || wait == kNamedBarrierArrive) return arrive_at_named_barrier(worker, lanes, group);
  if (wait == kAlignedClusterWait)
    return for_each_bit(group, [&](int lane) { lanes[lane]->wait = kInClusterBarrier; });
  if (wait == kWgmmaWait && worker.cluster_size > 1) return wait_for_warpgroup(lanes);
  if (wait >= kWgmma)
    serve_wgmma(lanes);
  else if (wait == kMma)
    mma_sync(lanes);
  else if (wait >= kStmatrix)
    stmatrix(lanes, wait == kStmatrixTrans);
  else if (wait >= kLdmatrix)
    ldmatrix(lanes, wait == kLdmatrixTrans);
  else if (wait >= kReduceAdd)
    reduce(lanes, group, wait);
  else if (wait >= kMatchAny)
    match(lanes, group, wait == kMatchAll);
  else if (wait == kVote)
    vote(lanes, group);
  else if (wait >= kShuffleUp)
    shuffle(worker, lanes, group, wait);
  else if (wait == kWarpBarrier)
    worker.warp_epoch_start = ++worker.clock;
  else
    broadcast(lanes, group, group, 0);
  for_each_bit(group, [&](int lane) { lanes[lane]->wait = kRunnable; });
}

// Since Volta, lanes may meet from different places in the code, except at .aligned instructions.
static bool waits_with(const Thread* thread, const Thread* leader) {
  if (thread->wait != leader->wait) return false;
  if (leader->wait <= kNamedBarrierArrive || leader->wait >= kLdmatrix) return thread->site == leader->site;
  return thread->mask == leader->mask;
}

// A warp that feeds the tensor cores meets all the time, and always as a whole.
static bool is_at_one_matrix_instruction(Thread* const* lanes, u32 count) {
  const Thread* leader = lanes[0];
  if (count < 32 || leader->wait < kLdmatrix) return false;
  u32 differences = 0;
#pragma GCC unroll 32
  for (int lane = 1; lane < 32; ++lane) differences |= (lanes[lane]->site ^ leader->site) | (lanes[lane]->wait ^ leader->wait);
  return differences == 0;
}

// Serves every operation whose lanes have all arrived. False if there was none.
static bool serve_warp(Worker& worker, Thread* const* lanes, u32 count) {
  if (is_at_one_matrix_instruction(lanes, count)) {
    if (worker.launch->sectors_seen) count_traces(worker);
    serve(worker, lanes, ~0u, lanes[0]);
    return true;
  }
  u32 alive = 0, waiting = 0;
  for (u32 lane = 0; lane < count; ++lane) {
    alive |= u32(lanes[lane]->wait != kExited) << lane;
    waiting |= u32(lanes[lane]->wait >= kActiveMask) << lane;
  }
  bool served = false;
  while (waiting) {
    Thread* leader = lanes[__builtin_ctz(waiting)];
    u32 group = 0;
    for_each_bit(waiting, [&](int lane) { group |= u32(waits_with(lanes[lane], leader)) << lane; });
    waiting &= ~group;
    if (leader->wait != kActiveMask) {
      if (const u32 outsiders = group & ~leader->mask)
        raise(lanes[__builtin_ctz(outsiders)], "missing-lanes", leader->site, kNone,
              "the lane is not in its own mask %#010x", leader->mask);
      if (group != (leader->mask & alive)) continue;
    }
    if (group == alive && worker.launch->sectors_seen) count_traces(worker);
    serve(worker, lanes, group, leader);
    served = true;
  }
  return served;
}

}  // namespace ep_emulator

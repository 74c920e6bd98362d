// wgmma, a warp's 16 rows at a time. The result is computed at once, and pending_registers.py sees to it that
// nothing reads it early. Shared memory counts as read from the instruction until its wait.
//
// In a cluster, a warp's wait also covers the rows of the other three. CUTLASS's multicast pipeline relies on that:
// one thread of a warpgroup frees a stage for each peer.
#pragma once

#include "checker.h"
#include "mma.h"

namespace ep_emulator {

constexpr int kSlotScaleD = 6;
constexpr u32 kMaxN = 256;

// Calls visit(offset, line, k) for each 16-byte chunk. In a transposed matrix it runs along the lines from `line`.
// Otherwise it runs along K, and `k` says which half of K it holds.
template <class Visit>
static void for_each_chunk(const SharedMatrix& matrix, Visit visit) {
  const auto field = [&](int shift) { return u32(matrix.descriptor >> shift & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  const u32 mode = matrix.descriptor >> 62, swizzle = mode ? 256 >> mode : 0, pitch = mode ? swizzle : 16;
  const u32 end = matrix.first_line + matrix.lines;
  if (!matrix.is_transposed) {
    for (u32 line = matrix.first_line; line < end; ++line)
      for (u32 half = 0; half < 2; ++half)
        visit(swizzled(start + line / 8 * stride + line % 8 * pitch + half * (mode ? 16 : leading), swizzle),
              line - matrix.first_line, half);
    return;
  }
  for (u32 k = 0; k < 16; ++k)
    for (u32 line = matrix.first_line; line < end; line += 8) {
      const u32 across = 2 * line / pitch * (mode ? leading : stride) + 2 * line % pitch;
      const u32 down = k / 8 * (mode ? stride : leading) + k % 8 * pitch;
      visit(swizzled(start + across + down, swizzle), line - matrix.first_line, k);
    }
}

inline u32 warpgroup_of(Thread* thread) { return kFirstWarpgroup + thread->rank / 128; }

static void check_matrix(Thread* thread, const SharedMatrix& matrix, bool is_at_wait) {
  Worker& worker = worker_of(thread);
  for_each_chunk(matrix, [&](u32 offset, u32, u32) {
    if (offset + 16 > worker.shared_spans[0].end)
      raise(thread, "shared-out-of-bounds", matrix.site, kNone, "a descriptor reaches shared byte %u of %u", offset,
            worker.shared_spans[0].end);
    const bool is_pending = worker.shared_state[offset] == kPending;
    if (is_at_wait && (is_pending || worker.history->writes[offset / 16][0].time > matrix.issued))
      raise(thread, "shared-race", matrix.site, kNone, "shared byte %u is overwritten before the wait for this wgmma",
            offset);
    if (!all_defined<16>(worker.shared_state + offset, kDefined))
      raise(thread, is_pending ? "async-copy" : "uninitialised-shared-read", matrix.site, kNone,
            "reads shared byte %u, %s", offset,
            is_pending ? "before the wait for the copy that fills it" : "which nothing has written");
    if (worker.cluster_size == 1) return note_read(thread, worker, offset, 16, "reads", matrix.site);
    check_writes(thread, worker, offset, 16, "reads", matrix.site);
    // A warpgroup's time counts its groups.
    stamp_read(thread, worker, offset, 16, warpgroup_of(thread), worker.cluster->start + matrix.group + 1);
  });
}

template <u32 Lines>
void gather_shared(Thread* thread, SharedMatrix matrix, Format format, Tile<Lines>& tile) {
  Worker& worker = worker_of(thread);
  if (matrix.descriptor & 0x3fffc000c000c000)
    raise(thread, "shared-out-of-bounds", thread->site, kNone, "the descriptor %#llx has a base offset or stray bits",
          matrix.descriptor);
  if (worker.launch->check) {
    Warp& warp = warp_of(thread);
    matrix.site = thread->site, matrix.group = warp.groups_committed, matrix.issued = worker.cluster->now;
    check_matrix(thread, matrix, false);
    warp.being_read.push_back(matrix);
  }
  with_decoder(format, [&](auto element, auto decode) {
    constexpr u32 per_chunk = 16 / sizeof element;
    for_each_chunk(matrix, [&](u32 offset, u32 line, u32 k) {
      const auto* chunk = (const decltype(element)*)(worker.shared + offset % kSharedCapacity);
      if (matrix.is_transposed)
        for (u32 n = 0; n < 8; ++n) tile[k][line + n] = decode(chunk[n]);
      else
        for (u32 n = 0; n < per_chunk; ++n) tile[k * per_chunk + n][line] = decode(chunk[n]);
    });
  });
}

static u64 descriptor(const Thread* thread, int slot) { return *(const u64*)(thread->operands + slot); }

[[gnu::noinline]] static void issue_wgmma(Thread* const* lanes) {
  Thread* leader = lanes[0];
  const MmaForm& form = *leader->form;
  Warp& warp = warp_of(leader);
  ++warp.wgmmas;
  if (worker_of(leader).launch->check) {
    if (!warp.is_fenced) raise(leader, "wgmma-register", leader->site, kNone, "no wgmma.fence comes before this wgmma");
    for (u32 lane = 1; lane < 32; ++lane)
      if ((!form.a_in_registers && descriptor(lanes[lane], kSlotA) != descriptor(leader, kSlotA)) ||
          memcmp(lanes[lane]->operands + kSlotB, leader->operands + kSlotB, 12))
        raise(lanes[lane], "missing-lanes", leader->site, kNone, "the lanes give this wgmma different operands");
  }
  Tile<16> a;
  static thread_local Tile<kMaxN>* const b = new Tile<kMaxN>[1];  // too large for some threads' stacks
  if (form.a_in_registers) gather_fragments(lanes, kSlotA, form.a, form.k, a);
  else gather_shared(leader, {descriptor(leader, kSlotA), leader->rank / 32 % 4 * 16, 16, form.transposes_a}, form.a, a);
  gather_shared(leader, {descriptor(leader, kSlotB), 0, form.n, form.transposes_b}, form.b, *b);
  if (!leader->operands[kSlotScaleD])
    for (u32 lane = 0; lane < 32; ++lane)
      for (u32 n = 0; n < form.n / 2; ++n) *(u32*)((u8*)lanes[lane] + form.accumulators[n]) = 0;
  multiply_add(lanes, form, a, *b);
}

// Ends the waits for groups that all four warps have committed.
static void resume_warpgroup(Thread* thread) {
  Worker& worker = worker_of(thread);
  const u32 first = thread->rank / 128 * 4, end = std::min<u32>(first + 4, worker.thread_count / 32);
  u32 committed = ~0u;
  for (u32 number = first; number < end; ++number) committed = std::min(committed, worker.warps[number].groups_committed);
  for (u32 number = first; number < end; ++number) {
    Warp& warp = worker.warps[number];
    if (worker.thread(32 * number)->wait != kInWgmmaWait || warp.groups_awaited > committed) continue;
    for (u32 lane = 0; lane < 32; ++lane) worker.thread(32 * number + lane)->wait = kRunnable;
    if (!worker.has_clocks) continue;
    u32& heard = warp.clock.heard[agent_in(worker, warpgroup_of(thread))];
    heard = std::max(heard, worker.cluster->start + warp.groups_awaited);
    const auto is_pending = [&](const SharedMatrix& matrix) { return matrix.group >= warp.groups_awaited; };
    warp.being_read.erase(warp.being_read.begin(), std::find_if(warp.being_read.begin(), warp.being_read.end(), is_pending));
  }
}

static void wait_for_warpgroup(Thread* const* lanes) {
  Warp& warp = warp_of(lanes[0]);
  warp.groups_awaited = warp.groups_committed - std::min(warp.groups_committed, lanes[0]->operands[0]);
  for (u32 lane = 0; lane < 32; ++lane) lanes[lane]->wait = kInWgmmaWait;
  resume_warpgroup(lanes[0]);
}

static void serve_wgmma(Thread* const* lanes) {
  Thread* leader = lanes[0];
  Warp& warp = warp_of(leader);
  if (leader->wait == kWgmma) return issue_wgmma(lanes);
  if (leader->wait == kWgmmaFence) warp.is_fenced = true;
  if (leader->wait == kWgmmaCommit) ++warp.groups_committed;
  if (leader->wait == kWgmmaCommit && worker_of(leader).cluster_size > 1) {
    worker_of(leader).cluster->now += worker_of(leader).has_clocks;  // keeps ahead of the warpgroup's time
    resume_warpgroup(leader);
  }
  if (leader->wait != kWgmmaWait) return;
  auto matrix = warp.being_read.begin();
  for (; matrix != warp.being_read.end() && matrix->group + leader->operands[0] < warp.groups_committed; ++matrix)
    check_matrix(leader, *matrix, true);
  warp.being_read.erase(warp.being_read.begin(), matrix);
}

void touch_pending_register(Thread* thread, u32 site) {
  if (worker_of(thread).launch->check)
    raise(thread, "wgmma-register", site, kNone, "uses a register of a wgmma, on some path before the wait for it");
}

}  // namespace ep_emulator

// Memory accesses that go through the runtime: all of them when checking or profiling, and otherwise
// atomics, generic addresses, indexed local memory and parameters, and asynchronous copies.
#pragma once

#include "peers.h"
#include "profiler.h"

namespace ep_emulator {

template <int Width>
static void check_private(Thread* thread, u64 address, u32 size, const char* space, u32 site) {
  if (address >= size || address + Width > size)
    raise(thread, "out-of-bounds", site, kNone, "accesses %d bytes at byte %lld of %s, of which there are %u", Width,
          s64(address), space, size);
  if (address % Width) report_misaligned(thread, address, Width, site);
}

// The kind of access is no template argument here, which keeps the runtime quick to build.
template <int Width>
[[gnu::noinline]] static u8* access_global(Thread* thread, u64 address, u32 site, Access access, bool traced = true) {
  const Worker& worker = worker_of(thread);
  if (worker.launch->check) {
    check_global<Width>(thread, address, site, access);
  } else {
    if ((address ^ kHeapOrigin) > worker.heap_mask)
      raise(thread, "out-of-bounds", site, kNone, "the address %#llx lies outside device memory", address);
    if (address % Width) report_misaligned(thread, address, Width, site);
  }
  if (worker.launch->sectors_seen && traced)
    trace_access(thread, false, access, address & worker.heap_mask, Width, site);
  return worker.heap + (address & worker.heap_mask);
}

template <int Width>
[[gnu::noinline]] static u8* access_shared(Thread* thread, u32 address, u32 site, Access access, bool traced = true) {
  const Worker& worker = worker_of(thread);
  if (worker.launch->check)
    check_shared<Width>(thread, address, site, access);
  else if (address % Width)
    report_misaligned(thread, address, Width, site);
  if (worker.launch->sectors_seen && traced) trace_access(thread, true, access, address % kSharedCapacity, Width, site);
  return worker.shared + address % kSharedCapacity;
}

template <int Width>
[[gnu::noinline]] static u8* access_cluster(Thread* thread, u32 address, u32 site, Access access) {
  Worker& owner = owner_of(thread, address, site);
  address &= kInBlockMask;
  if (&owner == &worker_of(thread)) return access_shared<Width>(thread, address, site, access);
  if (address % Width) report_misaligned(thread, address, Width, site);
  if (owner.launch->check) check_remote(thread, owner, address, Width, access, site);
  if (owner.launch->sectors_seen) trace_access(thread, true, access, address % kSharedCapacity, Width, site);
  return owner.shared + address % kSharedCapacity;
}

// The target counts as written twice: now, against earlier readers, and at the wait, against later ones.
template <int Width>
static void issue_copy(Thread* thread, PendingCopy& copy, u64 source, u32 taken, u32 site) {
  if (taken > Width) raise(thread, "async-copy", site, kNone, "the source size %u exceeds the copy's %d", taken, Width);
  Worker& worker = worker_of(thread);
  if (taken == Width) {
    memcpy(copy.data, resolve_global<kRead, Width>(thread, source, site), Width);
  } else if (taken) {
    if (source % Width) report_misaligned(thread, source, Width, site);
    for (u32 byte = 0; byte < taken; ++byte)
      copy.data[byte] = *access_global<1>(thread, source + byte, site, kRead, false);
    if (worker.launch->sectors_seen) trace_access(thread, false, kRead, source & worker.heap_mask, Width, site);
  }
  memset(resolve_shared<kWrite, Width>(thread, copy.target, site), 0xff, Width);
  if (worker.launch->check) memset(worker.shared_state + copy.target % kSharedCapacity, kPending, Width);
}

template <int Width>
static void complete_copy(Thread* thread, const PendingCopy& copy, u32 site) {
  Worker& worker = worker_of(thread);
  if (worker.launch->check) memset(worker.shared_state + copy.target % kSharedCapacity, 0, Width);
  memcpy(access_shared<Width>(thread, copy.target, site, kWrite, false), copy.data, Width);
}

static bool is_instrumented(const Worker& worker) { return worker.launch->check || worker.launch->sectors_seen; }

[[gnu::always_inline]] inline AsyncCopies& copies_of(Thread* thread) {
  Worker& worker = worker_of(thread);
  if (worker.copies.empty()) worker.copies.resize(worker.thread_count);
  return worker.copies[thread->rank];
}

template <Access Kind, int Width>
[[gnu::noinline]] u8* resolve_global(Thread* thread, u64 address, u32 site) {
  if (fast_check_global<Kind, Width>(thread, address)) return thread->block->heap + (address & thread->block->heap_mask);
  return access_global<Width>(thread, address, site, Kind);
}

template <Access Kind, int Width>
[[gnu::noinline]] u8* resolve_shared(Thread* thread, u64 address, u32 site) {
  if (Kind == kRead && Width == 16 && fast_check_shared(thread, address))
    return thread->block->shared + address % kSharedCapacity;
  return access_shared<Width>(thread, address, site, Kind);
}

template <Access Kind, int Width>
u8* resolve_cluster(Thread* thread, u64 address, u32 site) {
  return access_cluster<Width>(thread, address, site, Kind);
}

template <Access Kind, int Width>
[[gnu::noinline]] u8* resolve_local(Thread* thread, u64 address, u32 site) {
  check_private<Width>(thread, address, worker_of(thread).launch->local_bytes, "the thread's local memory", site);
  return (u8*)(thread + 1) + address;
}

template <Access Kind, int Width>
[[gnu::noinline]] u8* resolve_param(Thread* thread, u64 address, u32 site) {
  check_private<Width>(thread, address, worker_of(thread).launch->parameter_bytes, "the kernel's parameters", site);
  if (writes(Kind)) raise(thread, "read-only-write", site, kNone, "writes a parameter of the kernel");
  return (u8*)thread->block->parameters + address;
}

template <Access Kind, int Width>
u8* resolve_generic(Thread* thread, u64 address, u32 site) {
  if (!in_window(address)) return resolve_global<Kind, Width>(thread, address, site);
  if (address >= kParameterWindow) return resolve_param<Kind, Width>(thread, address - kParameterWindow, site);
  if (address >= kLocalWindow) return resolve_local<Kind, Width>(thread, address - kLocalWindow, site);
  if (thread->block->cluster_size > 1 || u32(address) >> kPeerShift == 1)
    return access_cluster<Width>(thread, address, site, Kind == kCachedRead ? kRead : Kind);
  return resolve_shared<Kind == kCachedRead ? kRead : Kind, Width>(thread, address - kSharedWindow, site);
}

#define INSTANTIATE_WIDTHS(space, kind)                     \
  template u8* resolve_##space<kind, 1>(Thread*, u64, u32); \
  template u8* resolve_##space<kind, 2>(Thread*, u64, u32); \
  template u8* resolve_##space<kind, 4>(Thread*, u64, u32); \
  template u8* resolve_##space<kind, 8>(Thread*, u64, u32); \
  template u8* resolve_##space<kind, 16>(Thread*, u64, u32);
#define INSTANTIATE_KINDS(space)          \
  INSTANTIATE_WIDTHS(space, kRead)        \
  INSTANTIATE_WIDTHS(space, kStrongRead)  \
  INSTANTIATE_WIDTHS(space, kWrite)       \
  INSTANTIATE_WIDTHS(space, kStrongWrite) \
  INSTANTIATE_WIDTHS(space, kAtomic)
INSTANTIATE_KINDS(global)
INSTANTIATE_KINDS(shared)
INSTANTIATE_KINDS(cluster)
INSTANTIATE_KINDS(local)
INSTANTIATE_KINDS(generic)
INSTANTIATE_WIDTHS(global, kCachedRead)
INSTANTIATE_WIDTHS(generic, kCachedRead)
INSTANTIATE_WIDTHS(param, kRead)

// `address` is a multiple of 16.
static void read_in_bulk(Thread* thread, u8* into, u64 address, u32 bytes, u32 site) {
  u32 done = 0;
  for (; done + 16 <= bytes; done += 16)
    memcpy(into + done, access_global<16>(thread, address + done, site, kRead, false), 16);
  for (; done < bytes; ++done) into[done] = *access_global<1>(thread, address + done, site, kRead, false);
  Worker& worker = worker_of(thread);
  if (worker.launch->sectors_seen && bytes) count_bulk(worker, kRead, address & worker.heap_mask, bytes);
}

// The data arrives as late as the ISA allows, at the wait, and junk stands in for it until then.
void cp_async(Thread* thread, u64 target, u64 source, u32 width, u32 taken, u32 site) {
  AsyncCopies& copies = copies_of(thread);
  Worker& worker = worker_of(thread);
  PendingCopy& copy = copies.pending.emplace_back();
  copy.target = target, copy.width = width, copy.group = copies.groups_committed;
  const bool is_usual = width == 16 && (taken == 16 || taken == 0) && (target | source) % 16 == 0;
  if (is_usual && !is_instrumented(worker) && (source ^ kHeapOrigin) <= worker.heap_mask) {
    if (taken) memcpy(copy.data, worker.heap + (source & worker.heap_mask), 16);
    memset(worker.shared + target % kSharedCapacity, 0xff, 16);
    return;
  }
  (width == 16 ? issue_copy<16> : width == 8 ? issue_copy<8> : issue_copy<4>)(thread, copy, source, taken, site);
}

void cp_async_commit(Thread* thread) { ++copies_of(thread).groups_committed; }

void cp_async_wait(Thread* thread, u32 groups_left, u32 site) {
  auto& [pending, groups_committed] = copies_of(thread);
  auto copy = pending.begin();
  Worker& worker = worker_of(thread);
  for (; copy != pending.end() && copy->group + groups_left < groups_committed; ++copy) {
    if (copy->width == 16 && !is_instrumented(worker))
      memcpy(worker.shared + copy->target % kSharedCapacity, copy->data, 16);
    else
      (copy->width == 16  ? complete_copy<16>
       : copy->width == 8 ? complete_copy<8>
                          : complete_copy<4>)(thread, *copy, site);
  }
  pending.erase(pending.begin(), copy);
}

}  // namespace ep_emulator

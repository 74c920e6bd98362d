// The state of a running block and of its cluster, and how they report a fault.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <vector>

#include "launch.h"
#include "pool.h"

namespace ep_emulator {

constexpr u32 kMaxWarps = 32, kMaxMbarriers = 96, kMaxClusterSize = 8;
constexpr u32 kChunks = kSharedCapacity / 16;

// The agents of clocks.h. Each block of a cluster has kAgents numbers: its warps, its warpgroups and its mbarriers.
constexpr u32 kFirstWarpgroup = kMaxWarps, kReaders = kFirstWarpgroup + kMaxWarps / 4, kFirstMbarrier = kReaders;
constexpr u32 kClusterBarrier = kFirstMbarrier + kMaxMbarriers;  // its time is the number of completed phases
constexpr u32 kAgents = (kClusterBarrier + 8) / 8 * 8;

// Empty until it hears anything, so that it costs nothing without the checks.
struct VectorClock {
  std::vector<u32> heard;

  void join(const VectorClock& other) {
    typedef u32 Many __attribute__((vector_size(32), aligned(4)));
    if (heard.size() < other.heard.size()) heard.resize(other.heard.size());
    Many* mine = (Many*)heard.data();
    const Many* theirs = (const Many*)other.heard.data();
    for (u32 n = 0, count = other.heard.size() / 8; n < count; ++n) mine[n] = mine[n] > theirs[n] ? mine[n] : theirs[n];
  }
};

// The latest accesses to shared memory. Time never goes back, so what earlier blocks left here need not be cleared.
struct SharedHistory {
  u32 blocks;  // for whose readers it has room
  struct Write {
    u32 time;
    u16 agent;
    u8 bytes;  // a bit for each
  } writes[kChunks][4];  // for each word
  struct Read {
    u32 time, bytes;
  } reads[][kChunks];  // kReaders rows for each block
};

// One 64-bit summary of past accesses for each 16, 4 and 1 bytes. See races.h.
struct Cells {
  u64* level[3];
};

struct PendingCopy {
  u64 target;
  u32 width, group;
  u8 data[16];
};

struct AsyncCopies {
  std::vector<PendingCopy> pending;
  u32 groups_committed;
};

// Within each run of 8 rows of `swizzle` bytes, bits 7 and up of an offset flip those that number its 16-byte chunk.
inline u32 swizzled(u32 offset, u32 swizzle) { return swizzle ? offset ^ (offset >> 3 & (swizzle - 16)) : offset; }

struct PendingBox {
  u32 offset, swizzle, site;
  std::vector<u8> data;
};

// A TMA store: the box in shared memory, and where its rows go.
struct PendingStore {
  struct Row {
    u8* target;
    u32 start, bytes;  // in the box
  };
  u32 rank, group;  // of the thread, and among its bulk groups
  bool is_read;
  PendingBox box;
  std::vector<Row> rows;
};

struct Mbarrier {
  u32 address, agent, count, pending, parity;
  s64 bytes;  // that the phase still expects
  std::vector<PendingBox> boxes;
  VectorClock gathered, released;  // from all arrivals, and from those of the completed phases
  u32 creator, created;            // the agent and its time
  u32 announced;  // the phase of the cluster's barrier that follows its fence.mbarrier_init, or 0
};

struct NamedBarrier {
  u32 count, arrived, waiting;  // of threads; and a bit for each warp
  u32 tally[2];
  VectorClock gathered;
};

// An operand of a wgmma, as far as one warp reads it.
struct SharedMatrix {
  u64 descriptor;
  u32 first_line, lines;
  bool is_transposed;
  u32 site, group, issued;
};

struct Warp {
  VectorClock clock;
  VectorClock fenced;  // at its last fence, which a relaxed arrival passes on
  std::vector<SharedMatrix> being_read;
  u32 wgmmas, groups_committed, groups_awaited;
  bool is_fenced;
};

// The accesses that the lanes of one warp made at one instruction, the nth of each lane together.
struct SiteTrace {
  struct Request {
    u32 lanes;
    u64 address[32];
  };
  std::vector<Request> requests;
  u32 executed[32];
  u32 width;
  Access access;
};

// Accesses that a block made from `start` to `fence` on its worker's clock, and then released.
struct Release {
  u64 start, fence;
};

// The last access by a warp of another block, which this block must outlive.
struct RemoteAccess {
  Thread* thread;
  u32 site, time;
  u32 phase;  // of the cluster's barrier: the next at which the thread arrives
};

struct Worker;

// A host thread. It runs one cluster at a time, which is one block unless the kernel declares more.
struct Cluster {
  Worker* blocks[kMaxClusterSize];
  u32 size;
  jmp_buf abandon;
  u32 phases;                      // that its barrier has completed
  bool has_arrivals, has_release;  // in the current phase
  VectorClock gathered, released;
  u32 start, now;  // the time of clocks.h
};

// Runs one block of each cluster, one warp at a time.
struct Worker : Block {
  Launch* launch;
  Cluster* cluster;
  u32 number;  // the host thread's times the cluster's size, plus the rank
  u32 thread_count;
  u64 linear_block;
  std::vector<u128> frames;
  // A masked access may start at the last byte.
  std::vector<u128> shared_storage = std::vector<u128>(kSharedCapacity / 16 + 1, ~u128(0));
  bool has_exited;
  f64 watched_since;                // negative until the watchdog first looks at this block
  std::vector<AsyncCopies> copies;  // by thread; empty until the launch issues one
  std::vector<Warp> warps;          // these three serve warp-specialised kernels
  std::vector<Mbarrier> mbarriers;
  NamedBarrier barriers[16];
  std::vector<PendingStore> stores;
  std::vector<u32> bulk_groups;  // committed, by thread; empty until the block uses them

  // The checker's clock advances at each new block, barrier, warp barrier and fence.
  u64 clock, block_start, epoch_start, warp_epoch_start;
  u64 cluster_epoch_start;  // 0 until the cluster's barrier has ordered anything
  const Region* regions;
  u32 fast_region_count;  // those that fast_check_global may use: none unless checking and not profiling
  bool observed;          // the block has made an atomic or strong read
  std::vector<Release> releases;
  std::vector<SharedSpan> shared_spans;
  u8* shared_state;
  Cells shared_cells;
  bool has_clocks;  // a warp-specialised kernel is being checked
  SharedHistory* history;
  std::vector<RemoteAccess> remote_accesses;  // kMaxWarps for each block of the cluster

  std::vector<SiteTrace> traces;
  std::vector<u32> live_traces;
  Counts counts;

  Thread* thread(u32 rank) { return (Thread*)((u8*)frames.data() + u64(rank) * launch->frame_bytes); }
};

inline Worker& worker_of(Thread* thread) { return *static_cast<Worker*>(thread->block); }
inline Warp& warp_of(Thread* thread) { return worker_of(thread).warps[thread->rank / 32]; }

template <class Visit>
void for_each_bit(u32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

static Cluster* clusters[kMaxWorkers];
static pthread_mutex_t results_lock = PTHREAD_MUTEX_INITIALIZER;  // guards the launch's report and counts
static u64 failed_block;

// Records the fault and abandons the block. Callers hold nothing that needs a destructor.
[[noreturn, gnu::cold, gnu::format(printf, 5, 6)]]
static void raise(Thread* thread, const char* kind, u32 site, u32 region, const char* format, ...) {
  Worker& worker = worker_of(thread);
  pthread_mutex_lock(&results_lock);
  if (worker.linear_block < failed_block) {
    __atomic_store_n(&failed_block, worker.linear_block, __ATOMIC_RELAXED);
    Report& report = worker.launch->report;
    report = {kind, worker.linear_block, site, thread->rank, region, {}};
    va_list values;
    va_start(values, format);
    vsnprintf(report.text, sizeof report.text, format, values);
    va_end(values);
  }
  pthread_mutex_unlock(&results_lock);
  _longjmp(worker.cluster->abandon, 1);
}

}  // namespace ep_emulator

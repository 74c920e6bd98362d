// What a translated kernel and the runtime share. Every kernel parses this, so it includes nothing.
#pragma once

namespace ep_emulator {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using s128 = __int128;
using f32 = float;
using f64 = double;

// A device address is kHeapOrigin plus an offset into the heap. When checking, the bits from
// kRegionTagShift up name the argument that a pointer came from. heap.py and launcher.py agree.
constexpr u64 kHeapOrigin = 1ull << 44;
constexpr int kRegionTagShift = 48;
// Generic addresses of the other spaces: a window plus the address in that space.
constexpr u64 kSharedWindow = 1ull << 45;
constexpr u64 kLocalWindow = kSharedWindow + (1ull << 32);
constexpr u64 kParameterWindow = kSharedWindow + (2ull << 32);
constexpr int kSharedTagShift = 20;
constexpr u32 kSharedCapacity = 1 << 18;
// In a shared::cluster address, the bits from here up hold a block's rank plus one, or 0 for the thread's own block.
constexpr int kPeerShift = 28;
constexpr u32 kInBlockMask = (1u << kPeerShift) - 1;

// mapa, of a shared or a generic address. A rank outside the cluster is reported where the address is used.
inline u64 map_to_peer(u64 address, u32 rank) {
  return (address & ~u64(~kInBlockMask)) | (rank < 14 ? rank + 1 : 15) << kPeerShift;
}

inline bool in_window(u64 address) { return address - kSharedWindow < 3ull << 32; }

// What a suspended thread waits for.
enum Wait : u32 {
  kRunnable,
  kExited,
  kBarrier,
  kReducingBarrier,
  kInNamedBarrier,  // its warp has arrived
  kInClusterBarrier,
  kInWgmmaWait,  // for the other warps of its warpgroup
  kPolling,      // an mbarrier
  // The rest are served within a warp.
  kActiveMask,
  kAlignedClusterArrive,
  kAlignedClusterWait,
  kNamedBarrier,
  kNamedBarrierArrive,
  kWarpBarrier,
  kShuffleUp,
  kShuffleDown,
  kShuffleBfly,
  kShuffleIdx,
  kVote,
  kMatchAny,
  kMatchAll,
  kReduceAdd,
  kReduceMin,
  kReduceMax,
  kReduceAnd,
  kReduceOr,
  kReduceXor,
  kLdmatrix,
  kLdmatrixTrans,
  kStmatrix,
  kStmatrixTrans,
  kMma,
  kWgmma,
  kWgmmaFence,
  kWgmmaCommit,
  kWgmmaWait,
};

enum Format : u8 { kF16, kBF16, kTF32, kE4M3, kE5M2, kF32, kS8, kU8, kS32 };

// The shape and types of one mma.sync or wgmma instruction.
struct MmaForm {
  u32 n, k;
  Format d, a, b;
  bool saturates;
  // The rest is for wgmma.
  bool a_in_registers, transposes_a, transposes_b;
  const u32* accumulators;  // their offsets in a thread's frame
};

// A strong access is volatile or has a memory order; a cached read goes through the read-only cache.
enum Access { kRead, kCachedRead, kStrongRead, kWrite, kStrongWrite, kAtomic };

struct Block {
  u8* heap;
  u64 heap_mask;
  u8* shared;
  const u8* parameters;
  u64 module;  // the address of the kernel's .global and .const variables
  u32 index[3], size[3], grid[3];
  u32 cluster_rank, cluster_size;  // a cluster is a run of blocks along x
  u32 dynamic_shared_bytes;
  u32 watchdog_countdown;  // in loop iterations
  u64 nanoseconds;         // they pass only while all threads wait
};

// The head of a frame. The thread's local memory follows at once, then its saved registers.
struct alignas(16) Thread {
  Block* block;
  u32 site;  // the instruction at which it is suspended
  Wait wait;
  u32 index[3];
  u32 rank;  // its linear index in the block
  u32 mask;  // the lanes that it waits for
  alignas(8) u32 operands[7];  // of the operation that it waits for
  u32 results[4];
  const MmaForm* form;
  bool is_before_pdl_wait;  // it has yet to execute the kernel's griddepcontrol.wait
  bool owes_cluster_wait;   // it has arrived at the cluster's barrier
  u32 cluster_arrivals;
};

// Each gives the host's pointer to the bytes of an access, or raises a fault.
template <Access, int Width>
u8* resolve_global(Thread*, u64 address, u32 site);
template <Access, int Width>
u8* resolve_shared(Thread*, u64 address, u32 site);
template <Access, int Width>
u8* resolve_cluster(Thread*, u64 address, u32 site);
template <Access, int Width>
u8* resolve_local(Thread*, u64 address, u32 site);
template <Access, int Width>
u8* resolve_param(Thread*, u64 address, u32 site);
template <Access, int Width>
u8* resolve_generic(Thread*, u64 address, u32 site);

void cp_async(Thread*, u64 target, u64 source, u32 width, u32 taken, u32 site);
void cp_async_commit(Thread*);
void cp_async_wait(Thread*, u32 groups_left, u32 site);
void mbarrier_init(Thread*, u32 address, u32 count, u32 site);
void mbarrier_inval(Thread*, u32 address, u32 site);
void mbarrier_arrive(Thread*, u32 address, u32 count, u32 bytes, bool may_be_remote, u32 site);
void fence_mbarrier_init(Thread*);
void cluster_arrive(Thread*, bool releases, u32 site);
void cluster_acquire(Thread*, u32 site);
void store_async(Thread*, u32 target, const void* data, u32 bytes, u32 mbarrier, u32 site);
constexpr u32 kNoMulticast = ~0u;
void tma_load(Thread*, u32 target, u64 map, u32 mbarrier, const s32* coordinates, u32 rank, bool is_im2col, u32 blocks,
              u32 site);
void tma_prefetch(Thread*, u64 map, const s32* coordinates, u32 rank, bool is_im2col, u32 site);
void bulk_load(Thread*, u32 target, u64 address, u32 bytes, u32 mbarrier, u32 site);
void bulk_prefetch(Thread*, u64 address, u32 bytes, u32 site);
void tma_store(Thread*, u64 map, const s32* coordinates, u32 rank, u32 source, u32 site);
void bulk_commit(Thread*);
void bulk_wait(Thread*, u32 groups_left, bool only_reads);
[[gnu::cold]] void touch_pending_register(Thread*, u32 site);
void fence(Thread*);
void wait_for_predecessors(Thread*);
[[gnu::cold]] void check_progress(Thread*, u32 site);
[[noreturn, gnu::cold]] void trap(Thread*, u32 site);
[[noreturn, gnu::cold]] void report_wild_access(Thread*);

}  // namespace ep_emulator

// Without checks an address is masked into the heap or the block's shared memory, so it cannot harm the
// process. Stray bits are gathered and looked at once, which keeps branches out of the kernel's loops.
#define GLOBAL_AT(address) (stray |= (address) ^ kHeapOrigin, heap + ((address) & heap_mask))
#define SHARED_AT(address) (shared + ((u32)(address) & (kSharedCapacity - 1)))

#define COUNT_ITERATION(site) \
  if (--block->watchdog_countdown == 0) check_progress(thread, site)

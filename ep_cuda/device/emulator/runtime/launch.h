// What Python passes to the runtime, and gets back. native.py builds its ctypes structs from this text and
// from Block in thread.h, so a field is a number, a pointer, another struct or an array with a literal length.
#pragma once

#include "thread.h"

namespace ep_emulator {

constexpr u32 kNone = ~0u;  // no site, thread or region
constexpr u64 kNoBlock = ~0ull;

struct Report {
  const char* kind;  // a FaultKind of faults.py; null unless there was a fault
  u64 block;         // linear; kNoBlock if the fault belongs to the launch as a whole
  u32 site, rank;
  u32 region;  // its name replaces {} in the text
  char text[256];
};

struct Counts {
  u64 bytes_read, bytes_written, global_requests, sectors, least_sectors, distinct_sectors;
  u64 shared_requests, bank_conflicts;
  u64 global_widths[5], shared_widths[5];  // accesses by threads, indexed by log2 of the width
};

enum Mode { kReadMode, kWriteMode, kUpdateMode };

struct Region {
  u64 start, bytes;
  u64 mode;  // a Mode
  u64 allocation_start, allocation_bytes;
  u8* shadow;  // the allocation's: a state for each byte, then its race cells
  bool is_constant;
  bool contended;  // some argument may write these bytes; set by the checker
};

struct SharedSpan {
  u32 start, end;
};

using Advance = void (*)(Thread*);

struct Launch {
  Advance advance;
  Block block;      // what is the same for all blocks
  Region* regions;  // the first holds the module's variables
  const SharedSpan* shared_spans;
  u8* sectors_seen;  // a zeroed bit for each sector of the heap; null unless profiling
  f64 block_seconds;
  u32 frame_bytes, local_bytes, parameter_bytes;
  u32 region_count, shared_span_count;
  u32 check, workers;
  bool is_warp_specialised;  // the kernel uses named barriers, mbarriers, TMA, wgmma or clusters
  bool uses_pdl;             // it has a griddepcontrol.wait, so the launches before it may still be running
  bool has_waited;           // some thread has executed that
  Report report;
  Counts counts;
};

// A TMA descriptor: the fields of TmaLayout. The address leads, so that the checker tags it as it does a pointer.
struct TensorMap {
  u64 address, unused, strides[4];
  u32 sizes[5], magic;
  u16 box[5];
  s16 lower_corner[3], upper_corner[3];
  u8 steps[3];
  u8 rank, element_bytes, swizzle, rounds_to_tf32;
};

}  // namespace ep_emulator

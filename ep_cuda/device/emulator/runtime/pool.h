// Persistent host threads that share out the items of one job at a time.
#pragma once

#include "thread.h"

namespace ep_emulator {

constexpr u32 kMaxWorkers = 64;  // a race cell has six bits for the worker

// Calls job(context, number) on the caller, which is number 0, and on up to `most` - 1 helpers. The caller
// does not wait for a helper that has yet to wake, so each call must take work until none is left.
void share_out(u64 most, void (*job)(void* context, u32 number), void* context);

template <class Job>
void share_out(u64 most, Job job) {
  share_out(most, [](void* context, u32 number) { (*(Job*)context)(number); }, &job);
}

}  // namespace ep_emulator

// The runtime's entry point: spreads the blocks of a launch over the workers and collects its fault.
#include "launch.h"

#include <fenv.h>
#include <stdarg.h>
#include <stdio.h>

#include "numerics.h"
#include "pool.h"

namespace ep_emulator {
namespace {

pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t results_lock = PTHREAD_MUTEX_INITIALIZER;  // guards the launch's report and counts
u64 next_block, failed_block;
Worker* workers[kMaxWorkers];

u64 block_count(const Launch& launch) { return u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]; }

// Blocks start in order, and those before a faulty one still run, so the first faulty block is reported.
void run_blocks(Worker& worker) {
  const u64 count = block_count(*worker.launch);
  const u64 batch = clamp<u64>(count / (16 * worker.launch->workers), 1, 64);
  for (;;) {
    const u64 first = __atomic_fetch_add(&next_block, batch, __ATOMIC_RELAXED);
    for (u64 block = first; block < first + batch; ++block) {
      if (block >= count || block > __atomic_load_n(&failed_block, __ATOMIC_RELAXED)) return;
      worker.linear_block = block;
      run_block(worker);
    }
  }
}

void work_on(Launch& launch, u32 number) {
  if (!workers[number]) workers[number] = new Worker();
  Worker& worker = *workers[number];
  worker.launch = &launch;
  worker.number = number;

  fenv_t environment;  // another library may have switched this thread to flushing denormals
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);
  prepare_worker(worker);
  if (_setjmp(worker.abandon) == 0) run_blocks(worker);
  fesetenv(&environment);

  pthread_mutex_lock(&results_lock);
  for (u32 i = 0; i < sizeof(Counts) / sizeof(u64); ++i) ((u64*)&launch.counts)[i] += ((u64*)&worker.counts)[i];
  pthread_mutex_unlock(&results_lock);
}

}  // namespace

Worker& worker_numbered(u32 number) { return *workers[number]; }

bool launch_has_failed() { return __atomic_load_n(&failed_block, __ATOMIC_RELAXED) != kNoBlock; }

void raise(Thread* thread, Fault fault, u32 site, u32 region, const char* format, ...) {
  Worker& worker = worker_of(thread);
  pthread_mutex_lock(&results_lock);
  if (worker.linear_block < failed_block) {
    __atomic_store_n(&failed_block, worker.linear_block, __ATOMIC_RELAXED);
    Report& report = worker.launch->report;
    report = {worker.linear_block, true, fault, site, thread->rank, region, {}};
    va_list values;
    va_start(values, format);
    vsnprintf(report.text, sizeof report.text, format, values);
    va_end(values);
  }
  pthread_mutex_unlock(&results_lock);
  _longjmp(worker.abandon, 1);
}

extern "C" void ep_emulator_run(Launch* launch) {
  // The thread that held these at a fork does not exist in the child.
  [[maybe_unused]] static const int unlock_after_fork = pthread_atfork(nullptr, nullptr, [] {
    pthread_mutex_init(&one_launch, nullptr);
    pthread_mutex_init(&results_lock, nullptr);
  });
  pthread_mutex_lock(&one_launch);
  next_block = 0;
  failed_block = kNoBlock;
  if (launch->check) begin_checks(*launch);
  share_out(clamp<u64>(block_count(*launch), 1, launch->workers), [&](u32 number) { work_on(*launch, number); });
  if (launch->check) end_checks(*launch);
  pthread_mutex_unlock(&one_launch);
}

}  // namespace ep_emulator

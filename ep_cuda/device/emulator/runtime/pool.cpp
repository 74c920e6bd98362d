// Spreads the blocks of a launch over persistent host threads. The caller is the first of them.
#include <fenv.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "launch.h"
#include "numerics.h"

namespace ep_emulator {
namespace {

struct Pool {
  pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // guards the rest, and the launch's report and counts
  pthread_cond_t offered = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
  Launch* launch = nullptr;
  u32 helpers = 0, vacancies = 0, joined = 0, busy = 0;
  u64 next_block = 0, failed_block = kNoBlock;
} pool;

Worker* workers[kMaxWorkers];

u64 block_count(const Launch& launch) { return u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]; }

// Blocks start in order, and those before a faulty one still run, so the first faulty block is reported.
void run_blocks(Worker& worker) {
  const u64 count = block_count(*worker.launch);
  const u64 batch = clamp<u64>(count / (16 * worker.launch->workers), 1, 64);
  for (;;) {
    const u64 first = __atomic_fetch_add(&pool.next_block, batch, __ATOMIC_RELAXED);
    for (u64 block = first; block < first + batch; ++block) {
      if (block >= count || block > __atomic_load_n(&pool.failed_block, __ATOMIC_RELAXED)) return;
      worker.linear_block = block;
      run_block(worker);
    }
  }
}

// Called, and returns, with the lock held.
void take_part(Launch& launch) {
  const u32 number = pool.joined++;
  if (!workers[number]) workers[number] = new Worker();
  Worker& worker = *workers[number];
  worker.launch = &launch;
  worker.number = number;
  worker.releases.clear();
  ++pool.busy;
  pthread_mutex_unlock(&pool.lock);

  fenv_t environment;  // another library may have switched this thread to flushing denormals
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);
  prepare_worker(worker);
  if (_setjmp(worker.abandon) == 0) run_blocks(worker);
  fesetenv(&environment);

  pthread_mutex_lock(&pool.lock);
  for (u32 i = 0; i < sizeof(Counts) / sizeof(u64); ++i) ((u64*)&launch.counts)[i] += ((u64*)&worker.counts)[i];
  if (--pool.busy == 0) pthread_cond_signal(&pool.finished);
}

void* help(void*) {
  pthread_mutex_lock(&pool.lock);
  for (;;) {
    while (pool.vacancies == 0) pthread_cond_wait(&pool.offered, &pool.lock);
    --pool.vacancies;
    take_part(*pool.launch);
  }
}

// If the system refuses a thread, fewer do the work.
void start_helpers(u32 wanted) {
  static const int forget_after_fork = pthread_atfork(nullptr, nullptr, [] { pool = Pool(); });
  (void)forget_after_fork;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for Python's threads
  for (pthread_t id; pool.helpers < wanted && pthread_create(&id, nullptr, help, nullptr) == 0; ++pool.helpers)
    pthread_detach(id);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

Worker& worker_numbered(u32 number) { return *workers[number]; }

bool launch_has_failed() { return __atomic_load_n(&pool.failed_block, __ATOMIC_RELAXED) != kNoBlock; }

void raise(Thread* thread, Fault fault, u32 site, u32 region, const char* format, ...) {
  Worker& worker = worker_of(thread);
  pthread_mutex_lock(&pool.lock);
  if (worker.linear_block < pool.failed_block) {
    __atomic_store_n(&pool.failed_block, worker.linear_block, __ATOMIC_RELAXED);
    Report& report = worker.launch->report;
    report = {worker.linear_block, true, fault, site, thread->rank, region, {}};
    va_list values;
    va_start(values, format);
    vsnprintf(report.text, sizeof report.text, format, values);
    va_end(values);
  }
  pthread_mutex_unlock(&pool.lock);
  _longjmp(worker.abandon, 1);
}

extern "C" void ep_emulator_run(Launch* launch) {
  pthread_mutex_lock(&pool.one_launch);
  if (launch->check) begin_checks(*launch);
  const u32 helpers = clamp<u64>(block_count(*launch), 1, clamp(launch->workers, 1u, kMaxWorkers)) - 1;

  pthread_mutex_lock(&pool.lock);
  if (pool.helpers < helpers) start_helpers(helpers);
  pool.launch = launch;
  pool.next_block = pool.joined = 0;
  pool.failed_block = kNoBlock;
  pool.vacancies = helpers;
  if (helpers) pthread_cond_broadcast(&pool.offered);
  take_part(*launch);
  pool.vacancies = 0;  // a short launch does not wait for helpers that have yet to wake
  while (pool.busy) pthread_cond_wait(&pool.finished, &pool.lock);
  pthread_mutex_unlock(&pool.lock);

  if (launch->check) end_checks(*launch);
  pthread_mutex_unlock(&pool.one_launch);
}

}  // namespace ep_emulator

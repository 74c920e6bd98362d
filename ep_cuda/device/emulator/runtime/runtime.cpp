// The runtime's entry point: spreads the clusters of a launch over the host threads and collects its fault.
//
// This is the only translation unit. Kernels link to the functions that thread.h and numerics.h declare.
#include <fenv.h>

#include "cluster.h"
#include "rounding.h"

namespace ep_emulator {

static pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;
static u64 next_cluster;

static u64 cluster_count(const Block& block) {
  return u64(block.grid[0] / block.cluster_size) * block.grid[1] * block.grid[2];
}

// Clusters start in order, and those before a faulty one still run, so the first faulty one is reported.
[[gnu::noinline]] static void run_clusters(Cluster& cluster, const Launch& launch) {
  const u64 count = cluster_count(launch.block);
  const u64 batch = clamp<u64>(count / (16 * launch.workers), 1, 64);
  for (;;) {
    const u64 first = __atomic_fetch_add(&next_cluster, batch, __ATOMIC_RELAXED);
    for (u64 number = first; number < first + batch; ++number) {
      if (number >= count || number * cluster.size > __atomic_load_n(&failed_block, __ATOMIC_RELAXED)) return;
      run_cluster(cluster, number * cluster.size);
    }
  }
}

static void work_on(Launch& launch, u32 number) {
  if (!clusters[number]) clusters[number] = new Cluster();
  Cluster& cluster = *clusters[number];
  cluster.size = launch.block.cluster_size;
  for (u32 rank = 0; rank < cluster.size; ++rank) {
    if (!cluster.blocks[rank]) cluster.blocks[rank] = new Worker();
    Worker& worker = *cluster.blocks[rank];
    worker.launch = &launch;
    worker.cluster = &cluster;
    worker.number = number * cluster.size + rank;
    prepare_worker(worker, rank);
  }

  fenv_t environment;  // another library may have switched this thread to flushing denormals
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);
  if (_setjmp(cluster.abandon) == 0) run_clusters(cluster, launch);
  fesetenv(&environment);

  pthread_mutex_lock(&results_lock);
  for (u32 rank = 0; rank < cluster.size; ++rank)
    for (u32 i = 0; i < sizeof(Counts) / sizeof(u64); ++i)
      ((u64*)&launch.counts)[i] += ((u64*)&cluster.blocks[rank]->counts)[i];
  pthread_mutex_unlock(&results_lock);
}

extern "C" void ep_emulator_run(Launch* launch) {
  // The thread that held these at a fork does not exist in the child.
  [[maybe_unused]] static const int unlock_after_fork = pthread_atfork(nullptr, nullptr, [] {
    pthread_mutex_init(&one_launch, nullptr);
    pthread_mutex_init(&results_lock, nullptr);
  });
  pthread_mutex_lock(&one_launch);
  next_cluster = 0;
  failed_block = kNoBlock;
  if (launch->check) begin_checks(*launch);
  const u32 most = std::min(launch->workers, kMaxWorkers / launch->block.cluster_size);
  run_in_parallel(clamp<u64>(cluster_count(launch->block), 1, most), [&](u32 number) { work_on(*launch, number); });
  if (launch->check) end_checks(*launch);
  pthread_mutex_unlock(&one_launch);
}

}  // namespace ep_emulator

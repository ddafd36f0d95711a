// Task scheduling. No reduction crosses tasks, so results do not depend on the thread count.
#pragma once

#include <omp.h>

#include <memory>

#include "strip.h"

namespace aggnn::cpu {

// The process has one OpenMP runtime, so these are the threads that torch's own operators use.
struct ThreadPool {
  int64_t thread_count;

  // Calls function(task, workspace) for each task < task_count. `workspace` has workspace_size uninitialized strips.
  template <typename Function>
  void run_tasks(int64_t task_count, int64_t workspace_size, Function function) const {
    // Allocated outside the parallel region, so that std::bad_alloc can propagate.
    const std::unique_ptr<Strip[]> memory(new Strip[thread_count * workspace_size]);
    // Large enough for each task to prefetch for the next, and small enough to balance the load if a core is busy.
    const int64_t chunk_size = std::max<int64_t>(1, task_count / (16 * thread_count));
#pragma omp parallel for schedule(dynamic, chunk_size) num_threads(thread_count) if (task_count > 1)
    for (int64_t i = 0; i < task_count; ++i) function(i, memory.get() + omp_get_thread_num() * workspace_size);
  }
};

// A task that processes one strip of the `size` columns of an item, such as a node.
struct StripTask {
  int64_t item, start, width;  // width = size - start, which may exceed kStripSize

  static int64_t count_tasks(int64_t item_count, int64_t size) { return item_count * ceil_div(size, kStripSize); }

  StripTask(int64_t index, int64_t size)
      : item(index / count_tasks(1, size)), start(index % count_tasks(1, size) * kStripSize), width(size - start) {}
};

}  // namespace aggnn::cpu

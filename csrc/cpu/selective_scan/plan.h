// Chooses how a selective scan is divided among threads.
#pragma once

#include <algorithm>

#include "params/scan_update.h"

namespace ssm::cpu::selective_scan {

using ssm::selective_scan::BackwardParams;
using ssm::selective_scan::ForwardParams;
using ssm::selective_scan::Shape;

inline constexpr int kMinTaskChannels = 16;
inline constexpr int kMaxTaskChannels = 256;

// A task is some channels of one group and batch row, over the whole length.
struct Plan {
  int task_channels;
  int64_t group_tasks, tasks;
  int threads;
};

// Wide tasks share the work on B and C, and narrow ones occupy more threads.
inline Plan plan_with_tasks(const Shape& shape, int threads, int64_t enough_tasks,
                            int max_channels) {
  for (int channels = max_channels;; channels /= 2) {
    const int64_t group_tasks = ceil_div(shape.group_channels(), channels);
    const int64_t tasks = shape.batch * shape.groups * group_tasks;
    if (tasks >= enough_tasks || channels == kMinTaskChannels) {
      return {.task_channels = channels,
              .group_tasks = group_tasks,
              .tasks = tasks,
              .threads = std::max(threads, 1)};
    }
  }
}

// Where time is contiguous each channel is a stream of its own, and fewer stay in the caches.
inline Plan plan(const ForwardParams& params, int threads) {
  constexpr int kTasksPerThread = 4, kMaxStreams = 64;
  const bool time_contiguous = params.in.x.stride[2] == 1;
  return plan_with_tasks(params.shape, threads, kTasksPerThread * threads,
                         time_contiguous ? kMaxStreams : kMaxTaskChannels);
}

inline Plan plan(const SelectiveScanUpdate& update, int threads) {
  return plan(update.scan, threads);
}

// The width sets the order of the gradients' sums, so it follows from the shape alone.
inline Plan plan(const BackwardParams& params, int threads) {
  constexpr int kEnoughTasks = 16, kMaxChannels = 128;
  return plan_with_tasks(params.shape, threads, kEnoughTasks, kMaxChannels);
}

}  // namespace ssm::cpu::selective_scan

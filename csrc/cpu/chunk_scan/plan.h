// Chooses how a chunk scan is divided among threads.
#pragma once

#include <algorithm>

#include "params/chunk_stages.h"

namespace ssm::cpu::chunk_scan {

using ssm::chunk_scan::BackwardParams;
using ssm::chunk_scan::ForwardParams;
using ssm::chunk_scan::ReadoutBackwardParams;
using ssm::chunk_scan::ReadoutParams;
using ssm::chunk_scan::Shape;
using ssm::chunk_scan::StatesBackwardParams;
using ssm::chunk_scan::StatesParams;

inline constexpr int kChunkSteps = 32;
inline constexpr int kMaxTaskHeads = 12;

// P is cut only between the pairs of vectors that a product takes together.
inline constexpr int kSliceChannels = 32;

// A task is a slice of the channels of some heads of one group and batch row, over the whole
// length.
struct Plan {
  int task_heads;
  int64_t task_channels;
  int64_t slices, group_tasks, tasks;  // Of a head, of a group's slice, and in all.
  int threads;
};

// The quickest division, in units of one head's work. The heads of a task share the work on B and
// C, and each slice of a head works out its decays again.
inline Plan divide(const Shape& shape, int threads, int most_heads, bool may_slice) {
  constexpr double kSharedWork = 0.35, kDecayWork = 0.15;
  const int64_t pieces = std::max<int64_t>(ceil_div(shape.head_dim, kSliceChannels), 1);
  const int64_t most_cuts = may_slice ? std::clamp<int64_t>(threads, 1, pieces) : 1;
  Plan best{};
  double least = 0;
  for (int64_t cuts = 1; cuts <= most_cuts; ++cuts) {
    const int64_t task_pieces = ceil_div(pieces, cuts), slices = ceil_div(pieces, task_pieces);
    const double head_work = kDecayWork + (1 - kDecayWork) * task_pieces / pieces;
    for (int heads = 1; heads <= most_heads; ++heads) {
      const int64_t group_tasks = ceil_div(shape.group_heads(), heads);
      const int64_t tasks = shape.batch * shape.groups * group_tasks * slices;
      const auto busy = static_cast<int>(std::max<int64_t>(std::min<int64_t>(threads, tasks), 1));
      const double time = ceil_div(tasks, busy) * (heads * head_work + kSharedWork);
      if (best.threads > 0 && time >= least) continue;
      best = {heads, task_pieces * kSliceChannels, slices, group_tasks, tasks, busy}, least = time;
    }
  }
  return best;
}

// The states of a task's heads should stay in L2.
inline Plan plan(const ForwardParams& params, int threads) {
  return divide(params.shape, threads, kMaxTaskHeads, true);
}

// A task keeps the state of every chunk of its heads. They stay whole, as the gradients of dt and
// A are sums over P whose bits would otherwise depend on the threads.
inline Plan plan(const BackwardParams& params, int threads) {
  return divide(params.shape, threads, 4, false);
}

}  // namespace ssm::cpu::chunk_scan

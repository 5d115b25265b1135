// Chooses how a chunk scan is divided among threads.
#pragma once

#include <algorithm>
#include <type_traits>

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

// The backward pass adds up the parameters' gradients for each span, and cuts time only between
// spans. So their bits do not depend on the threads.
inline constexpr int kSpanSteps = 8 * kChunkSteps;

// A task is a slice of the channels of some heads of one group and batch row. In the scan's
// backward pass it is run once for each segment of time.
struct Plan {
  int task_heads;
  int64_t task_channels;
  int64_t slices, group_tasks, tasks;  // Of a head, of a group's slice, and in all.
  int64_t segments, segment_steps;
  int threads;
};

inline int64_t span_count(const Shape& shape) { return ceil_div(shape.length, kSpanSteps); }

// Where a head may be cut, if whole ones would leave threads idle.
enum class Cut { kNowhere, kChannels, kTime };

// The quickest division, in units of one head's work. The heads of a task share the work on B and
// C. Each slice of a head works out its decays again, and each segment carries the state and its
// gradient across all the others.
inline Plan divide(const Shape& shape, int threads, int most_heads, Cut cut) {
  constexpr double kSharedWork = 0.35, kDecayWork = 0.15, kCarryWork = 0.2;
  const bool in_time = cut == Cut::kTime;
  const int64_t spans = std::max<int64_t>(span_count(shape), 1);
  const int64_t widths = std::max<int64_t>(ceil_div(shape.head_dim, kSliceChannels), 1);
  const int64_t pieces = in_time ? spans : widths;
  const int64_t most_cuts = cut == Cut::kNowhere ? 1 : std::clamp<int64_t>(threads, 1, pieces);
  Plan best{};
  double least = 0;
  for (int64_t cuts = 1; cuts <= most_cuts; ++cuts) {
    const int64_t task_pieces = ceil_div(pieces, cuts), parts = ceil_div(pieces, task_pieces);
    const double share = 1.0 * task_pieces / pieces;
    const double head_work = share + (1 - share) * (in_time ? kCarryWork : kDecayWork);
    const double shared_work = kSharedWork * (in_time ? head_work : 1);
    const int64_t slices = in_time ? 1 : parts, segments = in_time ? parts : 1;
    for (int heads = 1; heads <= most_heads; ++heads) {
      const int64_t group_tasks = ceil_div(shape.group_heads(), heads);
      const int64_t tasks = shape.batch * shape.groups * group_tasks * slices;
      const auto busy =
          static_cast<int>(std::clamp<int64_t>(tasks * segments, 1, std::max(threads, 1)));
      const double time = ceil_div(tasks * segments, busy) * (heads * head_work + shared_work);
      if (best.threads > 0 && time >= least) continue;
      least = time;
      best = {
          heads,    (in_time ? widths : task_pieces) * kSliceChannels, slices, group_tasks, tasks,
          segments, (in_time ? task_pieces : spans) * kSpanSteps,      busy};
    }
  }
  return best;
}

// The states of a task's heads should stay in L2.
inline Plan plan(const ForwardParams& params, int threads) {
  return divide(params.shape, threads, kMaxTaskHeads, Cut::kChannels);
}

// A task keeps the state of every chunk of its heads, so it takes more than a few only while they
// need little memory. P stays whole, as the gradients of dt and A are sums over it whose bits would
// otherwise depend on the threads.
template <typename Params>
std::enable_if_t<std::is_base_of_v<BackwardParams, Params>, Plan> plan(const Params& params,
                                                                       int threads) {
  constexpr int64_t kFewHeads = 4, kCheckpointFloats = (16 << 20) / sizeof(float);
  const Shape& s = params.shape;
  const int64_t padded = ceil_div(s.head_dim, kSliceChannels) * kSliceChannels;
  const int64_t head_floats = ceil_div(s.length, kChunkSteps) * s.states * padded;
  const int64_t fitting = kCheckpointFloats / std::max<int64_t>(head_floats, 1);
  return divide(s, threads, std::clamp<int64_t>(fitting, kFewHeads, kMaxTaskHeads),
                std::is_same_v<Params, BackwardParams> ? Cut::kTime : Cut::kNowhere);
}

}  // namespace ssm::cpu::chunk_scan

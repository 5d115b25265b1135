// Chooses how a chunk scan is divided among threads.
#pragma once

#include <algorithm>
#include <type_traits>

#include "params/chunk_stages.h"
#include "params/scan_update.h"

namespace ssm::cpu::chunk_scan {

using ssm::chunk_scan::BackwardParams;
using ssm::chunk_scan::ForwardParams;
using ssm::chunk_scan::ReadoutBackwardParams;
using ssm::chunk_scan::ReadoutParams;
using ssm::chunk_scan::Shape;
using ssm::chunk_scan::StatesBackwardParams;
using ssm::chunk_scan::StatesParams;

// A chunk has so many rows in its products. A step is one row, or in Mamba-3 one for each rank.
inline constexpr int kChunkSteps = 32;
inline constexpr int kMaxTaskHeads = 12;

// P is cut only between the pairs of vectors that a product takes together.
inline constexpr int kMinTileChannels = 32;

// The backward pass sums the parameters' gradients over blocks of so many chunks, and splits the
// sequence only between such blocks. So the bits of those gradients do not depend on the threads.
inline constexpr int kSumBlockChunks = 8;

// This says how a batch row is cut into chunks and into blocks of them.
struct Chunking {
  int ranks, chunk_steps, sum_block_steps;
  int64_t chunks, sum_blocks;
};

inline Chunking chunking_of(const Shape& shape, int ranks = 1) {
  const int chunk_steps = kChunkSteps / ranks, sum_block_steps = kSumBlockChunks * chunk_steps;
  return {.ranks = ranks,
          .chunk_steps = chunk_steps,
          .sum_block_steps = sum_block_steps,
          .chunks = ceil_div(shape.length, chunk_steps),
          .sum_blocks = ceil_div(shape.length, sum_block_steps)};
}

// A task has some heads of one group and batch row, and one tile of their channels. In the scan's
// backward pass it is run once for each split of the sequence.
struct Plan {
  Chunking chunking;
  int task_heads;
  int64_t task_channels;
  int64_t head_tiles;   // P is cut into so many tiles.
  int64_t group_tasks;  // So many tasks share the heads of a group, for each tile.
  int64_t tasks;
  int64_t splits, split_steps;
  int threads;
};

// This says where a head may be cut, if whole heads would leave threads idle.
enum class Cut { kNowhere, kChannels, kTime };

// Finds the quickest division, in units of one head's work. The heads of a task share the work on B
// and C. Each tile of a head works out its decays again, and each split passes the state and its
// gradient through all the others.
inline Plan divide(const Shape& shape, int threads, int max_heads, Cut cut, int ranks = 1) {
  const Chunking chunking = chunking_of(shape, ranks);
  constexpr double kSharedWork = 0.35, kDecayWork = 0.15, kStatePassingWork = 0.2;
  const bool in_time = cut == Cut::kTime;
  const int64_t time_units = std::max<int64_t>(chunking.sum_blocks, 1);
  const int64_t channel_units = std::max<int64_t>(ceil_div(shape.head_dim, kMinTileChannels), 1);
  const int64_t units = in_time ? time_units : channel_units;
  const int64_t max_parts = cut == Cut::kNowhere ? 1 : std::clamp<int64_t>(threads, 1, units);
  Plan best{};
  double best_time = 0;
  for (int64_t requested = 1; requested <= max_parts; ++requested) {
    const int64_t task_units = ceil_div(units, requested), parts = ceil_div(units, task_units);
    const double share = 1.0 * task_units / units;
    const double head_work = share + (1 - share) * (in_time ? kStatePassingWork : kDecayWork);
    const double shared_work = kSharedWork * (in_time ? head_work : 1);
    const int64_t head_tiles = in_time ? 1 : parts, splits = in_time ? parts : 1;
    for (int heads = 1; heads <= max_heads; ++heads) {
      const int64_t group_tasks = ceil_div(shape.group_heads(), heads);
      const int64_t tasks = shape.batch * shape.groups * group_tasks * head_tiles;
      const auto busy =
          static_cast<int>(std::clamp<int64_t>(tasks * splits, 1, std::max(threads, 1)));
      const double time = ceil_div(tasks * splits, busy) * (heads * head_work + shared_work);
      if (best.threads > 0 && time >= best_time) continue;
      best_time = time;
      best = {.chunking = chunking,
              .task_heads = heads,
              .task_channels = (in_time ? channel_units : task_units) * kMinTileChannels,
              .head_tiles = head_tiles,
              .group_tasks = group_tasks,
              .tasks = tasks,
              .splits = splits,
              .split_steps = (in_time ? task_units : time_units) * chunking.sum_block_steps,
              .threads = busy};
    }
  }
  return best;
}

// The states of a task's heads should stay in L2.
inline Plan plan(const ForwardParams& params, int threads) {
  return divide(params.shape, threads, kMaxTaskHeads, Cut::kChannels);
}

inline Plan plan(const ChunkScanUpdate& update, int threads) { return plan(update.scan, threads); }

// In a backward pass a task keeps the state of every chunk of its heads, so it takes more than a
// few only while they need little memory.
inline int max_backward_heads(const Shape& s, int ranks = 1) {
  constexpr int64_t kFewHeads = 4, kCheckpointFloats = (16 << 20) / sizeof(float);
  const int64_t padded = ceil_div(s.head_dim, kMinTileChannels) * kMinTileChannels;
  const int64_t head_floats = chunking_of(s, ranks).chunks * s.states * padded;
  const int64_t fitting = kCheckpointFloats / std::max<int64_t>(head_floats, 1);
  return std::clamp<int64_t>(fitting, kFewHeads, kMaxTaskHeads);
}

// P stays whole, as the gradients of dt and A are sums over it whose bits would otherwise depend on
// the threads.
template <typename Params>
std::enable_if_t<std::is_base_of_v<BackwardParams, Params>, Plan> plan(const Params& params,
                                                                       int threads) {
  return divide(params.shape, threads, max_backward_heads(params.shape),
                std::is_same_v<Params, BackwardParams> ? Cut::kTime : Cut::kNowhere);
}

}  // namespace ssm::cpu::chunk_scan

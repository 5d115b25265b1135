// The division of a recurrence that has one number of state for each channel. This header needs no
// CUDA toolkit.
//
// A column is one channel of one batch row. A block takes a tile: 32 columns, and for each of its
// warps a segment of steps. Consecutive tiles of the same columns form groups; see exchange.cuh.
#pragma once

#include <algorithm>

#include "cuda/common/device.h"
#include "params/recurrence.h"

namespace ssm::cuda::affine {

inline constexpr int kColumns = 32, kSegments = 8, kThreads = kColumns * kSegments;

struct Plan {
  int64_t group_tiles;
};

// A group is about the tiles of the same columns that the GPU works on at one time.
inline Plan plan(const StepShape& s, const Device& device) {
  constexpr int64_t kResidentBlocks = 2, kMostGroupTiles = 32;
  const int64_t strips = std::max<int64_t>(ceil_div(s.batch * s.dim, kColumns), 1);
  return {std::min(ceil_div(kResidentBlocks * device.multiprocessors, strips), kMostGroupTiles)};
}

}  // namespace ssm::cuda::affine

// Which steps of which column a thread owns.
#pragma once

#include "cuda/common/affine/plan.h"
#include "cuda/common/divisor.cuh"
#include "cuda/common/sequences.cuh"

namespace ssm::cuda::affine {

struct Grid {
  StepShape shape;
  int64_t columns, strips, tiles;
  Divisor by_strips;
  Boundaries boundaries;
  bool reverse;

  // Even a scan without steps has a tile, which passes its state on.
  Grid(const StepShape& s, int segment_steps, const Sequences& sequences, bool reverse,
       Workspace& workspace)
      : shape(s),
        columns(s.batch * s.dim),
        strips(ceil_div(columns, kColumns)),
        tiles(std::max<int64_t>(ceil_div(s.length, kSegments * segment_steps), 1)),
        by_strips(strips),
        boundaries(sequences, s.batch, s.length, workspace),
        reverse(reverse) {}
};

// Its steps are in the order of the scan. Tiles and warps are in the order in which the state
// flows, which in the backward pass is the opposite.
template <int kSteps>
struct Segment {
  static_assert(kWarpSize % kSteps == 0);
  static constexpr uint32_t kAllSteps = (uint64_t{1} << kSteps) - 1;

  int64_t tile, column, batch, channel;
  int64_t time;  // Of step 0, which like any other may not exist.
  bool reverse, has_column;
  bool has_step_before;
  uint32_t existing = 0, starts = 0;  // A bit for each step.

  __device__ __forceinline__ Segment(const Grid& grid, bool backward) : reverse(grid.reverse) {
    unsigned block = blockIdx.x;
    column = int64_t{grid.by_strips.take(block)} * kColumns + threadIdx.x % kColumns;
    tile = block, has_column = column < grid.columns;
    batch = column / grid.shape.dim, channel = column - batch * grid.shape.dim;

    // Positions are as in sequences.cuh.
    const int64_t flow = tile * kSegments + threadIdx.x / kColumns;
    const int64_t position = (backward ? grid.tiles * kSegments - 1 - flow : flow) * kSteps;
    const int64_t padded = grid.boundaries.tiles * kWarpSize;
    const int64_t begin = reverse ? padded - grid.shape.length : 0, end = begin + grid.shape.length;
    time = reverse ? padded - 1 - position : position;
    has_step_before = has_column && position > begin && position < end;
    const auto below = [&](int64_t limit) {
      return kAllSteps >> (kSteps - min(max(limit - position, int64_t{0}), int64_t{kSteps}));
    };
    if (has_column) existing = below(end) & ~below(begin);
    const Edges edges = grid.boundaries.of_tile(batch, position / kWarpSize, existing != 0);
    starts = edges.starts >> position % kWarpSize & kAllSteps;
  }

  __device__ __forceinline__ bool has(int i) const { return existing >> i & 1; }

  // Whether the state before this step is zero.
  __device__ __forceinline__ bool restarts(int i) const { return starts >> i & 1; }
};

}  // namespace ssm::cuda::affine

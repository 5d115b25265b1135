// How the kernels for the steps, their gradients and the phases' advances divide a call.
//
// A block has one chunk of 16 heads at a time. dt, A and trap usually have the heads side by side,
// so neighbouring threads move those with one token. The tile kernels' buffers have time side by
// side, so a warp moves those of one head. Shared memory lies between the two.
#pragma once

#include "cuda/chunk_scan/mamba3/steps.cuh"
#include "cuda/common/divisor.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

inline constexpr int kHeads = 16, kThreads = kHeads * kWarpSize;
inline constexpr int kTokensAtOnce = kThreads / kHeads;

// A number for each head and token of a block's chunk, and for the token after it.
using OfTokens = float[kHeads][kChunkSteps + 1];

struct StepGrid {
  ChunkTable table;
  int heads, grid_chunks;
  Divisor by_heads, by_chunks;  // These take a block's index apart.

  StepGrid() = default;
  StepGrid(const Problem& p, const ChunkTable& table)
      : table(table),
        heads(p.shape.heads),
        grid_chunks(step_blocks(p)),
        by_heads(ceil_div(heads, kHeads)),
        by_chunks(grid_chunks) {}

  LaunchShape shape(int64_t batch) const {
    return {batch * grid_chunks * ceil_div(heads, kHeads), kThreads};
  }

  // A block has some heads, and every grid_chunks-th chunk of a batch row from `first` on.
  struct Own {
    int batch, first_head, first;
  };

  __device__ __forceinline__ Own own() const {
    unsigned batch = blockIdx.x;
    const int head = by_heads.take(batch) * kHeads;
    const int first = by_chunks.take(batch);
    return {static_cast<int>(batch), head, first};
  }
};

}  // namespace ssm::cuda::chunk_scan::mamba3

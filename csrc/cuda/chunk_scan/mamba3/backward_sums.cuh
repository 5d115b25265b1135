// What the computing roles of Mamba-3's backward kernel leave in a stage, and where its sums
// go. backward.cuh has the map.
#pragma once

#include "cuda/chunk_scan/backward/block.cuh"
#include "cuda/chunk_scan/mamba3/mixing.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// These belong to one tile along N that turns.
struct PhaseSums {
  float rows[kWarpgroupWarps][kTilePairs];     // The phases' gradients, summed over a warp's rows.
  float leaving[kWarpgroupWarps][kTilePairs];  // Each warp's share of S' x dS.
  float grad_dt[kChunkSteps];                  // What reaches dt through this tile's phases.
};

template <typename Stage>
__device__ __forceinline__ PhaseSums& phase_sums(const Stage& in, int k) {
  return *reinterpret_cast<PhaseSums*>(in.state(kReverse)[k].data);
}

// Returns what reaches dt through the phases, for the rows 2 lane and 2 lane + 1.
template <int kTilesN, typename Stage>
__device__ __forceinline__ float2 read_grad_advances(const Stage& in, const BackwardArgs& args) {
  float2 sum{};
  unrolled<kTilesN>([&](int k) {
    if (!args.mamba3.phases.turns(args.first_state / kTileStates + k)) return;
    sum = add(sum, reinterpret_cast<const float2*>(phase_sums(in, k).grad_dt)[lane()]);
  });
  return sum;
}

// The block's part of a parameter's partial sums is that of its batch row and its first chunk.
template <typename Block>
__device__ __forceinline__ int64_t part_of(const Block& block) {
  return int64_t{block.batch} * block.args.grid_chunks + block.first_chunk;
}

// Returns a block's partial sums for one side's bias, in the launch's tile k.
__device__ __forceinline__ RankSums bias_sums(const HeadChunk& at, int64_t part, int side, int k) {
  const Args& mamba3 = at.mamba3;
  const int64_t rank_stride = int64_t{at.args.heads} * mamba3.state_width;
  const int64_t of_tile = part * at.args.head_tiles.per_head + at.tile.channel / kHeadTileChannels;
  const int64_t offset = (of_tile << mamba3.rank_shift) * rank_stride +
                         int64_t{at.tile.head} * mamba3.state_width + at.tile_n(k) * kTileStates +
                         packed_column(2 * lane());
  return {mamba3.grad.bias[side] + offset, rank_stride, mamba3.token_rows()};
}

}  // namespace ssm::cuda::chunk_scan::mamba3

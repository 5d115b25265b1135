// What the computing roles of Mamba-3's backward kernel leave in a stage, and how the epilogue adds
// it up. backward.cuh has the map.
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

template <typename Block>
__device__ __forceinline__ HeadChunk head_chunk_of(const Block& block, const Chunk& chunk,
                                                   int index) {
  const BackwardArgs& args = block.args;
  return {args,
          args.mamba3,
          block.batch,
          block.group,
          args.head_tiles.at(block.group, block.head_block, index),
          chunk};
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

// The producer's warps share out the sums for the biases and for x_weight. The block's part is that
// of its batch row and its first chunk.
template <typename Mma, int kTilesN>
class ParameterSums {
 public:
  // This starts a prefetch, so it should come before the wait for the terms.
  __device__ __forceinline__ ParameterSums(const HeadChunk& at, int64_t part)
      : at_(at), part_(part), of_bias_(bias_sums()) {
    if (of_bias_.first) of_bias_.prefetch();
  }

  template <typename Stage>
  __device__ __forceinline__ void add(const Stage& in) const {
    if (of_bias_.first)
      of_bias_.add(typename Mma::TensorTile{in.bc(kForward)[tile_n()].data}, side());
    float* const of_weight = at_.mamba3.mixing.grad_x_weight;
    if (warp_in_warpgroup() == kWarpgroupWarps - 1 && of_weight) {
      Mixer<Mma>(at_).weight_sums(of_weight, part_).add(in.copied(kForward), 0);
    }
  }

 private:
  static __device__ __forceinline__ int side() { return warp_in_warpgroup() % 2; }
  static __device__ __forceinline__ int tile_n() { return warp_in_warpgroup() / 2; }

  __device__ __forceinline__ RankSums bias_sums() const {
    const Args& mamba3 = at_.mamba3;
    float* const parts = tile_n() < kTilesN ? mamba3.grad.bias[side()] : nullptr;
    const int64_t rank_stride = int64_t{at_.args.heads} * mamba3.state_width;
    const int64_t of_tile =
        part_ * at_.args.head_tiles.per_head + at_.tile.channel / kHeadTileChannels;
    const int64_t offset = (of_tile << mamba3.rank_shift) * rank_stride +
                           int64_t{at_.tile.head} * mamba3.state_width +
                           at_.tile_n(tile_n()) * kTileStates + packed_column(2 * lane());
    return {parts ? parts + offset : nullptr, rank_stride, mamba3.token_rows()};
  }

  const HeadChunk& at_;
  int64_t part_;
  RankSums of_bias_;
};

}  // namespace ssm::cuda::chunk_scan::mamba3

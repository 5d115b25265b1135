// What the roles of the forward kernel share: a block's work, and its view of shared memory.
#pragma once

#include "cuda/chunk_scan/block.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Mma, int kTilesN, bool kRecomputesPrefix>
struct ForwardBlock : ScanBlock {
  using T = typename Mma::Element;
  using TensorTile = typename Mma::TensorTile;
  using TensorOperand = typename Mma::TensorOperand;

  // In float16 M is multiplied by 2 to this power, which brings its usual values into the middle of
  // the range. Only a row that is still outside gets a scale of its own.
  static constexpr int kScoresShift = kNeedsScale<T> ? 8 : 0;

  // A stage as one head tile sees it. y overwrites x. Mamba-3's dy follows z.
  struct Stage {
    TensorOperand B, C;
    TensorTile x, z;
    Step* steps;
  };

  const ForwardArgs& args;
  ChunkRange range;

  __device__ __forceinline__ explicit ForwardBlock(const ForwardArgs& args)
      : ScanBlock(args, args.splits),
        args(args),
        range(args.chunks, batch, split, args.splits, false) {}

  // Returns the first chunk that the block loads. Those before range.begin are the prefix.
  __device__ __forceinline__ int first_position() const {
    if (!kRecomputesPrefix || range.begin == range.end) return range.begin;
    return range.begin - warp_uniform(range.at(args.chunks, range.begin).preceded_by(false));
  }

  __device__ __forceinline__ HeadTile head_tile(int index) const {
    return args.head_tiles.at(group, head_block, index);
  }

  __device__ __forceinline__ Stage stage(const PipelineState& pipe, int index) const {
    const TensorOperand B{pipe.memory()};
    const TensorTile x{ForwardLayout::x(B, kTilesN).data};
    const TensorTile z = ForwardLayout::z(x, args.head_tiles.per_block);
    Step* const steps = reinterpret_cast<Step*>(ForwardLayout::steps(z, args.gate_tiles));
    return {B, ForwardLayout::C(B, kTilesN), x[index], z[index], steps + index * kChunkSteps};
  }

  __device__ __forceinline__ int lookahead() const {
    return ForwardLayout::lookahead(args.pipeline.stages);
  }

  __device__ __forceinline__ int scores_slot(int position, int index) const {
    return ForwardLayout::scores_slot(lookahead(), position, index);
  }

  static __device__ __forceinline__ OperandTile<T> scores(int slot) {
    return OperandTile<T>{shared_memory}[slot];
  }

  // Only float16 has these.
  __device__ __forceinline__ SharedRowScaling& scores_scaling(int slot) const {
    static_assert(sizeof(SharedRowScaling) == kRowScalingBytes);
    return reinterpret_cast<SharedRowScaling*>(args.pipeline.side_data(shared_memory))[slot];
  }
};

}  // namespace ssm::cuda::chunk_scan

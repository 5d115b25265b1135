// What the roles of the backward kernel share: a block's work, and its view of shared memory.
#pragma once

#include "cuda/chunk_scan/block.cuh"

namespace ssm::cuda::chunk_scan {

// Sums of K[s, t] = (x_s . dy_t) (B_s . C_t) decay(s to t), from which the gradients of dt and of
// the decays follow.
struct ScoreSums {
  float columns[kWarpgroupWarps][kChunkSteps];  // For each t, K dt_s summed over one warp's s < t.
  float rows[kChunkSteps];                      // For each s, K summed over t > s.
  float diagonal[kChunkSteps];                  // K[s, s]
  float x_dot_dy[kChunkSteps];
};

// Where there is a checkpoint for every second chunk, the two chunks of an interval are partners.
// The first lacks its dS and the second lacks its S, so each carries that one across the other
// chunk. Their blocks run at about the same time and read the same checkpoints, one of them from
// L2.
struct Partner {
  bool exists;
  int carries;  // kForward for S, or kReverse for dS.
  Chunk chunk;
};

template <typename Recurrence, typename Mma, int kTilesN>
struct BackwardBlock {
  using T = typename Mma::Element;
  using TensorTile = typename Mma::TensorTile;
  using TensorOperand = typename Mma::TensorOperand;

  static constexpr bool kMayPair =
      Recurrence::kUpdatesState && !Recurrence::kBuildsTiles && Mma::kWgmma && !kIsFloat<T>;

  struct Stage {
    CheckpointTile<T> S;
    TensorOperand x;
    Step *steps, *partner_steps;
    BackwardScalars& scalars;

    // Returns S or dS.
    __device__ __forceinline__ CheckpointTile<T> state(int direction) const {
      return BackwardLayout::matrix(S, direction, kTilesN);
    }
    // Returns x or dy.
    __device__ __forceinline__ TensorOperand activation(int direction) const {
      return x[direction];
    }
    // Returns the same memory in the form in which x or dy lands, and dx leaves.
    __device__ __forceinline__ TensorTile copied(int direction) const {
      return {x[direction].data};
    }
    __device__ __forceinline__ TensorOperand partner_activation() const {
      return activation(BackwardLayout::kPartner);
    }
    __device__ __forceinline__ ScoreSums& score_sums() const {
      static_assert(sizeof(ScoreSums) <= TensorTile::kBytes);
      return *reinterpret_cast<ScoreSums*>(Recurrence::kBuildsTiles ? x[kReverse].data : S.data);
    }
    // Returns the B or C that this head tile uses.
    __device__ __forceinline__ TensorOperand bc(int which) const {
      if constexpr (!Recurrence::kBuildsTiles) return BackwardBlock::bc(which);
      return BackwardLayout::matrix(partner_activation(), which, kTilesN);
    }
    // Under Mamba-3 each head tile has its own dCB^T.
    __device__ __forceinline__ OperandTile<T> own_grad_cb() const { return {S.data}; }
    // These two return the factors that give S or dS, and dy, their true size.
    __device__ __forceinline__ float state_scale(int direction) const {
      return kNeedsScale<T> ? scalars.checkpoint_scale[direction] : 1.0f;
    }
    __device__ __forceinline__ float gate_scale() const {
      return kNeedsScale<T> ? scalars.gate_scale : 1.0f;
    }
  };

  const BackwardArgs& args;
  int batch, group, head_block, head_tiles, first_chunk;

  __device__ __forceinline__ explicit BackwardBlock(const BackwardArgs& args) : args(args) {
    BlockIndex index;
    first_chunk = index.take(args.grid_chunks);
    head_block = index.take(args.head_tiles.head_blocks);
    group = index.take(args.head_tiles.groups);
    batch = index.take(args.batch);
    head_tiles = args.head_tiles.count_in(head_block);
  }

  // Calls body(chunk, phase), with the phase of dCB's barriers. Except under Mamba-3, a block has
  // more than one chunk only if packed sequences have more chunks than the host expected.
  template <typename Body>
  __device__ __forceinline__ void each_chunk(Body body) const {
    int phase = 0;
    for (int index = first_chunk; index < args.chunks.count(batch); index += args.grid_chunks) {
      body(args.chunks.at(batch, index), phase);
      phase ^= 1;
    }
  }

  __device__ __forceinline__ HeadTile head_tile(int index) const {
    return args.head_tiles.at(group, head_block, index);
  }

  __device__ __forceinline__ Partner partner_of(const Chunk& chunk) const {
    const Checkpoints& checkpoints = args.checkpoints[kForward];
    const int carries = checkpoints.opens_interval(chunk, false) ? kReverse : kForward;
    const bool exists = kMayPair && !checkpoints.opens_interval(chunk, carries);
    Partner partner{exists, carries, chunk};
    partner.chunk.start += carries == kReverse ? kChunkSteps : -kChunkSteps;
    return partner;
  }

  // In float16, this returns the factor that gives a chunk's S or dS its true size.
  __device__ __forceinline__ float state_scale(const Chunk& chunk, int direction,
                                               const HeadTile& tile) const {
    const float* const scale =
        args.checkpoints[direction].find_scale(args.chunks, batch, chunk, direction, tile);
    return scale ? *scale : 1.0f;
  }

  // Returns B, C, or the partner's B or C.
  static __device__ __forceinline__ TensorOperand bc(int which) {
    return BackwardLayout::matrix(TensorOperand{shared_memory}, which, kTilesN);
  }

  __device__ __forceinline__ Stage stage(const PipelineState& pipe) const {
    const CheckpointTile<T> S{pipe.memory()};
    Step* const end = reinterpret_cast<Step*>(S.data + args.pipeline.stage_bytes);
    constexpr int kScalarsBytes = sizeof(BackwardScalars);
    char* const scalars = args.pipeline.side_data(shared_memory) + pipe.stage * kScalarsBytes;
    return {S,
            {BackwardLayout::x(S, kTilesN).data},
            end - BackwardLayout::kOwnSteps,
            end - BackwardLayout::kPartnerSteps,
            *reinterpret_cast<BackwardScalars*>(scalars)};
  }

  // In float32, x or dy must be split before a product takes it. A warp does that for its own rows,
  // which have the same bytes in either form.
  __device__ __forceinline__ void split_in_place(const Stage& in, int direction) const {
    static_assert(kIsFloat<T>);
    const DType stored = args.operands[direction].activation.dtype;
    const Operand<T> parts(load_stored(in.copied(direction), stored));
    __syncwarp();  // Every lane has read its values.
    Mma::store(in.activation(direction), parts);
    Mma::fence_async_proxy();
  }

  // After the last head tile, dCB^T takes the place of the first stage's dS.
  __device__ __forceinline__ OperandTile<T> grad_cb() const {
    return {stage(PipelineState(args)).state(kReverse).data};
  }
};

}  // namespace ssm::cuda::chunk_scan

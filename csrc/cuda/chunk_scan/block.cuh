// What the three tile kernels share: the pipeline's barriers and state, and a state in registers.
#pragma once

#include "cuda/chunk_scan/args.cuh"
#include "cuda/chunk_scan/recurrences.cuh"
#include "cuda/common/tiles/amax.cuh"
#include "cuda/common/tiles/mma_policies.cuh"
#include "cuda/common/tiles/stored_type.cuh"

namespace ssm::cuda::chunk_scan {

using namespace tiles;

extern __shared__ __align__(1024) char shared_memory[];

template <typename T>
using CheckpointTile = OperandTile<T, Layout::kCoreMatrices>;

// Each kernel's opening comment says who arrives at these, who waits, and what they guard.
struct StageBarriers {
  ptx::MBarrier full;   // The stage's loads have landed.
  ptx::MBarrier ready;  // What is computed from them for other warpgroups is in shared memory.
  ptx::MBarrier read;   // The stage's inputs have been read, so results may overwrite them.
  ptx::MBarrier empty;  // The producer may store the stage's results and refill it.

  // The kernels that scan along time have no other use for `read`. Under Mamba-3 their builders
  // arrive at it, and the other roles wait for that in place of `full`.
  __device__ __forceinline__ ptx::MBarrier& built() { return read; }

  template <typename Recurrence>
  __device__ __forceinline__ ptx::MBarrier& usable() {
    return Recurrence::kBuildsTiles ? built() : full;
  }
};

// A block's barriers, and the few words that go with them.
struct Barriers {
  StageBarriers stage[kMaxStages];
  ptx::MBarrier grad_cb_ready, grad_cb_read;  // Only the backward kernel has these.
  Scaling grad_cb_scaling;
  AmaxSlots amax[kMaxConsumers];
  ptx::MBarrier grad_cb_free;  // Only Mamba-3's backward kernel has this.
};

static_assert(sizeof(Barriers) <= kBarriersBytes);

__device__ __forceinline__ Barriers& block_barriers(const CommonArgs& args) {
  return *reinterpret_cast<Barriers*>(shared_memory + args.pipeline.barriers);
}

// How many warps arrive at each of a stage's barriers. One that a kernel does not use keeps a count
// of 1, because an mbarrier cannot have a count of 0.
struct Arrivals {
  int ready = 1, read = 1, empty = 1;
  int idle_issuers = 0;  // These copy nothing, and so never arrive at `full`.
};

// The whole block must call it.
template <typename Mma>
__device__ __forceinline__ void init_barriers(const CommonArgs& args, const Arrivals& warps) {
  if (threadIdx.x < args.pipeline.stages) {
    StageBarriers& barriers = block_barriers(args).stage[threadIdx.x];
    barriers.full.init(Mma::Copier::kArrivals - warps.idle_issuers);
    barriers.ready.init(warps.ready * kWarpSize);
    barriers.read.init(warps.read * kWarpSize);
    barriers.empty.init(warps.empty * kWarpSize);
    Mma::fence_async_proxy();
  }
  __syncthreads();  // No thread uses a barrier before it is initialised.
}

// A position in the ring of stages. The phase flips with each lap. The stage's addresses are
// updated along with it, because computing them from the index is slow.
class PipelineState {
 public:
  int stage = 0, phase = 0;

  __device__ __forceinline__ explicit PipelineState(const CommonArgs& args)
      : pipeline_(args.pipeline),
        memory_(shared_memory + pipeline_.first_stage),
        barriers_(block_barriers(args).stage) {}

  __device__ __forceinline__ void advance() {
    const int ahead = stage + 1 == pipeline_.stages ? -stage : 1;
    stage += ahead;
    phase ^= stage == 0;
    memory_ += ahead * pipeline_.stage_bytes;
    barriers_ += ahead;
  }
  __device__ __forceinline__ StageBarriers& barriers() const { return *barriers_; }
  __device__ __forceinline__ char* memory() const { return memory_; }

 private:
  const Pipeline& pipeline_;
  char* memory_;
  StageBarriers* barriers_;
};

// Takes the coordinates of a block off its linear index, the fastest-changing one first.
class BlockIndex {
 public:
  __device__ __forceinline__ int take(int count) {
    const int coordinate = rest_ % count;
    rest_ /= count;
    return coordinate;
  }

  __device__ __forceinline__ int rest() const { return rest_; }

 private:
  unsigned rest_ = blockIdx.x;
};

// The coordinates of a block that scans along time, in the forward or the state passing kernel.
struct ScanBlock {
  int head_block, group, split, batch;
  int outer;       // The slowest coordinate, which is the direction in state passing.
  int head_tiles;  // Each has a consumer warpgroup.

  __device__ __forceinline__ ScanBlock(const CommonArgs& args, int splits) {
    BlockIndex index;
    head_block = index.take(args.head_tiles.head_blocks);
    group = index.take(args.head_tiles.groups);
    split = index.take(splits);
    batch = index.take(args.batch);
    outer = index.rest();
    head_tiles = args.head_tiles.count_in(head_block);
  }
};

// Returns false if x and dy are built from MIMO's tensors.
template <typename Recurrence, typename Args>
__device__ __forceinline__ bool copies_activations(const Args& args) {
  return !Recurrence::kBuildsTiles || !args.mamba3.is_mimo();
}

// Mamba-3's B and C land as they are, and become operands when they are turned.
template <typename Recurrence, typename Mma>
__device__ __forceinline__ void load_bc(typename Mma::Copier& copier,
                                        typename Mma::TensorOperand to, const TiledTensor& from,
                                        const Box& box) {
  if constexpr (Recurrence::kBuildsTiles) {
    copier.load(typename Mma::TensorTile{to.data}, from, box);
  } else {
    load_operand(copier, to, from, box);
  }
}

template <typename Copier>
__device__ __forceinline__ void load_steps(Copier& copier, Step* to, const CommonArgs& args,
                                           int batch, const Chunk& chunk, const HeadTile& tile) {
  copier.load(to, args.steps_of(batch, tile.head, chunk.start), chunk.steps() * sizeof(Step),
              kStepsBytes);
}

// Returns x^T or dy^T, with each step's column multiplied by that step's weight.
template <typename T>
__device__ __forceinline__ Accumulator weigh(const Fragment<T>& activation, const Step* steps,
                                             int count, bool reverse) {
  const auto weight = [&](int step) { return steps[step].weight<T>(reverse, steps[count - 1]); };
  Accumulator weighted;
  if constexpr (kIsFloat<T>) {
    // A weight takes an exponential, so each lane computes two for the whole warp.
    const float own[] = {weight(2 * lane()), weight(2 * lane() + 1)};
    unrolled<kThreadValues / 2>([&](int j) {
      const int i = j / 2 * 4 + j % 2;
      const float factor = __shfl_sync(kAllLanes, own[i % 2], column_of(i) / 2);
      weighted[i] = activation[i] * factor;
      weighted[i + 2] = activation[i + 2] * factor;
    });
  } else {
    unrolled<kThreadValues>([&](int i) { weighted[i] = activation[i] * weight(column_of(i)); });
  }
  return weighted;
}

// The state of one head tile, or its gradient, with channels as rows and states as columns. It
// stays in its warpgroup's registers for a whole scan.
template <typename Mma, int kTilesN>
struct State {
  using T = typename Mma::Element;

  Accumulator tile[kTilesN];

  __device__ __forceinline__ void operator*=(const RowFactors& factors) {
    unrolled<kTilesN>([&](int k) { tile[k] *= factors; });
  }

  // Starts to add 16-bit `weighted` times B or C. The state must have been scaled as that was.
  __device__ __forceinline__ void start_adding(Operand<T>& weighted,
                                               typename Mma::TensorOperand bc) {
    Mma::multiply_each(tile, weighted, bc);
  }

  __device__ __forceinline__ void wait() {
    unrolled<kTilesN>([&](int k) { Mma::wait(tile[k]); });
  }

  // Decays a float32 state, and adds `weighted` times B or C. It calls `meanwhile` during the first
  // product. Tensor cores round their sums towards zero, which over a whole scan would add up to
  // more than float32 allows. So each product has an accumulator of its own.
  template <typename Meanwhile>
  __device__ __forceinline__ void update(float decay, Operand<T>& weighted,
                                         typename Mma::TensorOperand bc, Meanwhile meanwhile) {
    unrolled<kTilesN>([&](int k) {
      Accumulator term;
      Mma::multiply(term, weighted, bc[k], false);
      if (k == 0) meanwhile();
      Mma::wait(term);
      unrolled<kThreadValues>([&](int i) { tile[k][i] = fmaf(tile[k][i], decay, term[i]); });
    });
  }

  // Takes the state across a whole chunk, for a caller that has no other work to overlap with it.
  // In float16 the state stays scaled, and `inverse` gives it its true size, before and after.
  __device__ __forceinline__ void advance(float decay, const Accumulator& weighted,
                                          typename Mma::TensorOperand bc, RowFactors& inverse) {
    const RowScaling scaling = amax_row_scaling<T>(weighted);
    Operand<T> operand(weighted, scaling.scale);
    if constexpr (kIsFloat<T>) {
      update(decay, operand, bc, [] {});
    } else {
      *this *= inverse * scaling.scale * decay;
      start_adding(operand, bc);
      wait();
      if (kNeedsScale<T>) inverse = scaling.inverse;
    }
  }

  // Gives a scaled state its true size.
  __device__ __forceinline__ void unscale(RowFactors& inverse) {
    if constexpr (kNeedsScale<T>) {
      *this *= inverse;
      inverse = {};
    }
  }
};

}  // namespace ssm::cuda::chunk_scan

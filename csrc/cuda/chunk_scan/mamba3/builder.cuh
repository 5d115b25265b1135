// The roles that Mamba-3 adds to the two kernels that scan along time.
//
// Each head has its own k and q, which would be eight times the traffic of x and y if they went
// through memory. So a block has one head tile, and its producer copies the group's B and C into
// each stage. A builder adds the head's bias to them and turns them, in place. For MIMO a second
// builder, or without wgmma the same one, makes the activations' tiles, and in the forward kernel
// it turns o into y. The other roles wait for `built`, and go on as if all had been copied.
//
//   turning  load the phases of i | full(i): B, C into k, q     -> built(i)
//   mixing   empty(i - n): store y(i - n) | build v of chunk i  -> built(i)
#pragma once

#include "cuda/chunk_scan/forward/block.cuh"
#include "cuda/chunk_scan/mamba3/mixing.cuh"
#include "cuda/chunk_scan/mamba3/turning.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// The builders follow the producer and the one consumer.
inline constexpr int kFirstBuilder = 2;

// A builder prefetches the phases so many rows ahead, or it would wait for DRAM in every chunk.
inline constexpr int kPhasesAhead = 2 * kChunkSteps;

__device__ __forceinline__ int builders() { return blockDim.x / kWarpgroupThreads - kFirstBuilder; }

enum class Jobs { kTurning, kMixing, kBoth };

template <Jobs kJobs>
struct BuilderJobs {
  static constexpr bool kTurns = kJobs != Jobs::kMixing;

  // Only MIMO has anything to mix, and only MIMO launches a builder that does nothing else.
  static __device__ __forceinline__ bool mixes(const Args& mamba3) {
    return kJobs == Jobs::kMixing || (kJobs == Jobs::kBoth && mamba3.is_mimo());
  }
};

// Calls body(the warpgroup's jobs). With wgmma each job is compiled as a loop of its own, so that
// it loses no registers to the other.
template <typename Mma, typename Body>
__device__ __forceinline__ void with_builder_jobs(Body body) {
  if constexpr (!Mma::kWgmma) {
    body(BuilderJobs<Jobs::kBoth>{});
  } else if (warpgroup() == kFirstBuilder) {
    body(BuilderJobs<Jobs::kTurning>{});
  } else {
    body(BuilderJobs<Jobs::kMixing>{});
  }
}

// Finishes a MIMO chunk whose o the consumer leaves in a tile. wait() returns when it is there.
template <typename Mma, typename Wait>
__device__ __forceinline__ void finish_output(typename Mma::TensorTile o, const HeadChunk& at,
                                              int split, int splits, Wait wait) {
  const Mixing& mixing = at.mamba3.mixing;
  const Mixer<Mma> mixer(at, kChunkSteps);
  const auto z = mixer.load_z();
  if (mixing.y.data) {
    wait();
    return mixer.store_output(o, z);
  }
  const auto grad_y = mixer.load_grad_y();
  wait();
  mixer.differentiate_gate(o, grad_y, z);
  sync_warpgroup();  // Every warp has written its terms.
  if (const int half = warp_in_warpgroup(); half < 2) {
    float* const to = half == Mixer<Mma>::kOfYWeight ? mixing.grad_y_weight : mixing.grad_z_weight;
    mixer.weight_sums(to, int64_t{at.batch} * splits + split).add(o, half);
  }
  sync_warpgroup();  // The terms have been read, so the next v may replace them.
}

template <Jobs kJobs, typename Mma, int kTilesN>
__device__ __forceinline__ void build_forward(BuilderJobs<kJobs> jobs,
                                              const ForwardBlock<Mma, kTilesN, false>& block) {
  const ForwardArgs& args = block.args;
  const ChunkRange& range = block.range;
  const bool mixes = jobs.mixes(args.mamba3);
  const Mixing& mixing = args.mamba3.mixing;
  const bool has_output = mixes && (mixing.y.data || mixing.grad_y_weight);
  const int stages = args.pipeline.stages;

  HeadChunk fresh = head_chunk_of(block, block.head_tile(0), {});
  HeadChunk old = fresh;
  if (range.begin == range.end) return;
  const Turner<Mma, kTilesN, 2> turner(fresh, kForward);
  PipelineState pipe(args);
#pragma unroll 1
  for (int i = range.begin; i < range.end + (has_output ? stages : 0); ++i, pipe.advance()) {
    const auto to = block.stage(pipe, 0);
    const bool builds = i < range.end;
    if (builds) range.move_on(fresh.chunk, args.chunks, i);
    if (mixes) {
      const auto x = Mixer<Mma>(fresh, kChunkSteps).load_x();
      // In the first lap this returns at once.
      const auto wait = [&] { pipe.barriers().empty.wait(pipe.phase ^ 1); };
      if (has_output && i - stages >= range.begin) {
        range.move_on(old.chunk, args.chunks, i - stages);
        finish_output<Mma>(to.x, old, block.split, args.splits, wait);
      } else {
        wait();
      }
      if (builds) Mixer<Mma>(fresh).build_input(to.x, x);
      Mma::fence_async_proxy();
    }
    if (!builds) continue;
    if constexpr (BuilderJobs<kJobs>::kTurns) {
      const PerPair phases = turner.phases.load(fresh.chunk);
      turner.phases.prefetch(fresh.chunk, kPhasesAhead);
      pipe.barriers().full.wait(pipe.phase);  // B and C have landed.
      turner.build(to.B, fresh.chunk, phases);
    }
    pipe.barriers().built().arrive();
  }
}

// Builds k and v forward in time, or q and do in reverse. stage(pipe) gives the two places.
template <typename Mma, int kTilesN, Jobs kJobs, typename FindStage>
__device__ __forceinline__ void build_state_passing(BuilderJobs<kJobs> jobs,
                                                    const StatePassingArgs& args,
                                                    const ChunkRange& range, int group,
                                                    const HeadTile& tile, FindStage stage) {
  const bool mixes = jobs.mixes(args.mamba3);
  const int sense = range.reverse ? -1 : 1;
  HeadChunk at{args, args.mamba3, range.batch, group, tile, {}};
  const Turner<Mma, kTilesN, 1> turner(at, range.reverse ? kReverse : kForward);
  PipelineState pipe(args);
#pragma unroll 1
  for (int i = range.begin; i < range.end; ++i, pipe.advance()) {
    at.chunk = range.at(args.chunks, i);
    const auto to = stage(pipe);
    if (mixes) {
      const Mixer<Mma> mixer(at, sense * kChunkSteps);
      // In the first lap this returns at once.
      const auto wait = [&] { pipe.barriers().empty.wait(pipe.phase ^ 1); };
      if (range.reverse) {
        const auto grad_y = mixer.load_grad_y(), z = mixer.load_z();
        wait();
        mixer.build_output_gradient(to.activation, grad_y, z);
      } else {
        const auto x = mixer.load_x();
        wait();
        mixer.build_input(to.activation, x);
      }
    }
    if constexpr (BuilderJobs<kJobs>::kTurns) {
      const PerPair phases = turner.phases.load(at.chunk);
      turner.phases.prefetch(at.chunk, sense * kPhasesAhead);
      pipe.barriers().full.wait(pipe.phase);  // B or C has landed.
      turner.build(to.bc, at.chunk, phases);
    }
    pipe.barriers().built().arrive();
  }
}

}  // namespace ssm::cuda::chunk_scan::mamba3

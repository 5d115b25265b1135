// The role that Mamba-3 adds to the two kernels that scan along time.
//
// Each head has its own k and q, which would be eight times the traffic of x and y if they went
// through memory. So a block has one head tile, and its producer copies no B or C. A builder reads
// them from L2, adds the head's bias, turns them, and writes the stage's tiles. It then arrives at
// `full`, beside the producer's issuers, and the other roles go on as if the tiles had been copied.
// For MIMO it builds the activations too, and in the forward kernel it turns o into y.
//
// With two builders the chunks alternate, which hides the wait for the loads. The number of stages
// is then even, so that each builder sees every phase of its own stages' barriers.
//
//   builder  empty(i - n): store y(i - n) | build k, q and v of chunk i -> full(i)
#pragma once

#include "cuda/chunk_scan/forward/block.cuh"
#include "cuda/chunk_scan/mamba3/mixing.cuh"
#include "cuda/chunk_scan/mamba3/turning.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// The builders follow the producer and the one consumer.
inline constexpr int kFirstBuilder = 2;

// Calls body(position, pipe) for this builder's positions, each when its stage is empty.
template <typename Body>
__device__ __forceinline__ void each_empty_stage(const CommonArgs& args, int begin, int end,
                                                 Body body) {
  const int builders = blockDim.x / kWarpgroupThreads - kFirstBuilder;
  const int own = warpgroup() - kFirstBuilder;
  PipelineState pipe(args);
#pragma unroll 1
  for (int position = begin; position < end; ++position, pipe.advance()) {
    if (((position - begin) & (builders - 1)) != own) continue;
    pipe.barriers().empty.wait(pipe.phase ^ 1);  // In the first lap this returns at once.
    body(position, pipe);
  }
}

template <typename Mma>
__device__ __forceinline__ void publish(const PipelineState& pipe) {
  Mma::fence_async_proxy();
  pipe.barriers().full.arrive();
}

// Finishes a MIMO chunk whose o the consumer has left in a tile.
template <typename Mma>
__device__ __forceinline__ void finish_output(typename Mma::TensorTile o, const HeadChunk& at,
                                              int split, int splits) {
  const Mixing& mixing = at.mamba3.mixing;
  const Mixer<Mma> mixer(at);
  if (mixing.y.data) return mixer.store_output(o);
  mixer.differentiate_gate(o);
  sync_warpgroup();  // Every warp has written its terms.
  if (const int half = warp_in_warpgroup(); half < 2) {
    const int64_t scan = int64_t{at.batch} * splits + split;
    const int64_t part = scan * kMaxBuilders + threadIdx.x / kWarpgroupThreads - kFirstBuilder;
    mixer.add_terms(half == Mixer<Mma>::kOfYWeight ? mixing.grad_y_weight : mixing.grad_z_weight,
                    part, o, half);
  }
  sync_warpgroup();  // The terms have been read, so the next v may replace them.
}

template <typename Mma, int kTilesN>
__device__ __forceinline__ void build_forward(const ForwardBlock<Mma, kTilesN, false>& block) {
  const ForwardArgs& args = block.args;
  const ChunkRange& range = block.range;
  const auto head_chunk = [&](int position) {
    return HeadChunk{args,        args.mamba3,        block.batch,
                     block.group, block.head_tile(0), range.at(args.chunks, position)};
  };
  const Mixing& mixing = args.mamba3.mixing;
  const bool has_output = mixing.y.data || mixing.grad_y_weight;
  const int stages = args.pipeline.stages;
  const int end = range.end + (has_output ? stages : 0);
  each_empty_stage(args, range.begin, end, [&](int position, const PipelineState& pipe) {
    const auto to = block.stage(pipe, 0);
    if (has_output && position - stages >= range.begin) {
      finish_output<Mma>(to.x, head_chunk(position - stages), block.split, args.splits);
    }
    if (position >= range.end) return;
    const HeadChunk at = head_chunk(position);
    if (args.mamba3.is_mimo()) Mixer<Mma>(at).build_input(to.x);
    build_turned<Mma, kTilesN, 2>(to.B, at, kForward);
    publish<Mma>(pipe);
  });
}

// Builds k and v forward in time, or q and do in reverse. stage(pipe) gives the two places.
template <typename Mma, int kTilesN, typename FindStage>
__device__ __forceinline__ void build_state_passing(const StatePassingArgs& args,
                                                    const ChunkRange& range, int group,
                                                    const HeadTile& tile, FindStage stage) {
  each_empty_stage(args, range.begin, range.end, [&](int position, const PipelineState& pipe) {
    const HeadChunk at{args,  args.mamba3, range.batch,
                       group, tile,        range.at(args.chunks, position)};
    const auto to = stage(pipe);
    if (args.mamba3.is_mimo() && range.reverse) Mixer<Mma>(at).build_output_gradient(to.activation);
    if (args.mamba3.is_mimo() && !range.reverse) Mixer<Mma>(at).build_input(to.activation);
    build_turned<Mma, kTilesN, 1>(to.bc, at, range.reverse ? kReverse : kForward);
    publish<Mma>(pipe);
  });
}

}  // namespace ssm::cuda::chunk_scan::mamba3

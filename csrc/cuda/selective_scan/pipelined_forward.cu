// The scan of forward.cu for its commonest case, and the summaries of its splits. That case has
// aligned 16-bit activations and five or more states, without a limit on dt.
//
// cp.async copies the tiles to shared memory as they are, and ldmatrix hands each lane its own
// elements, whichever axis is contiguous. A warp therefore does all the work of its eight channels
// (pipelined_warp.cuh), and the block meets only once a tile, for the copies.
//
// Two stages alternate; shared_memory.h has their layout. While the block scans tile i:
//
//                  this stage                            the other stage
//   B and C        of tile i, being read                 of tile i + 1, being copied
//   z, then y      of tile i; y replaces z span by span  y of tile i - 1 leaves, z of i + 1 arrives
//   next dt and x  of tile i + 1, being prepared         of tile i + 2, being copied
//
// The tile ends with a wait for cp.async and one __syncthreads. After that, the other stage is full
// and every warp has finished with this one.
//
// With `reverse`, the copies put a tile's vectors in scan order, and the first tile starts with its
// padding. That form needs dt in the order of x and one state tile, and takes its summaries from
// summary.cu.
//
// The tensor cores could take both products, but they gain nothing. They save a tenth of the
// cycles, and an H100 lowers its clock by as much for any kernel that uses them.
#include <climits>

#include "cuda/selective_scan/pipelined_warp.cuh"
#include "cuda/selective_scan/stream_k.cuh"

namespace ssm::cuda::selective_scan {
namespace pipelined {
namespace {

// RawVector locates a thread's vector in every RawTile. A quarter of a warp has two rows, which
// must lie four apart to be in different banks.
struct RawVector {
  int row = threadIdx.x / kWarpSize * 8 + threadIdx.x / 4 % 2 * 4 + threadIdx.x / 8 % 4;
  int column = threadIdx.x % 4;

  __device__ __forceinline__ int channel(bool along_time) const {
    return along_time ? row : column * kVectorSize;
  }

  // Returns the vector's first step in global memory.
  __device__ __forceinline__ int step(bool along_time, bool reverse) const {
    const int position = channel(!along_time);
    return reverse ? kTileSteps - position - (along_time ? kVectorSize : 1) : position;
  }
};

// A StageLoader does a thread's share of the copies between global memory and the two stages. It
// has no branches, so that it can be interleaved with the scan. `steps` counts from the start of
// the stage's tile to the end of the split.
template <bool kReadout, bool kAlongTime, bool kDtAlongTime, bool kReverse>
class StageLoader {
 public:
  // The loader begins with the second stage, for the tile before the split.
  __device__ __forceinline__ StageLoader(const ForwardArgs& args, const Block& block,
                                         Stage (&stages)[2])
      : args_(args) {
    const RawVector own{};
    const auto start = [&](const TiledView& tensor, bool along_time, int tile) {
      return ptx::opaque(tensor.bytes() + block.batch * tensor.stride[kBatchAxis] +
                         (block.first_channel + own.channel(along_time)) *
                             tensor.stride[kChannelAxis] +
                         (kReverse ? tile + 1 - args.tiles : tile) * tensor.stride[kTileAxis] +
                         own.step(along_time, kReverse) * tensor.stride[kStepAxis]);
    };
    const auto step = [&](bool along_time) {
      return ptx::pinned(own.channel(along_time) < block.channels ? own.step(along_time, kReverse)
                                                                  : INT_MAX);
    };
    const auto displaced = [&](int vectors) {
      return ptx::pinned_shared(
          reinterpret_cast<Stage*>(reinterpret_cast<uint4*>(stages + 1) + vectors));
    };
    const int tile = block.first_tile;
    dt_ = start(args.dt, kDtAlongTime, tile);
    x_ = start(args.x, kAlongTime, tile);
    z_ = start(args.z, kAlongTime, tile - 1);
    y_ = start(args.y, kAlongTime, tile - 1);
    first_step_ = step(kAlongTime);
    dt_first_step_ = kAlongTime == kDtAlongTime ? first_step_ : step(kDtAlongTime);
    const int vector = threadIdx.x / kBVectors * Stage::kQuadVectors + threadIdx.x % kBVectors;
    own_activations_ = displaced(own.row * RawTile::kRowVectors + own.column);
    own_bc_ = displaced(vector);
    bc_ = args.bc + block.tile_row(args, tile - 1) * kTileVectors + vector;
  }

  // Moves on to the next tile and the other stage.
  __device__ __forceinline__ void next_stage() {
    own_activations_ += stage_step_;
    own_bc_ += stage_step_;
    stage_step_ = -stage_step_;
    dt_ += args_.dt.stride[kTileAxis];
    x_ += args_.x.stride[kTileAxis];
    z_ += args_.z.stride[kTileAxis];
    bc_ = ptx::opaque(bc_ + kTileVectors);
  }

  __device__ __forceinline__ void fetch_next_inputs(int steps) const {
    ptx::copy_async_or_zero(own_activations_->next_dt.vectors, dt_,
                            dt_first_step_ < steps - kTileSteps);
    ptx::copy_async_or_zero(own_activations_->next_x.vectors, x_, first_step_ < steps - kTileSteps);
  }

  // The stage's own tile has the steps in global memory that are below `own_steps`.
  __device__ __forceinline__ void fetch(int steps, int own_steps) const {
    fetch_next_inputs(steps);
    ptx::copy_async_or_zero(own_bc_->bc, bc_, steps > 0);
    if constexpr (kReadout) {
      ptx::copy_async_or_zero(own_bc_->bc + kBVectors, bc_ + kBVectors, steps > 0);
      ptx::copy_async_or_zero(own_activations_->z.vectors, z_,
                              first_step_ < (args_.z.data ? own_steps : 0));
    }
  }

  // Writes out the stage's y, and starts to fill it for the tile after next. The first call is for
  // a tile before the split, with no steps.
  __device__ __forceinline__ void recycle(int steps, int later_steps) {
    const uint4 done = *own_activations_->z.vectors;
    fetch(later_steps, later_steps);
    store(done, steps);
  }

  __device__ __forceinline__ void store_last(int steps) {
    store(*own_activations_->z.vectors, steps);
  }

 private:
  // B takes this many vectors of a quad, and C follows.
  static constexpr int kBVectors = Stage::kQuadVectors / 2;
  static constexpr int kTileVectors = kTileQuads * Stage::kQuadVectors;

  __device__ __forceinline__ void store(uint4 done, int steps) {
    if (kReadout) ptx::store_if(reinterpret_cast<uint4*>(y_), done, first_step_ < steps);
    y_ += args_.y.stride[kTileAxis];
  }

  const ForwardArgs& args_;
  char *dt_, *x_, *z_, *y_;
  const float4* bc_;
  // Each is past every end if the vector's channel does not exist.
  int first_step_, dt_first_step_;

  // These point to the stage, displaced so that the first element of each array is the thread's
  // own. Addresses that were computed for each copy would hold up the next use of their registers.
  Stage *own_activations_, *own_bc_;
  int stage_step_ = -1;
};

__device__ __forceinline__ void fetch_edges(Stage& stage, const Edges* edges) {
  ptx::copy_async<sizeof(Edges)>(&stage.edges, edges);
}

template <typename Io, bool kReadout, bool kAlongTime, bool kDtAlongTime, bool kReverse,
          typename Sum>
__device__ __forceinline__ void scan_tile_range(const ForwardArgs& args, const Block& block,
                                                Shared& shared) {
  const StreamKScheduler<ForwardArgs> scheduler{args, shared.ticket};
  Stage* stage = ptx::pinned_shared(shared.stages);
  Stage* other = ptx::pinned_shared(shared.stages + 1);
  const int last_tile = block.end_tile - 1;
  // The padding of a reverse scan counts among the steps.
  int steps = ptx::pinned((last_tile - block.first_tile) * kTileSteps +
                          (kReverse ? kTileSteps : block.steps(args, last_tile)));
  const int first_steps = kReverse ? block.steps(args, block.first_tile) : steps;
  int padding = kReverse ? kTileSteps - first_steps : 0;
  if (threadIdx.x == 0) {
    shared.block = block;
    shared.edges = args.boundaries.at(block.batch, 0);
    if (args.boundaries.edges && steps > 0) fetch_edges(*stage, shared.edges + block.first_tile);
  }
  StageLoader<kReadout, kAlongTime, kDtAlongTime, kReverse> loader(args, block, shared.stages);
  loader.fetch_next_inputs(first_steps + kTileSteps);
  loader.next_stage();
  loader.fetch(steps, first_steps);
  loader.next_stage();
  __syncthreads();

  Warp<Elementwise<Io, kAlongTime, kDtAlongTime, kReverse>, kReadout, Sum> warp(
      args, shared.block, shared.warp_buffers[threadIdx.x / kWarpSize]);
  auto& recurrence = warp.recurrence;
  if constexpr (kReadout) {
    scheduler.receives_state(block)
        ? scheduler.receive_state(recurrence.h)
        : recurrence.slots().load_split_start(recurrence.h, recurrence.scaled_A, args, block);
  }
  CheckpointWriter<kStates> checkpoints(args, block, recurrence.slots());
  ptx::wait_for_copies();
  __syncthreads();
  warp.prepare_first_tile(*other);
  __syncthreads();

  float dt_sum = 0.0f;
  int done_steps = 0;
  const bool writes_y = std::is_same_v<Sum, NoSum> || args.last_state_tile;
  while (steps > 0) {
    const auto tile = [&] { return shared.block.end_tile - 1 - (steps - 1) / kTileSteps; };
    Edges edges{};
    if (args.boundaries.edges) {
      edges = stage->edges;
      if (threadIdx.x == 0 && steps > kTileSteps) fetch_edges(*other, shared.edges + tile() + 1);
    }
    if (kReadout) checkpoints.save_scalars(recurrence.h);
    const auto start_copies = [&] { loader.recycle(done_steps, steps - kTileSteps); };
    const auto run_tile = [&](auto scan) {
      if (kReadout) checkpoints.save_vector(recurrence.h);
      dt_sum += warp.prepared_dt_sum;
      warp.prepared_dt_sum = 0.0f;
      warp.sum.prefetch(1, steps > kTileSteps);
      scan();
      warp.sum.next_tile();
      ptx::wait_for_copies();
      __syncthreads();
      Stage* const done = stage;
      stage = other;
      other = done;
      loader.next_stage();
      done_steps = writes_y ? steps : 0;
      steps -= kTileSteps;
    };
    if (padding > 0 || steps < kTileSteps || (edges.starts | edges.ends) != 0) {
      run_tile([&] {
        start_copies();
        warp.run_irregular_tile(*stage, edges, tile(), padding, steps);
      });
      if (kReverse) done_steps = kTileSteps - padding;
      padding = 0;
      continue;
    }
    // Where no tile needs the branches above, all the whole tiles follow in a loop without them. A
    // few tiles would not repay fetching the second half of its unrolled code.
    constexpr int kFewSteps = 16 * kTileSteps;
    const bool one_at_a_time =
        args.boundaries.edges || checkpoints.needs_scalars() || steps <= kFewSteps;
    const int min_steps = one_at_a_time ? steps : kTileSteps;
#pragma unroll 2
    do {
      run_tile([&] { warp.run_whole_tile(*stage, start_copies); });
    } while (steps >= min_steps);
  }

  if constexpr (kReadout) {
    loader.store_last(done_steps);
    scheduler.sends_state(shared.block)
        ? scheduler.send_state(recurrence.h)
        : recurrence.slots().store_final_state(recurrence.h, args, shared.block);
  } else {
    dt_sum = __shfl_sync(kAllLanes, sum_pair(sum_pair(dt_sum, 1), 2), Lane().row * kSpanPairs);
    recurrence.slots().store_summary(recurrence.h, dt_sum, recurrence.restarted, args,
                                     shared.block);
  }
}

template <typename Io, bool kReadout, bool kAlongTime, bool kDtAlongTime, bool kReverse,
          typename Sum = NoSum>
__global__ void __launch_bounds__(kThreads, kReadout ? kPipelinedResidency : kForwardResidency)
    pipelined_kernel(const __grid_constant__ ForwardArgs args) {
  __shared__ Shared shared;
  const StreamKScheduler<ForwardArgs> scheduler{args, shared.ticket};
  if constexpr (kReadout) scheduler.take_ticket_number();
  for (int channel_block = scheduler.last_channel_block();; --channel_block) {
    if (threadIdx.x == 0) shared.channel_block = channel_block;
    scan_tile_range<Io, kReadout, kAlongTime, kDtAlongTime, kReverse, Sum>(
        args, scheduler.tile_range(channel_block), shared);
    channel_block = shared.channel_block;
    if (!kReadout || !scheduler.has_block_before(channel_block)) return;
    __syncthreads();
  }
}

template <typename Io, bool kAlongTime, bool kDtAlongTime, bool kReverse = false>
void summarize_and_scan(const ForwardArgs& args, StreamHandle stream) {
  auto scan = pipelined_kernel<Io, true, kAlongTime, kDtAlongTime, kReverse>;
  if constexpr (kReverse) {
    summarize_splits(args, stream);
  } else {
    launch(pipelined_kernel<Io, false, kAlongTime, kDtAlongTime, false>,
           {args.blocks(kForwardChannels, args.splits - 1), kThreads}, stream, args);
    if (args.has_state_tiles())
      scan = pipelined_kernel<Io, true, kAlongTime, kDtAlongTime, false, PairSum>;
  }
  launch(scan,
         {args.stream_k.blocks ? args.stream_k.blocks : args.blocks(kForwardChannels, args.splits),
          kThreads},
         stream, args);
}

template <typename Io>
void summarize_and_scan(const ForwardArgs& args, StreamHandle stream) {
  if (args.reverse) {
    return args.order.along_time ? summarize_and_scan<Io, true, true, true>(args, stream)
                                 : summarize_and_scan<Io, false, false, true>(args, stream);
  }
  if (args.order.along_time) return summarize_and_scan<Io, true, true>(args, stream);
  args.dt_order.along_time ? summarize_and_scan<Io, false, true>(args, stream)
                           : summarize_and_scan<Io, false, false>(args, stream);
}

}  // namespace
}  // namespace pipelined

void scan_forward_pipelined(const ForwardArgs& args, StreamHandle stream) {
  with_packed_io(args.x.dtype,
                 [&](auto io) { pipelined::summarize_and_scan<decltype(io)>(args, stream); });
}

}  // namespace ssm::cuda::selective_scan

// The first pass of a scan whose time is split. It finds what each split makes of a zero state, and
// the sum of its dt, from which its effect on any other state follows.
//
//   forward:   h = exp2(dt_t * scaled_A) * h + (dt_t * x_t) * B_t            in scan order
//   backward:  g = exp2(dt_t * scaled_A) * (g + (dy_t * silu(z_t)) * C_t)    against it
//
// The roles and the two barriers of a tile are those of forward.cu, without the output. The split
// that is walked last needs no summary, unless the summary of the whole input is wanted. A second
// kernel then combines them all.
#include "cuda/selective_scan/bc_tiles.cuh"
#include "cuda/selective_scan/iterators.cuh"

namespace ssm::cuda::selective_scan {
namespace {

template <int kStates>
struct Shared {
  SharedTile<kForwardChannels> dt, source;
  BcTiles<kStates> bc;
  ChannelParams<kForwardChannels> params;
};

struct SummaryArgs : ScanArgs {
  bool backward;
  int64_t first_block;
  TiledView source;        // This is x or dy.
  DeviceView<3> entering;  // This is the initial state, or the final state's gradient.
};

template <typename V>
struct TileLoader {
  using Io = typename V::Io;

  const SummaryArgs& args;
  Shared<V::kStates>& shared;
  Coords<V> coords;
  TileIterator<Io> dt, source, z;
  typename Io::Raw raw_dt, raw_source, raw_z;

  __device__ __forceinline__ TileLoader(const SummaryArgs& args, const Block& block,
                                        Shared<V::kStates>& shared, int tile)
      : args(args),
        shared(shared),
        coords(args),
        dt(args, args.dt, block, coords.dt, tile),
        source(args, args.source, block, coords.x, tile),
        z(args, args.z, block, coords.x, tile) {}

  __device__ __forceinline__ void fetch(int steps, int direction) {
    dt.load(raw_dt, steps);
    dt.advance(direction);
    source.load(raw_source, steps);
    source.advance(direction);
    z.load(raw_z, z.present() ? steps : 0);
    z.advance(direction);
  }

  __device__ __forceinline__ void stage(int steps) {
    FloatVector values, slope, gate;
    prepare_dt(values, slope, dt, raw_dt, steps, args.dt_transform, shared.params.dt_bias);
    coords.dt.put(shared.dt, values);
    coords.dt.clear_from(dt.count(steps), shared.dt);
    source.widen(values, raw_source, steps);
    if (z.present()) {
      z.widen(gate, raw_z, steps);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) values[i] *= silu(gate[i]);
    }
    coords.x.put(shared.source, values);
  }
};

template <int kStates>
struct Summarizer {
  const SummaryArgs& args;
  const Shared<kStates>& shared;
  Lane lane;
  StateSlots<kStates> slots;
  BcReader<kStates, false> B;
  BcReader<kStates, true> C;
  int batch, row;
  float scaled_A[kStates], h[kStates] = {};
  float dt_sum = 0.0f;
  bool restarted = false;

  __device__ __forceinline__ Summarizer(const SummaryArgs& args, const Block& block,
                                        const Shared<kStates>& shared)
      : args(args),
        shared(shared),
        slots(args, block, lane.row, lane.part),
        B(shared.bc, lane.part),
        C(shared.bc, lane.part),
        batch(block.batch),
        row(ptx::pinned(row_offset(lane.row))) {
    slots.load_scaled_A(scaled_A, args);
  }

  // Walks the tile's n-th quad, counted in its own direction, and returns its sum of dt.
  template <bool kBackward>
  __device__ __forceinline__ float walk_quad(int tile, int n, uint32_t restarts) {
    const int quad = kBackward ? kTileQuads - 1 - n : n;
    float dt[kQuad], source[kQuad], bc_values[kStates][kQuad];
    shared.dt.read(dt, row + quad * kQuad);
    shared.source.read(source, row + quad * kQuad);
    kBackward ? C.read(bc_values, kC, tile, quad) : B.read(bc_values, kB, tile, quad);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int t = kBackward ? kQuad - 1 - i : i, position = quad * kQuad + t;
      if (restarts >> position & 1) {
        slots.load(h, args.entering,
                   args.entries.of(args.boundaries.row_at(tile, position, batch)));
      }
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        const float decay = ptx::exp2(dt[t] * scaled_A[s]);
        h[s] = kBackward ? decay * fmaf(source[t], bc_values[s][t], h[s])
                         : fmaf(decay, h[s], (dt[t] * source[t]) * bc_values[s][t]);
      }
    }
    return (dt[0] + dt[1]) + (dt[2] + dt[3]);
  }

  template <bool kBackward>
  __device__ __forceinline__ void walk_tile(int tile, Edges edges) {
    const uint32_t restarts = kBackward ? edges.ends : edges.starts;
    float tile_sum = 0.0f;
    if (restarts == 0) {
#pragma unroll
      for (int n = 0; n < kTileQuads; ++n) tile_sum += walk_quad<kBackward>(tile, n, 0);
    } else {
      restarted = true;
#pragma unroll 1
      for (int n = 0; n < kTileQuads; ++n) walk_quad<kBackward>(tile, n, restarts);
    }
    dt_sum += tile_sum;
  }
};

template <typename V>
__global__ void __launch_bounds__(kThreads, kForwardResidency)
    summary_kernel(const __grid_constant__ SummaryArgs args) {
  __shared__ Shared<V::kStates> memory;
  auto& shared = *ptx::pinned_shared(&memory);
  const Block block(args, kForwardChannels, args.first_block + blockIdx.x);
  const int direction = args.backward ? kPreviousTile : kNextTile;
  int tile = args.backward ? block.end_tile - 1 : block.first_tile;
  TileLoader<V> loader(args, block, shared, tile);
  BcLoader<V::kStates> bc(args, block, tile, shared.bc);
  int steps = block.steps(args, tile);
  loader.fetch(steps, direction);
  bc.fetch(tile, direction);
  shared.params.load(args, block);
  Summarizer<V::kStates> summarizer(args, block, shared);
  Edges edges = args.boundaries.of_tile(block.batch, tile, true);
  __syncthreads();

  for (; steps > 0; tile += direction) {
    loader.stage(steps);
    ptx::wait_for_copies();
    __syncthreads();

    steps = block.steps(args, tile + direction);
    if (steps > 0) bc.fetch(tile + direction, direction);
    const Edges next_edges = args.boundaries.of_tile(block.batch, tile + direction, steps > 0);
    loader.fetch(steps, direction);
    args.backward ? summarizer.template walk_tile<true>(tile, edges)
                  : summarizer.template walk_tile<false>(tile, edges);
    V::kWarpsMoveOwnRows ? __syncwarp() : __syncthreads();
    edges = next_edges;
  }
  summarizer.slots.store_summary(summarizer.h, summarizer.dt_sum, summarizer.restarted, args,
                                 block);
}

struct CombineArgs : SummaryArgs {
  DeviceView<3> leaving;
  DeviceView<2> dt_sums;
};

template <int kStates>
__global__ void __launch_bounds__(kThreads)
    combine_summaries_kernel(const __grid_constant__ CombineArgs args) {
  const Block block(args, kForwardChannels, blockIdx.x);
  const Lane lane;
  const StateSlots<kStates> slots(args, block, lane.row, lane.part);
  float scaled_A[kStates], h[kStates], dt_sum = 0.0f;
  slots.load_scaled_A(scaled_A, args);
  slots.load(h, args.entering, block.batch);
  if (lane.row >= block.channels) return;
#pragma unroll 4
  for (int i = 0; i < args.splits; ++i) {
    const int split = args.backward ? args.splits - 1 - i : i;
    slots.cross_split(h, scaled_A, args, block, split);
    if (slots.limit > 0)
      dt_sum += args.summaries.dt_sums[block.split_row(args, split) * args.dim + slots.channel];
  }
  slots.store(h, args.leaving, block.batch);
  if (lane.part == 0) args.dt_sums.store(dt_sum, block.batch, slots.channel);
}

void summarize(const SummaryArgs& args, int splits, StreamHandle stream) {
  with_variant(args, [&](auto variant) {
    launch(summary_kernel<decltype(variant)>, {args.blocks(kForwardChannels, splits), kThreads},
           stream, args);
  });
}

void summarize_and_combine(CombineArgs args, StreamHandle stream) {
  if (args.tiles == 0) args.splits = 0;
  summarize(args, args.splits, stream);
  launch(args.lane_states == 1 ? combine_summaries_kernel<1> : combine_summaries_kernel<4>,
         {args.blocks(kForwardChannels, 1), kThreads}, stream, args);
}

SummaryArgs summary_args(const ForwardArgs& args) {
  SummaryArgs summary{args};
  summary.source = args.x;
  summary.entering = args.initial_state;
  summary.z = {};  // The gate does not reach the state.
  return summary;
}

SummaryArgs summary_args(const BackwardArgs& args, int first_split) {
  SummaryArgs summary{args};
  summary.backward = true;
  summary.first_block = args.blocks(kForwardChannels, first_split);
  summary.source = args.grad_y;
  summary.entering = args.grad_final_state;
  return summary;
}

}  // namespace

void summarize_splits(const ForwardArgs& args, StreamHandle stream) {
  summarize(summary_args(args), args.splits - 1, stream);
}

void summarize_splits(const BackwardArgs& args, StreamHandle stream) {
  summarize(summary_args(args, 1), args.splits - 1, stream);
}

void summarize_whole(const ForwardArgs& args, const DeviceView<2>& dt_sums, StreamHandle stream) {
  summarize_and_combine({summary_args(args), args.final_state, dt_sums}, stream);
}

void summarize_whole(const BackwardArgs& args, StreamHandle stream) {
  summarize_and_combine({summary_args(args, 0), args.grad_initial_state, {}}, stream);
}

}  // namespace ssm::cuda::selective_scan

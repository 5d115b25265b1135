// The backward scan. backward_tile.cuh has the algebra, and shared_memory.h the layout.
//
// A block has 64 channels, and walks their tiles against the scan's order. As in forward.cu, all
// its threads alternate between two roles: TileIo moves vectors between global and shared memory,
// and TileBackward holds the states. One round of the loop, for tile i, is:
//
//   TileIo        starts the loads of tile i, and prefetches tile i - 1 to L2
//   barrier       the gradients of tile i + 1 are complete in shared memory
//   TileIo        stores those gradients and any y, and then stages tile i in their place
//   barrier       tile i is staged, and its copy of B and C has arrived
//   BcLoader      starts the copy of B and C for tile i - 1, into the other buffer
//   TileBackward  recomputes tile i from its checkpoint, and walks it in reverse
//
// There are no atomics. Each block leaves its partial sums over channels and steps for reduce.cu.
#include "cuda/selective_scan/backward_tile.cuh"

namespace ssm::cuda::selective_scan {
namespace {

constexpr int kPanels = kBackwardChannels / kPanelRows;

template <typename V>
struct TileIo {
  using Io = typename V::Io;
  using Shared = BackwardShared<V::kStates>;

  static constexpr int kLanes = bc_rows(V::kStates);
  static constexpr int kSums = kTileQuads * kLanes;

  struct RawInputs {
    typename Io::Raw dt, x, grad_y, z;
  };

  const BackwardArgs& args;
  Shared& shared;
  Coords<V> coords;
  InputIterator<Io> dt, x, grad_y, z;
  OutputIterator<Io> grad_dt, grad_x, grad_z, y;
  float4* sums;  // The partial sums of dB and dC for the next tile go here.

  __device__ __forceinline__ TileIo(const BackwardArgs& args, const Block& block, Shared& shared,
                                    int tile)
      : args(args),
        shared(shared),
        coords(args),
        dt(args, args.dt, block, coords.dt, tile),
        x(args, args.x, block, coords.x, tile),
        grad_y(args, args.grad_y, block, coords.x, tile),
        z(args, args.z, block, coords.x, tile),
        grad_dt(args, args.grad_dt, block, coords.dt, tile),
        grad_x(args, args.grad_x, block, coords.x, tile),
        grad_z(args, args.grad_z, block, coords.x, tile),
        y(args, args.y, block, coords.x, tile) {
    const int64_t blocks_before = block.tile_row(args, tile) * args.group_blocks(kBackwardChannels);
    sums = ptx::opaque(args.partial.bc + (blocks_before + block.index_in_group) * kSums);
  }

  // TileBackward leaves no registers to load ahead into, so the following tile is only prefetched
  // to L2.
  __device__ __forceinline__ void fetch(RawInputs (&raw)[kPanels], int steps, int later_steps) {
    const auto fetch_tensor = [&](InputIterator<Io>& iterator,
                                  typename Io::Raw RawInputs::* member) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) iterator.load(raw[panel].*member, steps, panel);
      iterator.advance(kPreviousTile);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) iterator.prefetch(later_steps, panel);
    };
    fetch_tensor(dt, &RawInputs::dt);
    fetch_tensor(x, &RawInputs::x);
    fetch_tensor(grad_y, &RawInputs::grad_y);
    if (z.present()) fetch_tensor(z, &RawInputs::z);
  }

  __device__ __forceinline__ void stage(const RawInputs& raw, int steps, int panel) const {
    FloatVector values, slope;
    prepare_dt(values, slope, dt, raw.dt, steps, args.dt_transform, shared.params.dt_bias, panel);
    coords.dt.put(shared.dt, values, panel);
    coords.dt.put(shared.dt_slope, slope, panel);
    coords.dt.clear_from(dt.count(steps, panel), shared.dt, panel);
    coords.dt.clear_from(dt.count(steps, panel), shared.dt_slope, panel);
    x.widen(values, raw.x, steps, panel);
    coords.x.put(shared.x, values, panel);
    grad_y.widen(values, raw.grad_y, steps, panel);
    if (z.present()) {
      FloatVector gate, sigmoids;
      z.widen(gate, raw.z, steps, panel);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const float s = sigmoid(gate[i]), scaled = values[i] * s;
        slope[i] = scaled * fmaf(gate[i], 1.0f - s, 1.0f);
        values[i] = scaled * gate[i];
        sigmoids[i] = s;
      }
      coords.x.put(shared.gate_slope, slope, panel);
      if (y.present()) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) gate[i] *= sigmoids[i];
        coords.x.put(shared.gate, gate, panel);
      }
    }
    coords.x.put(shared.dy, values, panel);
  }

  // Stores the values of a shared tile, times those of `factors` if that is not null.
  static __device__ __forceinline__ void write(OutputIterator<Io>& iterator, int steps,
                                               const typename Shared::Tile& tile,
                                               const typename Shared::Tile* factors = nullptr) {
    if (!iterator.present()) return;
#pragma unroll(Io::kPacked ? kPanels : 1)
    for (int panel = 0; panel < kPanels; ++panel) {
      FloatVector values, by;
      iterator.coord.get(values, tile, panel);
      if (factors) {
        iterator.coord.get(by, *factors, panel);
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) values[i] *= by[i];
      }
      iterator.add_earlier(values, steps, panel);
      iterator.store(values, steps, panel);
    }
    iterator.advance(kPreviousTile);
  }

  __device__ __forceinline__ void write_gradients(int steps) {
    write(grad_x, steps, shared.x);
    write(grad_dt, steps, shared.dt);
    write(grad_z, steps, shared.dy, &shared.gate_slope);
    write(y, steps, shared.dy, z.present() ? &shared.gate : nullptr);
  }

  __device__ __forceinline__ void prefetch_earlier_sums(int steps) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      grad_x.prefetch_earlier(steps, panel);
      grad_dt.prefetch_earlier(steps, panel);
      grad_z.prefetch_earlier(steps, panel);
      y.prefetch_earlier(steps, panel);
    }
  }

  // Adds up the warps' sums of dB and dC.
  __device__ __forceinline__ void write_bc_sums() {
    if (!args.partial.bc) return;
    float4* to = sums;
    sums = ptx::opaque(sums - args.group_blocks(kBackwardChannels) * kSums);
#pragma unroll
    for (int first = 0; first < kSums; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      if (kSums < kThreads && i >= kSums) return;
      const float4* warps = &shared.quad_slots[i / kLanes][0][i % kLanes];
      float4 sum = warps[0];
#pragma unroll
      for (int thread = kWarpSize; thread < kThreads; thread += kWarpSize) {
        sum = add(sum, warps[thread]);
      }
      __stwb(to + i, sum);
    }
  }
};

template <typename V>
__global__ void __launch_bounds__(kThreads, kBackwardResidency)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  using Shared = BackwardShared<V::kStates>;
  extern __shared__ float4 memory[];
  Shared& shared = *ptx::pinned_shared(reinterpret_cast<Shared*>(memory));
  const Block block(args, kBackwardChannels, args.first_block + blockIdx.x);
  int tile = block.end_tile - 1;
  TileIo<V> tile_io(args, block, shared, tile);
  BcLoader<V::kStates> bc(args, block, tile, shared.bc);
  if (tile >= block.first_tile) bc.fetch(tile, kPreviousTile);
  shared.params.load(args, block);
  TileBackward<V::kStates> backward(args, block, shared);

  // Each round starts its loads and then, while they are in flight, writes out the round before.
  for (int done_steps = 0;; --tile) {
    const int steps = block.steps(args, tile), later_steps = block.steps(args, tile - 1);
    typename TileIo<V>::RawInputs raw[kPanels] = {};
    typename TileBackward<V::kStates>::States h = {};
    Edges edges{};
    if (steps > 0) {
      tile_io.fetch(raw, steps, later_steps);
      backward.load_checkpoint(h, later_steps > 0);
      edges = args.boundaries.of_tile(block.batch, tile, true);
    }
    __syncthreads();
    if (done_steps > 0) {
      tile_io.write_gradients(done_steps);
      tile_io.write_bc_sums();
    }
    if (steps == 0) break;

#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) tile_io.stage(raw[panel], steps, panel);
    if (!args.first_state_tile) tile_io.prefetch_earlier_sums(steps);
    ptx::wait_for_copies();
    __syncthreads();
    if (later_steps > 0) bc.fetch(tile - 1, kPreviousTile);
    backward.run_tile(h, tile, steps, edges);
    done_steps = steps;
  }
  backward.save_sums();
}

}  // namespace

void scan_backward(const BackwardArgs& args, int64_t blocks, StreamHandle stream) {
  const auto run = [&](auto variant) {
    using V = decltype(variant);
    const LaunchShape shape{blocks, kThreads, sizeof(BackwardShared<V::kStates>)};
    launch(backward_kernel<V>, shape, stream, args);
  };
  if (!args.flipped || args.lane_states == 1) return with_variant(args, run);
  with_packed_io(args.x.dtype, [&](auto io) { run(Variant<4, FlippedIo<decltype(io)>, true>{}); });
}

}  // namespace ssm::cuda::selective_scan

// The forward scan, for any types and layouts. With scaled_A = A * log2(e):
//
//   h_t = exp2(dt_t * scaled_A) * h_(t-1) + (dt_t * x_t) * B_t
//   y_t = (C_t . h_t + D * x_t) * silu(z_t)
//
// A block walks time in order for 32 channels, so each state costs one exponential and four
// arithmetic instructions a step, and nothing is combined afterwards. All its threads alternate
// between two roles. As TileIo a thread moves one vector of every activation, and does all the
// elementwise work. As Recurrence it holds a quarter of one channel's states.
//
// One round of the loop, for tile i, is:
//
//   TileIo      stages dt, x and dt * x of tile i in shared memory
//   barrier     the tile is staged, and its copy of B and C has arrived
//   all         save the checkpoint, and start the loads of z for tile i and of tile i + 1
//   Recurrence  scans the tile, and writes C . h in the place of dt * x
//   barrier     C . h is complete; a warp barrier is enough if each warp moves its own rows
//   TileIo      adds D * x, applies the gate and stores y
#include "cuda/selective_scan/bc_tiles.cuh"
#include "cuda/selective_scan/iterators.cuh"
#include "cuda/selective_scan/running_sum.cuh"

namespace ssm::cuda::selective_scan {
namespace {

template <int kStates>
struct Shared {
  SharedTile<kForwardChannels> dt, x;
  // It holds dt * x if TileIo can form that, and afterwards C . h.
  SharedTile<kForwardChannels> dt_x;
  BcTiles<kStates> bc;
  ChannelParams<kForwardChannels> params;
  Block block;
};

template <typename V>
struct Recurrence {
  static constexpr int kStates = V::kStates;

  const ForwardArgs& args;
  Shared<kStates>& shared;
  Lane lane;
  BcReader<kStates, false> bc;
  int row;  // The lane's channel starts at this offset in a shared tile.
  float scaled_A[kStates], h[kStates];

  __device__ __forceinline__ Recurrence(const ForwardArgs& args, const Block& block,
                                        Shared<kStates>& shared)
      : args(args),
        shared(shared),
        bc(shared.bc, lane.part),
        row(ptx::pinned(row_offset(lane.row))) {
    slots(block).load_scaled_A(scaled_A, args);
    slots(block).load_split_start(h, scaled_A, args, block);
  }

  __device__ __forceinline__ StateSlots<kStates> slots(const Block& block) const {
    return StateSlots<kStates>::of_lane(args, block);
  }

  __device__ __forceinline__ void scan_tile(int tile, int steps, Edges edges) {
    const uint32_t any_edge = edges.starts | edges.ends;
    if (steps == kTileSteps && any_edge == 0) return scan_whole_tile(tile);
    const QuadRange quads(steps, args.reverse);
#pragma unroll 1
    for (int quad = quads.begin; quad < quads.end; ++quad) {
      if (quad_bits(any_edge, quad)) {
        store(quad, scan_quad_with_edges(tile, quad, edges));
      } else {
        float y[kQuad] = {};
        scan_quad(y, decays(quad), tile, quad);
        store(quad, own_sum(y));
      }
    }
  }

 private:
  __device__ __forceinline__ void store(int quad, float y) const {
    __syncwarp();
    shared.dt_x.value[row + quad * kQuad + lane.part] = y;
  }

  __device__ __forceinline__ const SharedTile<kForwardChannels>& input() const {
    return V::kOneOrder ? shared.dt_x : shared.x;
  }

  // Advances one state by one step, and adds its term of C . h to `sum`. The first term is rounded
  // by itself, so that no path fuses it with a later sum and gets other bits.
  __device__ __forceinline__ float advance(int s, float decay, float dt, float input, float B,
                                           float C, float sum) {
    h[s] = fmaf(decay, h[s], (V::kOneOrder ? input : dt * input) * B);
    return s == 0 ? __fmul_rn(C, h[s]) : fmaf(C, h[s], sum);
  }

  // Returns the sum over the channel's lanes, for the step whose number in the quad is the lane's
  // part.
  static __device__ __forceinline__ float own_sum(const float (&y)[kQuad]) {
    return fold_pair(fold_pair(y[0], y[2], Lane::kHighPartBit),
                     fold_pair(y[1], y[3], Lane::kHighPartBit), Lane::kLowPartBit);
  }

  struct Decays {
    float dt[kQuad], of_state[kQuad][kStates];
  };

  __device__ __forceinline__ Decays decays(int quad) const {
    Decays d;
    shared.dt.read(d.dt, row + quad * kQuad);
#pragma unroll
    for (int t = 0; t < kQuad; ++t) {
#pragma unroll
      for (int s = 0; s < kStates; ++s) d.of_state[t][s] = ptx::exp2(d.dt[t] * scaled_A[s]);
    }
    return d;
  }

  __device__ __forceinline__ void scan_quad(float (&y)[kQuad], const Decays& d, int tile,
                                            int quad) {
    float x[kQuad], B[kStates][kQuad], C[kStates][kQuad];
    input().read(x, row + quad * kQuad);
    bc.read(B, kB, tile, quad);
    bc.read(C, kC, tile, quad);
#pragma unroll
    for (int t = 0; t < kQuad; ++t) {
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        y[t] = advance(s, d.of_state[t][s], d.dt[t], x[t], B[s][t], C[s][t], y[t]);
      }
    }
  }

  // The compiler moves no load ahead of a store to shared memory. The exponentials therefore run
  // one quad ahead and the sums one behind, so that there is work on both sides of each store.
  __device__ __forceinline__ void scan_whole_tile(int tile) {
    Decays d = decays(0);
    float y[kTileQuads][kQuad] = {};
#pragma unroll
    for (int quad = 0; quad <= kTileQuads; ++quad) {
      if (quad < kTileQuads) scan_quad(y[quad], d, tile, quad);
      if (quad + 1 < kTileQuads) d = decays(quad + 1);
      if (quad > 0) store(quad - 1, own_sum(y[quad - 1]));
    }
  }

  // Returns what own_sum does.
  __device__ __forceinline__ float scan_quad_with_edges(int tile, int quad, Edges edges) {
    const StateSlots<kStates> slots = this->slots(shared.block);
    float own = 0.0f;
#pragma unroll 1
    for (int position = quad * kQuad; position < (quad + 1) * kQuad; ++position) {
      if (edges.starts >> position & 1) {
        slots.enter(h, args, args.boundaries.row_at(tile, position, shared.block.batch));
      }
      const float dt = shared.dt.value[row + position], x = input().value[row + position];
      float y = 0.0f;
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        y = advance(s, ptx::exp2(dt * scaled_A[s]), dt, x, bc.at(kB, tile, position, s),
                    bc.at(kC, tile, position, s), y);
      }
      y = sum_pair(sum_pair(y, Lane::kHighPartBit), Lane::kLowPartBit);
      if (position % kQuad == lane.part) own = y;
      if (edges.ends >> position & 1) {
        slots.leave(h, args, args.boundaries.row_at(tile, position, shared.block.batch));
      }
    }
    return own;
  }
};

template <typename V>
struct TileIo {
  using Io = typename V::Io;

  const ForwardArgs& args;
  Shared<V::kStates>& shared;
  Coords<V> coords;
  TileIterator<Io> dt, x, z, y;
  typename Io::Raw raw_dt, raw_x, raw_z;

  __device__ __forceinline__ TileIo(const ForwardArgs& args, const Block& block,
                                    Shared<V::kStates>& shared)
      : args(args),
        shared(shared),
        coords(args),
        dt(args, args.dt, block, coords.dt, block.first_tile),
        x(args, args.x, block, coords.x, block.first_tile),
        z(args, args.z, block, coords.x, block.first_tile),
        y(args, args.y, block, coords.x, block.first_tile) {}

  __device__ __forceinline__ void fetch_inputs(int steps) {
    dt.load(raw_dt, steps);
    dt.advance(kNextTile);
    x.load(raw_x, steps);
    x.advance(kNextTile);
  }

  __device__ __forceinline__ void fetch_gate(int steps) {
    z.load(raw_z, z.present() ? steps : 0);
    z.advance(kNextTile);
  }

  __device__ __forceinline__ void stage_inputs(int steps) {
    FloatVector step, slope, input;
    prepare_dt(step, slope, dt, raw_dt, steps, args.dt_transform, shared.params.dt_bias);
    coords.dt.put(shared.dt, step);
    x.widen(input, raw_x, steps);
    coords.x.put(shared.x, input);
    if constexpr (V::kOneOrder) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) input[i] *= step[i];
      coords.x.put(shared.dt_x, input);
    }
    coords.dt.clear_from(dt.count(steps), shared.dt);
  }

  __device__ __forceinline__ void write_output(int tile, int steps) {
    FloatVector out, input, D;
    coords.x.get(out, shared.dt_x);
    coords.x.get(input, shared.x);
    coords.x.per_row(D, shared.params.D);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) out[i] = fmaf(D[i], input[i], out[i]);
    if (args.y_sums) {
      const VectorSum<kForwardChannels> sum(args, args.y_sums, shared.block, ptx::opaque(tile));
      sum.prefetch(kNextTile, tile + 1 < args.tiles);
      const bool exists = y.count(steps) > 0;
      sum.add(out, sum.load(exists), exists);
      if (!args.last_state_tile) return;
    }
    if (z.present()) {
      FloatVector gate;
      z.widen(gate, raw_z, steps);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) out[i] *= silu(gate[i]);
    }
    y.store(out, steps);
    y.advance(kNextTile);
  }
};

template <typename V>
__global__ void __launch_bounds__(kThreads, kForwardResidency)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  __shared__ Shared<V::kStates> memory;
  auto& shared = *ptx::pinned_shared(&memory);
  const Block block(args, kForwardChannels, blockIdx.x);
  TileIo<V> tile_io(args, block, shared);
  BcLoader<V::kStates> bc(args, block, block.first_tile, shared.bc);
  int steps = block.steps(args, block.first_tile);
  tile_io.fetch_inputs(steps);
  if (steps > 0) bc.fetch(block.first_tile, kNextTile);
  shared.params.load(args, block);
  if (threadIdx.x == 0) shared.block = block;
  Recurrence<V> recurrence(args, block, shared);
  CheckpointWriter<V::kStates> checkpoints(args, block, recurrence.slots(block));
  Edges edges = args.boundaries.of_tile(block.batch, block.first_tile, steps > 0);
  __syncthreads();

  for (int tile = block.first_tile; steps > 0; ++tile) {
    tile_io.stage_inputs(steps);
    ptx::wait_for_copies();
    __syncthreads();

    checkpoints.save_scalars(recurrence.h);
    checkpoints.save_vector(recurrence.h);

    // These loads are in flight during the scan, so nothing that the scan waits for may be loaded
    // with them.
    const int next_steps = block.steps(args, tile + 1);
    if (next_steps > 0) bc.fetch(tile + 1, kNextTile);
    const Edges next_edges = args.boundaries.of_tile(block.batch, tile + 1, next_steps > 0);
    tile_io.fetch_gate(steps);
    tile_io.fetch_inputs(next_steps);

    recurrence.scan_tile(tile, steps, edges);
    V::kWarpsMoveOwnRows ? __syncwarp() : __syncthreads();
    tile_io.write_output(tile, steps);
    steps = next_steps;
    edges = next_edges;
  }
  recurrence.slots(shared.block).store_final_state(recurrence.h, args, shared.block);
}

}  // namespace

void scan_forward(const ForwardArgs& args, StreamHandle stream) {
  with_variant(args, [&](auto variant) {
    launch(forward_kernel<decltype(variant)>,
           {args.blocks(kForwardChannels, args.splits), kThreads}, stream, args);
  });
}

}  // namespace ssm::cuda::selective_scan

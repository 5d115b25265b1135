// The backward pass over one tile in shared memory. With a_t = exp(dt_t * A), dy the gradient
// before the gate, and g_t the gradient of h_t:
//
//   g_t  = dy_t * C_t + a_(t+1) * g_(t+1)         w_t = g_t * a_t * h_(t-1)
//   dB_t = sum_d g_t * dt_t * x_t                 dA  = sum_t w_t * dt_t
//   dC_t = sum_d h_t * dy_t                       ddt_t = sum_n w_t * A + x_t * g_t . B_t
//   dx_t = dt_t * g_t . B_t + D * dy_t
//
// QuadStarts goes from the tile's checkpoint to the state that enters each quad, and leaves those
// in shared memory. TileBackward then takes each quad, the last first, recomputes it into registers
// and walks it in reverse.
//
// A lane holds a quarter of the states of two channels, which halves the sums across lanes. Lanes
// hold their channels and states in different orders, chosen so that the first steps of those sums
// need no selects: every lane keeps its first slots and sends its last.
#pragma once

#include "cuda/selective_scan/bc_tiles.cuh"
#include "cuda/selective_scan/iterators.cuh"
#include "cuda/selective_scan/stream_k.cuh"

namespace ssm::cuda::selective_scan {

// BcLane says which sum of dB or dC a lane of the backward scan ends up with.
struct BcLane {
  int which, state;

  static __device__ __forceinline__ int slot_order(int lane, int lane_states) {
    return lane / Lane::kMiddleRowBit % lane_states;
  }

  __device__ __forceinline__ BcLane(int lane, int lane_states)
      : which((lane & Lane::kLowRowBit) != 0),
        state(Lane(lane).part * lane_states + slot_order(lane, lane_states)) {}
};

// A TileWalker is a lane's states in either walk. It has kChannels of the lane's two channels, from
// `first` on.
template <int kStates, int kChannels>
struct TileWalker {
  using States = float[kChannels][kStates];
  using Stage = BackwardStage;

  // A Quad holds a lane's inputs for four steps.
  struct Quad {
    float dt[kChannels][kQuad], dt_x[kChannels][kQuad], B[kStates][kQuad];
  };

  const BackwardArgs& args;
  int first;
  BcReader<kStates, true> bc;
  int offsets[kChannels];  // The lane's rows start at these offsets in a shared tile.
  int slot;                // The first channel has this one of a quad's slots.
  const Block* block;      // It is in shared memory.
  States scaled_A;

  // These follow the current stage. Each of the `own` is displaced so that its tiles start at one
  // of the lane's rows.
  int buffer;  // It is that of B and C.
  Stage* own[kChannels];
  float4* quad_slots;

  __device__ __forceinline__ TileWalker(const BackwardArgs& args, const BcTiles<kStates>& bc_tiles,
                                        int first)
      : args(args),
        first(first),
        bc(bc_tiles, Lane(thread()).part, BcLane::slot_order(thread(), kStates)),
        slot(first * kThreads + thread()) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      offsets[c] = ptx::pinned(row_offset(row(Lane(thread()), c)));
  }

  // Returns the thread's index in its warpgroup. What follows from it is computed anew at each use,
  // and so takes no registers from the walk. Whole warps call it.
  static __device__ __forceinline__ unsigned thread() {
    return ptx::pinned(threadIdx.x) & (kThreads - 1);
  }

  __device__ __forceinline__ int row(Lane lane, int c) const {
    return 2 * lane.row + (lane.part / 2 ^ (first + c));
  }

  __device__ __forceinline__ StateSlots<kStates> slots(int c) const {
    const int index = thread();
    const Lane lane(index);
    return {args, *block, row(lane, c), lane.part, BcLane::slot_order(index, kStates)};
  }

  __device__ __forceinline__ void enter_block(const Block& in_shared) {
    block = &in_shared;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) slots(c).load_scaled_A(scaled_A[c], args);
  }

  __device__ __forceinline__ void enter_stage(Stage* stages, int index) {
    buffer = index;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float* start = reinterpret_cast<float*>(stages + index) + offsets[c];
      own[c] = ptx::pinned_shared(reinterpret_cast<Stage*>(start));
    }
    quad_slots = ptx::pinned_shared(stages[index].quad_slots[0] + slot);
  }

  // These two are in every step of the walks with edges. They leave the loop over channels rolled,
  // which halves that code.
  __device__ __forceinline__ void load(States& h, const DeviceView<3>& from, int row) const {
    float values[kStates] = {};
#pragma unroll 1
    for (int c = 0; c < kChannels; ++c) {
      if (from.data && row != Boundaries::kNoRow) slots(c).load(values, from, row);
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        h[0][s] = h[kChannels - 1][s];
        h[kChannels - 1][s] = values[s];
      }
    }
  }

  __device__ __forceinline__ void store(const States& h, const DeviceView<3>& to, int row) const {
    if (!to.data || row == Boundaries::kNoRow) return;
#pragma unroll 1
    for (int c = 0; c < kChannels; ++c) {
      float values[kStates];
#pragma unroll
      for (int s = 0; s < kStates; ++s) values[s] = c == 0 ? h[0][s] : h[kChannels - 1][s];
      slots(c).store(values, to, row);
    }
  }

  __device__ __forceinline__ Quad read_quad(int quad) const {
    Quad in;
    bc.read(in.B, kB, buffer, quad);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      own[c]->dt.read(in.dt[c], quad * kQuad);
      own[c]->x.read(in.dt_x[c], quad * kQuad);
#pragma unroll
      for (int t = 0; t < kQuad; ++t) in.dt_x[c][t] *= in.dt[c][t];
    }
    return in;
  }

  __device__ __forceinline__ float4& quad_slot(int quad, int c) const {
    return quad_slots[(quad * kLaneChannels + c) * kThreads];
  }

  // Takes one step forward, and keeps its decay and the state that it started from.
  template <bool kEdges>
  __device__ __forceinline__ void advance(States& h, States& before, States& decay, const Quad& in,
                                          int t, int tile, int position, Edges edges) const {
    if (kEdges && (edges.starts >> position & 1)) {
      load(h, args.initial_state, args.boundaries.row_at(tile, position));
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        decay[c][s] = ptx::exp2(in.dt[c][t] * scaled_A[c][s]);
        before[c][s] = h[c][s];
        h[c][s] = fmaf(decay[c][s], h[c][s], in.dt_x[c][t] * in.B[s][t]);
      }
    }
  }
};

// A lane of QuadStarts has one channel, and the two warpgroups together have a consumer's.
template <int kStates>
struct QuadStarts {
  using Walker = TileWalker<kStates, 1>;

  Walker walker;
  StateSlots<kStates> slots;
  const float* checkpoint;  // It is that of the next tile.
  typename Walker::States h;

  __device__ __forceinline__ QuadStarts(const BackwardArgs& args, const BcTiles<kStates>& bc,
                                        int warpgroup)
      : walker(args, bc, warpgroup) {}

  __device__ __forceinline__ void enter_block(const Block& block) {
    walker.enter_block(block);
    slots = walker.slots(0);
    checkpoint = ptx::opaque(slots.checkpoint(walker.args, block, block.end_tile - 1));
  }

  __device__ __forceinline__ void load_checkpoint() {
    slots.load(h[0], checkpoint);
    checkpoint = ptx::opaque(checkpoint - walker.args.checkpoint_stride);
  }

  __device__ __forceinline__ void run_tile(int tile, QuadRange quads, Edges edges) {
    if (edges.starts == 0 && quads.end - quads.begin == kTileQuads) {
#pragma unroll
      for (int quad = 0; quad < kTileQuads - 1; ++quad) run_quad<false>(tile, quad, edges);
    } else {
#pragma unroll 1
      for (int quad = quads.begin; quad < quads.end - 1; ++quad) {
        quad_bits(edges.starts, quad) ? run_quad<true>(tile, quad, edges)
                                      : run_quad<false>(tile, quad, edges);
      }
    }
    save(quads.end - 1);
  }

 private:
  __device__ __forceinline__ void save(int quad) const {
    walker.quad_slot(quad, 0) = kStates == kQuad ? pack(h[0]) : float4{h[0][0]};
  }

  template <bool kEdges>
  __device__ __forceinline__ void run_quad(int tile, int quad, Edges edges) {
    const auto in = walker.read_quad(quad);
    save(quad);
    typename Walker::States before, decay;
#pragma unroll
    for (int t = 0; t < kQuad; ++t) {
      walker.template advance<kEdges>(h, before, decay, in, t, tile, quad * kQuad + t, edges);
    }
  }
};

template <int kStates>
struct TileBackward : TileWalker<kStates, kLaneChannels> {
  using Walker = TileWalker<kStates, kLaneChannels>;
  using typename Walker::Quad, typename Walker::Stage, typename Walker::States;
  using Walker::args, Walker::load, Walker::own, Walker::scaled_A, Walker::slots, Walker::store;
  static constexpr int kHalf = kQuad / 2;

  const StreamKScheduler<BackwardArgs>& scheduler;
  States carry = {};  // It holds a_(t+1) * g_(t+1).
  States grad_A = {};
  // These three belong to the lane's first channel, and the two sums cover half of its steps.
  float D, grad_D = 0.0f, grad_dt_bias = 0.0f;

  __device__ __forceinline__ TileBackward(const StreamKScheduler<BackwardArgs>& scheduler,
                                          const Block& block, const BcTiles<kStates>& bc)
      : Walker(scheduler.args, bc, 0), scheduler(scheduler) {
    this->enter_block(block);
    const int64_t channel = slots(0).channel;
    D = has_channel() ? args.D.load(channel) : 0.0f;
    if (scheduler.receives_state(block)) {
      Passed passed;
      scheduler.receive_state(passed);
      for_each_passed([&](float& value, int i) { value = passed[i]; });
      return;
    }
    load(carry, args.grad_final_state, outer_row(args, block));
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      const StateSlots<kStates> own_slots = slots(c);
#pragma unroll 4
      for (int split = args.splits - 1; split > block.split; --split) {
        own_slots.cross_split(carry[c], scaled_A[c], args, block, split);
      }
    }
  }

  __device__ __forceinline__ void run_tile(int tile, QuadRange quads, Edges edges) {
    if ((edges.starts | edges.ends) == 0) {
#pragma unroll 1
      for (int quad = quads.end - 1; quad >= quads.begin; --quad)
        run_quad<false>(tile, quad, edges);
    } else {
#pragma unroll 1
      for (int quad = quads.end - 1; quad >= quads.begin; --quad) run_quad<true>(tile, quad, edges);
    }
  }

  __device__ __forceinline__ void save_sums() {
    const Block& block = *this->block;
    if (scheduler.sends_state(block)) {
      Passed passed = {};
      for_each_passed([&](float& value, int i) { passed[i] = value; });
      return scheduler.send_state(passed);
    }
    const int64_t row = block.split_row(args, block.split);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      slots(c).store(grad_A[c], slots(c).in_workspace(args.partial.A, args, row));
    }
    if (block.split == 0) store(carry, args.grad_initial_state, outer_row(args, block));
    grad_D = sum_pair(grad_D, Lane::kLowPartBit);
    grad_dt_bias = sum_pair(grad_dt_bias, Lane::kLowPartBit);
    const int64_t at = row * args.dim + slots(0).channel;
    if (!has_channel() || half() != 0) return;
    args.partial.D[at] = grad_D;
    args.partial.dt_bias[at] =
        grad_dt_bias + (args.first_state_tile ? 0.0f : args.partial.dt_bias[at]);
  }

 private:
  // Says whether the lane's first channel exists.
  __device__ __forceinline__ bool has_channel() const {
    return this->row(Lane(this->thread()), 0) < this->block->channels;
  }

  // The lane finishes this half of a quad's steps.
  static __device__ __forceinline__ int half() { return threadIdx.x & Lane::kLowPartBit; }

  using Passed = float[kPassedQuads * kQuad];

  // Calls body(value, its place in Passed) for all that the next block continues from.
  template <typename Body>
  __device__ __forceinline__ void for_each_passed(Body body) {
    constexpr int kValues = kLaneChannels * kStates;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      body(carry[i / kStates][i % kStates], i);
      body(grad_A[i / kStates][i % kStates], kValues + i);
    }
    body(grad_D, 2 * kValues);
    body(grad_dt_bias, 2 * kValues + 1);
  }

  // Returns sum_n weight * values for the lane's first channel, over two of its four parts.
  template <typename Weight>
  static __device__ __forceinline__ float over_states(const States& values, Weight weight) {
    float sum[kLaneChannels];
#pragma unroll
    for (int c = kLaneChannels - 1; c >= 0; --c) {
      sum[c] = weight(c, 0) * values[c][0];
#pragma unroll
      for (int s = 1; s < kStates; ++s) sum[c] = fmaf(weight(c, s), values[c][s], sum[c]);
    }
    return fold_swapped(sum[0], sum[1], Lane::kHighPartBit);
  }

  // Returns sum_d weight * values for the lane's first state, over as many lanes as it has states.
  static __device__ __forceinline__ float over_channels(const States& values,
                                                        const float (&weight)[kLaneChannels][kQuad],
                                                        int t) {
    float sum[kStates];
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      sum[s] = fmaf(weight[1][t], values[1][s], weight[0][t] * values[0][s]);
    }
    if constexpr (kStates == 4) {
      sum[0] = fold_swapped(sum[0], sum[2], Lane::kHighRowBit);
      sum[1] = fold_swapped(sum[1], sum[3], Lane::kHighRowBit);
      sum[0] = fold_swapped(sum[0], sum[1], Lane::kMiddleRowBit);
    }
    return sum[0];
  }

  // Completes over_channels for the warp; BcLane says which lane gets what.
  static __device__ __forceinline__ float over_warp(float grad_B, float grad_C) {
    float sum = fold_pair(grad_B, grad_C, Lane::kLowRowBit);
    if constexpr (kStates == 1) {
      sum = sum_pair(sum_pair(sum, Lane::kMiddleRowBit), Lane::kHighRowBit);
    }
    return sum;
  }

  template <bool kEdges>
  __device__ __forceinline__ void run_quad(int tile, int quad, Edges edges) {
    const Quad in = this->read_quad(quad);
    float C[kStates][kQuad], dy[kLaneChannels][kQuad];
    this->bc.read(C, kC, this->buffer, quad);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      own[c]->dy.read(dy[c], quad * kQuad);
    }

    States h, before[kQuad], decay[kQuad];
    float y[kQuad], grad_C[kQuad];
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      const float4 start = this->quad_slot(quad, c);
      kStates == kQuad ? unpack(h[c], start) : void(h[c][0] = start.x);
    }
#pragma unroll
    for (int t = 0; t < kQuad; ++t) {
      this->template advance<kEdges>(h, before[t], decay[t], in, t, tile, quad * kQuad + t, edges);
      y[t] = over_states(h, [&](int, int s) { return C[s][t]; });
      grad_C[t] = over_channels(h, dy, t);
    }

    float grad_dt_x[kQuad], grad_exponent[kQuad], sums[kQuad];
#pragma unroll
    for (int t = kQuad - 1; t >= 0; --t) {
      const int position = quad * kQuad + t;
      if (kEdges && (edges.ends >> position & 1)) {
        load(carry, args.grad_final_state, args.boundaries.row_at(tile, position));
      }
      States g, w;
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          g[c][s] = fmaf(dy[c][t], C[s][t], carry[c][s]);
          carry[c][s] = g[c][s] * decay[t][c][s];
          w[c][s] = carry[c][s] * before[t][c][s];
          grad_A[c][s] = fmaf(w[c][s], in.dt[c][t], grad_A[c][s]);
        }
      }
      grad_dt_x[t] = over_states(g, [&](int, int s) { return in.B[s][t]; });
      grad_exponent[t] = over_states(w, [&](int c, int s) { return scaled_A[c][s]; });
      sums[t] = over_warp(over_channels(g, in.dt_x, t), grad_C[t]);
      if (kEdges && (edges.starts >> position & 1)) {
        store(carry, args.grad_initial_state, args.boundaries.row_at(tile, position));
      }
    }
    finish_elements(quad, y, grad_dt_x, grad_exponent);
    this->quad_slot(quad, 0) = pack(sums);
  }

  // Completes the sums over states. The lane is left with two steps of its first channel, and
  // writes their gradients and y over the inputs.
  __device__ __forceinline__ void finish_elements(int quad, const float (&y)[kQuad],
                                                  const float (&grad_dt_x)[kQuad],
                                                  const float (&grad_exponent)[kQuad]) {
    Stage& stage = *own[0];
    const int offset = quad * kQuad + half() * kHalf;
    float dt[kHalf], x[kHalf], dy[kHalf], dt_slope[kHalf];
    stage.dt.read(dt, offset);
    stage.x.read(x, offset);
    stage.dy.read(dy, offset);
    stage.dt_slope.read(dt_slope, offset);

    float grad_x[kHalf], grad_dt[kHalf], ungated[kHalf];
#pragma unroll
    for (int t = 0; t < kHalf; ++t) {
      const auto complete = [&](const float (&sum)[kQuad]) {
        return fold_pair(sum[t], sum[t + kHalf], Lane::kLowPartBit);
      };
      const float dt_x = complete(grad_dt_x);
      grad_x[t] = fmaf(dt_x, dt[t], D * dy[t]);
      grad_dt[t] = fmaf(dt_x, x[t], complete(grad_exponent) * kLn2) * dt_slope[t];
      ungated[t] = fmaf(D, x[t], complete(y));
      grad_D = fmaf(dy[t], x[t], grad_D);
      grad_dt_bias += grad_dt[t];
    }
    __syncwarp();
    stage.x.write(offset, grad_x);
    stage.dt.write(offset, grad_dt);
    stage.dy.write(offset, ungated);
  }
};

}  // namespace ssm::cuda::selective_scan

// The backward pass over one tile in shared memory. With a_t = exp(dt_t * A), dy the gradient
// before the gate, and g_t the gradient of h_t:
//
//   g_t  = dy_t * C_t + a_(t+1) * g_(t+1)         w_t = g_t * a_t * h_(t-1)
//   dB_t = sum_d g_t * dt_t * x_t                 dA  = sum_t w_t * dt_t
//   dC_t = sum_d h_t * dy_t                       ddt_t = sum_n w_t * A + x_t * g_t . B_t
//   dx_t = dt_t * g_t . B_t + D * dy_t
//
// One pass from the tile's checkpoint leaves the state that enters each quad in shared memory. Then
// each quad, the last first, is recomputed into registers and walked in reverse.
//
// A lane holds a quarter of the states of two channels, which halves the sums across lanes. Lanes
// hold their channels and states in different orders, chosen so that the first steps of those sums
// need no selects: every lane keeps its first slots and sends its last.
#pragma once

#include "cuda/selective_scan/bc_tiles.cuh"
#include "cuda/selective_scan/iterators.cuh"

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

template <int kStates>
struct TileBackward {
  using States = float[kLaneChannels][kStates];
  static constexpr int kHalf = kQuad / 2;

  const BackwardArgs& args;
  const Block& block;
  BackwardShared<kStates>& shared;
  Lane lane;
  int rows[kLaneChannels];
  StateSlots<kStates> slots[kLaneChannels];
  BcReader<kStates, true> bc;
  int offsets[kLaneChannels];  // The lane's rows start at these offsets in a shared tile.
  float4* quad_slots;
  const float* checkpoint;  // It points to the first channel's checkpoint for the next tile.
  States scaled_A;
  States carry;  // It holds a_(t+1) * g_(t+1).
  States grad_A = {};
  // These two cover the lane's first channel and half of the steps.
  float grad_D = 0.0f, grad_dt_bias = 0.0f;

  __device__ __forceinline__ TileBackward(const BackwardArgs& args, const Block& block,
                                          BackwardShared<kStates>& shared)
      : args(args),
        block(block),
        shared(shared),
        rows{2 * lane.row + lane.part / 2, 2 * lane.row + 1 - lane.part / 2},
        slots{{args, block, rows[0], lane.part, BcLane::slot_order(threadIdx.x, kStates)},
              {args, block, rows[1], lane.part, BcLane::slot_order(threadIdx.x, kStates)}},
        bc(shared.bc, lane.part, slots[0].order),
        offsets{ptx::pinned(row_offset(rows[0])), ptx::pinned(row_offset(rows[1]))},
        quad_slots(ptx::pinned_shared(&shared.quad_slots[0][0][threadIdx.x])),
        checkpoint(ptx::opaque(slots[0].checkpoint(args, block, block.end_tile - 1))) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) slots[c].load_scaled_A(scaled_A[c], args);
    load(carry, args.grad_final_state, outer_row(args, block));
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      if (args.stream_k) {
        if (block.split < args.splits - 1)
          slots[c].load(carry[c], passed_gradient(c, block.split + 1));
        continue;
      }
#pragma unroll 4
      for (int split = args.splits - 1; split > block.split; --split) {
        slots[c].cross_split(carry[c], scaled_A[c], args, block, split);
      }
    }
  }

  __device__ __forceinline__ void load_checkpoint(States& h, bool has_later) {
    const int64_t second = (rows[1] - rows[0]) * args.all_states;
    slots[0].load(h[0], checkpoint);
    slots[1].load(h[1], checkpoint + second);
    checkpoint = ptx::opaque(checkpoint - args.checkpoint_stride);
    if (has_later && slots[0].exists(0)) ptx::prefetch_l2(checkpoint + slots[0].state(0));
  }

  __device__ __forceinline__ void run_tile(States& h, int tile, int steps, Edges edges) {
    const QuadRange quads(steps, args.reverse);
    if ((edges.starts | edges.ends) == 0) {
      run_quads<false>(h, tile, quads, edges);
    } else {
      run_quads<true>(h, tile, quads, edges);
    }
  }

  __device__ __forceinline__ void save_sums() {
    const int64_t row = block.split_row(args, block.split);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      slots[c].store(grad_A[c], slots[c].in_workspace(args.partial.A, args, row));
      if (args.stream_k) slots[c].store(carry[c], passed_gradient(c, block.split));
    }
    if (block.split == 0) store(carry, args.grad_initial_state, outer_row(args, block));
    grad_D = sum_pair(grad_D, Lane::kLowPartBit);
    grad_dt_bias = sum_pair(grad_dt_bias, Lane::kLowPartBit);
    if (lane.part % 2 != 0 || rows[0] >= block.channels) return;
    const int64_t at = row * args.dim + slots[0].channel;
    args.partial.D[at] = grad_D;
    args.partial.dt_bias[at] =
        grad_dt_bias + (args.first_state_tile ? 0.0f : args.partial.dt_bias[at]);
  }

 private:
  // A Quad holds a lane's inputs for four steps.
  struct Quad {
    float dt[kLaneChannels][kQuad], dt_x[kLaneChannels][kQuad], B[kStates][kQuad];
  };

  // Under stream-K, a split leaves its carry here for the split before it.
  __device__ __forceinline__ float* passed_gradient(int c, int split) const {
    return slots[c].in_workspace(args.summaries.states, args, block.split_row(args, split));
  }

  __device__ __forceinline__ void load(States& h, const DeviceView<3>& from, int row) const {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) slots[c].load(h[c], from, row);
  }

  __device__ __forceinline__ void store(const States& h, const DeviceView<3>& to, int row) const {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) slots[c].store(h[c], to, row);
  }

  __device__ __forceinline__ Quad read_quad(int tile, int quad) const {
    Quad in;
    bc.read(in.B, kB, tile, quad);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      shared.dt.read(in.dt[c], offsets[c] + quad * kQuad);
      shared.x.read(in.dt_x[c], offsets[c] + quad * kQuad);
#pragma unroll
      for (int t = 0; t < kQuad; ++t) in.dt_x[c][t] *= in.dt[c][t];
    }
    return in;
  }

  __device__ __forceinline__ float4& quad_slot(int quad, int vector) const {
    return quad_slots[(quad * BackwardShared<kStates>::kSlotVectors + vector) * kThreads];
  }

  __device__ __forceinline__ void save_states(const States& h, int quad) const {
    const float* flat = &h[0][0];
#pragma unroll
    for (int i = 0; i < kLaneChannels * kStates; i += 4) {
      quad_slot(quad, i / 4) = make_float4(flat[i], flat[i + 1], kStates > 1 ? flat[i + 2] : 0.0f,
                                           kStates > 1 ? flat[i + 3] : 0.0f);
    }
  }

  __device__ __forceinline__ void restore_states(States& h, int quad) const {
    float* flat = &h[0][0];
#pragma unroll
    for (int i = 0; i < kLaneChannels * kStates; i += 4) {
      const float4 v = quad_slot(quad, i / 4);
      flat[i] = v.x;
      flat[i + 1] = v.y;
      if constexpr (kStates > 1) {
        flat[i + 2] = v.z;
        flat[i + 3] = v.w;
      }
    }
  }

  // Takes one step forward, and keeps its decay and the state that it started from.
  template <bool kEdges>
  __device__ __forceinline__ void advance(States& h, States& before, States& decay, const Quad& in,
                                          int t, int tile, int position, Edges edges) const {
    if (kEdges && (edges.starts >> position & 1)) {
      load(h, args.initial_state, args.boundaries.row_at(tile, position));
    }
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        before[c][s] = h[c][s];
        decay[c][s] = ptx::exp2(in.dt[c][t] * scaled_A[c][s]);
        h[c][s] = fmaf(decay[c][s], h[c][s], in.dt_x[c][t] * in.B[s][t]);
      }
    }
  }

  template <bool kEdges>
  __device__ __forceinline__ void run_quads(States& h, int tile, QuadRange quads, Edges edges) {
#pragma unroll 1
    for (int quad = quads.begin; quad < quads.end - 1; ++quad) {
      const Quad in = read_quad(tile, quad);
      save_states(h, quad);
      States before, decay;
#pragma unroll
      for (int t = 0; t < kQuad; ++t) {
        advance<kEdges>(h, before, decay, in, t, tile, quad * kQuad + t, edges);
      }
    }
    save_states(h, quads.end - 1);
#pragma unroll 1
    for (int quad = quads.end - 1; quad >= quads.begin; --quad) {
      backward_quad<kEdges>(tile, quad, edges);
    }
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
  __device__ __forceinline__ void backward_quad(int tile, int quad, Edges edges) {
    const Quad in = read_quad(tile, quad);
    float C[kStates][kQuad], dy[kLaneChannels][kQuad];
    bc.read(C, kC, tile, quad);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      shared.dy.read(dy[c], offsets[c] + quad * kQuad);
    }

    States h, before[kQuad], decay[kQuad];
    float y[kQuad], grad_C[kQuad];
    restore_states(h, quad);
#pragma unroll
    for (int t = 0; t < kQuad; ++t) {
      advance<kEdges>(h, before[t], decay[t], in, t, tile, quad * kQuad + t, edges);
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
    quad_slot(quad, 0) = pack(sums);
  }

  // Completes the sums over states. The lane is left with two steps of its first channel, and
  // writes their gradients and y over the inputs.
  __device__ __forceinline__ void finish_elements(int quad, const float (&y)[kQuad],
                                                  const float (&grad_dt_x)[kQuad],
                                                  const float (&grad_exponent)[kQuad]) {
    const int offset = offsets[0] + quad * kQuad + lane.part % 2 * kHalf;
    const float D = shared.params.D[rows[0]];
    float dt[kHalf], x[kHalf], dy[kHalf], dt_slope[kHalf];
    shared.dt.read(dt, offset);
    shared.x.read(x, offset);
    shared.dy.read(dy, offset);
    shared.dt_slope.read(dt_slope, offset);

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
    shared.x.write(offset, grad_x);
    shared.dt.write(offset, grad_dt);
    shared.dy.write(offset, ungated);
  }
};

}  // namespace ssm::cuda::selective_scan

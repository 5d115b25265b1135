// The backward kernel's dx warpgroup, which has the matrices of pairs of steps. It holds them
// transposed, with the earlier step s as the row and the later step t as the column. For each head
// tile it computes dx and the ScoreSums, and adds a term to dCB.
#pragma once

#include "cuda/chunk_scan/backward/block.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN>
class DxWarpgroup {
  using T = typename Mma::Element;
  using Block = BackwardBlock<Recurrence, Mma, kTilesN>;
  using Stage = typename Block::Stage;

 public:
  static __device__ __forceinline__ void run(const Block& block) {
    const BackwardArgs& args = block.args;
    TileAmax<T> amax(block_barriers(args).amax[0]);
    PipelineState pipe(args);
    block.each_chunk([&](const Chunk& chunk, int) {
      Accumulator grad_cb;
      grad_cb.clear();
      pipe.barriers().full.wait(pipe.phase);  // B and C have landed, with the chunk's first stage.
      const Accumulator cb = compute_cb(block.stage(pipe));
      const float cb_diagonal = diagonal_of(cb);

      for (int i = 0; i < block.head_tiles; ++i, pipe.advance()) {
        const Stage in = block.stage(pipe);
        StageBarriers& barriers = pipe.barriers();
        const auto partial_sums = [&] {
          return args.sums.at(block.batch, chunk, block.head_tile(i));
        };
        if (args.sums.reads) partial_sums().prefetch();
        barriers.full.wait(pipe.phase);  // x, dy and the steps have landed.
        float gate_scale = 1.0f;
        if (kIsFloat<T>) barriers.ready.wait(pipe.phase);  // x and dy are split.
        if (args.has_gate_scales<T>()) {
          barriers.ready.wait(pipe.phase);  // The producer has fetched the gate's scale.
          gate_scale = in.scalars.gate_scale;
        }
        ThreadSums sums;
        const Accumulator scores = compute_scores(in, cb, gate_scale, grad_cb, sums);
        const RowScaling scaling = amax_row_scaling<T>(scores);
        Operand<T> operand(scores, scaling.scale);
        barriers.ready.wait(pipe.phase);  // dS is that of this chunk, and D has been fetched.
        Accumulator grad_x;
        if constexpr (Recurrence::kUpdatesState) {
          grad_x = grad_x_through_state(in, operand, scaling);
        } else {
          grad_x.clear();
        }
        add_D_term(grad_x, in);

        barriers.read.arrive();
        if (args.sums.data) args.sums.accumulate<false>(grad_x, partial_sums());
        barriers.read.wait(pipe.phase);  // No warp reads x or S any more.
        store_rounded<Mma>(in.copied(kForward), args.grad_x.dtype, grad_x);
        sums.store(in.score_sums(), sums.x_dot_dy * cb_diagonal);
        Mma::fence_async_proxy();
        barriers.empty.arrive();
      }

      const Scaling scaling = amax.scaling(grad_cb);
      Mma::store(block.grad_cb(), Operand<T>(grad_cb, scaling.scale));
      if (kNeedsScale<T> && threadIdx.x % kWarpgroupThreads == 0) {
        block_barriers(args).grad_cb_scaling = scaling;
      }
      Mma::fence_async_proxy();
      block_barriers(args).grad_cb_ready.arrive();
    });
  }

 protected:
  // A thread's share of ScoreSums: the columns 2 lane and 2 lane + 1, and one row.
  struct ThreadSums {
    float2 columns;
    float row, x_dot_dy;

    // Takes the thread's terms of its 16 columns and two rows.
    __device__ __forceinline__ void add_up(float (&of_columns)[kThreadValues / 2],
                                           const float (&of_rows)[2], float row_scale) {
      sum_columns(of_columns);
      columns = make_float2(of_columns[0], of_columns[1]);
      row = sum_rows(of_rows) * row_scale;
    }

    __device__ __forceinline__ void store(ScoreSums& to, float diagonal) const {
      reinterpret_cast<float2*>(to.columns[warp_in_warpgroup()])[lane()] = columns;
      if (lane() % 4 >= 2) return;
      const int s = own_row(lane() % 2);
      to.rows[s] = row;
      to.diagonal[s] = diagonal;
      to.x_dot_dy[s] = x_dot_dy;
    }
  };

  // Returns CB^T.
  static __device__ __forceinline__ Accumulator compute_cb(const Stage& in) {
    Accumulator cb;
    unrolled<kTilesN>(
        [&](int k) { Mma::multiply(cb, in.bc(kForward)[k], in.bc(kReverse)[k].t(), k > 0); });
    Mma::wait(cb);
    return cb;
  }

  // Returns M^T times the factor that gives dy its true size. On the way it fills `sums`, and adds
  // this head tile's term to dCB^T.
  static __device__ __forceinline__ Accumulator compute_scores(const Stage& in,
                                                               const Accumulator& cb,
                                                               float gate_scale,
                                                               Accumulator& grad_cb,
                                                               ThreadSums& sums) {
    Accumulator values;  // This holds x dy^T, until M^T replaces it value by value.
    Mma::multiply(values, in.activation(kForward), in.activation(kReverse).t(), false);
    const Step earlier[] = {in.steps[own_row(0)], in.steps[own_row(1)]};
    float rows[2] = {}, columns[kThreadValues / 2] = {};
    Mma::wait(values);
    const float x_dot_dy = diagonal_of(values);
    unrolled<kThreadValues>([&](int i) {
      const int half = half_of(i);
      const int column = place_in_row(i);
      const float unmasked = in.steps[column_of(i)].template decay_from<T>(earlier[half]);
      const float decay = above_diagonal(i) < 0 ? 0.0f : unmasked;
      const float weight = decay * (earlier[half].dt * gate_scale);
      const float score = cb[i] * weight;
      if (above_diagonal(i) > 0) {
        rows[half] = fmaf(values[i], cb[i] * decay, rows[half]);
        columns[column] = fmaf(values[i], score, columns[column]);
      }
      grad_cb[i] = fmaf(values[i], weight, grad_cb[i]);
      values[i] = score;
    });
    sums.add_up(columns, rows, gate_scale);
    sums.x_dot_dy = x_dot_dy * gate_scale;
    return values;
  }

  // Returns weight (B dS^T) + M^T dy. The first term is brought to the scale of the second, so that
  // both share one accumulator.
  static __device__ __forceinline__ Accumulator grad_x_through_state(const Stage& in,
                                                                     Operand<T>& scores,
                                                                     const RowScaling& scaling) {
    Accumulator sum;
    unrolled<kTilesN>(
        [&](int k) { Mma::multiply(sum, in.bc(kForward)[k], in.state(kReverse)[k].t(), k > 0); });
    float weight[2];
    unrolled<2>([&](int half) {
      weight[half] = in.steps[own_row(half)].template weight<T>(false) * in.state_scale(kReverse) *
                     scaling.scale.of_half[half];
    });
    Mma::wait(sum);
    unrolled<kThreadValues>([&](int i) { sum[i] *= weight[half_of(i)]; });
    Mma::multiply(sum, scores, in.activation(kReverse), true);
    Mma::wait(sum);
    sum *= scaling.inverse;
    return sum;
  }

  static __device__ __forceinline__ void add_D_term(Accumulator& sum, const Stage& in) {
    const Operand<T> grad_y = in.activation(kReverse).load();
    unrolled<kThreadValues>(
        [&](int i) { sum[i] = fmaf(grad_y[i], in.scalars.D[column_of(i)], sum[i]); });
  }
};

}  // namespace ssm::cuda::chunk_scan

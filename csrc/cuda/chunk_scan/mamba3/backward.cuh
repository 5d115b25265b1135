// The two computing roles of the backward kernel under Mamba-3. backward/kernel.cuh has the
// algebra, with k, q, v and do in place of B, C, x and dy.
//
// Each head tile has its own k and q, so they lie in its stage, and CB and dCB are its own. The
// producer builds them while the others still work on the previous head tile. For MIMO it builds v
// and do, and leaves k and q to the dx warpgroup. A dB/dC warpgroup has one tile along N of both
// gradients. It turns dk and dq back before it adds them to its sums.
//
// Phases. With a x b = a[0] b[1] - a[1] b[0] for a pair, a row's own phase has the gradient
// k x dk + q x dq. A step's advance moves all later phases too. Over a long sequence the sum of
// their gradients would cancel to noise. But turning all later rows together with the leaving state
// S' changes nothing except the final states, so the sum over the later chunks is
//
//   from_final - S' x dS  =  from_final - decay (S x dS) - sum over rows of k x (weight (v dS))
//
// Shared memory. Each result replaces a tile that nobody reads any more.
//
//   | (the sums of dC) | stage: S | dS | v | do | k | q | steps |
//
//   S[0] <- dCB    dS[j] <- PhaseSums    v <- dv, or the terms of x_weight    do <- ScoreSums
//   k[j] <- the terms of both biases
//
//   barrier        arrives       waits       guards
//   full           the issuers   all roles   the stage's loads have landed
//   ready          producer, dx  dx, dB/dC   D, k, q, v and do are written
//   grad_cb_free   dB/dC         dx          S has been read
//   grad_cb_ready  dx            dB/dC       dCB is written
//   read           dx, dB/dC     dx, dB/dC   dS, v, do and k have been read by every product
//   grad_cb_read   dB/dC         last dB/dC  the terms of the biases are written
//   empty          dx, dB/dC     producer    all the results are written
//
// Timeline of one head tile. For MIMO, dx first waits for `full` and builds k and q.
//
//   dx     ready: CB, M, dCB   grad_cb_free: -> grad_cb_ready, dv -> read    read: -> empty
//   dB/dC  ready: do S -> grad_cb_free  grad_cb_ready: dq, v dS -> read, dk  read: -> empty
//
// With wgmma and two tiles along N, a thread has 88 registers in the producer, 120 in dx and 152 in
// dB/dC.
#pragma once

#include "cuda/chunk_scan/backward/db_dc.cuh"
#include "cuda/chunk_scan/backward/dx.cuh"
#include "cuda/chunk_scan/mamba3/backward_sums.cuh"
#include "cuda/chunk_scan/mamba3/turning.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Calls body(head_chunk, pipe, the phase of dCB's barriers) for each head tile, and then
// finish(head_chunk), for each of the block's chunks.
template <typename Block, typename Body, typename Finish>
__device__ __forceinline__ void each_head_chunk(const Block& block, Body body, Finish finish) {
  PipelineState pipe(block.args);
  int phase = 0;
  block.each_chunk([&](const Chunk& chunk, int) {
#pragma unroll 1
    for (int i = 0; i < block.head_tiles; ++i, pipe.advance(), phase ^= 1) {
      body(head_chunk_of(block, block.head_tile(i), chunk), pipe, phase);
    }
    finish(head_chunk_of(block, block.head_tile(0), chunk));
  });
}

template <typename Mma, int kTilesN>
class DxRole : DxWarpgroup<Mamba3, Mma, kTilesN> {
  using Base = DxWarpgroup<Mamba3, Mma, kTilesN>;
  using T = typename Mma::Element;
  using Block = BackwardBlock<Mamba3, Mma, kTilesN>;
  using Stage = typename Block::Stage;

 public:
  static __device__ __forceinline__ void run(const Block& block) {
    each_head_chunk(
        block,
        [&](const HeadChunk& at, const PipelineState& pipe, int phase) {
          run_head_tile(block, at, pipe, phase);
        },
        [](const HeadChunk&) {});
  }

 private:
  static __device__ __forceinline__ void run_head_tile(const Block& block, const HeadChunk& at,
                                                       const PipelineState& pipe, int phase) {
    const BackwardArgs& args = block.args;
    const Stage in = block.stage(pipe);
    StageBarriers& barriers = pipe.barriers();
    const float now[] = {at.row_weights(0).now, at.row_weights(1).now};
    if (at.mamba3.is_mimo()) {
      const Turner<Mma, kTilesN, 2> turner(at, kForward);
      const PerPair phases = turner.phases.load(at.chunk);
      barriers.full.wait(pipe.phase);  // B and C have landed.
      turner.build(in.bc(kForward), at.chunk, phases);
    }
    barriers.ready.arrive();
    barriers.ready.wait(pipe.phase);  // The whole stage is built.

    Accumulator grad_cb;
    typename Base::ThreadSums sums;
    float same_token;
    Operand<T> scores(compute_scores(in, at.mamba3, now, grad_cb, sums, same_token));
    block_barriers(args).grad_cb_free.wait(phase);
    Mma::store(in.own_grad_cb(), Operand<T>(grad_cb));
    Mma::fence_async_proxy();
    block_barriers(args).grad_cb_ready.arrive();

    Accumulator grad_v = Base::grad_x_through_state(in, scores, {});
    Base::add_D_term(grad_v, in);
    barriers.read.arrive();
    if (args.sums.data) {
      args.sums.accumulate<false>(grad_v, args.sums.at(at.batch, at.chunk, at.tile));
    }
    barriers.read.wait(pipe.phase);  // No warp reads v or do any more.
    if (!at.mamba3.is_mimo()) {
      store_rounded<Mma>(in.copied(kForward), args.grad_x.dtype, grad_v);
    } else if (at.mamba3.mixing.grad_x_weight) {
      Mixer<Mma>(at).store_input_gradient(grad_v, in.copied(kForward));
    }
    sums.store(in.score_sums(), same_token);
    Mma::fence_async_proxy();
    barriers.empty.arrive();
  }

  // Returns M^T, and gives dCB^T and the sums of K. The rows of a token reach one another with the
  // weight `now`, and `same_token` is K summed over those.
  static __device__ __forceinline__ Accumulator compute_scores(const Stage& in, const Args& mamba3,
                                                               const float (&now)[2],
                                                               Accumulator& grad_cb,
                                                               typename Base::ThreadSums& sums,
                                                               float& same_token) {
    Accumulator scores = Base::compute_cb(in);
    Mma::multiply(grad_cb, in.activation(kForward), in.activation(kReverse).t(), false);
    const Step earlier[] = {in.steps[own_row(0)], in.steps[own_row(1)]};
    const int warp = warp_uniform(warp_in_warpgroup());
    // The next token starts so many columns after the thread's first, for its first row.
    const int next = ptx::pinned((own_row(0) | (mamba3.token_rows() - 1)) + 1 - first_column());
    Mma::wait(grad_cb);

    float cb[4], products[4];  // These are the thread's values near the diagonal.
    each_near_diagonal(warp, [&](int i) {
      cb[i % 4] = scores[i];
      products[i % 4] = grad_cb[i];
    });
    float rows[2] = {}, columns[kThreadValues / 2] = {};
    unrolled<kThreadValues>([&](int i) {
      const int half = half_of(i);
      const float unmasked = in.steps[column_of(i)].template decay_from<T>(earlier[half]);
      const float decay = column_step(i) - 8 * half >= next ? unmasked : 0.0f;
      const float weight = decay * earlier[half].dt, path = grad_cb[i] * scores[i];
      rows[half] = fmaf(path, decay, rows[half]);
      columns[place_in_row(i)] = fmaf(path, weight, columns[place_in_row(i)]);
      grad_cb[i] *= weight;
      scores[i] *= weight;
    });
    sums.add_up(columns, rows, 1.0f);

    const bool is_within[] = {mamba3.is_within_token(0), mamba3.is_within_token(1)};
    float of_token[2] = {}, on_diagonal[2] = {};
    unrolled<4>([&](int j) {
      if (is_within[j % 2]) of_token[j / 2] = fmaf(products[j], cb[j], of_token[j / 2]);
      if (first_column() + j % 2 == lane() / 4) on_diagonal[j / 2] = products[j];
    });
    same_token = sum_rows(of_token);
    sums.x_dot_dy = sum_rows(on_diagonal);
    each_near_diagonal(warp, [&](int i) {
      if (!is_within[i % 2]) return;
      scores[i] = cb[i % 4] * now[half_of(i)];
      grad_cb[i] = products[i % 4] * now[half_of(i)];
    });
    return scores;
  }
};

template <typename Mma, int kTilesN>
class DbDcRole : DbDcWarpgroup<Mamba3, Mma, kTilesN> {
  using Base = DbDcWarpgroup<Mamba3, Mma, kTilesN>;
  using T = typename Mma::Element;
  using Block = BackwardBlock<Mamba3, Mma, kTilesN>;
  using Stage = typename Block::Stage;

 public:
  // The warpgroup has the launch's tile k along N.
  static __device__ __forceinline__ void run(const Block& block, int k) {
    DbDcRole role(block, k);
    each_head_chunk(
        block,
        [&](const HeadChunk& at, const PipelineState& pipe, int phase) {
          role.run_head_tile(at, pipe, phase);
        },
        [&](const HeadChunk& at) { role.add_to_partials(at); });
  }

 private:
  // These last for one head tile. Only a tile that turns uses the first two.
  struct Terms {
    PerPair grad_phases;
    float leaving;  // The warp's share of S' x dS, for one of the thread's pairs.
    Fragment<T> of_biases;
  };

  __device__ __forceinline__ DbDcRole(const Block& block, int k)
      : block_(block),
        k_(k),
        turns_(block.args.mamba3.phases.turns(block.args.first_state / kTileStates + k)) {
    unrolled<2>([&](int side) { keep_sum(side, {}); });
  }

  // The sums of dB and dC are in tile order. In shared memory a thread has vectors of its own.
  static constexpr bool kSharedGradC = BackwardLayout::keeps_grad_C(kTilesN);

  __device__ __forceinline__ float4& shared_grad_C(int vector) const {
    float4* const tile = reinterpret_cast<float4*>(shared_memory + k_ * BackwardLayout::kSumsBytes);
    return tile[vector * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads];
  }

  __device__ __forceinline__ Accumulator sum(int side) const {
    if (side == kForward || !kSharedGradC) return sums_[side];
    Accumulator values;
    unrolled<kThreadValues / 4>([&](int i) {
      const float4 vector = shared_grad_C(i);
      memcpy(values.v + 4 * i, &vector, sizeof(vector));
    });
    return values;
  }

  __device__ __forceinline__ void keep_sum(int side, const Accumulator& values) {
    if (side == kForward || !kSharedGradC) {
      sums_[side] = values;
      return;
    }
    unrolled<kThreadValues / 4>([&](int i) {
      shared_grad_C(i) = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
    });
  }

  __device__ __forceinline__ void run_head_tile(const HeadChunk& at, const PipelineState& pipe,
                                                int phase) {
    const Stage in = block_.stage(pipe);
    StageBarriers& barriers = pipe.barriers();
    Terms terms{};
    barriers.full.wait(pipe.phase);  // S, dS and the steps have landed.
    pair_states(terms, in, at.chunk);
    barriers.ready.wait(pipe.phase);  // k, q, v and do are written.

    // The two sides share their code, which the instruction cache cannot keep between head tiles.
#pragma unroll 1
    for (int side = kReverse; side >= kForward; --side) {
      Accumulator grad = state_term(in, side);
      // Each side loads the phases again, since there are no registers to keep them.
      const PerPair phases = HeadPhases(at).load(at.chunk, k_);
      if (side == kReverse) {
        Mma::fence_async_proxy();
        block_barriers(block_.args).grad_cb_free.arrive();
        block_barriers(block_.args).grad_cb_ready.wait(phase);
      } else {
        barriers.read.arrive();
        if (turns_) terms.leaving += cross_of_warp(in.bc(kForward)[k_].load(), grad);
      }
      finish_side(grad, terms, in, side, phases);
    }

    barriers.read.wait(pipe.phase);  // No product reads k or dS any more.
    Mma::store(typename Mma::TensorTile{in.bc(kForward)[k_].data}, terms.of_biases);
    block_barriers(block_.args).grad_cb_read.arrive();
    if (turns_) differentiate_advances(terms, phase_sums(in, k_), at);
    if (k_ == kTilesN - 1) add_bias_terms(in, at, phase);
    Mma::fence_async_proxy();
    barriers.empty.arrive();
  }

  // The last warpgroup does this for all, since its tile seldom turns. A warp has one side of one
  // tile.
  __device__ __forceinline__ void add_bias_terms(const Stage& in, const HeadChunk& at,
                                                 int phase) const {
    const int side = warp_in_warpgroup() % 2, k = warp_in_warpgroup() / 2;
    const bool is_wanted = k < kTilesN && at.mamba3.grad.bias[side];
    const RankSums sums = bias_sums(at, part_of(block_), side, k);
    if (is_wanted) sums.prefetch();
    block_barriers(block_.args).grad_cb_read.wait(phase);  // Every warp has written its terms.
    if (is_wanted) sums.add(typename Mma::TensorTile{in.bc(kForward)[k].data}, side);
  }

  // Takes S . dS and decay (S x dS), with channels as the rows.
  __device__ __forceinline__ void pair_states(Terms& terms, const Stage& in,
                                              const Chunk& chunk) const {
    const Accumulator state = in.state(kForward)[k_].load().widen();
    const Operand<T> grad_state = in.state(kReverse)[k_].load();
    const float warp_dot = sum_warp(Base::dot(state, grad_state));
    if (lane() == 0) in.scalars.state_dot[k_ * kWarpgroupWarps + warp_in_warpgroup()] = warp_dot;
    if (turns_) {
      terms.leaving = Mamba3::chunk_decay(in.steps, chunk) * cross_of_warp(state, grad_state);
    }
  }

  // Sums a x b over the warp's rows. Eight lanes share eight pairs, and each gets the total of one.
  template <typename A, typename B>
  static __device__ __forceinline__ float cross_of_warp(const A& a, const B& b) {
    float sums[kThreadPairs] = {};
    PerPair::each([&](int, int pair, int i) { sums[pair] += cross(a, b, i); });
    sum_columns(sums);
    return sums[0];
  }

  // Returns weight (v dS) or from_start (do S).
  __device__ __forceinline__ Accumulator state_term(const Stage& in, int side) const {
    Accumulator term;
    term.clear();
    Base::add_state_term(term, in, {side, k_});
    return term;
  }

  // Completes dk or dq, and takes from it the terms of the phases, of the bias, and of dB or dC.
  // The terms of a token with itself cancel between the two sides' phases, and with a fast decay
  // their rounding would show in float32. That type therefore adds them afterwards.
  __device__ __forceinline__ void finish_side(Accumulator& grad, Terms& terms, const Stage& in,
                                              int side, const PerPair& phases) {
    if constexpr (kIsFloat<T>) {
      add_part_of_cb_term(grad, in, side, /*within_tokens=*/false);
    } else {
      Base::add_cb_term(grad, in.own_grad_cb(), in.bc(1 - side)[k_], side, {});
    }
    if (turns_) {
      const Operand<T> turned = in.bc(side)[k_].load();
      PerPair::each([&](int half, int pair, int i) {
        terms.grad_phases.of[half][pair] += cross(turned, grad, i);
      });
    }
    if constexpr (kIsFloat<T>) add_part_of_cb_term(grad, in, side, /*within_tokens=*/true);
    if (turns_) turn<1>(&grad, phases, -1.0f);
    with_constant<2>(side, [&](auto own) {
      constexpr int kSide = decltype(own)::value;
      put_terms(terms.of_biases, kSide, grad);
      Accumulator total = sum(kSide);
      unrolled<kThreadValues>([&](int i) { total[i] += grad[i]; });
      keep_sum(kSide, total);
    });
  }

  __device__ __forceinline__ void add_part_of_cb_term(Accumulator& grad, const Stage& in, int side,
                                                      bool within_tokens) const {
    Operand<T> part = Base::load_grad_cb(in.own_grad_cb(), side);
    unrolled<kThreadValues>([&](int i) {
      const bool is_within = (own_row(half_of(i)) ^ column_of(i)) < block_.args.mamba3.token_rows();
      if (is_within == within_tokens) return;
      const uint32_t other_value = i % 2 ? 0xffffu : 0xffff0000u;
      part.high.words[i / 2] &= other_value;
      part.low.words[i / 2] &= other_value;
    });
    Mma::multiply(grad, part, in.bc(1 - side)[k_], true);
    Mma::wait(grad);
  }

  // Sums the phases' gradients from the end of the sequence, and passes them to dt and the speeds.
  __device__ __forceinline__ void differentiate_advances(Terms& terms, PhaseSums& shared,
                                                         const HeadChunk& at) const {
    PerPair& sums = terms.grad_phases;
    const PerPair speeds = load_speeds(at, k_);
    const float dt[] = {at.row_weights(0).dt, at.row_weights(1).dt};
    float* const to[] = {speed_sums(at, 0), speed_sums(at, 1)};
    PerPair old;
    unrolled<2>([&](int half) { load_words<Reuse::kNone>(old.of[half], to[half], to[half]); });
    sums.sum_to_last_row();
    float later[kThreadPairs];
    sum_over_later_rows(later, terms, shared, at);
    float grad_dt[2] = {};
    PerPair::each([&](int half, int pair, int) {
      sums.of[half][pair] += later[pair];
      grad_dt[half] = fmaf(sums.of[half][pair], speeds.of[half][pair], grad_dt[half]);
    });
    const float row_total = sum_rows(grad_dt) * kTwoPi;
    if (lane() % 4 < 2) shared.grad_dt[own_row(lane() % 2)] = row_total;

    PerPair::each([&](int half, int pair, int) {
      old.of[half][pair] = fmaf(sums.of[half][pair], dt[half], old.of[half][pair]);
    });
    unrolled<2>([&](int half) { store_floats(to[half], old.of[half]); });
  }

  // Returns where the speeds' gradients of the thread's row are summed, or null if nowhere.
  __device__ __forceinline__ float* speed_sums(const HeadChunk& at, int half) const {
    const PartialGradients& grad = at.mamba3.grad;
    if (!grad.speeds || at.mamba3.own_rank() > 0 || !at.has_row(half)) return nullptr;
    const int64_t part = grad.shares_speeds
                             ? at.group * at.args.head_tiles.head_blocks + block_.head_block
                             : at.tile.number;
    const int64_t part_tokens =
        at.args.batch * int64_t{at.args.chunks.length >> at.mamba3.rank_shift};
    const int64_t row = part * part_tokens + at.batch_token(half);
    return grad.speeds + row * at.mamba3.phases.width + at.first_pair(k_);
  }

  // Gives each pair's sum over the later warps and the later chunks. The rows must be scanned.
  __device__ __forceinline__ void sum_over_later_rows(float (&later)[kThreadPairs], Terms& terms,
                                                      PhaseSums& shared,
                                                      const HeadChunk& at) const {
    const int warp = warp_in_warpgroup(), first = lane() % 4 * kThreadPairs;
    shared.leaving[warp][first + lane() / 4] = terms.leaving;
    if (lane() < 4) {
      unrolled<kThreadPairs>(
          [&](int i) { shared.rows[warp][first + i] = terms.grad_phases.of[0][i]; });
    }
    const float* const from_final = at.mamba3.grad.from_final;
    const int exit = at.args.chunks.exit_row(at.chunk, false);
    // Only a head's first tile adds what belongs to the whole head.
    const bool has_final = from_final && exit != Boundaries::kNoRow && at.tile.channel == 0;
    const int own = first + lane() / 4;
    const int64_t offset = at.state_head(exit) * at.mamba3.phases.width + at.first_pair(k_);
    float total = has_final ? from_final[offset + lane() / 4] : 0.0f;
    sync_warpgroup();  // Every warp has written its sums.
    unrolled<kWarpgroupWarps>([&](int other) {
      total -= shared.leaving[other][own];
      if (other > warp) total += shared.rows[other][own];
    });
    unrolled<kThreadPairs>(
        [&](int pair) { later[pair] = __shfl_sync(kAllLanes, total, 4 * pair + lane() % 4); });
  }

  // Adds the chunk's dB and dC to its head block's partial sums, which the rounds share.
  __device__ __forceinline__ void add_to_partials(const HeadChunk& at) {
    const Args& mamba3 = at.mamba3;
    const int64_t part_size =
        int64_t{at.args.batch} * at.args.chunks.length * mamba3.groups * mamba3.state_width;
    unrolled<2>([&](int side) {
      const Accumulator total = sum(side);
      unrolled<2>([&](int half) {
        if (!mamba3.grad.bc[side] || !at.has_row(half)) return;
        float* const to =
            mamba3.grad.bc[side] + block_.head_block * part_size + at.bc_offset(half, k_);
        float row[2 * kThreadPairs];
        load_words<Reuse::kNone>(row, to, true);
        unrolled<2 * kThreadPairs>([&](int i) { row[i] += total[i / 2 * 4 + 2 * half + i % 2]; });
        store_floats(to, row);
      });
      keep_sum(side, {});
    });
  }

  const Block& block_;
  int k_;
  bool turns_;
  Accumulator sums_[2];
};

}  // namespace ssm::cuda::chunk_scan::mamba3

// The role of the adjoint kernel that runs ahead of the others, and clears up behind them.
//
// A checkpoint serves a span of two chunks. The first chunk lacks the dS that leaves the second,
// and the second the S that leaves the first, so the steward carries that one across the other
// chunk. The two blocks run side by side and read the same checkpoints, the later one from L2.
#pragma once

#include "cuda/chunk_scan/adjoint_block.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Engine, int kTiles>
class Steward {
  using T = typename Engine::Element;
  using Copier = typename Engine::Copier;
  using Block = AdjointBlock<Engine, kTiles>;
  using Stage = typename Block::Stage;

  static constexpr int kStateBytes = kTiles * StateTile<T>::kBytes;

 public:
  static __device__ __forceinline__ void run(const Block& block) {
    const AdjointArgs& args = block.args;
    const int stages = args.pipeline.stages, lead = stages > 1;
    Turn loading, preparing, retiring;
    block.each_chunk([&](int index) {
      const Steward steward(block, args.chunks.at(block.batch, index));
      const auto exists = [&](int strip) { return strip >= 0 && strip < block.strips; };
      for (int i = -stages; i < block.strips; ++i) {
        if (exists(i + lead)) steward.prepare(preparing, i + lead), preparing.next(args);
        if (exists(i)) steward.retire(retiring, i), retiring.next(args);
        if (exists(i + stages)) steward.load(loading, i + stages), loading.next(args);
      }
      Block::sync_roles();
      Block::sync_roles();
    });
  }

 private:
  __device__ __forceinline__ Steward(const Block& block, const Chunk& chunk)
      : block_(block), args_(block.args), chunk_(chunk) {
    unrolled<2>([&](int d) {
      checkpoint_[d] = args_.checkpoints[d].find(args_.chunks, block.batch, chunk, d);
    });
    carried_ = args_.checkpoints[0].opens_span(chunk, false) ? kReverse : kForward;
    carries_ =
        std::is_same_v<T, __nv_bfloat16> && !args_.checkpoints[0].opens_span(chunk, carried_);
  }

  __device__ __forceinline__ Chunk other_chunk() const {
    Chunk other = chunk_;
    other.start += carried_ == kReverse ? kChunkSteps : -kChunkSteps;
    return other;
  }

  __device__ __forceinline__ Strip strip_at(int index) const {
    return args_.strips.at(block_.group, block_.part, index);
  }

  static __device__ __forceinline__ bool copies() { return threadIdx.x < Copier::kThreads; }

  __device__ __forceinline__ void load(const Turn& turn, int index) const {
    if (!copies()) return;
    const int batch = block_.batch;
    const Strip strip = strip_at(index);
    const Stage to = block_.stage(turn);
    Copier copier(turn.barriers(args_).full);
    if (index == 0) load_projections(copier);
    unrolled<2>([&](int d) {
      copier.load(to.state(d).data,
                  args_.checkpoints[d].data + (checkpoint_[d] + strip.local) * kStateBytes,
                  checkpoint_[d] == Checkpoints::kZero ? 0 : kStateBytes, kStateBytes);
      copier.load(to.rows(d), args_.operands[d].rows, args_.rows_box(batch, chunk_, strip));
    });
    load_steps(copier, to.steps, args_, batch, chunk_, strip);
    if (carries_) {
      copier.load(to.other_rows(), args_.operands[carried_].rows,
                  args_.rows_box(batch, other_chunk(), strip));
      load_steps(copier, to.other_steps, args_, batch, other_chunk(), strip);
    }
    copier.commit();
  }

  __device__ __forceinline__ void load_projections(Copier& copier) const {
#pragma unroll 1
    for (int which = 0; which < 2 + carries_; ++which) {
      const Rows& from = args_.operands[which < 2 ? which : carried_].projection;
      unrolled<kTiles>([&](int k) {
        copier.load(Block::projection(which)[k], from,
                    args_.projection_box(block_.batch, which < 2 ? chunk_ : other_chunk(),
                                         block_.group, k));
      });
    }
  }

  __device__ __forceinline__ void prepare(const Turn& turn, int index) const {
    const Strip strip = strip_at(index);
    const Stage in = block_.stage(turn);
    const int channel = strip.channel + threadIdx.x;
    const float skip = threadIdx.x < kStripChannels && channel < args_.channels
                           ? args_.D.load(strip.head, channel)
                           : 0.0f;
    float scale = 1.0f;
    if (kNeedsScale<T> && threadIdx.x < 2) {
      const int64_t first = threadIdx.x ? checkpoint_[1] : checkpoint_[0];
      if (first != Checkpoints::kZero)
        scale = args_.checkpoints[threadIdx.x].scales[first + strip.local];
    }
    turn.barriers(args_).full.wait(turn.parity);

    const float dot = sum_warp(carries_ ? carry_and_dot(in) : dot_states(in));
    if (lane() == 0) in.notes.state_dot[warp_in_group()] = dot;
    if (threadIdx.x < kStripChannels) in.notes.skip[threadIdx.x] = skip;
    if (kNeedsScale<T> && threadIdx.x < 2) in.notes.scale[threadIdx.x] = scale;
    Engine::publish();
    turn.barriers(args_).ready.arrive_warp();
  }

  template <typename Values>
  static __device__ __forceinline__ float dot_tile(const Values& values, StateTile<T> tile) {
    const Fragment<T> other = tile.load();
    float sum[2] = {};
    unrolled<kValues>([&](int i) { sum[i % 2] = fmaf(values[i], other[i], sum[i % 2]); });
    return sum[0] + sum[1];
  }

  static __device__ __forceinline__ float dot_states(const Stage& in) {
    float dot = 0.0f;
    unrolled<kTiles>(
        [&](int k) { dot += dot_tile(in.state(kForward)[k].load(), in.state(kReverse)[k]); });
    return dot;
  }

  __device__ __forceinline__ float carry_and_dot(const Stage& in) const {
    Fragment<T> operand(weigh(in.other_rows().t().load(), in.other_steps, carried_));
    const float decay = chunk_decay(args_, in.other_steps, other_chunk());
    float dot = 0.0f;
    unrolled<kTiles>([&](int k) {
      const StateTile<T> tile = in.state(carried_)[k];
      const Fragment<T> before = tile.load();
      Accumulator state;
      unrolled<kValues>([&](int i) { state[i] = before[i] * decay; });
      Engine::multiply(state, operand, Block::projection(2)[k], true);
      Engine::wait(state);
      Engine::store(tile, Fragment<T>(state));
      dot += dot_tile(state, in.state(1 - carried_)[k]);
    });
    return dot;
  }

  __device__ __forceinline__ void retire(const Turn& turn, int index) const {
    const Strip strip = strip_at(index);
    const Stage in = block_.stage(turn);
    turn.barriers(args_).done.wait(turn.parity);
    if (copies() && args_.grad_x.data) {
      Copier::store(args_.grad_x, args_.rows_box(block_.batch, chunk_, strip), in.rows(kForward),
                    args_.first_state > 0);
      Copier::finish_stores();
    }
    if (warp_in_group() == kGroupWarps - 1) finish_steps(in, strip);
    sync_warpgroup();
  }

  // The log-decay of step r acts on every path from before r to r or later: between two steps of
  // the chunk, from S to a step, from a step to dS, and from S to dS. A lane has two steps. No term
  // that lacks a decay is added and taken away again, so a tiny gradient keeps its accuracy.
  __device__ __forceinline__ void finish_steps(const Stage& in, const Strip& strip) const {
    const PairSums& pairs = in.pair_sums();
    const float scale[] = {Block::scale_of(in, kForward), Block::scale_of(in, kReverse)};
    StepGradient out[2];
    float arriving[2], leaving[2];
    unrolled<2>([&](int i) {
      const int t = 2 * lane() + i;
      const Step step = in.steps[t];
      float dots[2] = {}, column = 0.0f;
      unrolled<2 * kTiles>([&](int job) { dots[job / kTiles] += in.notes.dots[job][t]; });
      unrolled<kGroupWarps>([&](int warp) { column += pairs.columns[warp][t]; });
      const float to_end = dots[0] * scale[kReverse] * step.to_end<T>();
      const float from_start = dots[1] * scale[kForward] * step.from_start;
      out[i] = {pairs.rows[t] + pairs.diagonal[t] + to_end, from_start, pairs.x_dot_dy[t]};
      arriving[i] = fmaf(-pairs.rows[t], step.dt, column) + from_start;
      leaving[i] = to_end * step.dt;
    });
    if (!args_.readout) {
      float through = 0.0f;
      unrolled<kGroupWarps>([&](int warp) { through += in.notes.state_dot[warp]; });
      through *= scale[kForward] * scale[kReverse] * chunk_decay(args_, in.steps, chunk_);
      const float left = sum_before(leaving[0] + leaving[1]) + through;
      const float arrived = sum_after(arriving[0] + arriving[1]) + arriving[1];
      out[0].decay = left + arrived + arriving[0];
      out[1].decay = left + leaving[0] + arrived;
    }
    StepGradient* to =
        args_.grad_steps +
        (int64_t{block_.batch} * args_.all_strips + strip.number) * args_.chunks.length +
        chunk_.start + 2 * lane();
    unrolled<2>([&](int i) {
      if (2 * lane() + i >= chunk_.steps()) return;
      if (args_.first_state > 0) out[i].dt += to[i].dt, out[i].decay += to[i].decay;
      *reinterpret_cast<float4*>(to + i) = make_float4(out[i].dt, out[i].decay, out[i].skip, 0.0f);
    });
  }

  const Block& block_;
  const AdjointArgs& args_;
  Chunk chunk_;
  int64_t checkpoint_[2];
  int carried_;  // kForward for S, or kReverse for dS.
  bool carries_;
};

}  // namespace ssm::cuda::chunk_scan

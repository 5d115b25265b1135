// The backward kernel's producer, which fills the stages. It is also the epilogue: it stores dx,
// and turns the other roles' sums into each step's StepGradients.
//
//   warp  copies with TMA                  other work
//   0     stores dx, loads x and dy
//   1     loads B and C, once              computes the StepGradients
//   2     loads S, dS and the steps        fetches D and the scales
//   3     loads the partner's operands     fetches D
//
// Under Mamba-3 it loads B and C for each head tile, and all its warps build tiles.
#pragma once

#include "cuda/chunk_scan/backward/block.cuh"
#include "cuda/chunk_scan/mamba3/backward_sums.cuh"
#include "cuda/chunk_scan/mamba3/turning.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN>
class BackwardProducer {
  using T = typename Mma::Element;
  using Copier = typename Mma::Copier;
  using Block = BackwardBlock<Recurrence, Mma, kTilesN>;
  using Stage = typename Block::Stage;

  static constexpr int kStateBytes = kTilesN * CheckpointTile<T>::kBytes;
  static_assert(kStateBytes <= kMaxPadding);
  static constexpr int kEpilogueWarp = 1;
  static constexpr int kFetchingWarps = kHeadTileChannels / kWarpSize;

  // Issuer i has job i. A lone issuer has them all.
  enum Job { kActivations, kBAndC, kStatesAndSteps, kPartnerOperands };

 public:
  static __device__ __forceinline__ void run(const Block& block) {
    PipelineState loading(block.args), retiring(block.args);
    block.each_chunk([&](const Chunk& chunk, int phase) {
      const BackwardProducer producer(block, chunk);
      const int stages = block.args.pipeline.stages;
      for (int i = -stages; i < block.head_tiles; ++i) {
        if (i >= 0) {
          producer.retire(retiring, i);
          retiring.advance();
        }
        if (i + stages < block.head_tiles) {
          producer.load(loading, i + stages);
          loading.advance();
        }
      }
      if (Copier::is_elected()) Copier::finish_stores();  // TMA has read the last dx.
      __syncwarp();
      // Wait until no warp reads the resident B and C, or dCB, any more.
      if (!Recurrence::kBuildsTiles) block_barriers(block.args).grad_cb_read.wait(phase);
    });
  }

 private:
  __device__ __forceinline__ BackwardProducer(const Block& block, const Chunk& chunk)
      : block_(block), args_(block.args), chunk_(chunk), partner_(block.partner_of(chunk)) {
    unrolled<2>([&](int d) {
      checkpoint_[d] = args_.checkpoints[d].find(args_.chunks, block.batch, chunk, d);
    });
  }

  __device__ __forceinline__ bool has(Job job) const { return issuer_ == job % Copier::kIssuers; }

  __device__ __forceinline__ void load(const PipelineState& pipe, int index) const {
    const HeadTile tile = block_.head_tile(index);
    if (Copier::is_elected()) load_tiles(pipe, tile, index == 0);
    __syncwarp();
    if constexpr (Recurrence::kBuildsTiles) {
      build(pipe, mamba3::head_chunk_of(block_, tile, chunk_));
    } else {
      fetch_scalars(pipe, tile);
    }
    pipe.barriers().ready.arrive();
  }

  // Makes SISO's k and q, or MIMO's v and do. What it loads itself is on its way while
  // the tiles are.
  __device__ __forceinline__ void build(const PipelineState& pipe,
                                        const mamba3::HeadChunk& at) const {
    const Stage in = block_.stage(pipe);
    if (at.mamba3.is_mimo()) {
      const mamba3::Mixer<Mma> mixer(at);
      const auto x = mixer.load_x(), grad_y = mixer.load_grad_y(), z = mixer.load_z();
      mixer.build_input(in.copied(kForward), x);
      mixer.build_output_gradient(in.copied(kReverse), grad_y, z);
    }
    const mamba3::Turner<Mma, kTilesN, 2> turner(at, kForward);
    const mamba3::PerPair phases = turner.phases.load(chunk_);
    turner.phases.prefetch(chunk_, args_.chunks.length);  // These are the next head's.
    fetch_scalars(pipe, at.tile);
    pipe.barriers().full.wait(pipe.phase);
    if constexpr (kIsFloat<T>) {
      unrolled<2>([&](int direction) { block_.split_in_place(in, direction); });
    }
    if (!at.mamba3.is_mimo()) {
      turner.build(in.bc(kForward), chunk_, phases);
    } else {
      Mma::fence_async_proxy();  // The turner ends with one of its own.
    }
  }

  __device__ __forceinline__ void load_tiles(const PipelineState& pipe, const HeadTile& tile,
                                             bool first) const {
    const int batch = block_.batch;
    const Stage to = block_.stage(pipe);
    Copier copier(pipe.barriers().full);
    const Box box = args_.activation_box(batch, chunk_, tile);
    if (has(kBAndC) && (first || Recurrence::kBuildsTiles)) load_all_bc(copier, to);
    if (has(kStatesAndSteps)) {
      unrolled<2>([&](int d) {
        const Checkpoints& from = args_.checkpoints[d];
        copier.load(to.state(d).data, from.data + (checkpoint_[d] + tile.local) * from.bytes,
                    checkpoint_[d] == Checkpoints::kZero ? 0 : from.bytes, kStateBytes);
      });
      load_steps(copier, to.steps, args_, batch, chunk_, tile);
    }
    if (has(kPartnerOperands) && partner_.exists) {
      copier.load(to.copied(BackwardLayout::kPartner), args_.operands[partner_.carries].activation,
                  args_.activation_box(batch, partner_.chunk, tile));
      load_steps(copier, to.partner_steps, args_, batch, partner_.chunk, tile);
    }
    if (has(kActivations) && copies_activations<Recurrence>(args_)) {
      copier.load(to.copied(kReverse), args_.operands[kReverse].activation, box);
      Copier::finish_stores();  // The previous dx has left the tile that x goes into.
      copier.load(to.copied(kForward), args_.operands[kForward].activation, box);
    }
    copier.commit();
  }

  __device__ __forceinline__ void load_all_bc(Copier& copier, const Stage& to) const {
    constexpr int kPartner = BackwardLayout::kPartner;
#pragma unroll 1
    for (int which = 0; which < kPartner + partner_.exists; ++which) {
      const TiledTensor& from = args_.operands[which < kPartner ? which : partner_.carries].bc;
      Chunk chunk = chunk_;
      if (which == kPartner) chunk.start = partner_.chunk.start;
      unrolled<kTilesN>([&](int k) {
        load_bc<Recurrence, Mma>(copier, to.bc(which)[k], from,
                                 args_.bc_box(block_.batch, chunk, block_.group, k));
      });
    }
  }

  __device__ __forceinline__ void fetch_scalars(const PipelineState& pipe,
                                                const HeadTile& tile) const {
    if (warp_ < kWarpgroupWarps - kFetchingWarps) return;
    BackwardScalars& scalars = block_.stage(pipe).scalars;
    const int i = threadIdx.x % kHeadTileChannels;
    const int channel = tile.channel + i;
    const float gate_scale = args_.gate_scale<T>(block_.batch, tile.head, chunk_);
    scalars.D[i] = channel < args_.channels ? args_.D.load(tile.head, channel) * gate_scale : 0.0f;
    if (kNeedsScale<T> && i == 0) scalars.gate_scale = gate_scale;
    if (kNeedsScale<T> && i < 2) scalars.checkpoint_scale[i] = block_.state_scale(chunk_, i, tile);
  }

  // This is the epilogue of one head tile.
  __device__ __forceinline__ void retire(const PipelineState& pipe, int index) const {
    const HeadTile tile = block_.head_tile(index);
    const Stage in = block_.stage(pipe);
    pipe.barriers().empty.wait(pipe.phase);  // dx and all the sums are in shared memory.
    if (args_.grad_x.data && has(kActivations) && Copier::is_elected()) {
      Copier::store(args_.grad_x, args_.activation_box(block_.batch, chunk_, tile),
                    in.copied(kForward));
    }
    __syncwarp();
    if constexpr (Recurrence::kBuildsTiles) {
      float* const of_weight = args_.mamba3.mixing.grad_x_weight;
      if (warp_ == kWarpgroupWarps - 1 && of_weight) {
        const mamba3::HeadChunk at = mamba3::head_chunk_of(block_, tile, chunk_);
        mamba3::Mixer<Mma>(at)
            .weight_sums(of_weight, mamba3::part_of(block_))
            .add(in.copied(kForward), 0);
      }
    }
    Paths paths;
    if (warp_ == kEpilogueWarp) paths = read_paths(in);
    sync_warpgroup();  // No warp refills the stage before the sums have been read.
    if (warp_ == kEpilogueWarp) store_step_gradients(paths, tile);
  }

  // The log-decay of step r acts on every path from before r to r or later. A path runs between two
  // steps of the chunk, from S to a step, from a step to dS, or from S to dS. No term that lacks a
  // decay is added and taken away again, so a tiny gradient keeps its accuracy. A lane has two
  // steps.
  struct Paths {
    float grad_dt[2];   // What reaches dt through dt x B^T, and not through a decay.
    float grad_D[2];    // x . dy
    float arriving[2];  // The paths that end at the step, less those from it to later steps.
    float leaving[2];   // The path from the step to dS.
    float through;      // The path from S to dS.
    float2 grad_now, grad_advance;  // Only Mamba-3 has these.
  };

  __device__ __forceinline__ Paths read_paths(const Stage& in) const {
    const ScoreSums& sums = in.score_sums();
    const float scale[] = {in.state_scale(kForward), in.state_scale(kReverse)};
    // If it read one step at a time, this warp would be the slowest of the block.
    const auto own = [](const float* of_steps) {
      return reinterpret_cast<const float2*>(of_steps)[lane()];
    };
    float2 dots[2] = {}, columns = {};
    unrolled<2 * kTilesN>(
        [&](int i) { dots[i / kTilesN] = add(dots[i / kTilesN], own(in.scalars.dots[i])); });
    unrolled<kWarpgroupWarps>([&](int warp) { columns = add(columns, own(sums.columns[warp])); });
    const float2 rows = own(sums.rows);
    const float2 diagonal = own(sums.diagonal);
    const float2 x_dot_dy = own(sums.x_dot_dy);

    Paths paths{};
    unrolled<2>([&](int i) {
      const auto at = [i](float2 both) { return i ? both.y : both.x; };
      const Step step = in.steps[2 * lane() + i];
      const float to_end = at(dots[0]) * scale[kReverse] * Step{}.decay_from<T>(step);
      const float from_start = at(dots[1]) * scale[kForward] * in.gate_scale() * step.from_start;
      paths.grad_dt[i] = (Recurrence::kBuildsTiles ? at(rows) : at(rows) + at(diagonal)) + to_end;
      paths.grad_D[i] = at(x_dot_dy);
      paths.arriving[i] =
          from_start + (Recurrence::kUpdatesState ? fmaf(-at(rows), step.dt, at(columns)) : 0.0f);
      paths.leaving[i] = to_end * step.dt;
    });
    unrolled<kTilesN>([&](int k) {
      const float4 four = reinterpret_cast<const float4*>(in.scalars.state_dot)[k];
      paths.through += (four.x + four.y) + (four.z + four.w);
    });
    paths.through *= scale[kForward] * scale[kReverse] * Recurrence::chunk_decay(in.steps, chunk_);
    if constexpr (Recurrence::kBuildsTiles) {
      paths.grad_now = diagonal;
      paths.grad_advance = mamba3::read_grad_advances<kTilesN>(in, args_);
    }
    return paths;
  }

  // Every state tile after the first adds to what the earlier launches stored.
  __device__ __forceinline__ void store_step_gradients(const Paths& paths,
                                                       const HeadTile& tile) const {
    float decay[] = {paths.arriving[0], paths.arriving[1]};
    if constexpr (Recurrence::kUpdatesState) {
      const float others = paths.through + sum_before(paths.leaving[0] + paths.leaving[1]) +
                           sum_after(decay[0] + decay[1]);
      decay[0] += others + decay[1];
      decay[1] += others + paths.leaving[0];
    }
    const int64_t row = int64_t{block_.batch} * args_.all_head_tiles + tile.number;
    const int64_t length = args_.chunks.length;
    constexpr int kCount = Recurrence::kBuildsTiles ? kMamba3StepGradients : kStepGradients;
    float* const to = args_.grad_steps + row * kCount * length + chunk_.start + 2 * lane();
    unrolled<2>([&](int i) {
      if (2 * lane() + i >= chunk_.steps()) return;
      float& grad_dt = to[kGradDt * length + i];
      float& grad_decay = to[kGradLogDecay * length + i];
      const float2 before = args_.first_state > 0 ? make_float2(grad_dt, grad_decay) : float2{};
      grad_dt = before.x + paths.grad_dt[i];
      grad_decay = before.y + decay[i];
      to[kGradD * length + i] = paths.grad_D[i];
      if constexpr (Recurrence::kBuildsTiles) {
        const auto add_to = [&](StepGradient which, float2 both) {
          float& sum = to[which * length + i];
          sum = (args_.first_state > 0 ? sum : 0.0f) + (i ? both.y : both.x);
        };
        add_to(kGradNow, paths.grad_now);
        add_to(kGradAdvance, paths.grad_advance);
      }
    });
  }

  const Block& block_;
  const BackwardArgs& args_;
  Chunk chunk_;
  Partner partner_;
  int64_t checkpoint_[2];
  int warp_ = warp_uniform(warp_in_warpgroup());
  int issuer_ = warp_ % Copier::kIssuers;
};

}  // namespace ssm::cuda::chunk_scan

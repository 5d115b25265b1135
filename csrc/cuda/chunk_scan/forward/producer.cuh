// The forward kernel's producer, which fills and empties the stages and computes the scores M.
//
// Little else runs beside these warps to hide their latency. An instruction that depends on the one
// before costs a dozen cycles, and a chunk takes as long as the slowest warp. Each warp therefore
// has code of its own. M is lower triangular, so a later warp has more of it and fewer copies:
//
//   warp  blocks of M  copies with TMA
//   0     3            stores y, loads x
//   1     7            loads the steps and z
//   2     11           loads B and C
//   3     15           none
//
// In float32 and under Mamba-3 the warps share one copy of M's code, since four would not fit in
// the instruction cache.
#pragma once

#include "cuda/chunk_scan/forward/block.cuh"
#include "cuda/chunk_scan/mamba3/head_chunk.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN, bool kRecomputesPrefix>
class ForwardProducer {
  using T = typename Mma::Element;
  using Copier = typename Mma::Copier;
  using Block = ForwardBlock<Mma, kTilesN, kRecomputesPrefix>;

 public:
  // Issuer i has job i. A lone issuer has them all.
  enum Job { kXAndY, kStepsAndZ, kBAndC, kJobs };
  static constexpr int kIdleIssuers = Copier::kIssuers > kJobs ? Copier::kIssuers - kJobs : 0;

  // Two warpgroups can share the producer's work: one computes M, and the other makes the copies.
  __device__ __forceinline__ ForwardProducer(const Block& block, bool computes, bool copies)
      : block(block), computes(computes), copies(copies) {}

  // Iteration i computes M for chunk i, and then recycles the stage of chunk i - lookahead. The
  // iterations before the first chunk only fill the pipeline, and one after the last drains it.
  __device__ __forceinline__ void run() {
    if (!computes && warp >= kJobs) return;  // Nobody would wait for it, so it could miss a phase.
    const int lookahead = block.lookahead();
    const int stages = args.pipeline.stages;
    const int head_tiles = Recurrence::kUpdatesState ? own_head_tiles() : 0;
    PipelineState computing(args), copying(args);
    for (int i = first + lookahead - stages; i < block.range.end + lookahead;
         ++i, copying.advance()) {
      Accumulator cb;
      const int scored_tiles = !kRecomputesPrefix || has_output(i) ? head_tiles : 0;
      if (computes && exists(i) && scored_tiles > 0) cb = compute_cb(computing);
      const auto score = [&](auto own_warp) {
        if (!computes || !exists(i)) return;
#pragma unroll 1
        for (int k = 0; k < scored_tiles; ++k) {
          write_scores(own_warp, block.scores_slot(i, k), cb, block.stage(computing, k).steps);
        }
        Mma::fence_async_proxy();
        computing.barriers().ready.arrive();
        computing.advance();
      };
      if constexpr (kSharesCode) score(warp);
      if (Recurrence::kBuildsTiles && exists(i + 1)) load_token_weights(i + 1);
      with_constant<kWarpgroupWarps>(warp, [&](auto own) {
        if constexpr (!kSharesCode) score(own);
        if constexpr (Copier::kIssuers > 1) recycle<decltype(own)::value>(copying, i - lookahead);
      });
      if constexpr (Copier::kIssuers == 1) recycle<0>(copying, i - lookahead);
    }
    // The block must not exit while TMA still reads its shared memory.
    if (Copier::is_elected()) Copier::finish_stores();
  }

 private:
  static constexpr bool kSharesCode = Recurrence::kBuildsTiles || kIsFloat<T>;

  const Block& block;
  const bool computes, copies;
  const ForwardArgs& args = block.args;
  const int warp = warp_uniform(warp_in_warpgroup());
  const HeadTile first_head_tile = block.head_tile(0);
  const int first = block.first_position();
  Chunk stored{}, loaded{};  // The latest chunks that this warp has stored and loaded.
  Chunk scored{};            // Only Mamba-3 has this and the next.
  float now[2];              // The weight within the token, for the thread's two rows.

  __device__ __forceinline__ void load_token_weights(int position) {
    block.range.move_on(scored, args.chunks, position);
    const mamba3::HeadChunk at = mamba3::head_chunk_of(block, first_head_tile, scored);
    unrolled<2>([&](int half) { now[half] = at.row_weights(half).now; });
  }

  __device__ __forceinline__ bool exists(int position) const {
    return static_cast<unsigned>(position - first) < block.range.end - first;
  }

  __device__ __forceinline__ bool has_output(int position) const {
    return exists(position) && (!kRecomputesPrefix || position >= block.range.begin);
  }

  __device__ __forceinline__ int own_head_tiles() const {
    return Recurrence::kBuildsTiles ? 1 : block.head_tiles;
  }

  __device__ __forceinline__ bool differentiates_gate() const {
    return Recurrence::kBuildsTiles && args.grad_y.data;
  }

  template <int kIssuer>
  static __device__ constexpr bool has(Job job) {
    return kIssuer == job % Copier::kIssuers;
  }

  // Stores the y of chunk `old`, and loads the chunk that has its stage next.
  template <int kIssuer>
  __device__ __forceinline__ void recycle(const PipelineState& pipe, int old) {
    // Wait until the consumers have finished chunk `old`. A warp without copies waits too, since it
    // overwrites that chunk's M next. In the first lap this returns at once.
    pipe.barriers().empty.wait(pipe.phase ^ 1);
    if (!copies) return;
    if (has<kIssuer>(kXAndY) && has_output(old) && args.y.data) {
      block.range.move_on(stored, args.chunks, old);
      if (Copier::is_elected()) store(pipe, stored);
    }
    if (const int fresh = old + args.pipeline.stages; kIssuer < kJobs && fresh < block.range.end) {
      block.range.move_on(loaded, args.chunks, fresh);
      if (Copier::is_elected()) {
        load<kIssuer>(pipe, loaded, !kRecomputesPrefix || fresh >= block.range.begin);
      }
    }
    __syncwarp();  // The elected lane rejoins its warp.
  }

  template <typename Body>
  __device__ __forceinline__ void each_head_tile(const PipelineState& pipe, const Chunk& chunk,
                                                 Body body) const {
    HeadTile tile = first_head_tile;
    int i = 0;
#pragma unroll 1
    do {
      body(block.stage(pipe, i), tile, args.activation_box(block.batch, chunk, tile));
      tile = args.head_tiles.after(tile);
    } while (++i < own_head_tiles());
  }

  __device__ __forceinline__ void store(const PipelineState& pipe, const Chunk& chunk) const {
    // This fence covers the consumers' writes of y, which `empty` has ordered before it.
    Mma::fence_async_proxy();
    each_head_tile(pipe, chunk, [&](const auto& from, const HeadTile&, const Box& box) {
      Copier::store(args.y, box, from.x);
      if (differentiates_gate()) Copier::store(args.grad_o, box, from.z[1]);
    });
  }

  template <int kIssuer>
  __device__ __forceinline__ void load(const PipelineState& pipe, const Chunk& chunk,
                                       bool with_output) const {
    Copier copier(pipe.barriers().full);
    if constexpr (has<kIssuer>(kBAndC)) {
      unrolled<kTilesN>([&](int k) {
        const Box box = args.bc_box(block.batch, chunk, block.group, k);
        load_bc<Recurrence, Mma>(copier, block.stage(pipe, 0).B[k], args.B, box);
        if (with_output) load_bc<Recurrence, Mma>(copier, block.stage(pipe, 0).C[k], args.C, box);
      });
    }
    if constexpr (has<kIssuer>(kStepsAndZ)) {
      each_head_tile(pipe, chunk, [&](const auto& to, const HeadTile& tile, const Box& box) {
        load_steps(copier, to.steps, args, block.batch, chunk, tile);
        if (args.z.data && with_output) copier.load(to.z, args.z, box);
      });
    }
    if constexpr (has<kIssuer>(kXAndY)) {
      Copier::finish_stores();  // The previous y has left the tiles that x goes into.
      each_head_tile(pipe, chunk, [&](const auto& to, const HeadTile&, const Box& box) {
        if (copies_activations<Recurrence>(args)) copier.load(to.x, args.x, box);
        if (differentiates_gate()) copier.load(to.z[1], args.grad_y, box);
      });
    }
    copier.commit();
  }

  __device__ __forceinline__ Accumulator compute_cb(const PipelineState& pipe) const {
    const auto in = block.stage(pipe, 0);
    pipe.barriers().usable<Recurrence>().wait(pipe.phase);  // B, C and the steps are in.
    Accumulator cb;
    unrolled<kTilesN>([&](int k) { Mma::multiply(cb, in.C[k], in.B[k].t(), k > 0); });
    Mma::wait(cb);
    return cb;
  }

  // If Warp is a std::integral_constant, the compiler drops the work for 8 x 8 blocks above the
  // diagonal.
  template <typename Warp>
  __device__ __forceinline__ void write_scores(Warp, int slot, const Accumulator& cb,
                                               const Step* steps) const {
    Step later[] = {steps[own_row(0)], steps[own_row(1)]};
    if (kNeedsScale<T>) unrolled<2>([&](int half) { later[half].cumsum += Block::kScoresShift; });
    // The thread's first row sees the columns that lie less than this after its first one.
    const int reach = kSharesCode ? ptx::pinned(own_row(0) - first_column() + 1) : 0;
    Accumulator scores;
    unrolled<kThreadValues>([&](int i) {
      const Step& earlier = steps[column_of(i)];
      const float value = cb[i] * earlier.dt * later[half_of(i)].template decay_from<T>(earlier);
      if constexpr (kSharesCode) {
        scores[i] = column_step(i) - 8 * half_of(i) < reach ? value : 0.0f;
      } else {
        const int blocks_above = i / 4 - (2 * Warp::value + half_of(i));
        const bool is_later =
            blocks_above > 0 || (blocks_above == 0 && first_column() + i % 2 > lane() / 4);
        scores[i] = is_later ? 0.0f : value;
      }
    });
    if constexpr (Recurrence::kBuildsTiles) {
      const bool is_within[] = {args.mamba3.is_within_token(0), args.mamba3.is_within_token(1)};
      each_near_diagonal(warp, [&](int i) {
        if (is_within[i % 2]) scores[i] = cb[i] * now[half_of(i)];
      });
    }
    if constexpr (kNeedsScale<T>) {
      constexpr int kUpToDiagonal = (Warp::value + 1) * kThreadValues / kWarpgroupWarps;
      block.scores_scaling(slot).store(keep_in_range<kUpToDiagonal>(scores));
    }
    Mma::store(Block::scores(slot), Operand<T>(scores));
  }
};

}  // namespace ssm::cuda::chunk_scan

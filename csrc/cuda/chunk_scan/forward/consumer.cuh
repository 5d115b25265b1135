// A consumer of the forward kernel, which keeps one head tile's state and computes its y.
#pragma once

#include "cuda/chunk_scan/forward/block.cuh"
#include "cuda/chunk_scan/forward/non_finite.cuh"
#include "cuda/chunk_scan/forward/state_scaling.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN, bool kRecomputesPrefix>
class ForwardConsumer {
  using T = typename Mma::Element;
  using Block = ForwardBlock<Mma, kTilesN, kRecomputesPrefix>;
  using Stage = typename Block::Stage;

  static constexpr bool kUpdatesState = Recurrence::kUpdatesState;
  static_assert(kUpdatesState || !kRecomputesPrefix);

  // Until x^T M^T has been added, y has the scale of M.
  static constexpr float kYScale = kUpdatesState ? 1 << Block::kScoresShift : 1;

 public:
  __device__ __forceinline__ ForwardConsumer(const Block& block, int index)
      : block_(block), args_(block.args), index_(index) {
    unrolled<2>([&](int half) {
      const int channel = head_tile().channel + own_row(half);
      D_[half] =
          channel < args_.channels ? args_.D.load(head_tile().head, channel) * kYScale : 0.0f;
    });
  }

  // Partial sums have a loop of their own, because a branch around them would take registers from
  // the usual case.
  __device__ __forceinline__ void run() {
    // Only the widest state tile that a pass can take may be one of several.
    constexpr bool kMayBeNarrow = !Mma::kWgmma && (kIsFloat<T> || Recurrence::kBuildsTiles);
    constexpr bool kMayBePartial = kTilesN == 2 || (kTilesN == 1 && kMayBeNarrow);
    if (kMayBePartial && args_.sums.data) return scan<kMayBePartial>();
    scan<false>();
  }

 private:
  template <bool kPartial>
  __device__ __forceinline__ void scan() {
    const ChunkRange& range = block_.range;
    PipelineState pipe(args_);
    if (range.begin < range.end) enter_split(pipe);
    Chunk chunk{};
    for (int position = range.begin; position < range.end; ++position, pipe.advance()) {
      range.move_on(chunk, args_.chunks, position, [&] {
        if (position > range.begin && !args_.chunks.continues(chunk)) enter_sequence(chunk);
      });
      if (kPartial && args_.sums.reads) args_.sums.at(block_.batch, chunk, head_tile()).prefetch();
      const float gate_scale = args_.has_gate_scales<T>()
                                   ? args_.gate_scale<T>(block_.batch, head_tile().head, chunk)
                                   : 1.0f;
      const Stage in = block_.stage(pipe, index_);
      StageBarriers& barriers = pipe.barriers();
      barriers.usable<Recurrence>().wait(pipe.phase);  // The chunk's tiles and steps are in.

      // The epilogue leaves y in the place of x. The producer fences it and stores it.
      const auto epilogue = [&](Accumulator& y) {
        if (kPartial)
          args_.sums.accumulate<true>(y, args_.sums.at(block_.batch, chunk, head_tile()));
        if (Recurrence::kBuildsTiles && args_.grad_y.data) {
          differentiate_gate(y, in.z, in.z[1]);
        } else if (args_.z.data) {
          gate(y, in.z, gate_scale);
        }
        // If y and x differ in type, a warp's y lands on another's x.
        if constexpr (kIsFloat<T>) sync_warpgroup();
        store_rounded<Mma>(in.x.t(), args_.y.dtype, y);
      };
      if constexpr (kUpdatesState && kIsFloat<T>) {
        scan_float32_chunk(in, chunk, pipe, position, epilogue);
      } else {
        scan_chunk(in, chunk, pipe, position, epilogue);
      }
      barriers.empty.arrive();

      if (kNeedsScale<T> && chunk.closes(false)) state_.unscale(inverse_);
      if (chunk.closes(false) && args_.final.exists()) {
        args_.final.of<Recurrence>(block_.batch, args_.chunks.exit_row(chunk, false), head_tile())
            .store(state_.tile);
      }
    }
  }

  // Gives y to the epilogue, and takes the state across the chunk.
  template <typename Epilogue>
  __device__ __forceinline__ void scan_chunk(const Stage& in, const Chunk& chunk,
                                             const PipelineState& pipe, int position,
                                             Epilogue epilogue) {
    // First y = (S C^T) from_start + D x^T. x is inspected on the way, and is loaded
    // again afterwards, because there are no registers to keep it or its weighted values.
    const float decay = Recurrence::chunk_decay(in.steps, chunk);
    const UpdateScaling update = scale_state(in, decay);
    Accumulator y;
    bool suspect = !update.x_is_finite;
    read_state(y, in, pipe, kUpdatesState ? inverse_ * decay * update.scale : RowFactors{}, [&] {
      if constexpr (kUpdatesState && !kNeedsScale<T>) suspect = may_be_non_finite(load_x(in));
    });
    if (__builtin_expect(suspect, false)) take_out_non_finite_x(in, y);
    y *= inverse_ * kYScale;
    // No producer warp may miss a phase.
    if (!kUpdatesState) pipe.barriers().ready.wait(pipe.phase);
    const Fragment<T> x = load_x(in);
    add_D_term(y, x, in);

    // Then y += x^T M^T, and S += (x^T weight) B.
    if constexpr (kUpdatesState) {
      Fragment<T> weighted(weigh(x, in.steps, chunk.steps(), false), update.scale);
      // In float16 this product comes first, or its unrounded operand would be kept over a branch.
      if (kNeedsScale<T>) state_.start_adding(weighted, in.B);
      pipe.barriers().ready.wait(pipe.phase);  // The producer has written M.
      const int slot = block_.scores_slot(position, index_);
      const bool has_row_scales = kNeedsScale<T> && block_.scores_scaling(slot).has_any();
      if (__builtin_expect(has_row_scales, false)) scale_columns(y, slot, &Scaling::scale);
      start_products(y, x, weighted, in, Block::scores(slot));
      // Mamba-3 has no second consumer to work during this wait, so the epilogue runs first.
      if (Recurrence::kBuildsTiles) epilogue(y);
      state_.wait();
      if (__builtin_expect(has_row_scales, false)) scale_columns(y, slot, &Scaling::inverse);
      y *= 1.0f / kYScale;
      if (kNeedsScale<T>) inverse_ = inverse_of_scale(update.scale);
    }
    if (!Recurrence::kBuildsTiles) epilogue(y);
  }

  // In float32 a consumer often has its multiprocessor to itself. So the operand of each product is
  // split while the one before runs, and the epilogue runs during the state's.
  template <typename Epilogue>
  __device__ __forceinline__ void scan_float32_chunk(const Stage& in, const Chunk& chunk,
                                                     const PipelineState& pipe, int position,
                                                     Epilogue epilogue) {
    Accumulator y;
    Operand<T> parts[kTilesN];
    unrolled<kTilesN>([&](int k) {
      parts[k] = Operand<T>(state_.tile[k]);
      if (k > 0) Mma::wait(y);
      Mma::multiply(y, parts[k], in.C[k].t(), k > 0);
    });
    Fragment<T> x = load_x(in);
    const bool suspect = may_be_non_finite(x);
    Mma::wait(y);
    if (__builtin_expect(suspect, false)) {
      take_out_non_finite_x(in, y);
      x = load_x(in);
    }
    add_D_term(y, x, in);

    Operand<T> operand(x);
    pipe.barriers().ready.wait(pipe.phase);  // The producer has written M.
    Mma::multiply(y, operand, Block::scores(block_.scores_slot(position, index_)).t(), true);
    Operand<T> weighted(weigh(x, in.steps, chunk.steps(), false));
    Mma::wait(y);
    state_.update(Recurrence::chunk_decay(in.steps, chunk), weighted, in.B, [&] { epilogue(y); });
  }

  __device__ __forceinline__ void take_out_non_finite_x(const Stage& in, Accumulator& y) {
    with_stored_type(in.x.t(), args_.x.dtype,
                     [&](auto x) { take_out_non_finite<Mma>(x, y, state_); });
  }

  // Turns S C^T into (S C^T) from_start + D x^T.
  __device__ __forceinline__ void add_D_term(Accumulator& y, const Fragment<T>& x,
                                             const Stage& in) const {
    unrolled<kThreadValues>([&](int i) {
      y[i] = fmaf(x[i], D_[half_of(i)], y[i] * in.steps[column_of(i)].from_start);
    });
  }

  // Finds the state that enters the block's split. The chunks of a prefix are all whole.
  __device__ __forceinline__ void enter_split(PipelineState& pipe) {
    const ChunkRange& range = block_.range;
    const int first = block_.first_position();
    const Chunk chunk = range.at(args_.chunks, first);
    // A state that is never updated is still the sequence's initial one.
    const bool is_initial =
        !kUpdatesState || kRecomputesPrefix || args_.chunks.restarts(chunk, false);
    if constexpr (Recurrence::kNarrowStates) {
      is_initial ? initial_state(chunk).load(state_.tile) : split_start().load(state_.tile);
    } else {
      (is_initial ? initial_state(chunk) : split_start()).load(state_.tile);
    }
    for (int position = first; kRecomputesPrefix && position < range.begin;
         ++position, pipe.advance()) {
      const Stage in = block_.stage(pipe, index_);
      pipe.barriers().full.wait(pipe.phase);  // x, B and the steps have landed.
      state_.advance(in.steps[kChunkSteps - 1].from_start,
                     weigh(load_x(in), in.steps, kChunkSteps, false), in.B, inverse_);
      // There is no M, but without this wait a producer warp could miss a phase of `empty`.
      pipe.barriers().ready.wait(pipe.phase);
      pipe.barriers().empty.arrive();
    }
  }

  __device__ __forceinline__ Fragment<T> load_x(const Stage& in) const {
    return load_stored(in.x.t(), args_.x.dtype);
  }

  // This is needed rarely, so it is recomputed and not kept in registers.
  __device__ __forceinline__ HeadTile head_tile() const {
    return block_.head_tile(ptx::opaque(index_));
  }

  __device__ __forceinline__ auto initial_state(const Chunk& chunk) const {
    return args_.initial.of<Recurrence>(block_.batch, args_.chunks.entry_row(chunk, false),
                                        head_tile());
  }

  __device__ __forceinline__ FloatMatrix split_start() const {
    return args_.starts.at(block_.batch, block_.split, head_tile());
  }

  // In a prefill, the next row's state comes from memory while a short row is scanned. It would not
  // stay in L2 through a long one.
  __device__ __forceinline__ void enter_sequence(const Chunk& chunk) {
    constexpr int kShortSteps = 8 * kChunkSteps;
    if (kUpdatesState && !kRecomputesPrefix && args_.initial.locations.table &&
        chunk.row != Boundaries::kNoRow && chunk.sequence_end - chunk.start <= kShortSteps) {
      using Stored = std::conditional_t<Recurrence::kNarrowStates, uint16_t, float>;
      args_.initial.prefetch<Stored>(block_.batch, chunk.row + 1, head_tile());
    }
    initial_state(chunk).load(state_.tile);
  }

  // In float16, this makes the state fit to be an operand, and finds the scale of its update.
  __device__ __forceinline__ UpdateScaling scale_state(const Stage& in, float decay) {
    if constexpr (kNeedsScale<T>) {
      const float2 amax = keep_in_range(state_.tile, inverse_);
      const RowFactors rest = inverse_ * decay;
      if constexpr (kUpdatesState) {
        return update_scaling(load_x(in), in.steps,
                              {amax.x * rest.of_half[0], amax.y * rest.of_half[1]});
      }
    }
    return {};
  }

  // Computes y = S C^T. While the products run, the state is multiplied by `factors` and
  // `meanwhile` is called. Beside S and y, the registers hold only one operand at a time.
  template <typename Meanwhile>
  __device__ __forceinline__ void read_state(Accumulator& y, const Stage& in,
                                             const PipelineState& pipe, const RowFactors& factors,
                                             Meanwhile meanwhile) {
    unrolled<kTilesN>([&](int k) {
      if (kNeedsScale<T> && Mma::kWgmma && k > 0) {
        // This wait returns at once. Without its branch, ptxas rounds all the tiles while the scale
        // is being found, runs out of registers, and serializes every wgmma of the kernel.
        pipe.barriers().full.wait(pipe.phase);
        ptx::fence_operand(state_.tile[k].v);
      }
      Operand<T> operand(state_.tile[k]);
      Mma::multiply(y, operand, in.C[k].t(), k > 0);
      if (!kNeedsScale<T>) state_.tile[k] *= factors;
      if (kNeedsScale<T> && k == kTilesN - 1) state_ *= factors;  // These take longer to find.
      if (k == kTilesN - 1) meanwhile();
      Mma::wait(y);  // The operand's registers are free again.
    });
  }

  // In float16 a row of M may have a scale of its own, and those rows are the columns of y^T.
  __device__ __forceinline__ void scale_columns(Accumulator& y, int slot,
                                                float Scaling::* factor) const {
    const SharedRowScaling& rows = block_.scores_scaling(slot);
    unrolled<kThreadValues>([&](int i) { y[i] *= rows.of_column(i).*factor; });
  }

  // Starts the products that remain, and returns when the one for y is complete.
  __device__ __forceinline__ void start_products(Accumulator& y, const Fragment<T>& x,
                                                 Fragment<T>& weighted, const Stage& in,
                                                 Tile<T> scores) {
    if constexpr (Mma::kWgmma) {
      Mma::multiply(y, in.x.t(), scores.t(), true);
    } else {
      Mma::multiply(y, x, scores.t(), true);
    }
    if (!kNeedsScale<T>) state_.start_adding(weighted, in.B);
    Mma::template wait<kNeedsScale<T> ? 0 : 1>(y);
    // Wait until no warp's wgmma reads x from shared memory, where y is about to replace it.
    if constexpr (Mma::kWgmma) sync_warpgroup();
  }

  __device__ __forceinline__ void gate(Accumulator& y, typename Mma::TensorTile tile,
                                       float scale) const {
    const Fragment<T> z = load_stored(tile.t(), args_.z.dtype);
    if (args_.silu) unrolled<kThreadValues>([&](int i) { y[i] *= sigmoid(z[i]); });
    unrolled<kThreadValues>([&](int i) { y[i] *= z[i] * scale; });
  }

  // Turns y into dz, and replaces dy with the gradient of the ungated y.
  static __device__ __forceinline__ void differentiate_gate(Accumulator& y,
                                                            typename Mma::TensorTile z_tile,
                                                            typename Mma::TensorTile grad_y_tile) {
    const Fragment<T> z = z_tile.t().load(), grad_y = grad_y_tile.t().load();
    Accumulator inner;
    unrolled<kThreadValues>([&](int i) {
      const float s = sigmoid(z[i]), passed = grad_y[i] * s;
      inner[i] = passed * z[i];
      y[i] *= fmaf(inner[i], 1.0f - s, passed);
    });
    Mma::store(grad_y_tile.t(), Fragment<T>(inner));
  }

  const Block& block_;
  const ForwardArgs& args_;
  int index_;
  float D_[2];  // For the thread's two channels.
  State<Mma, kTilesN> state_;
  RowFactors inverse_;  // Within a sequence a float16 scan's state stays scaled. This undoes that.
};

}  // namespace ssm::cuda::chunk_scan

// A dB/dC warpgroup of the backward kernel, which sums two tiles of dB and dC over the head tiles.
// The two gradients mirror one another: dB takes x and dS where dC takes dy and S. For each head
// tile, the warpgroup first carries one tile of S or dS across the partner, and takes S . dS there.
// In float32 there are no partners, and it splits x and dy instead.
#pragma once

#include "cuda/chunk_scan/backward/block.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN>
class DbDcWarpgroup {
  using T = typename Mma::Element;
  using Block = BackwardBlock<Recurrence, Mma, kTilesN>;
  using Stage = typename Block::Stage;

 public:
  // `number` counts the dB/dC warpgroups. If there are two, the first has dB and the second dC.
  static __device__ __forceinline__ void run(const Block& block, int number) {
    const BackwardArgs& args = block.args;
    const auto output = [&](int i) { return kTilesN == 1 ? Output{i, 0} : Output{number, i}; };
    PipelineState pipe(args);
    block.each_chunk([&](const Chunk& chunk, int phase) {
      const Partner partner = block.partner_of(chunk);
      Accumulator sum[2];
      unrolled<2>([&](int i) { sum[i].clear(); });
      CarryScales carry_scales;
      for (int head_tile = 0; head_tile < block.head_tiles; ++head_tile, pipe.advance()) {
        const Stage in = block.stage(pipe);
        StageBarriers& barriers = pipe.barriers();
        const auto scales = carry_scales.next(block, chunk, partner, head_tile);
        barriers.full.wait(pipe.phase);  // The checkpoints and the operands have landed.
        if constexpr (kIsFloat<T>) {
          unrolled<2 / kTilesN>([&](int i) { block.split_in_place(in, number + i); });
        }
        const int carried = partner.exists ? partner.carries : kForward;
        const Accumulator state = [&] {
          if constexpr (Block::kMayPair) {
            if (partner.exists) return carry(in, partner, number, scales);
          }
          return in.state(carried)[number].load().widen();
        }();
        barriers.ready.arrive();
        const float state_dot = dot(state, in.state(1 - carried)[number].load());
        barriers.ready.wait(pipe.phase);  // Every warp has carried its part, and the scales are in.

        unrolled<2>([&](int i) { add_state_term(sum[i], in, output(i)); });
        const float warp_dot = sum_warp(state_dot);
        if (lane() == 0) {
          in.scalars.state_dot[number * kWarpgroupWarps + warp_in_warpgroup()] = warp_dot;
        }
        if (args.grad_D && number == 0) store_D_terms(block, in, head_tile);
        barriers.read.arrive();
      }
      block_barriers(args).grad_cb_ready.wait(phase);  // The dx warpgroup has written dCB.
      // Besides saving work, this run-time branch roughly halves what ptxas spills here.
      const bool wanted = args.grad_bc[kForward].data || args.grad_bc[kReverse].data;
      if (Recurrence::kUpdatesState && wanted) {
        unrolled<2>([&](int i) {
          const auto [side, k] = output(i);
          add_cb_term(sum[i], block.grad_cb(), Block::bc(1 - side)[k], side,
                      block_barriers(args).grad_cb_scaling);
        });
      }
      block_barriers(args).grad_cb_read.arrive();
      unrolled<2>([&](int i) { store(sum[i], block, chunk, output(i)); });
    });
  }

 protected:
  // One tile of dB or of dC.
  struct Output {
    int side;  // kForward for dB, or kReverse for dC.
    int tile_n;
  };

  // In float16 the checkpoint, the partner's activation and the carried state each have a scale.
  // Finding them is slow, so each lane does it for one of the next 32 head tiles.
  class CarryScales {
   public:
    struct Factors {
      float before = 1.0f;  // Brings the checkpoint to the scale of the activation.
      float after = 1.0f;   // Brings their sum to the scale of the carried state.
    };

    // Whole warps must call it, for each head tile in turn.
    __device__ __forceinline__ Factors next(const Block& block, const Chunk& chunk,
                                            const Partner& partner, int index) {
      if (!kNeedsScale<T> || !partner.exists) return {};
      if (index % kWarpSize == 0) fetch(block, chunk, partner, index + lane());
      const uint32_t pair = __shfl_sync(kAllLanes, own_, index % kWarpSize);
      return {unpack_pair<__nv_bfloat16>(pair, 0), unpack_pair<__nv_bfloat16>(pair, 1)};
    }

   private:
    __device__ __forceinline__ void fetch(const Block& block, const Chunk& chunk,
                                          const Partner& partner, int index) {
      const HeadTile tile = block.head_tile(min(index, block.head_tiles - 1));
      const float before = block.state_scale(partner.chunk, partner.carries, tile);
      const float after = block.state_scale(chunk, partner.carries, tile);
      const float activation =
          partner.carries == kReverse
              ? block.args.template gate_scale<T>(block.batch, tile.head, partner.chunk)
              : 1.0f;
      own_ = pack_pair<__nv_bfloat16>(before * inverse_of_scale(activation),
                                      activation * inverse_of_scale(after));
    }

    uint32_t own_ = 0;  // bfloat16 holds a power of two exactly.
  };

  // Takes tile k of S or dS across the partner, in place, and returns it before it is rounded.
  static __device__ __forceinline__ Accumulator carry(const Stage& in, const Partner& partner,
                                                      int k,
                                                      const typename CarryScales::Factors& scales) {
    const Accumulator weighted = weigh(in.partner_activation().t().load(), in.partner_steps,
                                       partner.chunk.steps(), partner.carries);
    const RowScaling rows = amax_row_scaling<T>(weighted);
    Operand<T> operand(weighted, rows.scale);
    const CheckpointTile<T> tile = in.state(partner.carries)[k];
    Accumulator state = tile.load().widen();
    const float decay = Recurrence::chunk_decay(in.partner_steps, partner.chunk);
    state *= rows.scale * scales.before * decay;
    Mma::multiply(state, operand, Block::bc(BackwardLayout::kPartner)[k], true);
    Mma::wait(state);
    if constexpr (kNeedsScale<T>) {
      state *= rows.inverse * scales.after;
      // The scale is that of the exact state. If that has cancelled, what remains of the
      // checkpoint's rounding may be out of range.
      Fragment<T> rounded;
      unrolled<kThreadValues / 2>([&](int i) {
        rounded.words[i] = ptx::narrow_to_finite_float16(state[2 * i], state[2 * i + 1]);
      });
      Mma::store(tile, rounded);
    } else {
      Mma::store(tile, Operand<T>(state));
    }
    Mma::fence_async_proxy();
    return state;
  }

  static __device__ __forceinline__ float dot(const Accumulator& a, const Operand<T>& b) {
    float sum[2] = {};
    unrolled<kThreadValues>([&](int i) { sum[i % 2] = fmaf(a[i], b[i], sum[i % 2]); });
    return sum[0] + sum[1];
  }

  // Computes dB += weight (x dS) or dC += from_start (dy S). It also leaves the epilogue the dot
  // product of each row of x dS with B, or of dy S with C.
  static __device__ __forceinline__ void add_state_term(Accumulator& sum, const Stage& in,
                                                        const Output& out) {
    Accumulator product;
    Mma::multiply(product, in.activation(out.side), in.state(1 - out.side)[out.tile_n], false);
    float weight[2], dots[2] = {};
    const float scale =
        in.state_scale(1 - out.side) * (out.side == kReverse ? in.gate_scale() : 1.0f);
    unrolled<2>([&](int half) {
      weight[half] = in.steps[own_row(half)].template weight<T>(out.side) * scale;
    });
    Mma::wait(product);
    const Operand<T> bc = in.bc(out.side)[out.tile_n].load();
    unrolled<kThreadValues>([&](int i) {
      sum[i] = fmaf(product[i], weight[half_of(i)], sum[i]);
      dots[half_of(i)] = fmaf(product[i], bc[i], dots[half_of(i)]);
    });
    const float row_dot = sum_rows(dots);
    if (lane() % 4 < 2) {
      in.scalars.dots[out.side * kTilesN + out.tile_n][own_row(lane() % 2)] = row_dot;
    }
  }

  // Each channel's term of dD lies on the diagonal of x^T dy. A block that may have any number of
  // chunks adds their terms to zeros.
  static __device__ __forceinline__ void store_D_terms(const Block& block, const Stage& in,
                                                       int index) {
    const BackwardArgs& args = block.args;
    Accumulator product;
    Mma::multiply(product, in.activation(kForward).t(), in.activation(kReverse), false);
    Mma::wait(product);
    const float term = diagonal_of(product) * in.gate_scale();
    const HeadTile tile = block.head_tile(index);
    const int channel = tile.channel + own_row(lane() % 2);
    if (lane() % 4 >= 2 || channel >= args.channels) return;
    const int64_t row = (int64_t{tile.head} * args.channels + channel) * args.batch + block.batch;
    float& sum = args.grad_D[row * args.grid_chunks + block.first_chunk];
    sum = args.chunks.list ? sum + term : term;
  }

  // Returns dCB^T for dB, or dCB for dC. The tile in shared memory holds dCB^T.
  static __device__ __forceinline__ Operand<T> load_grad_cb(OperandTile<T> tile, int side) {
    return side == kForward ? tile.load() : tile.t().load();
  }

  // Computes dB += dCB^T C or dC += dCB B.
  static __device__ __forceinline__ void add_cb_term(Accumulator& sum, OperandTile<T> tile,
                                                     typename Mma::TensorOperand other, int side,
                                                     const Scaling& of_tile) {
    Operand<T> grad_cb = load_grad_cb(tile, side);
    const Scaling scaling = kNeedsScale<T> ? of_tile : Scaling{};
    sum *= scaling.scale;
    Mma::multiply(sum, grad_cb, other, true);
    Mma::wait(sum);
    sum *= scaling.inverse;
  }

  static __device__ __forceinline__ void store(const Accumulator& sum, const Block& block,
                                               const Chunk& chunk, const Output& out) {
    const BcGradient& to = block.args.grad_bc[out.side];
    if (!kIsFloat<T> && to.rounded) {
      to.at<T>(block.head_block, block.batch, chunk, block.group, out.tile_n)
          .template store<false>(sum);
    } else {
      to.at<float>(block.head_block, block.batch, chunk, block.group, out.tile_n)
          .template store<false>(sum);
    }
  }
};

}  // namespace ssm::cuda::chunk_scan

// The step for any number of tokens, and any sizes, types and strides:
//
//   h = exp(dt * A) * h + (dt * x) * B
//   y = (h . C + D * x) * silu(z)
//
// Its cost is reading and writing the state. A block has some channels of one head, and a few lanes
// share each channel's states, 64 bytes to a thread. Each channel also has one leading thread. An N
// above 256 is taken in state tiles. For each token:
//
//   all      store B and C in shared memory; leaders also store dt * x and the decay in `channel`
//   all      start the loads of the next token
//   barrier  the token is staged
//   all      advance their states, reduce h . C into `sum`, and store the states if they are due
//   barrier  the sums are complete, and the token's staging may be overwritten
//   leaders  finish y
//
// Every load of a token is issued before any is waited for, since at batch 1 their latency is the
// whole time.
//
// The batch's size and packing choose among the step's kernels, so all of them add up h . C in one
// order: from first to last within each 16 bytes of an aligned state, and then those sums in pairs
// of neighbours, pairs of such pairs, and so on.
#pragma once

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/dt.cuh"
#include "cuda/common/step_row.cuh"
#include "cuda/state_update/decay.cuh"
#include "cuda/state_update/kernels.h"
#include "cuda/state_update/state_io.cuh"
#include "params/pool.h"

namespace ssm::cuda::state_update {

inline constexpr int kThreads = 128;
static_assert(kStateTileSize == kWarpSize * kVectorSize);

struct StepArgs {
  int64_t head_dim, states;
  Divisor heads, group_heads, head_blocks;
  int lane_shift;  // It is the log2 of the lanes that share a channel.
  bool is_A_log;
  DtTransform dt_transform;
  SlotMapping mapping;
  PoolRows rows;
  DeviceView<4> state, x, dt, z, B, C, y;
  DeviceView<3> A;
  DeviceView<2> D, dt_bias;
  DeviceView<4> sums;  // This holds y over the state tiles so far, in float32.
};

template <typename Io, bool kAPerState>
class Step {
 public:
  // A thread has this many channels.
  static constexpr int kChannels = kAPerState ? 2 : Io::kMaxChannels;

  struct Shared {
    alignas(16) float B[kStateTileSize], C[kStateTileSize];
    // It holds dt * x and the decay, or dt in place of the decay if A varies with the state.
    float2 channel[kThreads];
    float sum[kThreads];
  };

  __device__ __forceinline__ Step(const StepArgs& args, Shared& shared)
      : args_(args), shared_(shared), lane_groups_(kThreads >> args.lane_shift) {
    row_ = blockIdx.x;
    first_channel_ = int64_t{args.head_blocks.take(row_)} * lane_groups_ * kChannels;
    head_ = args.heads.take(row_);
    group_ = args.group_heads.divide(head_);
    led_channel_ = first_channel_ + threadIdx.x;
    leads_ = threadIdx.x < lane_groups_ * kChannels && led_channel_ < args.head_dim;
  }

  __device__ __forceinline__ void run() {
    join_previous_kernel();
    const Parameters fetched = fetch_parameters();
    const StepRow row(args_.mapping, args_.rows, row_);
    range_ = row.range;
    row.fill_others(/*zeroes_padding=*/true, [&](float value, int64_t t) {
      if (leads_) args_.y.store(value, range_.batch, t, head_, led_channel_);
    });
    if (row.source < 0) return;
    const int64_t source = row.source, tokens = range_.length, states = args_.states;
    for (first_state_ = 0; first_state_ == 0 || first_state_ < states;
         first_state_ += kStateTileSize) {
      const int lanes = 1 << args_.lane_shift;
      columns_ = {static_cast<int>(threadIdx.x) & (lanes - 1), lanes,
                  static_cast<int>(min(args_.states - first_state_, int64_t{kStateTileSize}))};
      Token token = tokens > 0 ? fetch_token(range_.begin) : Token{};
      load_states(source);

      for (int64_t t = 0; t < tokens; ++t) {
        const Token current = token;
        stage_token(current, fetched);
        if (t + 1 < tokens) token = fetch_token(range_.begin + t + 1);
        __syncthreads();
        advance();
        if (args_.mapping.per_token() || t + 1 == tokens) {
          store_states(args_.mapping.target(row_, source, args_.mapping.per_token() ? t : 0));
        }
        __syncthreads();
        if (leads_) finish(current, fetched, range_.begin + t);
      }
      if (tokens == 0 && !args_.mapping.per_token()) {
        store_states(args_.mapping.target(row_, source));
      }
    }
  }

 private:
  static constexpr int kBcPerThread = kStateTileSize / kThreads;

  struct Parameters {
    Fetched A, D, dt_bias;
  };

  struct Token {
    Fetched x, dt, z, B[kBcPerThread], C[kBcPerThread];
  };

  // Returns the thread's i-th channel, counted within the block.
  __device__ __forceinline__ int own_channel(int i) const {
    return (threadIdx.x >> args_.lane_shift) + i * lane_groups_;
  }

  __device__ __forceinline__ Parameters fetch_parameters() const {
    if (!leads_) return {};
    return {args_.A.fetch(!kAPerState, head_, led_channel_, 0),
            args_.D.fetch(true, head_, led_channel_),
            args_.dt_bias.fetch(true, head_, led_channel_)};
  }

  // Returns the state of B and C that this thread stages. The threads that are least likely to lead
  // come first.
  static __device__ __forceinline__ unsigned bc_state(int i) {
    return kThreads - 1 - threadIdx.x + i * kThreads;
  }

  __device__ __forceinline__ Token fetch_token(int64_t t) const {
    Token token{};
    if (leads_) {
      token.x = args_.x.fetch(true, range_.batch, t, head_, led_channel_);
      token.dt = args_.dt.fetch(true, range_.batch, t, head_, led_channel_);
      token.z = args_.z.fetch(true, range_.batch, t, head_, led_channel_);
    }
#pragma unroll
    for (int i = 0; i < kBcPerThread; ++i) {
      if (bc_state(i) >= columns_.count) break;
      token.B[i] = args_.B.fetch(true, range_.batch, t, group_, first_state_ + bc_state(i));
      token.C[i] = args_.C.fetch(true, range_.batch, t, group_, first_state_ + bc_state(i));
    }
    return token;
  }

  __device__ __forceinline__ void load_states(int64_t slot) {
    typename Io::Raw raw[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int64_t channel = first_channel_ + own_channel(i);
      const bool exists = channel < args_.head_dim;
      Io::load(raw[i], args_.state,
               exists ? args_.state.offset(slot, head_, channel, first_state_) : kAbsent, columns_);
      if constexpr (kAPerState) {
        AnyStates::load(rates_[i], args_.A,
                        exists ? args_.A.offset(head_, channel, first_state_) : kAbsent, columns_);
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      Io::widen(h_[i], raw[i]);
      if constexpr (kAPerState) to_rates(rates_[i], args_.is_A_log);
    }
  }

  __device__ __forceinline__ void store_states(int64_t slot) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int64_t channel = first_channel_ + own_channel(i);
      if (slot == SlotMapping::kNone || channel >= args_.head_dim) continue;
      Io::store(h_[i], args_.state, args_.state.offset(slot, head_, channel, first_state_),
                columns_);
    }
  }

  __device__ __forceinline__ void stage_token(const Token& token, const Parameters& fetched) const {
#pragma unroll
    for (int i = 0; i < kBcPerThread; ++i) {
      if (bc_state(i) >= columns_.lanes * kVectorSize) break;
      shared_.B[bc_state(i)] = args_.B.widen(token.B[i]);
      shared_.C[bc_state(i)] = args_.C.widen(token.C[i]);
    }
    if (threadIdx.x >= lane_groups_ * kChannels) return;
    float dt[] = {args_.dt.widen(token.dt) + args_.dt_bias.widen(fetched.dt_bias)}, slope[1];
    transform_dt(args_.dt_transform, dt, slope);
    shared_.channel[threadIdx.x] = {
        dt[0] * args_.x.widen(token.x),
        kAPerState ? dt[0] : ptx::exp2(dt[0] * to_rate(args_.A.widen(fetched.A), args_.is_A_log))};
  }

  __device__ __forceinline__ void advance() {
    FloatVector B, C;
#pragma unroll
    for (int n = 0; n < kVectorSize; ++n) {
      B[n] = shared_.B[columns_.at(n)];
      C[n] = shared_.C[columns_.at(n)];
    }
    constexpr int kSums = Io::kAccessSize == 4 ? 2 : 1;  // Each 16-byte access has its own.
    float sums[kChannels][kSums] = {};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float2 channel = shared_.channel[own_channel(i)];
#pragma unroll
      for (int n = 0; n < kVectorSize; ++n) {
        float decay = channel.y;
        if constexpr (kAPerState) decay = ptx::exp2(channel.y * rates_[i][n]);
        h_[i][n] = fmaf(decay, h_[i][n], channel.x * B[n]);
        float& sum = sums[i][n * kSums / kVectorSize];
        sum = fmaf(h_[i][n], C[n], sum);
      }
    }
#pragma unroll 1
    for (int lane_bit = 1; lane_bit < columns_.lanes; lane_bit *= 2) {
#pragma unroll
      for (int i = 0; i < kChannels * kSums; ++i) {
        float& sum = sums[i / kSums][i % kSums];
        sum = sum_pair(sum, lane_bit);
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if constexpr (kSums > 1) sums[i][0] += sums[i][1];
      if (columns_.lane == 0) shared_.sum[own_channel(i)] = sums[i][0];
    }
  }

  __device__ __forceinline__ void finish(const Token& token, const Parameters& fetched,
                                         int64_t t) const {
    float y = shared_.sum[threadIdx.x];
    if (args_.sums.data) {
      float& sum = static_cast<float*>(
          args_.sums.data)[args_.sums.offset(range_.batch, t, head_, led_channel_)];
      y += first_state_ > 0 ? sum : 0.0f;
      sum = y;
      if (first_state_ + kStateTileSize < args_.states) return;
    }
    if (args_.D.data) y = fmaf(args_.D.widen(fetched.D), args_.x.widen(token.x), y);
    if (args_.z.data) y *= silu(args_.z.widen(token.z));
    args_.y.store(y, range_.batch, t, head_, led_channel_);
  }

  const StepArgs& args_;
  Shared& shared_;
  int lane_groups_;
  unsigned row_, head_, group_;
  int64_t first_channel_, led_channel_, first_state_;
  SequenceRange range_;
  bool leads_;
  Columns<Io::kAccessSize> columns_;
  FloatVector h_[kChannels], rates_[kChannels];
};

template <typename Io, bool kAPerState>
__global__ void __launch_bounds__(kThreads, 3) step_kernel(const __grid_constant__ StepArgs args) {
  using Own = Step<Io, kAPerState>;
  __shared__ typename Own::Shared shared;
  Own(args, shared).run();
}

}  // namespace ssm::cuda::state_update

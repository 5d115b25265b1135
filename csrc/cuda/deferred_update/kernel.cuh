// The step with deferred writes. params/deferred_update.h has the algebra.
//
// Its cost is reading the state, if few instructions go with each byte. So a warp streams up to 64
// channels of one head through its registers, and tensor cores do the work on them
// (state_block.cuh). It asks L2 for the states well before it loads them. The warps of a block
// belong to one group of one row, and share its B and C.
//
//   warps       start to copy their channels of each entry's x, and load its dt, a lane for each
//   row groups  widen the entries' B and the tokens' C
//   all         compare this row's slot with those of the others, and check the offsets
//   barrier     all is staged, and the block knows whether the row is refused
//   row groups  find the scores B . C, and append B to the ring
//   warps       stream their states: read them out with C, and fold them if that is due
//   barrier     the scores are complete
//   warps       add the entries' part to y, and append x and dt to the ring
//
// Tokens go to places of the ring that no block reads, and a warp folds only the states that it has
// read. So the blocks of a row need no order.
#pragma once

#include <utility>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/dt.cuh"
#include "cuda/common/sequences.cuh"
#include "cuda/deferred_update/launch.h"
#include "cuda/deferred_update/state_block.cuh"

namespace ssm::cuda::deferred_update {

using ssm::deferred_update::kMaxEntries;
using ssm::deferred_update::RingCounters;
using ssm::deferred_update::RingUse;

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kMaxWarpChannels = 64;
static_assert(ssm::deferred_update::kMaxTokens == kProductTokens);
static_assert(kMaxEntries == kWarpSize && kMaxEntries == kThreads / kRowLanes);

// The offsets in bytes of the parts of shared memory. The rows' pitches keep the lanes of a product
// in different banks.
struct SharedLayout {
  int padded_states;
  int B_pitch, C_pitch;  // These count floats.
  int x_pitch;           // This counts bytes.
  int B;                 // [entry][N], float, and then a row of zeros
  int C;                 // [token][N], float
  int scores;            // [token][entry], float
  int warps;             // Each warp has `warp_bytes` from here on, with the parts below.
  int x;                 // [entry][channel]
  int readouts;          // [token][channel], float: state . C
  int weights;           // [token][entry], float, and then that of the state for each token
  int fold_weights;      // [entry], float
  int weighted_x;        // [step][lane], float4: the left operands of a fold
  int warp_bytes, bytes;

  SharedLayout() = default;
  SharedLayout(const Params& p, int warp_channels) {
    const int64_t entries = p.shape.entries, tokens = p.shape.max_tokens;
    const bool is_narrow = element_bytes(p.in.state.dtype) == 2;
    int used = 0;
    const auto take = [&](int64_t size) {
      return std::exchange(used, used + ceil_div(size, kAccessBytes) * kAccessBytes);
    };
    padded_states = ceil_div(p.shape.states, kBlockStates) * kBlockStates;
    B_pitch = padded_states + 8;
    C_pitch = padded_states + (is_narrow ? 4 : 16);
    x_pitch = warp_channels * element_bytes(p.in.ring.x.dtype) + kAccessBytes;
    B = take((entries + 1) * B_pitch * sizeof(float));
    C = take(tokens * C_pitch * sizeof(float));
    scores = take(tokens * kMaxEntries * sizeof(float));
    warps = std::exchange(used, 0);
    x = take(entries * x_pitch);
    readouts = take(tokens * warp_channels * sizeof(float));
    weights = take(tokens * (kMaxEntries + 1) * sizeof(float));
    fold_weights = take(kMaxEntries * sizeof(float));
    weighted_x = take(ceil_div(entries, kProductEntries) * kWarpSize * sizeof(float4));
    warp_bytes = used;
    bytes = warps + kWarps * warp_bytes;
  }
};

struct StepArgs {
  int head_dim, states, group_heads, entries, max_tokens, warp_channels;
  int quad_shift;      // It is the log2 of the quads in a warp's channels.
  int prefetch_ahead;  // L2 is asked for so many channels ahead, or for none if this is zero.
  Divisor head_warps, group_blocks, groups;
  bool is_A_log, has_indices;
  DtTransform dt_transform;
  SharedLayout layout;
  Rows state, ring_x, ring_B, x, B, C, z, D, y;
  DeviceView<3> ring_dt, dt;
  DeviceView<1> A, dt_bias, head_D;  // At most one of D and head_D is present.
  RingCounters counters;
  SlotMapping mapping;
  PoolRows rows;
};

template <DType kState>
class Step {
 public:
  __device__ __forceinline__ Step(const StepArgs& args, char* shared)
      : args_(args), layout_(args.layout), shared_(shared) {
    row_ = blockIdx.x;
    const unsigned block_in_group = args.group_blocks.take(row_);
    group_ = args.groups.take(row_);
    unsigned head_in_group = block_in_group * kWarps + warp();
    first_channel_ = args.head_warps.take(head_in_group) * args.warp_channels;
    has_head_ = head_in_group < args.group_heads;
    head_ = group_ * args.group_heads + head_in_group;
    channels_ = has_head_ ? min(args.warp_channels, args.head_dim - first_channel_) : 0;
    appends_B_ = block_in_group == 0;
  }

  __device__ __forceinline__ void run() {
    join_previous_kernel();
    const PoolRows& rows = args_.rows;
    if (row_ == rows.count) return fill_padding();
    const SequenceRange range = sequence_range(rows.cu_seqlens, row_, rows.length);
    const int64_t slot = args_.mapping.source(row_);
    if (slot < 0) return fill(range, has_bad_offsets() ? SlotMapping::kBad : slot);
    slot_ = slot;
    first_token_ = range.begin;
    prefetch(0, args_.prefetch_ahead);
    use_ = args_.counters.use(row_, slot_, range.length);
    tokens_ = use_.is_valid ? static_cast<int>(range.length) : 0;

    stage_x();
    const HeadInputs head = fetch_head();
    stage_B_and_C();
    read_head(head);
    bool is_refused = !use_.is_valid || finds_collision();
    is_refused |= has_bad_offsets();
    ptx::wait_for_copies();
    if (__syncthreads_or(is_refused)) return fill(range, SlotMapping::kBad);

    score_and_append_B();
    if (has_head_) stream_states();
    __syncthreads();
    if (has_head_ && tokens_ > 0) write_outputs();
  }

 private:
  using Block = StateBlock<kState>;
  static constexpr int kBlocksInFlight = Block::kIsNarrow ? 4 : kState == kAnyStates ? 1 : 2;

  struct HeadInputs {
    Fetched A, dt_bias, head_D, dt;
  };

  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int row_group() { return threadIdx.x / kRowLanes; }

  template <typename T = float>
  __device__ __forceinline__ T* of_block(int offset) const {
    return reinterpret_cast<T*>(shared_ + offset);
  }
  template <typename T = float>
  __device__ __forceinline__ T* of_warp(int offset) const {
    return of_block<T>(layout_.warps + warp() * layout_.warp_bytes + offset);
  }
  __device__ __forceinline__ float* B_row(int entry) const {
    return of_block(layout_.B) + entry * layout_.B_pitch;
  }
  __device__ __forceinline__ float* C_row(int token) const {
    return of_block(layout_.C) + token * layout_.C_pitch;
  }
  __device__ __forceinline__ char* x_row(int entry) const {
    return of_warp<char>(layout_.x) + entry * layout_.x_pitch;
  }

  __device__ __forceinline__ int place(int entry) const {
    return args_.counters.place(use_, entry);
  }
  __device__ __forceinline__ int64_t batch() const {
    return args_.rows.cu_seqlens.rank < 0 ? row_ : 0;
  }
  __device__ __forceinline__ char* of_token(const Rows& rows, int t, int outer, int first) const {
    return rows.address(batch(), first_token_ + t, outer, first);
  }

  // All threads call this together.
  __device__ __forceinline__ bool has_bad_offsets() const {
    const PoolRows& rows = args_.rows;
    return rows.cu_seqlens.rank >= 0 && offsets_are_bad(rows.cu_seqlens, rows.length);
  }

  __device__ __forceinline__ bool finds_collision() const {
    bool collides = false;
#pragma unroll 1
    for (int64_t other = threadIdx.x; args_.has_indices && other < args_.rows.count;
         other += kThreads) {
      collides |= other != row_ && args_.mapping.collide(row_, other);
    }
    return collides;
  }

  __device__ __forceinline__ void fill(const SequenceRange& range, int64_t source) const {
#pragma unroll 1
    for (int64_t t = range.begin; t < range.begin + range.length; ++t) {
#pragma unroll 1
      for (int c = lane(); c < channels_; c += kWarpSize) {
        store_float(args_.y.address(range.batch, t, head_, first_channel_ + c), args_.y.dtype, 0,
                    SlotMapping::filler(source));
      }
    }
  }

  // Packed rows are followed by one more, which has the tokens after the last offset. If the
  // offsets are bad it has all tokens, since the other rows may then miss some.
  __device__ __forceinline__ void fill_padding() const {
    const TensorView& offsets = args_.rows.cu_seqlens;
    const bool is_bad = has_bad_offsets();
    const int64_t begin = is_bad ? 0 : load_index(offsets, row_ * offsets.stride[0]);
    fill({0, begin, args_.rows.length - begin}, is_bad ? SlotMapping::kBad : SlotMapping::kNone);
  }

  __device__ __forceinline__ char* states_of(int channel) const {
    return args_.state.address(slot_, head_, first_channel_ + channel, 0);
  }

  __device__ __forceinline__ void prefetch(int first, int count) const {
    count = min(count, channels_ - first);
    if (lane() == 0 && args_.prefetch_ahead > 0 && count > 0) {
      ptx::prefetch_l2(states_of(first), count * static_cast<int>(args_.state.stride[2]));
    }
  }

  __device__ __forceinline__ void stage_x() const {
    constexpr int kWarpGroups = kWarpSize / kRowLanes;
    const char* const ring = args_.ring_x.address(slot_, head_, 0, first_channel_);
    const int first = lane() / kRowLanes;
#pragma unroll 1
    for (int entry = first; entry < use_.live; entry += kWarpGroups) {
      args_.ring_x.copy_to(x_row(entry), ring + place(entry) * args_.ring_x.stride[2], channels_);
    }
#pragma unroll 1
    for (int t = first; t < tokens_; t += kWarpGroups) {
      args_.x.copy_to(x_row(use_.live + t), of_token(args_.x, t, head_, first_channel_), channels_);
    }
  }

  // The first row groups take the entries' B, and the last ones the tokens' C.
  __device__ __forceinline__ void stage_B_and_C() const {
    if (threadIdx.x < layout_.padded_states) B_row(args_.entries)[threadIdx.x] = 0.0f;
    const int entry = row_group(), t = entry - use_.live;
    if (t < tokens_) {
      const Rows& rows = t < 0 ? args_.ring_B : args_.B;
      const char* from = t < 0 ? args_.ring_B.address(slot_, group_, place(entry), 0)
                               : of_token(args_.B, t, group_, 0);
      rows.widen_to(B_row(entry), from, args_.states, layout_.padded_states);
    }
    const int token = kMaxEntries - 1 - row_group();
    if (token >= tokens_) return;
    args_.C.widen_to(C_row(token), of_token(args_.C, token, group_, 0), args_.states,
                     layout_.padded_states);
  }

  __device__ __forceinline__ HeadInputs fetch_head() const {
    if (!has_head_) return {};
    const int t = lane() - use_.live;
    return {args_.A.fetch(true, head_), args_.dt_bias.fetch(true, head_),
            args_.head_D.fetch(true, head_),
            t < 0 ? args_.ring_dt.fetch(true, slot_, head_, place(lane()))
                  : args_.dt.fetch(t < tokens_, batch(), first_token_ + t, head_)};
  }

  __device__ __forceinline__ void read_head(const HeadInputs& head) {
    float dt[] = {args_.dt.widen(head.dt) + args_.dt_bias.widen(head.dt_bias)}, slope[1];
    transform_dt(args_.dt_transform, dt, slope);
    dt_ = lane() < use_.live ? head.dt.widen(DType::kFloat32) : dt[0];
    head_D_ = args_.head_D.widen(head.head_D);
    const float A = args_.A.widen(head.A);
    rate_ = scale_for_exp2(args_.is_A_log ? -expf(A) : A);
  }

  // In the state after `count` entries, x is the weight of this lane's entry and y that of the
  // state before them.
  __device__ __forceinline__ float2 weights_after(int count) const {
    const float own = lane() < count ? dt_ : 0.0f;
    const float later = sum_after(own);
    return {own * ptx::exp2(later * rate_),
            ptx::exp2(__shfl_sync(kAllLanes, own + later, 0) * rate_)};
  }

  __device__ __forceinline__ void score_and_append_B() const {
    const int entries = use_.live + tokens_, first = threadIdx.x % kRowLanes * kQuad;
    if (warp() * (kWarpSize / kRowLanes) >= entries) return;
    const int entry = min(row_group(), entries - 1);
    const auto quad = [](const float* row, int n) {
      return *reinterpret_cast<const float4*>(row + n);
    };
#pragma unroll 1
    for (int t = 0; t < tokens_; ++t) {
      float sum = 0.0f;
#pragma unroll 2
      for (int n = first; n < layout_.padded_states; n += kRowLanes * kQuad) {
        const float4 B = quad(B_row(entry), n), C = quad(C_row(t), n);
        sum = fmaf(B.w, C.w, fmaf(B.z, C.z, fmaf(B.y, C.y, fmaf(B.x, C.x, sum))));
      }
#pragma unroll
      for (int lane_bit = 1; lane_bit < kRowLanes; lane_bit *= 2) sum = sum_pair(sum, lane_bit);
      if (first == 0) of_block(layout_.scores)[t * kMaxEntries + row_group()] = sum;
    }
    if (!appends_B_ || entry < use_.live || row_group() >= entries) return;
    char* const to = args_.ring_B.address(slot_, group_, place(entry), 0);
#pragma unroll 1
    for (int n = first; n < args_.states; n += kRowLanes * kQuad) {
      args_.ring_B.store_quad(to, n, args_.states, quad(B_row(entry), n));
    }
  }

  // Each lane stores the left operands that it will itself load for these 16 channels.
  __device__ __forceinline__ void weigh_x(int first_channel, int steps) const {
    const auto weighted = [&](int entry, int half) {
      const int channel = first_channel + fragment_row() + 8 * half;
      if (entry >= use_.folded || channel >= channels_) return 0.0f;
      return of_warp(layout_.fold_weights)[entry] *
             load_float(x_row(entry), args_.ring_x.dtype, channel);
    };
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int entry = step * kProductEntries + fragment_column();
      of_warp<float4>(layout_.weighted_x)[step * kWarpSize + lane()] = {
          weighted(entry, 0), weighted(entry, 1), weighted(entry + 4, 0), weighted(entry + 4, 1)};
    }
  }

  __device__ __forceinline__ void stream_states() const {
    const int64_t target = args_.mapping.target(row_, slot_);
    const bool is_due = target != SlotMapping::kNone && (use_.folded > 0 || target != slot_);
    float decay = 1.0f;
    if (is_due) {
      const float2 weights = weights_after(use_.folded);
      of_warp(layout_.fold_weights)[lane()] = weights.x;
      decay = weights.y;
      __syncwarp();
    }
    const int64_t to_target = (target - slot_) * args_.state.stride[0];
    if (!is_due && tokens_ == 0) return;
#pragma unroll 1
    for (int channel = 0; channel < channels_; channel += kBlockChannels) {
      prefetch(channel + args_.prefetch_ahead, kBlockChannels);
      stream_channels(channel, is_due, decay, to_target);
    }
  }

  __device__ __forceinline__ void stream_channels(int first_channel, bool folds, float decay,
                                                  int64_t to_target) const {
    const int steps = (use_.folded + kProductEntries - 1) / kProductEntries;
    if (folds) weigh_x(first_channel, steps);
    typename Block::Place at;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = first_channel + fragment_row() + 8 * half;
      at.row[half] = states_of(channel);
      at.states[half] = channel < channels_ ? args_.states : 0;
    }
    const float* const C = C_row(min(fragment_row(), tokens_ - 1));
    float sums[2][4] = {};
#pragma unroll 1
    for (int first = 0; first < args_.states; first += kBlocksInFlight * kBlockStates) {
      Block blocks[kBlocksInFlight];
#pragma unroll
      for (int i = 0; i < kBlocksInFlight; ++i) {
        at.first = first + i * kBlockStates;
        blocks[i].load(args_.state, at);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBlocksInFlight; ++i) {
        at.first = first + i * kBlockStates;
        if (at.first >= args_.states) break;
        if (tokens_ > 0) blocks[i].read_out(sums, C + at.first, args_.C.dtype == DType::kFloat32);
        if (!folds) continue;
        blocks[i].fold(
            args_.state, at, to_target, decay, steps,
            [&](int step) {
              return of_warp<float4>(layout_.weighted_x)[step * kWarpSize + lane()];
            },
            [&](int entry) {
              return B_row(entry < use_.folded ? entry : args_.entries) + at.first;
            },
            args_.ring_B.dtype == DType::kFloat32);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = 2 * fragment_column() + i % 2;
      const int channel = first_channel + fragment_row() + 8 * (i / 2);
      if (t < tokens_)
        of_warp(layout_.readouts)[t * args_.warp_channels + channel] = sums[0][i] + sums[1][i];
    }
  }

  // A lane finishes a quad of channels of one token at a time.
  __device__ __forceinline__ void write_outputs() const {
    float* const weights = of_warp(layout_.weights);
    float* const state_weights = weights + args_.max_tokens * kMaxEntries;
#pragma unroll 1
    for (int t = 0; t < tokens_; ++t) {
      const int index = t * kMaxEntries + lane(), count = use_.live + t + 1;
      const float2 found = weights_after(count);
      if (lane() < count) weights[index] = found.x * of_block(layout_.scores)[index];
      if (lane() == 0) state_weights[t] = found.y;
    }
    if (first_channel_ == 0 && lane() >= use_.live && lane() < use_.live + tokens_) {
      args_.ring_dt.store(dt_, slot_, head_, place(lane()));
    }
    __syncwarp();
    const int first = (lane() & ((1 << args_.quad_shift) - 1)) * kQuad;
    if (first >= channels_) return;
#pragma unroll 1
    for (int t = lane() >> args_.quad_shift; t < tokens_; t += kWarpSize >> args_.quad_shift) {
      write_quad_of(t, first, state_weights[t], weights + t * kMaxEntries);
    }
  }

  __device__ __forceinline__ void write_quad_of(int t, int first, float state_weight,
                                                const float* weights) const {
    const auto load = [&](const Rows& rows, const char* row) {
      return rows.data ? rows.load_quad(row, first, channels_) : float4{};
    };
    const auto add_times = [](float4 sum, float4 a, float4 b) {
      return float4{fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z),
                    fmaf(a.w, b.w, sum.w)};
    };
    const auto all = [](float value) { return float4{value, value, value, value}; };
    const float4 D = load(args_.D, args_.D.address(0, 0, head_, first_channel_));
    const float4 z = load(args_.z, of_token(args_.z, t, head_, first_channel_));
    const int entry = use_.live + t;
    const char* readouts =
        of_warp<char>(layout_.readouts + t * args_.warp_channels * sizeof(float));
    float4 y = add_times({}, all(state_weight), read_quad<DType::kFloat32>(readouts, first)), x;
    with_constant_type(args_.ring_x.dtype, [&](auto type) {
#pragma unroll 4
      for (int j = 0; j <= entry; ++j) {
        x = read_quad<decltype(type)::value>(x_row(j), first);
        y = add_times(y, all(weights[j]), x);
      }
    });
    if (args_.D.data) y = add_times(y, D, x);
    if (args_.head_D.data) y = add_times(y, all(head_D_), x);
    if (args_.z.data) y = {y.x * silu(z.x), y.y * silu(z.y), y.z * silu(z.z), y.w * silu(z.w)};
    args_.y.store_quad(of_token(args_.y, t, head_, first_channel_), first, channels_, y);
    args_.ring_x.store_quad(args_.ring_x.address(slot_, head_, place(entry), first_channel_), first,
                            channels_, x);
  }

  const StepArgs& args_;
  const SharedLayout& layout_;
  char* shared_;
  unsigned row_;
  int group_, head_, first_channel_, channels_, tokens_;
  bool has_head_, appends_B_;
  int64_t slot_, first_token_;
  RingUse use_;
  float dt_, rate_, head_D_;  // The dt is that of the lane's entry.
};

template <DType kState>
__global__ void __launch_bounds__(kThreads, 2)
    deferred_step_kernel(const __grid_constant__ StepArgs args) {
  extern __shared__ __align__(kAccessBytes) char shared[];
  Step<kState>(args, shared).run();
}

}  // namespace ssm::cuda::deferred_update

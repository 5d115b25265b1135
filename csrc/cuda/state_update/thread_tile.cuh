// What the step's two fast kernels share. They take the state, B and C in whole 16-byte accesses.
// general.cuh has the algebra, and the order of the sum over the states.
//
// A group of a few lanes shares the states of a few channels, which stay in its registers. Each
// lane also leads one of those channels: it prepares the dt, which the others get by a shuffle, and
// finishes the y. A token needs no shared memory and no barrier.
#pragma once

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/dt.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/state_update/decay.cuh"
#include "cuda/state_update/kernels.h"

namespace ssm::cuda::state_update {

inline constexpr int kMamba1States = 16;

// A view with 32-bit offsets takes half the instructions and parameters. It has only some axes of
// its tensor. An absent one has the type kOther, which is cheaper to test than a pointer.
template <int kRank>
using View32 = DeviceView<kRank, Strides::kBytes, unsigned>;

template <typename... Axis>
bool fits_view32(const TensorView& view, Axis... axis) {
  const int64_t span = (((view.size[axis] - 1) * view.stride[axis]) + ...);
  return !view.present() || span * element_bytes(view.dtype) <= INT32_MAX;
}

template <typename... Axis>
View32<sizeof...(Axis)> view32(const TensorView& view, Axis... axis) {
  TensorView chosen = view;
  int next = 0;
  ((chosen.stride[next++] = view.stride[axis]), ...);
  View32<sizeof...(Axis)> result(chosen);
  if (!view.present()) result.dtype = DType::kOther;
  return result;
}

template <int kRank>
__device__ __forceinline__ bool is_present(const View32<kRank>& view) {
  return view.dtype != DType::kOther;
}

// This is Fetched for adjacent elements. Those of a 16-bit type fill only the low half.
template <int kCount>
struct FetchedVector {
  Vector<DType::kFloat32, kCount / 2> low, high;

  __device__ __forceinline__ void load(const char* row, unsigned first, DType dtype, bool exists) {
    const bool wide = dtype == DType::kFloat32;
    const char* at = row + first * (wide ? 4 : 2);
    low.load_ahead(at, exists);
    high.load_ahead(at + low.kBytes, exists && wide);
  }

  template <DType kType>
  __device__ __forceinline__ float at(int i) const {
    if constexpr (kType == DType::kFloat32) {
      return i < kCount / 2 ? low[i] : high[i - kCount / 2];
    } else {
      const float2 pair = widen_pair<kType>(low.words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

template <int kCount, int kVectors>
__device__ __forceinline__ void widen(float (&out)[kVectors * kCount],
                                      const FetchedVector<kCount> (&vectors)[kVectors],
                                      DType dtype) {
  const auto widen_as = [&](auto type) {
#pragma unroll
    for (int i = 0; i < kVectors * kCount; ++i)
      out[i] = vectors[i / kCount].template at<decltype(type)::value>(i % kCount);
  };
  if (dtype == DType::kFloat32) return widen_as(std::integral_constant<DType, DType::kFloat32>{});
  if (dtype == DType::kFloat16) return widen_as(std::integral_constant<DType, DType::kFloat16>{});
  widen_as(std::integral_constant<DType, DType::kBFloat16>{});
}

struct TileArgs {
  unsigned lane_shift, last_channel, states;  // `lane_shift` is the log2 of the lanes in a group.
  bool has_indices, is_A_log;
  int64_t slot_bytes;
  View32<2> state;  // Its axes are (head, channel) within one slot.
  int zero;
  Divisor group_heads;
  DtTransform dt_transform;
  View32<2> A, B, C;  // The axes of A are (head, channel), and those of the others (batch, group).
  View32<3> x, z, dt, y;
  View32<2> dt_bias, D;

  // It leaves lane_shift to launch_tiles.
  explicit TileArgs(const Params& p)
      : lane_shift(0),
        last_channel(static_cast<unsigned>(p.shape.head_dim - 1)),
        states(static_cast<unsigned>(p.shape.states)),
        has_indices(p.mapping.has_sources() || p.mapping.has_targets()),
        is_A_log(p.in.is_A_log),
        slot_bytes(p.in.state.stride[0] * element_bytes(p.in.state.dtype)),
        state(view32(p.in.state, 1, 2)),
        zero(0),
        group_heads(p.shape.heads / p.shape.groups),
        dt_transform(p.in.dt_transform),
        A(view32(p.in.A, 0, 1)),
        B(view32(p.in.B, 0, 2)),
        C(view32(p.in.C, 0, 2)),
        x(view32(p.in.x, 0, 2, 3)),
        z(view32(p.in.z, 0, 2, 3)),
        dt(view32(p.in.dt, 0, 2, 3)),
        y(view32(p.y, 0, 2, 3)),
        dt_bias(view32(p.in.dt_bias, 0, 1)),
        D(view32(p.in.D, 0, 1)) {}
};

// These are the bytes from one token to the next.
struct TokenStrides {
  unsigned x, z, dt, y, B, C;
};

enum class AKind {
  kPerChannel,
  kPerState,
  kMamba1,  // A is per state, and Mamba-1's usual sizes are constants: its N, and one group.
};

// A thread has kAccesses 16-byte accesses of each of kChannels channels.
template <DType kStateType, AKind kKind, int kChannelCount, int kAccessCount = 1>
struct TileShape {
  static constexpr DType kState = kStateType;
  static constexpr int kChannels = kChannelCount;
  static constexpr int kAccesses = kAccessCount;
  static constexpr int kAccessSize = kState == DType::kFloat32 ? 4 : 8;
  static constexpr int kThreads = kChannels == 1 ? 256 : 128;
  static constexpr bool kAPerState = kKind != AKind::kPerChannel;
  static constexpr bool kMamba1 = kKind == AKind::kMamba1;
};

// A thread's states. Its functions whose names begin with "fetch" only start loads.
template <DType kType, typename S>
class ThreadTile {
  static constexpr int kChannels = S::kChannels;
  static constexpr int kAccessSize = S::kAccessSize;
  // Vector v is the access v / kChannels of the channel v % kChannels.
  static constexpr int kVectors = kChannels * S::kAccesses;
  using States = Vector<S::kState, kAccessSize>;
  using Scalar = Vector<kType, 1>;

 public:
  struct Token {
    Vector<kType, kAccessSize> B[S::kAccesses], C[S::kAccesses];
    Scalar x, z, dt;
  };

  // This has the addresses of a thread's part of a token.
  struct TokenPlace {
    const char *B, *C, *x, *z, *dt;

    __device__ __forceinline__ void advance(const TokenStrides& step) {
      B += step.B, C += step.C, x += step.x, z += step.z, dt += step.dt;
    }
  };

  // A lane works these out for the channel that it leads.
  struct Led {
    float decay;  // If A varies with the state, this is dt.
    float input, x, gate;
  };

  __device__ __forceinline__ ThreadTile(const TileArgs& args, unsigned channel_block)
      : args_(args),
        head_(S::kMamba1 ? 0 : blockIdx.y),
        lanes_(S::kMamba1 ? kMamba1States / kAccessSize : 1 << args.lane_shift),
        lane_(threadIdx.x & (lanes_ - 1)),
        first_(channel_block * group_of(S::kThreads) * kChannels) {}

  static __device__ __forceinline__ unsigned row() { return S::kMamba1 ? blockIdx.y : blockIdx.z; }

  __device__ __forceinline__ bool is_warp_idle() const {
    return first_ + group_of(threadIdx.x / kWarpSize * kWarpSize) > args_.last_channel;
  }

  __device__ __forceinline__ char* slot(int64_t index) const {
    return args_.state.bytes() + index * args_.slot_bytes;
  }

  __device__ __forceinline__ void fetch_states(const char* slot, bool wanted) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      before_[v].load_ahead(ptx::opaque(slot + in_slot(v)), wanted & exists(v / kChannels));
  }

  __device__ __forceinline__ void fetch_parameters() {
#pragma unroll
    for (int v = 0; S::kAPerState && v < kVectors; ++v) {
      A_[v].load(args_.A.address(head_, read(v % kChannels)), column(v / kChannels), args_.A.dtype,
                 exists(v / kChannels));
    }
    dt_bias_ = fetch(args_.dt_bias);
    D_ = fetch(args_.D);
    if (!S::kAPerState) channel_A_ = fetch(args_.A);
  }

  __device__ __forceinline__ TokenPlace place_of(unsigned batch, unsigned t,
                                                 const TokenStrides& step) const {
    const unsigned group = S::kMamba1 ? 0 : args_.group_heads.divide(head_);
    const auto own_states = [&](const View32<2>& view, unsigned token_bytes) {
      return view.bytes() +
             (view.offset(batch, group) + token_bytes + column(0) * Scalar::kElementBytes);
    };
    return {own_states(args_.B, t * step.B), own_states(args_.C, t * step.C),
            led_element(args_.x, batch, t * step.x), led_element(args_.z, batch, t * step.z),
            led_element(args_.dt, batch, t * step.dt)};
  }

  __device__ __forceinline__ Token fetch_token(const TokenPlace& place, bool wanted = true) const {
    Token token;
#pragma unroll
    for (int k = 0; k < S::kAccesses; ++k) {
      const unsigned within = k * lanes_ * kAccessSize * Scalar::kElementBytes;
      token.B[k].load_ahead(ptx::opaque(place.B + within), wanted & exists(k));
      token.C[k].load_ahead(ptx::opaque(place.C + within), wanted & exists(k));
    }
    token.x.load_ahead(ptx::opaque(place.x), wanted);
    token.dt.load_ahead(ptx::opaque(place.dt), wanted);
    token.z.load_ahead(ptx::opaque(place.z), wanted & is_present(args_.z));
    return token;
  }

  __device__ __forceinline__ void receive_parameters() {
    bias_ = dt_bias_.widen(args_.dt_bias.dtype);
    skip_ = D_.widen(args_.D.dtype);
    if constexpr (S::kAPerState) {
      widen(rates_, A_, args_.A.dtype);
    } else {
      rates_[0] = channel_A_.widen(args_.A.dtype);
    }
    to_rates(rates_, args_.is_A_log);
  }

  __device__ __forceinline__ void receive_states() {
#pragma unroll
    for (int j = 0; j < kVectors * kAccessSize; ++j)
      h_[j / kAccessSize][j % kAccessSize] = before_[j / kAccessSize][j % kAccessSize];
  }

  __device__ __forceinline__ Led lead(const Token& token) const {
    float dt[] = {token.dt[0] + bias_}, slope[1];
    transform_dt(args_.dt_transform, dt, slope);
    return {S::kAPerState ? dt[0] : ptx::exp2(dt[0] * rates_[0]), dt[0] * token.x[0], token.x[0],
            is_present(args_.z) ? silu(token.z[0]) : 1.0f};
  }

  __device__ __forceinline__ void advance(const Token& token, const Led& led) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const auto of_leader = [&](float value) {
        return kChannels > 1 ? __shfl_sync(kAllLanes, value, i, kChannels) : value;
      };
      const float decay = of_leader(led.decay), input = of_leader(led.input);
#pragma unroll
      for (int k = 0; k < S::kAccesses; ++k) {
        const int v = i + k * kChannels;
        sums_[v] = 0.0f;
#pragma unroll
        for (int n = 0; n < kAccessSize; ++n) {
          float own_decay = decay;
          if constexpr (S::kAPerState) own_decay = ptx::exp2(decay * rates_[v * kAccessSize + n]);
          h_[v][n] = fmaf(own_decay, h_[v][n], input * token.B[k][n]);
          sums_[v] = fmaf(h_[v][n], token.C[k][n], sums_[v]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_states(char* slot, bool wanted) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      States::store(
          slot + in_slot(v), h_[v],
          wanted && exists(v / kChannels) && channel(v % kChannels) <= args_.last_channel);
    }
  }

  // Adds up the lanes' sums, and returns the y of the led channel.
  __device__ __forceinline__ float finish(const Led& led) {
#pragma unroll
    for (int lane_bit = 1; lane_bit < kVectors; lane_bit *= 2) {
#pragma unroll
      for (int v = 0; v < kVectors / 2; ++v) {
        if (v < kVectors / 2 / lane_bit)
          sums_[v] = fold_pair(sums_[2 * v], sums_[2 * v + 1], lane_bit);
      }
    }
    float y = sums_[0];
#pragma unroll
    for (int lane_bit = kVectors; lane_bit < kWarpSize && lane_bit < lanes_; lane_bit *= 2)
      y = sum_pair(y, lane_bit);
    if (S::kAccesses > 1) y = sum_pair(y, kChannels);
    return (is_present(args_.D) ? fmaf(skip_, led.x, y) : y) * led.gate;
  }

  __device__ __forceinline__ void store_output(float y, unsigned batch,
                                               unsigned token_bytes) const {
    Scalar::store(led_element(args_.y, batch, token_bytes), {y},
                  lane_ < kChannels && channel(lane_) <= args_.last_channel);
  }

 private:
  __device__ __forceinline__ unsigned group_of(unsigned thread) const {
    return S::kMamba1 ? thread / lanes_ : thread >> args_.lane_shift;
  }

  __device__ __forceinline__ unsigned channel(unsigned i) const {
    return first_ + group_of(threadIdx.x) + i * group_of(S::kThreads);
  }

  // A thread without a channel reads the last one, which is cheaper than leaving its loads out.
  __device__ __forceinline__ unsigned read(unsigned i) const {
    return min(channel(i), args_.last_channel);
  }
  __device__ __forceinline__ unsigned column(int k) const {
    return (lane_ + k * lanes_) * kAccessSize;
  }
  __device__ __forceinline__ bool exists(int k) const {
    return S::kMamba1 || column(k) < args_.states;
  }

  __device__ __forceinline__ unsigned in_slot(int v) const {
    return args_.state.offset(head_, read(v % kChannels)) +
           column(v / kChannels) * States::kElementBytes;
  }

  __device__ __forceinline__ char* led_element(const View32<3>& view, unsigned batch,
                                               unsigned token_bytes) const {
    return view.bytes() + (view.offset(batch, head_, read(lane_ % kChannels)) + token_bytes);
  }

  __device__ __forceinline__ Fetched fetch(const View32<2>& view) const {
    return Fetched::from(view.address(head_, read(lane_ % kChannels)), view.dtype,
                         is_present(view));
  }

  const TileArgs& args_;
  unsigned head_, lanes_, lane_, first_;
  States before_[kVectors];
  FetchedVector<kAccessSize> A_[kVectors];
  Fetched dt_bias_, D_, channel_A_;
  float h_[kVectors][kAccessSize], sums_[kVectors];
  float bias_, skip_, rates_[S::kAPerState ? kVectors * kAccessSize : 1];
};

// Calls body(shape) with the TileShape that suits a call of any sizes.
template <DType kState, typename Body>
void with_tile_shape(const Params& p, Body body) {
  const bool A_per_state = !p.has_one_A_per_channel();
  if constexpr (kState == DType::kFloat32) {
    if (p.shape.states > kStateTileSize / 2) {
      return A_per_state ? body(TileShape<kState, AKind::kPerState, 2, 2>{})
                         : body(TileShape<kState, AKind::kPerChannel, 2, 2>{});
    }
  }
  A_per_state ? body(TileShape<kState, AKind::kPerState, 2>{})
              : body(TileShape<kState, AKind::kPerChannel, 4>{});
}

template <typename S>
int lane_shift_of(const Params& p) {
  const int64_t lanes = ceil_div(p.shape.states, S::kAccesses * S::kAccessSize);
  return lane_shift_for(std::max<int64_t>(lanes, S::kChannels), kWarpSize);
}

// Returns how many blocks have a tile for each channel of a head.
template <typename S>
int64_t channel_blocks_of(const Params& p) {
  return ceil_div(p.shape.head_dim, (S::kThreads >> lane_shift_of<S>(p)) * S::kChannels);
}

// It gives each head of each row so many blocks.
template <typename S, typename Args>
void launch_tiles(void (*kernel)(Args), Args args, const Params& p, int64_t blocks,
                  StreamHandle stream) {
  args.lane_shift = lane_shift_of<S>(p);
  const auto heads = static_cast<unsigned>(p.shape.heads),
             rows = static_cast<unsigned>(p.rows().count);
  launch_dependent(kernel, {blocks, S::kThreads}, stream, args,
                   S::kMamba1 ? DependentGrid{rows} : DependentGrid{heads, rows});
}

}  // namespace ssm::cuda::state_update

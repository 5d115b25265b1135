// The step of a decoding loop: one token, with the state, B and C in whole 16-byte accesses.
// general.cuh has the algebra.
//
// A group of a few lanes shares the states of a few channels. Each lane also leads one of those
// channels: it prepares the dt, which the others get by a shuffle, and finishes the y.
//
// At batch 1 the time is that of one thread's instructions and one wait for memory. Every load is
// therefore issued first, and there is no shared memory and no barrier. The assembler keeps loads
// on their side of an early exit. Without the two exits here, it would issue the states' loads
// last, and wait for some before it issues others.
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/dt.cuh"
#include "cuda/common/slot_mapping.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/state_update/decay.cuh"
#include "cuda/state_update/kernels.h"

namespace ssm::cuda::state_update {
namespace {

constexpr int kMamba1States = 16;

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

__device__ __forceinline__ Fetched fetch(const View32<2>& view, unsigned head, unsigned channel) {
  return Fetched::from(view.address(head, channel), view.dtype, is_present(view));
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

struct SingleTokenArgs {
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
  SlotMapping mapping;
};

enum class AKind {
  // A is per state, and Mamba-1's usual sizes are constants: its N, and one group.
  kPerChannel,
  kPerState,
  kMamba1,
};

// A thread has kAccesses 16-byte accesses of each of kChannels channels.
template <DType kStateType, AKind kKind, int kChannelCount, int kAccessCount = 1>
struct ThreadTile {
  static constexpr DType kState = kStateType;
  static constexpr int kChannels = kChannelCount;
  static constexpr int kAccesses = kAccessCount;
  static constexpr int kAccessSize = kState == DType::kFloat32 ? 4 : 8;
  static constexpr int kThreads = kChannels == 1 ? 256 : 128;
  static constexpr bool kAPerState = kKind != AKind::kPerChannel;
  static constexpr bool kMamba1 = kKind == AKind::kMamba1;
};

// Each 64 bytes of the arguments cost a miss in the constant cache. The warps of a block take one
// miss each here, side by side. The result is zero, but the assembler cannot tell.
__device__ __forceinline__ int touch_arguments(const SingleTokenArgs& args) {
  constexpr int kLineWords = 16;
  constexpr int kFirst = 12;
  return reinterpret_cast<const int*>(&args)[kFirst + threadIdx.x / kWarpSize % 4 * kLineWords] &
         args.zero;
}

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads)
    single_token_kernel(const __grid_constant__ SingleTokenArgs args) {
  constexpr int kChannels = S::kChannels;
  constexpr int kAccesses = S::kAccesses;
  constexpr int kAccessSize = S::kAccessSize;
  using States = Vector<S::kState, kAccessSize>;
  using Scalar = Vector<kType, 1>;
  const int zero = touch_arguments(args);

  const unsigned row = S::kMamba1 ? blockIdx.y : blockIdx.z, head = S::kMamba1 ? 0 : blockIdx.y;
  const unsigned lanes = S::kMamba1 ? kMamba1States / kAccessSize : 1 << args.lane_shift;
  const unsigned lane = threadIdx.x & (lanes - 1);
  const auto group_of = [&](unsigned t) { return S::kMamba1 ? t / lanes : t >> args.lane_shift; };
  const unsigned lane_groups = group_of(S::kThreads), first = blockIdx.x * lane_groups * kChannels;
  const auto channel = [&](unsigned i) { return first + group_of(threadIdx.x) + i * lane_groups; };
  // A thread without a channel reads the last one, which is cheaper than leaving its loads out.
  const auto read = [&](unsigned i) { return min(channel(i), args.last_channel); };
  const auto column = [&](int k) { return (lane + k * lanes) * kAccessSize; };
  const auto exists = [&](int k) { return S::kMamba1 || column(k) < args.states; };
  const auto in_slot = [&](int i, int k) {
    return args.state.offset(head, read(i)) + column(k) * States::kElementBytes;
  };

  char *from = args.state.bytes() + row * args.slot_bytes, *to = from;
  bool reads = true, writes = true;
  float filler = 0.0f;
  join_previous_kernel();
  if (args.has_indices) {
    const int64_t source = unique_source(args.mapping, row);
    const int64_t target = args.mapping.target(row, source);
    from = args.state.bytes() + source * args.slot_bytes;
    to = args.state.bytes() + target * args.slot_bytes;
    reads = source >= 0;
    writes = target != SlotMapping::kNone;
    filler = SlotMapping::filler(source);
  }

  States before[kChannels][kAccesses];
#pragma unroll
  for (int n = 0; n < kChannels * kAccesses; ++n) {
    const int i = n / kAccesses, k = n % kAccesses;
    before[i][k].load_ahead(from + in_slot(i, k), reads && exists(k));
  }
  if (first + group_of(threadIdx.x / kWarpSize * kWarpSize) > args.last_channel) return;

  FetchedVector<kAccessSize> A[kChannels * kAccesses];
  Vector<kType, kAccessSize> B[kAccesses], C[kAccesses];
  Scalar x, z, raw_dt;
  const unsigned group = S::kMamba1 ? 0 : args.group_heads.divide(head);
  const unsigned led_channel = read(lane % kChannels);
#pragma unroll
  for (int k = 0; k < kAccesses; ++k) {
    const auto load = [&](auto& vector, const View32<2>& tensor, unsigned outer, unsigned inner) {
      const unsigned offset = tensor.offset(outer, inner) + column(k) * vector.kElementBytes;
      vector.load_ahead(tensor.bytes() + offset, reads && exists(k));
    };
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (!S::kAPerState) break;
      A[i * kAccesses + k].load(args.A.address(head, read(i)), column(k), args.A.dtype,
                                reads && exists(k));
    }
    load(B[k], args.B, row, group);
    load(C[k], args.C, row, group);
  }
  x.load_ahead(args.x.address(row, head, led_channel), reads);
  raw_dt.load_ahead(args.dt.address(row, head, led_channel), reads);
  z.load_ahead(args.z.address(row, head, led_channel), is_present(args.z));
  const Fetched dt_bias = fetch(args.dt_bias, head, led_channel);
  const Fetched D = fetch(args.D, head, led_channel);
  const Fetched channel_A = S::kAPerState ? Fetched{} : fetch(args.A, head, led_channel);

  const bool finishes = lane < kChannels && channel(lane) <= args.last_channel;
  char* const y = args.y.address(row, head, led_channel);
  if (!reads) return Scalar::store(y, {filler + __int_as_float(zero)}, finishes);

  float dt[] = {raw_dt[0] + dt_bias.widen(args.dt_bias.dtype)}, slope[1];
  transform_dt(args.dt_transform, dt, slope);
  // If A varies with the state, the other lanes get dt in place of the decay.
  const float led_decay =
      S::kAPerState ? dt[0]
                    : ptx::exp2(dt[0] * to_rate(channel_A.widen(args.A.dtype), args.is_A_log));
  const float led_input = dt[0] * x[0];
  const float Dx = is_present(args.D) ? D.widen(args.D.dtype) * x[0] : 0.0f;
  const float gate = is_present(args.z) ? silu(z[0]) : 1.0f;

  float rates[kChannels * kAccesses * kAccessSize];
  if constexpr (S::kAPerState) {
    widen(rates, A, args.A.dtype);
    to_rates(rates, args.is_A_log);
  }
  float sums[kChannels] = {}, h[kChannels][kAccesses][kAccessSize];
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const auto of_leader = [&](float value) {
      return kChannels > 1 ? __shfl_sync(kAllLanes, value, i, kChannels) : value;
    };
    const float decay = of_leader(led_decay), input = of_leader(led_input);
#pragma unroll
    for (int j = 0; j < kAccesses * kAccessSize; ++j) {
      const int k = j / kAccessSize, n = j % kAccessSize;
      h[i][k][n] =
          fmaf(S::kAPerState ? ptx::exp2(decay * rates[i * kAccesses * kAccessSize + j]) : decay,
               before[i][k][n], input * B[k][n]);
      sums[i] = fmaf(h[i][k][n], C[k][n], sums[i]);
    }
  }
#pragma unroll
  for (int n = 0; n < kChannels * kAccesses; ++n) {
    const int i = n / kAccesses, k = n % kAccesses;
    States::store(to + in_slot(i, k), h[i][k],
                  writes && exists(k) && channel(i) <= args.last_channel);
  }
#pragma unroll
  for (int half = kChannels / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) sums[i] = fold_pair(sums[i], sums[i + half], half);
  }
#pragma unroll
  for (int lane_bit = kChannels; lane_bit < kWarpSize && lane_bit < lanes; lane_bit *= 2) {
    sums[0] = sum_pair(sums[0], lane_bit);
  }
  Scalar::store(y, {(sums[0] + Dx) * gate}, finishes);
}

// Calls body(tile) with the ThreadTile that suits the call.
template <DType kState, typename Body>
void with_thread_tile(const Params& p, Body body) {
  constexpr int64_t kFewChannels = 16384;  // Up to this many, a thread's latency is the whole time.
  const auto& s = p.shape;
  const bool A_per_state = !p.has_one_A_per_channel();
  const bool mamba1 = A_per_state && s.states == kMamba1States && s.heads == 1;
  if constexpr (kState == DType::kFloat32) {
    if (mamba1) {
      return s.batch * s.head_dim <= kFewChannels ? body(ThreadTile<kState, AKind::kMamba1, 1>{})
                                                  : body(ThreadTile<kState, AKind::kMamba1, 4>{});
    }
    if (s.states > kStateTileSize / 2) {
      return A_per_state ? body(ThreadTile<kState, AKind::kPerState, 2, 2>{})
                         : body(ThreadTile<kState, AKind::kPerChannel, 2, 2>{});
    }
  }
  A_per_state ? body(ThreadTile<kState, AKind::kPerState, 2>{})
              : body(ThreadTile<kState, AKind::kPerChannel, 4>{});
}

template <DType kType, typename S>
void launch_thread_tile(SingleTokenArgs args, const ssm::state_update::Shape& s,
                        StreamHandle stream) {
  const int64_t lanes = ceil_div(s.states, S::kAccesses * S::kAccessSize);
  const int shift = lane_shift_for(std::max<int64_t>(lanes, S::kChannels), kWarpSize);
  args.lane_shift = shift;
  launch_dependent(single_token_kernel<kType, S>,
                   {ceil_div(s.head_dim, (S::kThreads >> shift) * S::kChannels), S::kThreads},
                   stream, args,
                   {static_cast<unsigned>(S::kMamba1 ? s.batch : s.heads),
                    static_cast<unsigned>(S::kMamba1 ? 1 : s.batch)});
}

}  // namespace

bool fits_single_token(const Params& p) {
  const auto& s = p.shape;
  const auto& in = p.in;
  const auto like_x = [&](const TensorView& view) {
    return !view.present() || view.dtype == in.x.dtype;
  };
  bool fits = s.tokens == 1 && s.states <= kStateTileSize &&
              std::max(s.batch, s.heads) <= kMaxOuterBlocks && fits_view32(in.state, 1, 2);
  for (const TensorView* view : {&in.x, &in.z, &in.dt})
    fits &= like_x(*view) && fits_view32(*view, 0, 2, 3);
  for (const TensorView* view : {&in.B, &in.C})
    fits &=
        like_x(*view) && is_aligned(*view, RowLength::kWholeAccesses) && fits_view32(*view, 0, 2);
  for (const TensorView* view : {&in.A, &in.dt_bias, &in.D}) fits &= fits_view32(*view, 0, 1);
  fits &= p.has_one_A_per_channel() || is_aligned(in.A, RowLength::kWholeAccesses);
  return fits && fits_view32(p.y, 0, 2, 3);
}

void run_single_token(const Params& p, StreamHandle stream) {
  const auto& s = p.shape;
  const auto& in = p.in;
  SingleTokenArgs args{};
  args.last_channel = static_cast<unsigned>(s.head_dim - 1);
  args.states = static_cast<unsigned>(s.states);
  args.has_indices = p.mapping.has_sources() || p.mapping.has_targets();
  args.is_A_log = in.is_A_log;
  args.slot_bytes = in.state.stride[0] * element_bytes(in.state.dtype);
  args.state = view32(in.state, 1, 2);
  args.group_heads = Divisor(s.heads / s.groups);
  args.dt_transform = in.dt_transform;
  args.A = view32(in.A, 0, 1);
  args.B = view32(in.B, 0, 2);
  args.C = view32(in.C, 0, 2);
  args.x = view32(in.x, 0, 2, 3);
  args.z = view32(in.z, 0, 2, 3);
  args.dt = view32(in.dt, 0, 2, 3);
  args.y = view32(p.y, 0, 2, 3);
  args.dt_bias = view32(in.dt_bias, 0, 1);
  args.D = view32(in.D, 0, 1);
  args.mapping = p.mapping;
  with_float_type(in.x.dtype, [&](auto type) {
    with_float_type(in.state.dtype, [&](auto state) {
      with_thread_tile<decltype(state)::value>(p, [&](auto tile) {
        launch_thread_tile<decltype(type)::value, decltype(tile)>(args, s, stream);
      });
    });
  });
}

}  // namespace ssm::cuda::state_update

// One token of a Mamba-2 layer's convolution, step, gate and norm, for the small batches whose time
// is that of the launches. It needs Hopper's clusters.
//
// The heads of a group share two things: the convolution of B and C, and the norm's sum of squares.
// So a cluster has one group of one row, and each of its blocks has some of the group's channels.
//
//   all              ask L2 for the states and the parameters, and wait for the previous kernel
//   last threads     each convolves one channel of x, stores its window, and prepares its dt
//   first threads    each convolves one channel of B or C. Every block does this for itself.
//   barrier          B, C and the channels' inputs are staged
//   lane groups      advance the states of a channel each, and reduce h . C
//   cluster barrier  all blocks have read the windows of B and C, so the first one stores them
//   barrier          the sums are complete
//   last threads     gate y, and send the block's sum of squares to all blocks
//   cluster barrier  those sums have arrived
//   last threads     scale y and store it
#include <cooperative_groups.h>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/dt.cuh"
#include "cuda/common/slot_mapping.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/mamba2_step/launch.h"

namespace ssm::cuda::mamba2_step {
namespace {

constexpr int kThreads = 512;  // A block has at most so many channels of x, and of B and C.
constexpr int kMaxCluster = 16;
// With more channels for each block, three kernels that use the whole GPU are faster.
constexpr int kMaxPayingChannels = 128;
constexpr int kTaps = 4;  // The filter and the window have at most so many values.
constexpr int kMaxStates = kThreads / 2;

struct FusedArgs {
  int states, group_channels, block_channels, dim, groups, width, kept;
  int lane_shift;  // It is the log2 of the lanes that share a channel's states.
  Divisor head_dim;
  bool has_indices, is_A_log, norm_before_gate;
  float eps;
  DtTransform dt_transform;
  DeviceView<4, Strides::kBytes> state;
  DeviceView<3> conv_state;
  DeviceView<2> xBC, dt, z, y, conv_weight, D;
  DeviceView<1> conv_bias, A, dt_bias, norm_weight;
  SlotMapping mapping;
};

#if __CUDA_ARCH__ >= 900

struct Shared {
  alignas(16) float BC[2][kMaxStates];
  float2 channel[kThreads];  // It holds dt * x and the decay.
  float sum[kThreads], Dx[kThreads], gate[kThreads], norm_weight[kThreads];
  float warp_squares[kThreads / kWarpSize];
  float block_squares[kMaxCluster];
};

// The operators pass their results on in the type of the activations, and so does this kernel.
__device__ __forceinline__ float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kFloat16 ? __half2float(__float2half_rn(value))
                                  : __bfloat162float(__float2bfloat16_rn(value));
}

template <int kRank, typename... Index>
__device__ __forceinline__ void prefetch(const DeviceView<kRank>& view, Index... index) {
  const int bytes = view.dtype == DType::kFloat32 ? 4 : 2;
  if (view.data) ptx::prefetch_l2(view.bytes() + view.offset(index...) * bytes);
}

// One channel of the convolution. The newest input comes first.
struct Window {
  float inputs[kTaps];

  static __device__ __forceinline__ void prefetch_channel(const FusedArgs& args, int channel) {
    prefetch(args.conv_weight, channel, 0);
    prefetch(args.conv_bias, channel);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (!args.has_indices && i < args.kept) prefetch(args.conv_state, blockIdx.z, channel, i);
    }
  }

  __device__ __forceinline__ float convolve(const FusedArgs& args, int64_t slot, int channel) {
    Fetched given[kTaps], weights[kTaps];
    given[0] = args.xBC.fetch(true, blockIdx.z, channel);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (i > 0) given[i] = args.conv_state.fetch(i <= args.kept, slot, channel, args.kept - i);
      weights[i] = args.conv_weight.fetch(i < args.width, channel, args.width - 1 - i);
    }
    float sum = args.conv_bias.widen(args.conv_bias.fetch(true, channel));
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      inputs[i] = i == 0 ? args.xBC.widen(given[i]) : args.conv_state.widen(given[i]);
      if (i < args.width) sum = fmaf(args.conv_weight.widen(weights[i]), inputs[i], sum);
    }
    return rounded_to(args.xBC.dtype, silu(sum));
  }

  __device__ __forceinline__ void store(const FusedArgs& args, int64_t slot, int channel) const {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (slot != SlotMapping::kNone && i < args.kept) {
        args.conv_state.store(inputs[i], slot, channel, args.kept - 1 - i);
      }
    }
  }
};

template <DType kState>
class FusedStep {
 public:
  __device__ __forceinline__ FusedStep(const FusedArgs& args, Shared& shared)
      : args_(args), shared_(shared) {
    const int first_in_group = blockIdx.x * args.block_channels;
    first_channel_ = blockIdx.y * args.group_channels + first_in_group;
    channels_ = min(args.block_channels, args.group_channels - first_in_group);
  }

  __device__ __forceinline__ void run() {
    const bool has_x = own() < channels_, has_BC = threadIdx.x < 2 * args_.states;
    if (has_x) prefetch_parameters();
    if (has_x && !args_.has_indices) prefetch_states(blockIdx.z);
    if (has_BC) Window::prefetch_channel(args_, BC_channel());
    join_previous_kernel();

    int64_t source = blockIdx.z, target = source;
    if (args_.has_indices) {
      source = unique_source(args_.mapping, blockIdx.z);
      if (source < 0) return store_y(SlotMapping::filler(source));
      target = args_.mapping.target(blockIdx.z, source);
      if (has_x) prefetch_states(source);
    }
    if (has_x) prepare_channel(source, target);
    Window window;
    if (has_BC) {
      const bool is_C = threadIdx.x >= args_.states;
      shared_.BC[is_C][threadIdx.x - is_C * args_.states] =
          window.convolve(args_, source, BC_channel());
    }
    __syncthreads();
    __cluster_barrier_arrive_relaxed();
    advance_states(source, target);
    __cluster_barrier_wait();
    if (has_BC && blockIdx.x == 0) window.store(args_, target, BC_channel());
    __syncthreads();
    finish();
  }

 private:
  static constexpr int kAccessSize = kState == DType::kFloat32 ? 4 : 8;
  static constexpr int kAccesses = kVectorSize / kAccessSize;
  static constexpr int kChannelsInFlight = kState == DType::kFloat32 ? 3 : 4;
  using States = Vector<kState, kAccessSize>;

  // The thread's channel of x within the block.
  static __device__ __forceinline__ int own() { return kThreads - 1 - threadIdx.x; }

  __device__ __forceinline__ int BC_channel() const {
    const bool is_C = threadIdx.x >= args_.states;
    return args_.dim + (is_C * (args_.groups - 1) + blockIdx.y) * args_.states + threadIdx.x;
  }

  __device__ __forceinline__ char* states_of(int64_t slot, int block_channel) const {
    unsigned head = first_channel_ + block_channel;
    const unsigned in_head = args_.head_dim.take(head);
    return args_.state.address(slot, head, in_head, 0);
  }

  __device__ __forceinline__ void prefetch_states(int64_t slot) const {
    ptx::prefetch_l2(states_of(slot, own()), args_.states * States::kElementBytes);
  }

  __device__ __forceinline__ void prefetch_parameters() const {
    const int channel = first_channel_ + own();
    unsigned head = channel;
    const unsigned in_head = args_.head_dim.take(head);
    Window::prefetch_channel(args_, channel);
    prefetch(args_.norm_weight, channel);
    prefetch(args_.A, head);
    prefetch(args_.dt_bias, head);
    prefetch(args_.D, head, in_head);
  }

  __device__ __forceinline__ void prepare_channel(int64_t source, int64_t target) const {
    const int channel = first_channel_ + own();
    unsigned head = channel;
    const unsigned in_head = args_.head_dim.take(head);
    const Fetched raw_dt = args_.dt.fetch(true, blockIdx.z, head);
    const Fetched z = args_.z.fetch(true, blockIdx.z, channel);
    const Fetched dt_bias = args_.dt_bias.fetch(true, head), given_A = args_.A.fetch(true, head);
    const Fetched D = args_.D.fetch(true, head, in_head);
    const Fetched norm_weight = args_.norm_weight.fetch(true, channel);
    Window window;
    const float x = window.convolve(args_, source, channel);
    window.store(args_, target, channel);

    float dt[] = {args_.dt.widen(raw_dt) + args_.dt_bias.widen(dt_bias)}, slope[1];
    transform_dt(args_.dt_transform, dt, slope);
    const float A = args_.is_A_log ? -expf(args_.A.widen(given_A)) : args_.A.widen(given_A);
    shared_.channel[own()] = {dt[0] * x, ptx::exp2(dt[0] * scale_for_exp2(A))};
    shared_.Dx[own()] = args_.D.data ? args_.D.widen(D) * x : 0.0f;
    shared_.gate[own()] = args_.z.data ? silu(args_.z.widen(z)) : 1.0f;
    shared_.norm_weight[own()] = args_.norm_weight.widen(norm_weight);
  }

  __device__ __forceinline__ void advance_states(int64_t source, int64_t target) const {
    const int lanes = 1 << args_.lane_shift, lane = threadIdx.x & (lanes - 1);
    const int lane_groups = kThreads >> args_.lane_shift;
    const auto column = [&](int k) { return (lane + k * lanes) * kAccessSize; };
    const int64_t to_target = (target - source) * args_.state.stride[0];
    const int warp_first = threadIdx.x / kWarpSize * kWarpSize >> args_.lane_shift;
    const int in_warp = (threadIdx.x >> args_.lane_shift) - warp_first;
#pragma unroll 1
    for (int first = warp_first; first < channels_; first += kChannelsInFlight * lane_groups) {
      const auto channel = [&](int i) { return first + in_warp + i * lane_groups; };
      const auto exists = [&](int i, int k) {
        return channel(i) < channels_ && column(k) < args_.states;
      };
      const auto address = [&](int i, int k) {
        return states_of(source, channel(i)) + column(k) * States::kElementBytes;
      };
      States before[kChannelsInFlight][kAccesses];
#pragma unroll
      for (int n = 0; n < kChannelsInFlight * kAccesses; ++n) {
        const int i = n / kAccesses, k = n % kAccesses;
        before[i][k].load_ahead(address(i, k), exists(i, k));
      }
#pragma unroll
      for (int i = 0; i < kChannelsInFlight; ++i) {
        if (first + i * lane_groups >= channels_) break;
        const float2 inputs = shared_.channel[min(channel(i), channels_ - 1)];
        float sum = 0.0f;
#pragma unroll
        for (int k = 0; k < kAccesses; ++k) {
          if (!exists(i, k)) continue;
          const auto* B =
              static_cast<const float*>(__builtin_assume_aligned(shared_.BC[0] + column(k), 16));
          float h[kAccessSize];
#pragma unroll
          for (int n = 0; n < kAccessSize; ++n) {
            h[n] = fmaf(inputs.y, before[i][k][n], inputs.x * B[n]);
            sum = fmaf(h[n], B[kMaxStates + n], sum);
          }
          States::store(address(i, k) + to_target, h, target != SlotMapping::kNone);
        }
#pragma unroll 1
        for (int lane_bit = 1; lane_bit < lanes; lane_bit *= 2) sum = sum_pair(sum, lane_bit);
        if (lane == 0 && channel(i) < channels_) shared_.sum[channel(i)] = sum;
      }
    }
  }

  // Returns the sum of all the cluster's threads' values. They all call this together.
  __device__ __forceinline__ float sum_over_cluster(float value) const {
    const auto cluster = cooperative_groups::this_cluster();
    const int lane = threadIdx.x % kWarpSize;
    const float of_warp = sum_warp(value);
    if (lane == 0) shared_.warp_squares[threadIdx.x / kWarpSize] = of_warp;
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      const float of_block =
          sum_warp(lane < kThreads / kWarpSize ? shared_.warp_squares[lane] : 0.0f);
      if (lane < gridDim.x)
        *cluster.map_shared_rank(shared_.block_squares + blockIdx.x, lane) = of_block;
    }
    cluster.sync();
    return sum_warp(lane < gridDim.x ? shared_.block_squares[lane] : 0.0f);
  }

  __device__ __forceinline__ void finish() const {
    const auto of_channel = [&](const float* values) {
      return own() < channels_ ? values[own()] : 0.0f;
    };
    const float gate = of_channel(shared_.gate);
    float y = of_channel(shared_.sum) + of_channel(shared_.Dx);
    if (!args_.norm_weight.data) return store_y(y * gate);
    y = rounded_to(args_.y.dtype, y) * (args_.norm_before_gate ? 1.0f : gate);
    const float mean_square = sum_over_cluster(y * y) / args_.group_channels;
    y *= rsqrtf(mean_square + args_.eps) * of_channel(shared_.norm_weight);
    store_y(args_.norm_before_gate ? y * gate : y);
  }

  __device__ __forceinline__ void store_y(float y) const {
    if (own() < channels_) args_.y.store(y, blockIdx.z, first_channel_ + own());
  }

  const FusedArgs& args_;
  Shared& shared_;
  int first_channel_, channels_;  // The last blocks of a cluster may have no channels.
};

#endif

template <DType kState>
__global__ void __launch_bounds__(kThreads, 2)
    fused_step_kernel(const __grid_constant__ FusedArgs args) {
#if __CUDA_ARCH__ >= 900
  __shared__ Shared shared;
  FusedStep<kState>(args, shared).run();
#endif
}

using Kernel = void (*)(FusedArgs);

Kernel kernel_for(const Params& p) {
  Kernel kernel = nullptr;
  with_float_type(p.in.state.dtype,
                  [&](auto type) { kernel = fused_step_kernel<decltype(type)::value>; });
  return kernel;
}

int64_t group_channels(const Params& p) { return p.dim() / p.shape.groups; }

Plan if_channels_fit(const Params& p, int cluster_blocks) {
  return {group_channels(p) <= int64_t{kThreads} * cluster_blocks ? cluster_blocks : 0};
}

bool fits_kernel(const Params& p) {
  const auto& s = p.shape;
  return s.tokens == 1 && !p.deferred && s.states >= 1 && s.states <= kMaxStates &&
         p.in.conv_weight.size[1] <= kTaps && p.in.conv_state.size[2] <= kTaps &&
         is_aligned(p.in.state, RowLength::kWholeAccesses) &&
         std::max(s.batch, s.groups) <= kMaxOuterBlocks && p.in.xBC.size[2] <= INT32_MAX / 2;
}

}  // namespace

Plan plan(const Params& p, const Device& device, const NoOverrides& overrides) {
  if (!device.hopper || overrides.batch_invariant || !fits_kernel(p)) return {0};
  const int64_t clusters = p.shape.batch * p.shape.groups;
  int blocks = kMaxCluster;
  while (blocks > 0 && clusters * blocks > device.multiprocessors) blocks /= 2;
  return group_channels(p) <= kMaxPayingChannels * blocks ? Plan{blocks} : Plan{0};
}

Plan fitted_to_stream(const Params& p, Plan plan, StreamHandle stream) {
  if (plan.cluster_blocks == 0) return plan;
  const auto* kernel = reinterpret_cast<const void*>(kernel_for(p));
  return if_channels_fit(p, largest_cluster(kernel, kThreads, plan.cluster_blocks, stream));
}

void run(const Params& p, const Plan& plan, void*, StreamHandle stream) {
  const auto& s = p.shape;
  const auto& in = p.in;
  FusedArgs args{};
  args.states = static_cast<int>(s.states);
  args.group_channels = static_cast<int>(group_channels(p));
  args.block_channels = static_cast<int>(ceil_div(group_channels(p), plan.cluster_blocks));
  args.dim = static_cast<int>(p.dim());
  args.groups = static_cast<int>(s.groups);
  args.width = static_cast<int>(in.conv_weight.size[1]);
  args.kept = static_cast<int>(in.conv_state.size[2]);
  args.lane_shift = lane_shift_for(ceil_div(s.states, kVectorSize), kWarpSize);
  args.head_dim = Divisor(s.head_dim);
  args.has_indices = p.mapping.has_sources() || p.mapping.has_targets();
  args.is_A_log = in.is_A_log;
  args.norm_before_gate = in.norm.norm_before_gate;
  args.eps = in.norm.eps;
  args.dt_transform = in.dt_transform;
  args.state = DeviceView<4, Strides::kBytes>(in.state);
  args.conv_state = DeviceView<3>(in.conv_state);
  args.xBC = DeviceView<2>(squeeze(in.xBC, 1));
  args.dt = DeviceView<2>(squeeze(in.dt, 1));
  args.z = DeviceView<2>(squeeze(in.z, 1));
  args.y = DeviceView<2>(squeeze(p.y, 1));
  args.conv_weight = DeviceView<2>(in.conv_weight);
  args.D = DeviceView<2>(in.D.rank == 1 ? unsqueeze(in.D, 1) : in.D);
  args.conv_bias = DeviceView<1>(in.conv_bias);
  args.A = DeviceView<1>(in.A);
  args.dt_bias = DeviceView<1>(in.dt_bias);
  args.norm_weight = DeviceView<1>(in.norm.weight);
  args.mapping = p.mapping;
  DependentGrid grid;
  grid.y_blocks = static_cast<unsigned>(s.groups);
  grid.z_blocks = static_cast<unsigned>(s.batch);
  grid.cluster_blocks = plan.cluster_blocks;
  launch_dependent(kernel_for(p), {plan.cluster_blocks, kThreads}, stream, args, grid);
}

}  // namespace ssm::cuda::mamba2_step

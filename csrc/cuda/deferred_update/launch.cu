#include "cuda/deferred_update/kernel.cuh"

namespace ssm::cuda::deferred_update {
namespace {

// A warp's work on the entries does not shrink with its channels. So it gets fewer only if a
// multiprocessor would not have this many blocks.
constexpr int kWantedBlocks = 2;
constexpr int kPrefetchBytes = 4 * 1024;  // A warp keeps about so many on their way to L2.

// A head without channels still has a warp, which appends its dt.
int64_t head_warps(const Params& p, int warp_channels) {
  return std::max<int64_t>(ceil_div(p.shape.head_dim, warp_channels), 1);
}

int64_t group_blocks(const Params& p, int warp_channels) {
  return ceil_div(p.shape.heads / p.shape.groups * head_warps(p, warp_channels), kWarps);
}

int64_t blocks(const Params& p, int warp_channels) {
  const int64_t rows = p.rows.count + p.rows.cu_seqlens.present();
  return rows * p.shape.groups * group_blocks(p, warp_channels);
}

int prefetch_ahead(const TensorView& state) {
  const int64_t row_bytes = state.size[3] * element_bytes(state.dtype);
  const bool is_contiguous = is_aligned(state, RowLength::kWholeAccesses) && row_bytes > 0 &&
                             state.stride[2] == state.size[3];
  if (!is_contiguous) return 0;
  return ceil_div(kPrefetchBytes, row_bytes * kBlockChannels) * kBlockChannels;
}

StepArgs step_args(const Params& p, const Plan& plan) {
  const auto& s = p.shape;
  const auto& in = p.in;
  StepArgs args{};
  args.head_dim = static_cast<int>(s.head_dim);
  args.states = static_cast<int>(s.states);
  args.group_heads = static_cast<int>(s.heads / s.groups);
  args.entries = static_cast<int>(s.entries);
  args.max_tokens = static_cast<int>(s.max_tokens);
  args.warp_channels = plan.warp_channels;
  args.quad_shift = lane_shift_for(plan.warp_channels / kQuad, kWarpSize);
  args.prefetch_ahead = prefetch_ahead(in.state);
  args.head_warps = Divisor(head_warps(p, plan.warp_channels));
  args.group_blocks = Divisor(group_blocks(p, plan.warp_channels));
  args.groups = Divisor(s.groups);
  args.is_A_log = in.is_A_log;
  args.has_indices = p.mapping.has_sources() || p.mapping.has_targets();
  args.dt_transform = in.dt_transform;
  args.layout = SharedLayout(p, plan.warp_channels);
  args.state = Rows(in.state);
  args.ring_x = Rows(in.ring.x);
  args.ring_B = Rows(in.ring.B);
  args.x = Rows(in.x);
  args.B = Rows(in.B);
  args.C = Rows(in.C);
  args.z = Rows(in.z);
  if (in.D.stride[1] == 0) {
    args.head_D = DeviceView<1>(in.D);
  } else {
    args.D = Rows(with_leading_axes(in.D, 4));
  }
  args.y = Rows(p.y);
  args.ring_dt = DeviceView<3>(in.ring.dt);
  args.dt = DeviceView<3>(in.dt);
  args.A = DeviceView<1>(in.A);
  args.dt_bias = DeviceView<1>(in.dt_bias);
  args.counters = p.counters;
  args.mapping = p.mapping;
  args.rows = p.rows;
  return args;
}

}  // namespace

Plan plan(const Params& p, const Device& device, const NoOverrides&) {
  const auto is_too_coarse = [&](int channels) {
    return channels >= 2 * p.shape.head_dim ||
           SharedLayout(p, channels).bytes > kBlockSharedBytes ||
           blocks(p, channels) < int64_t{kWantedBlocks} * device.multiprocessors;
  };
  int channels = kMaxWarpChannels;
  while (channels > kBlockChannels && is_too_coarse(channels)) channels /= 2;
  return {channels, SharedLayout(p, channels).bytes};
}

void run(const Params& p, const Plan& plan, void*, StreamHandle stream) {
  if (std::max(p.shape.heads, p.shape.head_dim) > INT32_MAX / 2) {
    throw std::runtime_error("ssm_cuda: more than 2^30 heads, or channels of a head");
  }
  auto kernel = deferred_step_kernel<kAnyStates>;
  if (is_aligned(p.in.state, RowLength::kWholeAccesses)) {
    with_float_type(p.in.state.dtype,
                    [&](auto type) { kernel = deferred_step_kernel<decltype(type)::value>; });
  }
  launch_dependent(kernel, {blocks(p, plan.warp_channels), kThreads, plan.shared_bytes}, stream,
                   step_args(p, plan));
}

}  // namespace ssm::cuda::deferred_update

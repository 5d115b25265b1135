#include "cuda/deferred_update/kernel.cuh"

namespace ssm::cuda::deferred_update {
namespace {

constexpr int kTileBytes = 32 * 1024;
constexpr int kPassTokens = 4;  // Rows of several tokens take so many in one pass over the states.

Plan plan_for_rows(const Params& p, int64_t rows) {
  const auto& s = p.shape;
  const int64_t whole_head = std::max<int64_t>(ceil_div(s.head_dim, kVectorSize), 1) * kVectorSize;
  const int64_t most_heads = std::clamp<int64_t>(s.heads / s.groups, 1, kMaxTileHeads);
  Plan plan{};
  plan.tile_channels = static_cast<int>(std::min(whole_head, rows));
  plan.tile_heads = static_cast<int>(std::min(rows / plan.tile_channels, most_heads));
  plan.shared_bytes = SharedLayout(p, plan.tile_heads, plan.tile_channels).bytes;
  return plan;
}

StepArgs step_args(const Params& p, const Plan& plan) {
  const auto& s = p.shape;
  const auto& in = p.in;
  StepArgs args{};
  args.head_dim = static_cast<int>(s.head_dim);
  args.states = static_cast<int>(s.states);
  args.group_heads = static_cast<int>(s.heads / s.groups);
  args.max_tokens = static_cast<int>(s.max_tokens);
  args.tile_heads = plan.tile_heads;
  args.tile_channels = plan.tile_channels;
  args.groups = Divisor(s.groups);
  args.by_tile_channels = Divisor(plan.tile_channels);
  args.by_octets = Divisor(ceil_div(s.states, kVectorSize));
  args.layout = SharedLayout(p, plan.tile_heads, plan.tile_channels);
  args.rows = p.rows;
  args.mapping = p.mapping;
  args.counters = p.counters;
  args.state = Rows(in.state);
  args.ring_x = Rows(in.ring.x);
  args.ring_B = Rows(in.ring.B);
  args.x = Rows(in.x);
  args.B = Rows(in.B);
  args.z = Rows(in.z);
  args.C = DeviceView<4>(in.C);
  args.y = DeviceView<4>(p.y);
  args.ring_dt = DeviceView<3>(in.ring.dt);
  args.dt = DeviceView<3>(in.dt);
  args.D = DeviceView<2>(in.D);
  args.A = DeviceView<1>(in.A);
  args.dt_bias = DeviceView<1>(in.dt_bias);
  args.dt_transform = in.dt_transform;
  args.is_A_log = in.is_A_log;
  args.has_indices = p.mapping.has_sources() || p.mapping.has_targets();
  return args;
}

}  // namespace

Plan plan(const Params& p, const Device&, const NoOverrides&) {
  const int64_t row_bytes = p.shape.states * element_bytes(p.in.state.dtype);
  int64_t rows = kMaxTileRows;
  while (rows * row_bytes > kTileBytes || plan_for_rows(p, rows).shared_bytes > kBlockSharedBytes) {
    rows /= 2;
  }
  return plan_for_rows(p, rows);
}

void run(const Params& p, const Plan& plan, void*, StreamHandle stream) {
  const auto& s = p.shape;
  if (s.head_dim > INT32_MAX) throw std::runtime_error("ssm_cuda: a head of over 2^31 channels");
  // Without channels, a tile still appends dt and B.
  const int64_t channel_tiles = std::max<int64_t>(ceil_div(s.head_dim, plan.tile_channels), 1);
  const int64_t head_tiles = ceil_div(s.heads / s.groups, plan.tile_heads);
  const int64_t rows = p.rows.count + p.rows.cu_seqlens.present();
  StepArgs args = step_args(p, plan);
  args.channel_tiles = Divisor(channel_tiles);
  args.head_tiles = Divisor(head_tiles);
  with_float_type(p.in.state.dtype, [&](auto state) {
    constexpr DType kState = decltype(state)::value;
    launch_dependent(s.max_tokens > 1 ? deferred_step_kernel<kState, kPassTokens>
                                      : deferred_step_kernel<kState, 1>,
                     {rows * s.groups * head_tiles * channel_tiles, kThreads, plan.shared_bytes},
                     stream, args);
  });
}

}  // namespace ssm::cuda::deferred_update

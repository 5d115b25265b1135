#include "cuda/common/vector_io.cuh"
#include "cuda/state_update/general.cuh"
#include "cuda/state_update/launch.h"
#include "params/workspace.h"

namespace ssm::cuda::state_update {
namespace {

TensorView take_sums(const Params& p, Workspace& workspace) {
  if (p.shape.states <= kStateTileSize) return {};
  TensorView sums = p.y;
  sums.dtype = DType::kFloat32;
  return workspace.take_contiguous(sums);
}

template <typename Io, bool kAPerState>
void launch_step(const Params& p, const TensorView& sums, StreamHandle stream) {
  constexpr int kChannels = Step<Io, kAPerState>::kChannels;
  const auto& s = p.shape;
  const auto& in = p.in;
  // A block has no more channels than threads to lead them.
  const int lane_shift =
      lane_shift_for(std::max<int64_t>(ceil_div(s.states, kVectorSize), kChannels), kWarpSize);
  const int64_t head_blocks = ceil_div(s.head_dim, (kThreads >> lane_shift) * kChannels);
  StepArgs args;
  args.tokens = s.tokens;
  args.head_dim = s.head_dim;
  args.states = s.states;
  args.heads = Divisor(s.heads);
  args.group_heads = Divisor(s.heads / s.groups);
  args.head_blocks = Divisor(head_blocks);
  args.lane_shift = lane_shift;
  args.is_A_log = in.is_A_log;
  args.dt_transform = in.dt_transform;
  args.mapping = p.mapping;
  args.state = DeviceView<4>(in.state);
  args.x = DeviceView<4>(in.x);
  args.dt = DeviceView<4>(in.dt);
  args.z = DeviceView<4>(in.z);
  args.B = DeviceView<4>(in.B);
  args.C = DeviceView<4>(in.C);
  args.A = DeviceView<3>(in.A);
  args.D = DeviceView<2>(in.D);
  args.dt_bias = DeviceView<2>(in.dt_bias);
  args.y = DeviceView<4>(p.y);
  args.sums = DeviceView<4>(sums);
  launch_dependent(step_kernel<Io, kAPerState>, {s.batch * s.heads * head_blocks, kThreads}, stream,
                   args);
}

template <typename Io>
void launch_step(const Params& p, const TensorView& sums, StreamHandle stream) {
  (p.has_one_A_per_channel() ? launch_step<Io, false> : launch_step<Io, true>)(p, sums, stream);
}

}  // namespace

Plan plan(const Params& p, const Device&, const NoOverrides&) {
  Plan plan{};
  plan.aligned = is_aligned(p.in.state, RowLength::kWholeAccesses);
  plan.single_token = plan.aligned && fits_single_token(p);
  return plan;
}

int64_t workspace_bytes(const Params& params, const Plan&) {
  return Workspace::measure([&](Workspace& w) { take_sums(params, w); });
}

void run(const Params& p, const Plan& plan, void* memory, StreamHandle stream) {
  if (plan.single_token) return run_single_token(p, stream);
  Workspace workspace(memory);
  const TensorView sums = take_sums(p, workspace);
  const TensorView& state = p.in.state;
  if (!plan.aligned) return launch_step<AnyStates>(p, sums, stream);
  if (state.dtype == DType::kFloat32) return launch_step<FloatStates>(p, sums, stream);
  with_packed_io(state.dtype,
                 [&](auto io) { launch_step<NarrowStates<decltype(io)>>(p, sums, stream); });
}

}  // namespace ssm::cuda::state_update

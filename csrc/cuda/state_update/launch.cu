#include "cuda/common/vector_io.cuh"
#include "cuda/state_update/general.cuh"
#include "cuda/state_update/launch.h"
#include "cuda/state_update/thread_tile.cuh"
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
  args.rows = p.rows();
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
  launch_dependent(step_kernel<Io, kAPerState>,
                   {launched_rows(args.rows) * s.heads * head_blocks, kThreads}, stream, args);
}

template <typename Io>
void launch_step(const Params& p, const TensorView& sums, StreamHandle stream) {
  (p.has_one_A_per_channel() ? launch_step<Io, false> : launch_step<Io, true>)(p, sums, stream);
}

// Says whether thread tiles can serve a call whose state is aligned.
bool fits_thread_tiles(const Params& p) {
  const auto& s = p.shape;
  const auto& in = p.in;
  bool fits = s.states > 0 && s.states <= kStateTileSize && s.tokens <= INT32_MAX &&
              std::max(p.rows().count, s.heads) <= kMaxOuterBlocks && fits_view32(in.state, 1, 2) &&
              have_one_type({&in.x, &in.z, &in.dt, &in.B, &in.C});
  for (const TensorView* view : {&in.x, &in.z, &in.dt, &p.y})
    fits &= fits_view32(*view, 0, 1, 2, 3);
  for (const TensorView* view : {&in.B, &in.C})
    fits &= is_aligned(*view, RowLength::kWholeAccesses) && fits_view32(*view, 0, 1, 2);
  for (const TensorView* view : {&in.A, &in.dt_bias, &in.D}) fits &= fits_view32(*view, 0, 1);
  fits &= p.rows().count > 0 && p.mapping.targets() <= StepIndices::kMaxColumns;
  return fits && (p.has_one_A_per_channel() || is_aligned(in.A, RowLength::kWholeAccesses));
}

int most_checked_rows(const Params& p, const Plan& plan) {
  using Row = CheckingRow<RowKind::kTargets>;
  if (plan.thread_tiles && !plan.single_token) {
    return p.mapping.targets() <= Row::kMaxColumns ? Row::kMaxRows : 0;
  }
  // Every warp of a single token searches the rows. In a long step that costs more than a launch.
  constexpr double kFewStates = 1 << 23;
  constexpr int kMaxRowsOfFewStates = 256;
  const auto& s = p.shape;
  const bool is_short =
      plan.single_token && 1.0 * s.batch * s.heads * s.head_dim * s.states <= kFewStates;
  const int usual = max_compared_rows(p.mapping, p.rows());
  return usual > 0 && is_short ? kMaxRowsOfFewStates : usual;
}

}  // namespace

Plan plan(const Params& p, const Device&, const NoOverrides&) {
  Plan plan{};
  plan.aligned = is_aligned(p.in.state, RowLength::kWholeAccesses);
  plan.thread_tiles = plan.aligned && fits_thread_tiles(p);
  plan.single_token = plan.thread_tiles && p.shape.tokens == 1 && !p.in.cu_seqlens.present() &&
                      !p.mapping.has_counts();
  plan.most_checked_rows = most_checked_rows(p, plan);
  return plan;
}

int64_t workspace_bytes(const Params& params, const Plan&) {
  return Workspace::measure([&](Workspace& w) { take_sums(params, w); });
}

void run(const Params& p, const Plan& plan, void* memory, StreamHandle stream) {
  if (plan.single_token) return run_single_token(p, stream);
  if (plan.thread_tiles) return run_few_tokens(p, stream);
  Workspace workspace(memory);
  const TensorView sums = take_sums(p, workspace);
  const TensorView& state = p.in.state;
  if (!plan.aligned) return launch_step<AnyStates>(p, sums, stream);
  if (state.dtype == DType::kFloat32) return launch_step<FloatStates>(p, sums, stream);
  with_packed_io(state.dtype,
                 [&](auto io) { launch_step<NarrowStates<decltype(io)>>(p, sums, stream); });
}

}  // namespace ssm::cuda::state_update

// Chooses the form of the step's kernel, and launches it.
#include "cuda/mamba3_update/step.cuh"

namespace ssm::cuda::mamba3_update {
namespace {

using ssm::mamba3::kMaxRanks;

constexpr int kUsualRanks = 4;

// With pairing by halves, a tile's vectors also start from the middle of the states.
bool have_aligned_halves(const ssm::mamba3::ForwardParams& scan, const TensorView& view) {
  return scan.in.pairing != ssm::mamba3::Pairing::kHalves ||
         scan.shape.states / 2 * element_bytes(view.dtype) % kAccessBytes == 0;
}

template <typename Io, int kRanks>
void launch_step(const UpdateParams& p, StreamHandle stream) {
  const auto& s = p.scan.shape;
  launch_dependent(step_kernel<Io, kRanks>, {s.batch * s.heads, Io::kThreads}, stream, StepArgs(p));
}

}  // namespace

StepArgs::StepArgs(const UpdateParams& p) : indices(p.slots, p.mapping, p.pools.S, p.rows()) {
  const auto& s = p.scan.shape;
  const auto& in = p.scan.in;
  heads = Divisor(s.heads);
  group_heads = Divisor(s.group_heads());
  channels = s.head_dim;
  states = s.states;
  pairs = s.pairs;
  ranks = static_cast<unsigned>(s.ranks);
  has_indices =
      p.mapping.has_sources() || p.mapping.has_targets() || p.slots.has_initial_state.present();
  has_halves = in.pairing == ssm::mamba3::Pairing::kHalves;
  returns_each_rank = in.returns_each_rank();
  has_D = in.D.present();
  has_z = in.z.present();
  has_x_weight = in.x_weight.present();
  has_y_weight = in.y_weight.present();
  A_form = in.A_form;
  A_floor = in.A_floor;
  dt_transform = in.dt_transform;
  state = VectorView<4>(p.pools.S);
  // A copy that only writes zeros still gets an aligned address.
  for (int axis = 0; axis < 3; ++axis) state.stride[axis] *= p.pools.S.size[axis] > 1;
  state.aligned &= have_aligned_halves(p.scan, p.pools.S);
  y = DeviceView<4>(squeeze(p.scan.y, 1));

  const auto set = [&](Input input, TensorView view) {
    while (view.present() && view.rank < 4) view = unsqueeze(view, 2);
    inputs[input] = InputView(view);
    if (input < kXWeight) inputs[input].aligned &= have_aligned_halves(p.scan, view);
  };
  const auto of_token = [](const TensorView& view) { return squeeze(view, 1); };
  const auto of_parameter = [](const TensorView& view) { return unsqueeze(view, 0); };
  set(kB, transpose(of_token(in.B), 1, 2));
  set(kC, transpose(of_token(in.C), 1, 2));
  set(kBBias, of_parameter(in.B_bias));
  set(kCBias, of_parameter(in.C_bias));
  set(kLastK, transpose(p.pools.B, 1, 2));
  set(kXWeight, of_parameter(in.x_weight));
  set(kZWeight, of_parameter(in.z_weight));
  set(kYWeight, of_parameter(in.y_weight));
  set(kX, of_token(in.x));
  set(kZ, of_token(in.z));
  set(kLastX, p.pools.x);
  set(kRate, of_token(in.rate));
  set(kPhase, p.pools.phase);
  set(kDt, of_token(in.dt));
  set(kDtBias, of_parameter(in.dt_bias));
  set(kA, of_token(in.A));
  set(kTrap, of_token(in.trap));
  set(kD, of_parameter(in.D));
}

Plan plan(const UpdateParams& p, const Device&, const NoOverrides&) {
  Plan plan{};
  const auto& s = p.scan.shape;
  plan.one_tile = s.head_dim <= kRunSize && s.states <= kTileColumns && s.ranks <= kUsualRanks &&
                  is_aligned(p.pools.S, RowLength::kWholeAccesses) &&
                  have_aligned_halves(p.scan, p.pools.S);
  plan.ranks = !plan.one_tile ? kMaxRanks : p.scan.in.is_mimo() ? kUsualRanks : 1;
  plan.most_checked_rows = p.mapping.has_targets() ? 0 : kMaxComparedRows;
  return plan;
}

void run(const UpdateParams& p, const Plan& plan, void*, StreamHandle stream) {
  if (p.scan.shape.batch == 0) return;
  if (!plan.one_tile) return launch_step<AnyStates, kMaxRanks>(p, stream);
  with_float_type(p.pools.S.dtype, [&](auto type) {
    using Io = AlignedStates<decltype(type)::value>;
    plan.ranks == 1 ? launch_step<Io, 1>(p, stream) : launch_step<Io, kUsualRanks>(p, stream);
  });
}

}  // namespace ssm::cuda::mamba3_update

#include "params/mamba2_step.h"

#include <algorithm>

#include "params/arguments.h"

namespace ssm::mamba2_step {
namespace {

// Sets what both forms of the scan's step take, and returns its y.
template <typename StepInputs>
TensorView set_inputs(const Params& p, const TensorView& convolved, const TensorView& scanned,
                      StepInputs& in) {
  const auto& s = p.shape;
  const int64_t width = s.groups * s.states;
  in.state = p.in.state;
  in.x = unflatten(narrow(convolved, 2, 0, p.dim()), 2, s.heads);
  in.B = unflatten(narrow(convolved, 2, p.dim(), width), 2, s.groups);
  in.C = unflatten(narrow(convolved, 2, p.dim() + width, width), 2, s.groups);
  in.dt = p.in.dt;
  in.A = p.in.A;
  in.D = p.in.D.rank == 1 ? unsqueeze(p.in.D, 1) : p.in.D;
  in.dt_bias = p.in.dt_bias;
  in.dt_transform = p.in.dt_transform;
  in.is_A_log = p.in.is_A_log;
  if (!p.has_norm()) in.z = unflatten(p.in.z, 2, s.heads);
  return unflatten(scanned, 2, s.heads);
}

void read_sizes(const Operand& state, const Operand& xBC, state_update::Shape& s) {
  s.heads = state.size(1);
  s.head_dim = state.size(2);
  s.states = state.size(3);
  if (s.heads < 1 || s.head_dim < 1 || s.states < 1) {
    state.fail_shape("have an H, a P and an N of at least 1");
  }
  s.batch = xBC.size(0);
  s.tokens = xBC.rank() == 3 ? xBC.size(1) : 1;
  const int64_t B_and_C = xBC.width() - s.heads * s.head_dim;
  s.groups = B_and_C / (2 * s.states);
  if (s.groups < 1 || B_and_C % (2 * s.states) != 0 || s.heads % s.groups != 0) {
    xBC.fail_shape("have H * P + 2 * G * N channels, with H = " + std::to_string(s.heads) +
                   ", P = " + std::to_string(s.head_dim) + ", N = " + std::to_string(s.states) +
                   " and a G that divides H");
  }
}

}  // namespace

causal_conv1d::UpdateParams Params::convolution(const TensorView& convolved) const {
  causal_conv1d::UpdateParams params{};
  params.shape.batch = shape.batch;
  params.shape.dim = in.xBC.size[2];
  params.shape.length = shape.tokens;
  params.shape.width = in.conv_weight.size[1];
  params.shape.state_rows = shape.batch;
  params.shape.kept = in.conv_state.size[2];
  params.in.x = transpose(in.xBC, 1, 2);
  params.in.weight = in.conv_weight;
  params.in.bias = in.conv_bias;
  params.in.state = in.conv_state;
  params.in.silu = true;
  params.y = transpose(convolved, 1, 2);
  params.set_slots(in.slots);
  return params;
}

state_update::Params Params::plain_step(const TensorView& convolved,
                                        const TensorView& scanned) const {
  state_update::Params params{};
  params.shape = shape;
  params.y = set_inputs(*this, convolved, scanned, params.in);
  params.in.slots = in.slots;
  return in_widest_form(params);
}

deferred_update::Params Params::deferred_step(const TensorView& convolved,
                                              const TensorView& scanned) const {
  deferred_update::Params params = *deferred;
  params.y = set_inputs(*this, convolved, scanned, params.in);
  return params;
}

rms_norm::ForwardParams Params::norm(const TensorView& scanned) const {
  rms_norm::ForwardParams params{};
  params.shape.groups = shape.groups;
  params.shape.size = dim() / shape.groups;
  params.in = in.norm;
  params.in.x = scanned;
  params.in.z = in.z;
  params.y = y;
  return in_groups(params);
}

void read_common_slots(const Arguments& args, TensorView& conv_state, TensorView& state,
                       const PoolRows& rows, Targets targets, Slots& slots) {
  const int64_t count = std::min(conv_state.size[0], state.size[0]);
  conv_state = narrow(conv_state, 0, 0, count);
  state = narrow(state, 0, 0, count);
  slots = read_slots(args, state, rows, targets);
}

Params read(const Arguments& args) {
  const Operand state = args.floating("state").has_rank("(slots, H, P, N)", 4);
  const Operand xBC = args.floating("x");
  const bool has_tokens = xBC.rank() == 3;
  if (!has_tokens) xBC.has_rank("(batch, [tokens,] channels)", 2);
  Params p{};
  read_sizes(state, xBC, p.shape);
  const auto& s = p.shape;
  const int64_t channels = xBC.width();
  const auto activation = [&](const char* name, const std::string& axis, int64_t size) {
    const Operand tensor = args.floating(name);
    if (has_tokens) {
      return TensorView(
          tensor.has_shape("(batch, tokens, " + axis + ")", {s.batch, s.tokens, size}));
    }
    return unsqueeze(tensor.has_shape("(batch, " + axis + ")", {s.batch, size}), 1);
  };
  Inputs& in = p.in;
  in.xBC = activation("x", "channels", channels);
  in.dt = activation("dt", "H", s.heads);
  in.z = activation("z", "H * P", p.dim());
  in.A = args.floating("A").has_shape("(H,)", {s.heads});
  in.dt_bias = args.floating("dt_bias").has_shape("(H,)", {s.heads});
  in.D = args.per_head_or_channel("D", s.heads, s.head_dim);
  in.dt_transform = args.dt_transform();

  const Operand weight = args.floating("conv_weight").has_rank("(channels, width)", 2);
  if (weight.width() < 1) weight.fail_shape("have a width of at least 1");
  in.conv_weight = weight.has_shape("(channels, width)", {channels, weight.width()});
  in.conv_bias = args.floating("conv_bias").has_shape("(channels,)", {channels});
  in.norm.weight = args.floating("norm_weight").has_shape("(H * P,)", {p.dim()});
  in.norm.eps = rms_norm::read_eps(args);
  in.norm.norm_before_gate = args.flag("norm_before_gate");

  const char* axes = "(slots, channels, width - 1 or more)";
  const Operand conv_state = args.floating("conv_state").has_rank(axes, 3);
  const int64_t kept = std::max(conv_state.size(2), weight.width() - 1);
  in.conv_state = conv_state.has_shape(axes, {conv_state.size(0), channels, kept}).is_exclusive();
  in.state = state.is_exclusive();
  read_common_slots(args, in.conv_state, in.state, p.rows(),
                    has_tokens ? Targets::kEachToken : Targets::kLast, in.slots);
  p.mapping = SlotMapping(in.slots, in.state);
  return p;
}

}  // namespace ssm::mamba2_step

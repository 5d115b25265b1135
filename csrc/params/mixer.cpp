#include "params/mixer.h"

#include <algorithm>

#include "params/arguments.h"

namespace ssm::mixer {
namespace {

Operand read_A(const Arguments& args, const Names& names) {
  const Operand A = args.floating(names.A);
  const Operand A_log = args.floating(names.A_log);
  if (A.present() == A_log.present())
    args.fail(std::string("pass either ") + names.A + " or " + names.A_log);
  if (A_log.present()) args.float32(names.made_A).has_shape_of(A_log);
  if (A.present()) args.float32(names.made_A).has_shape("(0,)", {0});
  return A.present() ? A : A_log;
}

void read_convolution(const Arguments& args, Mixer& m) {
  const Operand projected = args.floating("projected").has_rank("(batch, length, width)", 3);
  m.projected = projected;
  m.batch = projected.size(0);
  m.length = projected.size(1);
  m.sequences = args.sequences(m.batch, m.length);

  const Operand weight = args.floating(m.names().conv_weight);
  if (weight.rank() != 3 || weight.size(1) != 1) weight.has_rank("(channels, width)", 2);
  if (weight.width() < 1) weight.fail_shape("have a width of at least 1");
  m.channels = weight.size(0);
  m.conv_weight = as_filter(weight);
  m.conv_bias = args.floating(m.names().conv_bias).has_shape("(channels,)", {m.channels});
}

// An operand of a matrix product has the type of the activations.
Operand read_matrix(const Arguments& args, const char* name) {
  return args.floating(name).has_type_of(args.floating("projected"));
}

void check_output(const Arguments& args, const Mixer& m) {
  const Operand weight = read_matrix(args, "out_weight");
  const int64_t width = weight.present() ? weight.size(0) : m.dim;
  weight.has_shape("(d_model, dim)", {width, m.dim});
  const Operand bias = read_matrix(args, "out_bias").has_shape("(d_model,)", {width});
  if (bias.present() && !weight.present()) args.fail("out_bias needs out_weight");
  read_matrix(args, "grad_out").has_shape("(batch, length, d_model)", {m.batch, m.length, width});
}

void check_checkpoints(const Arguments& args, const Mamba1& m) {
  const int64_t floats = m.keeps_checkpoints() ? m.scan_shape().checkpoint_floats() : 0;
  const TensorView saved =
      args.float32(m.names().checkpoints).has_shape("(batch * tiles * dim * N or 0,)", {floats});
  if (saved.present() && floats > 1 && saved.stride[0] != 1) {
    args.fail(std::string(m.names().checkpoints) + " must be a contiguous tensor");
  }
}

// `sizes` are those of one slot of the scan's state.
template <typename... Size>
void read_cache(const Arguments& args, Mixer& m, const char* axes, Size... sizes) {
  const Operand conv_state = args.floating("conv_state");
  const Operand ssm_state = args.floating("ssm_state");
  if (!conv_state.present()) return;
  const int64_t kept = std::max(conv_state.size(2), m.conv_weight.size[1] - 1);
  m.conv_state =
      conv_state
          .has_shape("(slots, dim, width - 1 or more)", {conv_state.size(0), m.channels, kept})
          .is_exclusive();
  m.ssm_state = ssm_state.has_shape(axes, {ssm_state.size(0), sizes...}).is_exclusive();
  mamba2_step::read_common_slots(args, m.conv_state, m.ssm_state, {m.batch, m.length, {}},
                                 Targets::kEachToken, m.slots);
  m.is_A_log = args.find("A_log").present;
}

deferred_update::Params read_deferred(const Arguments& args, const Mamba2& m) {
  deferred_update::Params params{};
  params.in.state = m.ssm_state;
  deferred_update::read_ring(args, /*is_written=*/true, params);
  const Operand projected = args.floating("projected");
  args.floating("ring_x").has_type_of(projected);
  const Operand ring_B = args.floating("ring_B").has_type_of(projected);
  if (params.shape.groups != m.groups) ring_B.fail_shape("have the layer's groups");
  if (m.length != 1) projected.fail_shape("have one token");
  params.shape.max_tokens = 1;
  params.rows = {m.batch, 1, {}};
  params.mapping = SlotMapping(m.slots, m.ssm_state);
  deferred_update::read_plain_counters(args, params);
  return params;
}

Mamba1 read_direction(const Arguments& args, bool reverse) {
  Mamba1 m{};
  m.reverse = reverse;
  const Names& names = m.names();
  read_convolution(args, m);
  const Operand A = read_A(args, names);
  const Operand dt_weight = read_matrix(args, names.dt_weight);
  m.dim = m.channels;
  m.states = A.size(1);
  m.dt_rank = dt_weight.size(1);
  args.floating("projected").has_shape("(batch, length, 2 * dim)", {m.batch, m.length, 2 * m.dim});
  m.A = A.has_shape("(dim, N)", {m.dim, m.states});
  m.D = args.floating(names.D).has_shape("(dim,)", {m.dim});
  m.dt_bias = args.floating(names.dt_bias).has_shape("(dim,)", {m.dim});
  m.dt_transform.softplus = true;
  dt_weight.has_shape("(dim, rank)", {m.dim, m.dt_rank});
  read_matrix(args, names.x_weight).has_shape("(rank + 2 * N, dim)", {m.selected_width(), m.dim});
  read_matrix(args, names.selected)
      .has_shape("(tokens, rank + 2 * N)", {m.batch * m.length, m.selected_width()});
  check_checkpoints(args, m);
  check_output(args, m);
  return m;
}

}  // namespace

state_update::Params Mamba1::step() const {
  auto params = with_parameters<state_update::Params>();
  params.shape.tokens = length;
  params.shape.heads = 1;
  params.shape.head_dim = dim;
  params.shape.groups = 1;
  params.in.state = ssm_state;
  params.in.slots = slots;
  params.in.is_A_log = is_A_log;
  return params;
}

mamba2_step::Params Mamba2::step() const {
  auto params = with_parameters<mamba2_step::Params>();
  params.shape.tokens = length;
  params.shape.heads = heads;
  params.shape.head_dim = dim / heads;
  params.shape.groups = groups;
  mamba2_step::Inputs& in = params.in;
  in.conv_state = conv_state;
  in.state = ssm_state;
  in.xBC = conv_input(projected);
  in.dt = narrow(projected, 2, dim + channels, heads);
  in.z = gate(projected);
  in.conv_weight = conv_weight;
  in.conv_bias = conv_bias;
  in.is_A_log = is_A_log;
  in.norm = norm_inputs;
  in.slots = slots;
  params.mapping = SlotMapping(slots, ssm_state);
  params.deferred = deferred;
  return params;
}

Mamba1 read_mamba1(const Arguments& args) {
  Mamba1 m = read_direction(args, /*reverse=*/false);
  read_cache(args, m, "(slots, dim, N)", m.dim, m.states);
  return m;
}

BiMamba read_bimamba(const Arguments& args) {
  const BiMamba m{read_direction(args, /*reverse=*/false), read_direction(args, /*reverse=*/true)};
  const int64_t width = args.find("out_weight").present ? m.onward.dim : 0;
  read_matrix(args, "mixed")
      .has_shape("(tokens, dim or 0)", {m.onward.batch * m.onward.length, width});
  return m;
}

Mamba2 read_mamba2(const Arguments& args) {
  Mamba2 m{};
  read_convolution(args, m);
  m.A = read_A(args, m.names()).has_rank("(H,)", 1);
  m.heads = m.A.size[0];
  m.groups = *args.integer("groups");
  args.check_groups("B", m.groups, m.heads, "heads");
  m.dim = m.projected.size[2] - m.channels - m.heads;
  const int64_t B_and_C = m.channels - m.dim;
  if (m.heads < 1 || m.dim < 1 || m.dim % m.heads != 0 || B_and_C < 0 ||
      B_and_C % (2 * m.groups) != 0) {
    args.floating("projected")
        .fail_shape("hold z, the " + std::to_string(m.channels) + " channels of x, B and C in " +
                    std::to_string(m.groups) + " groups, and dt for " + std::to_string(m.heads) +
                    " heads");
  }
  m.states = B_and_C / (2 * m.groups);
  const int64_t head_dim = m.dim / m.heads;

  const Operand D = args.floating("D");
  m.D = D.rank() == 2 ? D.has_shape("(H, P)", {m.heads, head_dim})
                      : D.has_shape("(H,)", {D.size(0) == m.dim ? m.dim : m.heads});
  m.D = m.D_by_head(m.D);
  m.dt_bias = args.floating("dt_bias").has_shape("(H,)", {m.heads});
  m.dt_transform = args.dt_transform(/*softplus=*/true);
  m.norm_inputs.weight = args.floating("norm_weight").has_shape("(dim,)", {m.dim});
  m.norm_inputs.eps = rms_norm::read_eps(args);
  m.norm_inputs.norm_before_gate = args.flag("norm_before_gate");
  m.keeps_scanned = m.has_norm() || args.find("out_weight").present;
  read_matrix(args, "scanned")
      .has_shape("(tokens, dim or 0)", {m.batch * m.length, m.keeps_scanned ? m.dim : 0});
  check_output(args, m);
  read_cache(args, m, "(slots, H, P, N)", m.heads, head_dim, m.states);
  if (args.find("ring_x").present) m.deferred = read_deferred(args, m);
  return m;
}

}  // namespace ssm::mixer

#include "params/state_update.h"

#include "params/arguments.h"

namespace ssm::state_update {
namespace {

// Reads the activations, which have the axis of tokens if x has one.
struct Activations {
  const Arguments& args;
  const Shape& shape;
  bool has_tokens;
  bool is_packed;  // Whether a single outer axis has the tokens, and not the batch.

  // These two leave out the batch and the tokens.
  int64_t rank(const char* name) const { return args.find(name).rank - 1 - has_tokens; }
  int64_t groups() const { return rank("B") == 2 ? args.floating("B").size(1 + has_tokens) : 1; }

  template <typename... Size>
  TensorView read(const char* name, const char* axes, Size... sizes) const {
    const char* outer = has_tokens ? "(batch, tokens, " : is_packed ? "(tokens, " : "(batch, ";
    const std::string text = std::string(outer) + axes + ")";
    const Operand tensor = args.floating(name);
    return has_tokens ? tensor.has_shape(text, {shape.batch, shape.tokens, sizes...})
                      : tensor.has_shape(text, {is_packed ? shape.tokens : shape.batch, sizes...});
  }
};

void read_mamba1(const Activations& activations, Inputs& in, Shape& s) {
  const Arguments& args = activations.args;
  const int64_t dim = in.state.size[1];
  in.x = activations.read("x", "dim", dim);
  in.dt = activations.read("dt", "dim", dim);
  in.A = args.floating("A").has_shape("(dim, N)", {dim, s.states});
  const auto projection = [&](const char* name) {
    const bool has_groups = activations.rank(name) == 2 || s.groups != 1;
    return has_groups ? activations.read(name, "G, N", s.groups, s.states)
                      : activations.read(name, "N", s.states);
  };
  in.B = projection("B");
  args.check_groups("B", s.groups, dim, "channels");
  in.C = projection("C");
  in.D = args.floating("D").has_shape("(dim,)", {dim});
  in.dt_bias = args.floating("dt_bias").has_shape("(dim,)", {dim});
  s.heads = s.groups;
  s.head_dim = dim / s.groups;
}

void read_mamba2(const Activations& activations, Inputs& in, Shape& s) {
  const Arguments& args = activations.args;
  s.heads = in.state.size[1];
  s.head_dim = in.state.size[2];
  in.x = activations.read("x", "H, P", s.heads, s.head_dim);
  in.dt = activations.rank("dt") == 2 ? activations.read("dt", "H, P", s.heads, s.head_dim)
                                      : activations.read("dt", "H", s.heads);
  const Operand A = args.floating("A");
  in.A = A.rank() == 3 ? A.has_shape("(H, P, N)", {s.heads, s.head_dim, s.states})
                       : A.has_shape("(H,)", {s.heads});
  in.B = activations.read("B", "G, N", s.groups, s.states);
  args.check_groups("B", s.groups, s.heads, "heads");
  in.C = activations.read("C", "G, N", s.groups, s.states);
  in.D = args.per_head_or_channel("D", s.heads, s.head_dim);
  in.dt_bias = args.per_head_or_channel("dt_bias", s.heads, s.head_dim);
}

TensorView with_trailing_axes(TensorView view, int rank) {
  while (view.present() && view.rank < rank) view = unsqueeze(view, view.rank);
  return view;
}

}  // namespace

Params read(const Arguments& args) {
  const Operand state = args.floating("state");
  const Operand x = args.floating("x");
  const bool is_mamba1 = state.rank() == 3;
  const bool has_tokens = x.rank() == state.rank();
  if (!is_mamba1) state.has_rank("(slots, dim, N) or (slots, H, P, N)", 4);
  if (!has_tokens) {
    x.has_rank(is_mamba1 ? "(batch, [tokens,] dim)" : "(batch, [tokens,] H, P)", state.rank() - 1);
  }
  Params params{};
  Shape& s = params.shape;
  const bool is_packed = args.find("cu_seqlens").present;
  const Activations activations{args, s, has_tokens, is_packed};
  s.batch = x.size(0);
  s.tokens = has_tokens ? x.size(1) : 1;
  if (is_packed && !has_tokens) std::swap(s.batch, s.tokens);
  s.states = state.width();
  s.groups = activations.groups();

  Inputs& in = params.in;
  in.state = state;
  (is_mamba1 ? read_mamba1 : read_mamba2)(activations, in, s);
  in.z = args.floating("z").has_shape_of(x);
  in.dt_transform = args.dt_transform();
  args.result("out", x);
  state.is_exclusive();
  in.cu_seqlens = args.sequences(s.batch, s.tokens).cu_seqlens;
  const bool may_keep_each = has_tokens || is_packed || args.find("num_accepted").present;
  in.slots = read_slots(args, in.state, params.rows(),
                        may_keep_each ? Targets::kSpeculative : Targets::kLast);
  return params;
}

Params in_widest_form(Params p) {
  Inputs& in = p.in;
  const int64_t heads = p.shape.heads;
  p.mapping = SlotMapping(in.slots, in.state);
  if (in.x.rank < in.state.rank) {
    const int missing = in.cu_seqlens.present() ? 0 : 1;
    for (TensorView* view : {&in.x, &in.dt, &in.z, &p.y, &in.B, &in.C})
      *view = unsqueeze(*view, missing);
  }
  if (in.state.rank == 3) {
    in.state = unflatten(in.state, 1, heads);
    for (TensorView* view : {&in.x, &in.dt, &in.z, &p.y}) *view = unflatten(*view, 2, heads);
    for (TensorView* view : {&in.A, &in.D, &in.dt_bias}) *view = unflatten(*view, 0, heads);
    for (TensorView* view : {&in.B, &in.C}) *view = view->rank == 3 ? unsqueeze(*view, 2) : *view;
  }
  in.dt = with_trailing_axes(in.dt, 4);
  in.A = with_trailing_axes(in.A, 3);
  in.D = with_trailing_axes(in.D, 2);
  in.dt_bias = with_trailing_axes(in.dt_bias, 2);
  return p;
}

}  // namespace ssm::state_update

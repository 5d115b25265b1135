#include "params/state_update.h"

namespace ssm::state_update {
namespace {

// Checks activations, with the axis of tokens if x has one.
struct Activations {
  const Checker& check;
  bool has_tokens;
  int64_t batch, tokens;

  int rank(const TensorView& view) const { return view.rank - 1 - has_tokens; }
  int64_t first_size(const TensorView& view) const { return view.size[1 + has_tokens]; }

  template <typename... Size>
  void shape(const char* name, const TensorView& view, const char* axes, Size... sizes) const {
    const std::string text = std::string(has_tokens ? "(batch, tokens, " : "(batch, ") + axes + ")";
    if (has_tokens) return check.shape(name, view, text.c_str(), {batch, tokens, sizes...});
    check.shape(name, view, text.c_str(), {batch, sizes...});
  }
};

void check_mamba1(const Activations& rows, const Inputs& in, Shape& s) {
  const Checker& check = rows.check;
  const int64_t dim = in.state.size[1];
  rows.shape("x", in.x, "dim", dim);
  rows.shape("dt", in.dt, "dim", dim);
  check.shape("A", in.A, "(dim, N)", {dim, s.states});
  s.groups = rows.rank(in.B) == 2 ? rows.first_size(in.B) : 1;
  const auto projection = [&](const char* name, const TensorView& view) {
    if (rows.rank(view) != 2 && s.groups == 1) return rows.shape(name, view, "N", s.states);
    rows.shape(name, view, "G, N", s.groups, s.states);
  };
  projection("B", in.B);
  check.groups("B", s.groups, dim, "channels");
  projection("C", in.C);
  check.shape("D", in.D, "(dim,)", {dim});
  check.shape("dt_bias", in.dt_bias, "(dim,)", {dim});
  s.heads = s.groups, s.head_dim = dim / s.groups;
}

void check_mamba2(const Activations& rows, const Inputs& in, Shape& s) {
  const Checker& check = rows.check;
  s.heads = in.state.size[1], s.head_dim = in.state.size[2];
  rows.shape("x", in.x, "H, P", s.heads, s.head_dim);
  if (rows.rank(in.dt) == 2) {
    rows.shape("dt", in.dt, "H, P", s.heads, s.head_dim);
  } else {
    rows.shape("dt", in.dt, "H", s.heads);
  }
  if (in.A.rank == 3) {
    check.shape("A", in.A, "(H, P, N)", {s.heads, s.head_dim, s.states});
  } else {
    check.shape("A", in.A, "(H,)", {s.heads});
  }
  s.groups = rows.rank(in.B) == 2 ? rows.first_size(in.B) : 1;
  rows.shape("B", in.B, "G, N", s.groups, s.states);
  check.groups("B", s.groups, s.heads, "heads");
  rows.shape("C", in.C, "G, N", s.groups, s.states);
  const auto parameter = [&](const char* name, const TensorView& view) {
    if (view.rank == 2) return check.shape(name, view, "(H, P)", {s.heads, s.head_dim});
    check.shape(name, view, "(H,)", {s.heads});
  };
  parameter("D", in.D);
  parameter("dt_bias", in.dt_bias);
}

TensorView with_rank(TensorView view, int rank) {
  while (view.present() && view.rank < rank) view = unsqueeze(view, view.rank);
  return view;
}

}  // namespace

Shape check(const Inputs& in) {
  const Checker check(kName);
  check.floating("state", in.state);
  check.floating(ScanInputs{in.x, in.dt, in.A, in.B, in.C, in.D, in.z, in.dt_bias, {}, {}, {}});
  const bool mamba1 = in.state.rank == 3, has_tokens = in.x.rank == in.state.rank;
  if (!mamba1) check.rank("state", in.state, "(slots, dim, N) or (slots, H, P, N)", 4);
  if (!has_tokens) {
    const char* axes = mamba1 ? "(batch, [tokens,] dim)" : "(batch, [tokens,] H, P)";
    check.rank("x", in.x, axes, in.state.rank - 1);
  }
  Shape s{in.x.size[0], has_tokens ? in.x.size[1] : 1, 0, 0, in.state.size[in.state.rank - 1], 1};
  (mamba1 ? check_mamba1 : check_mamba2)({check, has_tokens, s.batch, s.tokens}, in, s);
  check.shape_of_x("z", in.z, in.x);
  check.dt_transform(in.dt_transform);
  check_slots(check, in.slots, in.state, "batch", s.batch, has_tokens ? s.tokens : kNoTokenAxis);
  return s;
}

Params params_of(const Shape& s, const Inputs& given, const TensorView& y) {
  Params p{s, given, y, Routes(given.slots, given.state)};
  Inputs& in = p.in;
  if (in.x.rank < in.state.rank) {
    for (TensorView* view : {&in.x, &in.dt, &in.z, &p.y, &in.B, &in.C}) *view = unsqueeze(*view, 1);
  }
  if (in.state.rank == 3) {
    in.state = unflatten(in.state, 1, s.heads);
    for (TensorView* view : {&in.x, &in.dt, &in.z, &p.y}) *view = unflatten(*view, 2, s.heads);
    for (TensorView* view : {&in.A, &in.D, &in.dt_bias}) *view = unflatten(*view, 0, s.heads);
    for (TensorView* view : {&in.B, &in.C}) *view = view->rank == 3 ? unsqueeze(*view, 2) : *view;
  }
  in.dt = with_rank(in.dt, 4), in.A = with_rank(in.A, 3);
  in.D = with_rank(in.D, 2), in.dt_bias = with_rank(in.dt_bias, 2);
  return p;
}

}  // namespace ssm::state_update

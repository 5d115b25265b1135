#include "params/causal_conv1d.h"

#include <algorithm>

#include "params/arguments.h"

namespace ssm::causal_conv1d {
namespace {

// Reads all but the state.
Shape read_filter(const Arguments& args, const Operand& x, int64_t length, Inputs& in) {
  in.silu = args.mode("activation", {"none", "silu"}) == 1;
  const Operand weight = args.floating("weight").has_rank("(dim, width)", 2);
  Shape s{};
  s.batch = x.size(0);
  s.dim = x.size(1);
  s.length = length;
  s.width = weight.size(1);
  s.kept = s.width - 1;

  in.x = x;
  in.weight = weight.has_shape("(dim, width)", {s.dim, s.width});
  if (s.width < 1) args.fail("weight must have a width of at least 1, got 0");
  in.bias = args.floating("bias").has_shape("(dim,)", {s.dim});
  in.sequences = args.sequences(s.batch, s.length);
  in.reverse = args.flag("reverse");
  s.state_rows = in.sequences.state_rows(s.batch);
  return s;
}

}  // namespace

ForwardParams read(const Arguments& args) {
  const Operand x = args.floating("x").has_rank("(batch, dim, length)", 3);
  ForwardParams params{};
  const Shape& s = params.shape = read_filter(args, x, x.size(2), params.in);
  const bool has_offsets = params.in.sequences.cu_seqlens.present();
  const char* axes = has_offsets ? "(sequences, dim, width - 1)" : "(batch, dim, width - 1)";
  params.in.state = args.floating("initial_state").has_shape(axes, {s.state_rows, s.dim, s.kept});
  return params;
}

UpdateParams read_update(const Arguments& args) {
  const Operand x = args.floating("x");
  const bool is_one_step = x.rank() == 2;
  if (!is_one_step) x.has_rank("(batch, dim) or (batch, dim, length)", 3);
  UpdateParams params{};
  Inputs& in = params.in;
  Shape& s = params.shape = read_filter(args, x, is_one_step ? 1 : x.size(2), in);

  const char* axes = "(slots, dim, width - 1 or more)";
  const Operand state = args.floating("state").has_rank(axes, 3);
  s.kept = std::max(s.kept, state.size(2));
  in.state = state.has_shape(axes, {state.size(0), s.dim, s.kept}).is_exclusive();
  const Targets targets =
      is_one_step || in.sequences.packed() ? Targets::kLast : Targets::kEachToken;
  params.mapping = SlotMapping(read_slots(args, in.state, params.rows(), targets), in.state);
  return params;
}

}  // namespace ssm::causal_conv1d

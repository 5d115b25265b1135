#include "params/causal_conv1d.h"

#include <algorithm>

#include "params/arguments.h"
#include "params/row_range.h"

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

void check_window(const Arguments& args, const UpdateParams& p) {
  if (p.mapping.has_targets() || p.mapping.has_checkpoints()) {
    args.fail("num_accepted cannot go with dst_indices or checkpoints");
  }
  const SlidingWindow window(p.shape);
  const auto check = [&](const char* what, int64_t count, int64_t row) {
    if (window.holds(count)) return;
    args.fail(what + (" from 0 to " + std::to_string(window.most_tokens)) + " for a window of " +
              std::to_string(p.shape.kept) + " entries and width " + std::to_string(p.shape.width) +
              ", got " + std::to_string(count) + (row < 0 ? "" : " in row " + std::to_string(row)));
  };
  const char* tokens = "with num_accepted, a row's number of tokens must be";
  const TensorView& offsets = p.in.sequences.cu_seqlens;
  if (!offsets.present()) check(tokens, p.shape.length, -1);
  if (!args.are_readable({"state_indices", "num_accepted", "cu_seqlens"})) return;
  for (int64_t row = 0; row < p.shape.state_rows; ++row) {
    if (p.mapping.source(row) == SlotMapping::kNone) continue;
    check("num_accepted must be", value_in_row(p.num_accepted, row), row);
    if (offsets.present()) check(tokens, range_on_host(p.rows(), row).length, row);
  }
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
  args.result("out", x);
  const Targets targets =
      is_one_step || in.sequences.packed() ? Targets::kLast : Targets::kEachToken;
  params.set_slots(read_slots(args, in.state, params.rows(), targets));
  params.num_accepted =
      args.integers("num_accepted")
          .has_shape(in.sequences.packed() ? "(sequences,)" : "(batch,)", {s.state_rows});
  if (params.num_accepted.present()) check_window(args, params);
  return params;
}

}  // namespace ssm::causal_conv1d

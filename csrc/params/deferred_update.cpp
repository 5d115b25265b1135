#include "params/deferred_update.h"

#include "params/arguments.h"
#include "params/row_range.h"

namespace ssm::deferred_update {
namespace {

using Form = RingCounters::Form;

// Reads the activations, whose leading axes are those of x.
struct Activations {
  const Arguments& args;
  const Operand& x;
  const PoolRows& rows;

  template <typename... Size>
  TensorView read(const char* name, const std::string& axes, Size... sizes) const {
    const Operand tensor = args.floating(name);
    if (x.rank() == 4) {
      return tensor.has_shape("(batch, tokens, " + axes + ")", {x.size(0), x.size(1), sizes...});
    }
    const char* first = rows.cu_seqlens.present() ? "(tokens, " : "(batch, ";
    const TensorView view = tensor.has_shape(first + axes + ")", {x.size(0), sizes...});
    return with_batch_and_tokens(view, 2 + sizeof...(sizes), rows);
  }
};

PoolRows read_rows(const Arguments& args, const Operand& x) {
  if (args.find("cu_seqlens").present) {
    x.has_rank("(tokens, H, P) with cu_seqlens", 3);
    const Sequences sequences = args.sequences(1, x.size(0));
    return {sequences.state_rows(1), x.size(0), sequences.cu_seqlens};
  }
  if (x.rank() != 4) x.has_rank("(batch, [tokens,] H, P)", 3);
  return {x.size(0), x.rank() == 4 ? x.size(1) : 1, {}};
}

int64_t read_max_tokens(const Arguments& args, const PoolRows& rows) {
  const std::optional<int64_t> given = args.integer("max_tokens");
  const bool is_packed = rows.cu_seqlens.present();
  if (is_packed && !given) args.fail("cu_seqlens needs max_tokens, the most that a row may have");
  const int64_t most = given.value_or(rows.length);
  const int64_t least = is_packed ? 0 : rows.length;
  if (most > kMaxTokens) {
    args.fail("a row may have at most " + std::to_string(kMaxTokens) + " tokens, got " +
              std::to_string(most));
  }
  if (most < least) {
    args.fail("max_tokens must be at least " + std::to_string(least) + ", got " +
              std::to_string(most));
  }
  return most;
}

// If the host can read the counters, this refuses a row that a GPU would answer with NaN.
void check_counters(const Arguments& args, const Params& p, const char* counters) {
  const auto names = {"state_indices", "cu_seqlens", "positions", "flush",
                      "ring_start",    "ring_count", "start",     "count"};
  if (!args.are_readable(names)) return;
  for (int64_t row = 0; row < p.rows.count; ++row) {
    const int64_t slot = p.mapping.given_source(row), tokens = range_on_host(p.rows, row).length;
    if (p.mapping.source(row) < 0 || p.counters.use(row, slot, tokens).is_valid) continue;
    const std::string where = " in row " + std::to_string(row);
    if (tokens > p.shape.max_tokens) {
      args.fail("a row must have at most max_tokens = " + std::to_string(p.shape.max_tokens) +
                " tokens, got " + std::to_string(tokens) + where);
    }
    args.fail(std::string(counters) + " must lie inside the ring's " +
              std::to_string(p.shape.entries) + " entries and leave room for the " +
              std::to_string(tokens) + " tokens" + where);
  }
}

void read_speculative_counters(const Arguments& args, Params& p) {
  const Shape& s = p.shape;
  const int64_t slots = p.in.state.size[0];
  const TensorView start = args.integers("ring_start").has_shape("(slots,)", {slots});
  const TensorView count = args.integers("ring_count").has_shape("(slots,)", {slots});
  // It decides when a ring is folded, so it must not vary with the tokens of a call.
  if (!args.integer("max_tokens")) args.fail("ring_start and ring_count need max_tokens");
  if (s.entries < 2 * s.max_tokens) {
    args.fail("a ring for rows of " + std::to_string(s.max_tokens) + " tokens needs at least " +
              std::to_string(2 * s.max_tokens) + " entries, got " + std::to_string(s.entries));
  }
  p.counters = RingCounters(Form::kSpeculative, start, count, {}, s.entries, s.max_tokens);
  check_counters(args, p, "ring_start and ring_count");
}

void read_counters(const Arguments& args, Params& p) {
  const auto has = [&](const char* name) { return args.find(name).present; };
  const bool is_plain = has("positions"), has_flags = has("flush");
  const bool has_start = has("ring_start"), has_count = has("ring_count");
  if (is_plain ? has_start || has_count : has_flags || !has_start || !has_count) {
    args.fail("pass either positions, with or without flush, or ring_start and ring_count");
  }
  (is_plain ? read_plain_counters : read_speculative_counters)(args, p);
}

TensorView read_state(const Arguments& args) {
  return args.floating("state").has_rank("(slots, H, P, N)", 4).is_exclusive();
}

}  // namespace

TensorView with_batch_and_tokens(const TensorView& view, int rank, const PoolRows& rows) {
  return view.rank == rank ? view : unsqueeze(view, rows.cu_seqlens.present() ? 0 : 1);
}

void read_ring(const Arguments& args, bool is_written, Params& p) {
  const TensorView& state = p.in.state;
  const Operand x = args.floating("ring_x").has_rank("(slots, H, L, P)", 4);
  const Operand B = args.floating("ring_B").has_rank("(slots, G, L, N)", 4);
  const Operand dt = args.any_floating("ring_dt");
  const int64_t slots = state.size[0];
  Shape& s = p.shape;
  s.heads = state.size[1];
  s.head_dim = state.size[2];
  s.states = state.size[3];
  s.groups = B.size(1);
  s.entries = x.size(2);
  p.in.ring.x = x.has_shape("(slots, H, L, P)", {slots, s.heads, s.entries, s.head_dim});
  p.in.ring.B = B.has_shape("(slots, G, L, N)", {slots, s.groups, s.entries, s.states});
  p.in.ring.dt = dt.has_shape("(slots, H, L)", {slots, s.heads, s.entries});
  if (p.in.ring.dt.dtype == DType::kFloat64) {
    args.floating("ring_dt");  // Only a backend that takes double precision may have it.
  } else {
    args.float32("ring_dt");
  }
  args.check_groups("ring_B", s.groups, s.heads, "heads");
  if (s.entries < 1 || s.entries > kMaxEntries) {
    x.fail_shape("have from 1 to " + std::to_string(kMaxEntries) + " entries L");
  }
  if (s.states > kMaxStates) B.fail_shape("have an N of at most " + std::to_string(kMaxStates));
  if (!is_written) return;
  for (const Operand* part : {&x, &B, &dt}) part->is_exclusive();
}

void read_plain_counters(const Arguments& args, Params& p) {
  const char* axes = p.rows.cu_seqlens.present() ? "(sequences,)" : "(batch,)";
  const TensorView positions = args.integers("positions").has_shape(axes, {p.rows.count});
  const TensorView flush = args.booleans("flush").has_shape(axes, {p.rows.count});
  p.counters =
      RingCounters(Form::kPlain, {}, positions, flush, p.shape.entries, p.shape.max_tokens);
  check_counters(args, p, "positions");
}

Params read(const Arguments& args) {
  Params p{};
  Inputs& in = p.in;
  const Shape& s = p.shape;
  in.state = read_state(args);
  read_ring(args, /*is_written=*/true, p);
  const Operand x = args.floating("x");
  p.rows = read_rows(args, x);
  p.shape.max_tokens = read_max_tokens(args, p.rows);

  const Activations activations{args, x, p.rows};
  in.x = activations.read("x", "H, P", s.heads, s.head_dim);
  in.dt = activations.read("dt", "H", s.heads);
  in.B = activations.read("B", "G, N", s.groups, s.states);
  in.C = activations.read("C", "G, N", s.groups, s.states);
  in.z = activations.read("z", "H, P", s.heads, s.head_dim);
  args.floating("ring_x").has_type_of(x);
  args.floating("ring_B").has_type_of(args.floating("B"));

  in.A = args.floating("A").has_shape("(H,)", {s.heads});
  in.dt_bias = args.floating("dt_bias").has_shape("(H,)", {s.heads});
  in.D = args.per_head_or_channel("D", s.heads, s.head_dim);
  if (in.D.rank == 1) in.D = unsqueeze(in.D, 1);
  in.dt_transform = args.dt_transform();
  args.result("out", x);
  p.mapping = SlotMapping(read_slots(args, in.state, p.rows, Targets::kLast), in.state);
  read_counters(args, p);
  return p;
}

Params read_fold(const Arguments& args) {
  Params p{};
  p.in.state = read_state(args);
  read_ring(args, /*is_written=*/false, p);
  p.in.A = args.floating("A").has_shape("(H,)", {p.shape.heads});
  const Operand count = args.integers("count").has_rank("(batch,)", 1);
  p.rows = {count.size(0), 0, {}};
  const TensorView start = args.integers("start").has_shape("(batch,)", {p.rows.count});
  p.mapping = SlotMapping(read_slots(args, p.in.state, p.rows, Targets::kLast), p.in.state);
  p.counters = RingCounters(Form::kFold, start, count, {}, p.shape.entries, 0);
  check_counters(args, p, "start and count");
  return p;
}

}  // namespace ssm::deferred_update

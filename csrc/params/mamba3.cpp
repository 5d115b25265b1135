#include "params/mamba3.h"

#include "params/arguments.h"

namespace ssm::mamba3 {
namespace {

// An expected shape. It leaves out the axes that the call's tensors lack.
class Expected {
 public:
  struct Axis {
    const char* name;
    int64_t size;
    bool exists = true;
  };

  Expected(std::initializer_list<Axis> axes) {
    for (const Axis& axis : axes) {
      if (!axis.exists) continue;
      names_[rank_] = axis.name;
      sizes_[rank_++] = axis.size;
    }
  }

  Operand operator()(const Operand& tensor) const {
    bool matches = tensor.rank() == rank_;
    for (int axis = 0; axis < rank_; ++axis) matches &= tensor.size(axis) == sizes_[axis];
    if (matches || !tensor.present()) return tensor;
    std::string names, sizes;
    for (int axis = 0; axis < rank_; ++axis) {
      names += (axis ? ", " : "") + std::string(names_[axis]);
      sizes += (axis ? ", " : "") + std::to_string(sizes_[axis]);
    }
    const std::string end = rank_ == 1 ? ",)" : ")";
    tensor.fail_shape("have shape (" + names + end + " = (" + sizes + end);
  }

 private:
  const char* names_[kMaxRank];
  int64_t sizes_[kMaxRank];
  int rank_ = 0;
};

Expected shape_of_y(const Shape& s, const Axes& axes) {
  return {{"batch", s.batch},
          {"length", s.length, axes.has_time},
          {"R", s.ranks, axes.returns_each_rank},
          {"H", s.heads},
          {"P", s.head_dim}};
}

// `given` has the phase, S, B and x.
States read_states(const Operand (&given)[4], const Expected::Axis& rows, const Shape& s,
                   const Axes& axes) {
  const Expected::Axis H{"H", s.heads}, P{"P", s.head_dim}, N{"N", s.states};
  States states;
  states.phase = Expected{rows, H, {"K", s.pairs}}(given[0]);
  states.S = Expected{rows, H, P, N}(given[1]);
  states.B = Expected{rows, {"R", s.ranks, axes.has_ranks}, H, N}(given[2]);
  states.x = Expected{rows, H, P}(given[3]);
  return states;
}

Shape read_shape(const Arguments& args, const Axes& axes) {
  const int leading = 1 + axes.has_time;
  const Operand x = args.floating("x").has_rank("(batch, length, H, P)", leading + 2);
  const Operand B = args.floating("B").has_rank(
      axes.has_time ? "(batch, length, G, N) or (batch, length, R, G, N)"
                    : "(batch, G, N) or (batch, R, G, N)",
      leading + axes.has_ranks + 2);
  const Operand rate = args.floating("rate");
  if (rate.rank() != leading + 2) {
    rate.has_rank(axes.has_time ? "(batch, length, K) or (batch, length, H, K)"
                                : "(batch, K) or (batch, H, K)",
                  leading + 1);
  }
  Shape s{};
  s.batch = x.size(0);
  s.length = axes.has_time ? x.size(1) : 1;
  s.heads = x.size(leading);
  s.head_dim = x.size(leading + 1);
  s.ranks = axes.has_ranks ? B.size(leading) : 1;
  s.groups = B.size(B.rank() - 2);
  s.states = B.width();
  s.pairs = rate.width();
  args.check_groups("B", s.groups, s.heads, "heads");
  if (s.ranks < 1 || s.ranks > kMaxRanks) {
    B.fail_shape("have from 1 to " + std::to_string(kMaxRanks) + " ranks");
  }
  if (2 * s.pairs > s.states) {
    rate.fail_shape("have at most N / 2 = " + std::to_string(s.states / 2) + " values for a token");
  }
  return s;
}

void check_weights(const Arguments& args, const Tensors& in, const Axes& axes) {
  if (!axes.has_ranks) {
    if (!in.x_weight.present() && !in.z_weight.present() && !in.y_weight.present()) return;
    args.fail("x_weight, z_weight and y_weight need a B and a C with an axis of ranks");
  }
  if (!in.x_weight.present()) args.fail("a B with an axis of ranks needs x_weight");
  if (in.z.present() != in.z_weight.present()) {
    args.fail("with an axis of ranks, pass both z and z_weight, or neither");
  }
}

void read_options(const Arguments& args, const Shape& s, const Axes& axes, Inputs& in) {
  in.dt_transform = args.dt_transform();
  in.A_form =
      static_cast<AForm>(args.mode("A_form", {"direct", "log_decay", "heavy_tail", "softplus"}));
  const double floor = args.number("A_floor").value_or(0);
  if (!(floor >= 0)) args.fail("A_floor must not be negative, got " + number_text(floor));
  if (floor > 0 && (in.A_form == AForm::kDirect || in.A_form == AForm::kLogDecay)) {
    args.fail("A_floor needs an A_form of heavy_tail or softplus");
  }
  in.A_floor = static_cast<float>(floor);
  const int pairing = args.mode("pairing", {"the model's", "adjacent", "halves"});
  const Pairing of_model = axes.has_ranks ? Pairing::kHalves : Pairing::kAdjacent;
  in.pairing = pairing == 0 ? of_model : static_cast<Pairing>(pairing - 1);
  if (in.pairing == Pairing::kHalves && s.states % 2 != 0) {
    args.fail("pairing by halves needs an even N, got " + std::to_string(s.states));
  }
}

Expected::Axis rows_of(const ForwardParams& params) {
  const bool has_offsets = params.in.sequences.cu_seqlens.present();
  return {has_offsets ? "sequences" : "batch", params.shape.state_rows};
}

}  // namespace

// Only an update takes an x without an axis of time.
Axes::Axes(const Arguments& args)
    : has_time(args.find("x").rank != 3 || !args.find("state").present),
      has_ranks(args.find("B").rank == 4 + has_time),
      returns_each_rank(has_ranks && !args.find("y_weight").present) {}

Tensors Axes::of_tensors(Tensors t) const {
  for (TensorView* view : {&t.x, &t.z, &t.dt, &t.A, &t.trap, &t.B, &t.C, &t.rate}) {
    *view = by_token(*view);
  }
  for (TensorView* view : {&t.B, &t.C}) *view = by_rank(*view, 2);
  for (TensorView* view : {&t.B_bias, &t.C_bias}) *view = by_rank(*view, 1);
  if (t.rate.rank == 3) t.rate = unsqueeze(t.rate, 2);
  t.initial = of_states(t.initial);
  return t;
}

ForwardParams read(const Arguments& args) {
  const Axes axes(args);
  ForwardParams params{};
  Shape& s = params.shape = read_shape(args, axes);
  const Expected::Axis batch{"batch", s.batch}, length{"length", s.length, axes.has_time};
  const Expected::Axis H{"H", s.heads}, P{"P", s.head_dim}, N{"N", s.states};
  const Expected::Axis R{"R", s.ranks, axes.has_ranks};

  Tensors given;
  for (const NamedTensor& tensor : kNamedTensors) given.*tensor.member = args.floating(tensor.name);
  check_weights(args, given, axes);
  const auto check = [&](std::initializer_list<const char*> names, const Expected& shape) {
    for (const char* name : names) shape(args.floating(name));
  };
  const bool has_own_rates = given.rate.rank == given.x.rank;
  check({"dt", "A", "trap"}, {batch, length, H});
  check({"B", "C"}, {batch, length, R, {"G", s.groups}, N});
  check({"rate"}, {batch, length, {"H", s.heads, has_own_rates}, {"K", s.pairs}});
  check({"z"}, {batch, length, H, P});
  check({"D", "dt_bias"}, {H});
  check({"B_bias", "C_bias"}, {H, R, N});
  check({"x_weight", "z_weight", "y_weight"}, {H, R, P});

  Inputs& in = params.in;
  read_options(args, s, axes, in);
  if (!axes.has_time && args.find("cu_seqlens").present) {
    args.fail("cu_seqlens needs an x of shape (1, length, H, P)");
  }
  in.sequences = args.sequences(s.batch, s.length);
  s.state_rows = in.sequences.state_rows(s.batch);
  given.initial = read_states({args.floating("initial_phase"), args.floating("initial_state"),
                               args.floating("initial_B"), args.floating("initial_x")},
                              rows_of(params), s, axes);
  static_cast<Tensors&>(in) = axes.of_tensors(given);
  return params;
}

BackwardParams read_backward(const Arguments& args) {
  const Axes axes(args);
  const ForwardParams forward = read(args);
  BackwardParams params{};
  params.shape = forward.shape;
  params.in = forward.in;
  params.grad_y = axes.of_y(shape_of_y(params.shape, axes)(args.floating("grad_y")));
  params.grad_final = axes.of_states(
      read_states({args.floating("grad_final_phase"), args.floating("grad_final_state"),
                   args.floating("grad_final_B"), args.floating("grad_final_x")},
                  rows_of(forward), params.shape, axes));
  return params;
}

TensorView read_result(const Arguments& args, const Shape& shape, const char* name) {
  const Axes axes(args);
  const Operand y = shape_of_y(shape, axes)(args.floating(name));
  return axes.of_y(y.has_type_of(args.floating("x")).is_writable());
}

UpdateParams read_update(const Arguments& args) {
  const Axes axes(args);
  UpdateParams update{};
  update.scan = read(args);
  const Operand state = args.floating("state").has_rank("(slots, H, P, N)", 4);
  // A phase in 16 bits would lose the small steps.
  const bool is_double = args.find("phase_state").dtype == DType::kFloat64;
  const Operand phase = is_double ? args.floating("phase_state") : args.float32("phase_state");
  const Operand pools[] = {phase, state, args.floating("B_state"), args.floating("x_state")};
  update.pools =
      axes.of_states(read_states(pools, {"slots", state.size(0)}, update.scan.shape, axes));
  for (const Operand& pool : pools) pool.is_exclusive();
  read_result(args, update.scan.shape, "out");
  update.slots = read_slots(args, update.pools.S, update.rows(), Targets::kLast);
  update.mapping = {update.slots, update.pools.S};
  return update;
}

}  // namespace ssm::mamba3

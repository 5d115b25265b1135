// What the bindings of the selective recurrences share.
#pragma once

#include "ops/tensors.h"

namespace ssm::ops {

// The arguments that the scans' schemas begin with. The in-place operators' have a state before.
struct RecurrenceArguments {
  Tensor x, dt, A, B, C;
  OptionalTensor D, z, dt_bias;
  bool dt_softplus;
  Limits dt_limit;

  explicit RecurrenceArguments(Stack& stack)
      : x(stack.next<Tensor>()),
        dt(stack.next<Tensor>()),
        A(stack.next<Tensor>()),
        B(stack.next<Tensor>()),
        C(stack.next<Tensor>()),
        D(stack.next<OptionalTensor>()),
        z(stack.next<OptionalTensor>()),
        dt_bias(stack.next<OptionalTensor>()),
        dt_softplus(stack.next<bool>()),
        dt_limit(stack.next<Limits>()) {}

  template <typename Inputs>
  void view(const Call& call, Inputs& in) const {
    in.x = call.view("x", x), in.dt = call.view("dt", dt), in.A = call.view("A", A);
    in.B = call.view("B", B), in.C = call.view("C", C), in.D = call.view("D", D);
    in.z = call.view("z", z), in.dt_bias = call.view("dt_bias", dt_bias);
    in.dt_transform = call.dt_transform(dt_softplus, dt_limit);
  }
};

struct ScanArguments : RecurrenceArguments {
  OptionalTensor initial_state, seq_idx, cu_seqlens;

  explicit ScanArguments(Stack& stack)
      : RecurrenceArguments(stack),
        initial_state(stack.next<OptionalTensor>()),
        seq_idx(stack.next<OptionalTensor>()),
        cu_seqlens(stack.next<OptionalTensor>()) {}

  void view(const Call& call, ScanInputs& in) const {
    RecurrenceArguments::view(call, in);
    in.initial_state = call.view("initial_state", initial_state);
    in.sequences = {call.view("seq_idx", seq_idx), call.view("cu_seqlens", cu_seqlens)};
  }

  std::vector<Tensor> new_gradients(const Call& call, const Wanted& wanted,
                                    ScanGradients& grad) const {
    return call.new_gradients(wanted, {{x, &grad.x},
                                       {dt, &grad.dt},
                                       {A, &grad.A},
                                       {B, &grad.B},
                                       {C, &grad.C},
                                       {D, &grad.D},
                                       {z, &grad.z},
                                       {dt_bias, &grad.dt_bias},
                                       {initial_state, &grad.initial_state}});
  }
};

}  // namespace ssm::ops

// The linear scan's operators.
#pragma once

#include "ops/tensors.h"
#include "params/linear_scan.h"

namespace ssm::ops {

template <typename Device>
class LinearScan {
 public:
  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("linear_scan", &boxed_forward);
    library.impl("_linear_scan_backward", &boxed_backward);
  }

 private:
  struct Arguments {
    Tensor a, b;
    OptionalTensor initial_state, seq_idx;
    bool reverse;

    explicit Arguments(Stack& stack)
        : a(stack.next<Tensor>()),
          b(stack.next<Tensor>()),
          initial_state(stack.next<OptionalTensor>()),
          seq_idx(stack.next<OptionalTensor>()),
          reverse(stack.next<bool>()) {}

    StepShape view(const Call& call, linear_scan::Inputs& in) const {
      in.a = call.view("a", a), in.b = call.view("b", b);
      in.initial_state = call.view("initial_state", initial_state);
      in.sequences.seq_idx = call.view("seq_idx", seq_idx), in.reverse = reverse;
      return linear_scan::check(in);
    }
  };

  static void boxed_forward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);

    const Call call(linear_scan::kName, args.b, "b");
    linear_scan::ForwardParams params{};
    params.shape = args.view(call, params.in);
    const Tensor h = call.empty_like(
        args.b, params.in.is_complex() ? ScalarType::ComplexFloat : args.b.scalar_type());
    params.h = call.view("h", h);
    Device::run(call, params);
    stack.give(h);
  }

  static void boxed_backward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);
    const auto h = stack.next<OptionalTensor>();
    const auto grad_h = stack.next<Tensor>();
    const Wanted wanted(stack);

    const Call call(linear_scan::kName, args.b, "b");
    linear_scan::BackwardParams params{};
    params.shape = args.view(call, params.in);
    params.h = call.view("h", h), params.grad_h = call.view("grad_h", grad_h);
    linear_scan::check_states(params.in, "h", params.h);
    linear_scan::check_states(params.in, "grad_h", params.grad_h);

    linear_scan::Gradients& grad = params.grad;
    const std::vector<Tensor> results = call.new_gradients(
        wanted, {{args.a, &grad.a}, {args.b, &grad.b}, {args.initial_state, &grad.initial_state}});
    if (grad.a.present() && !params.h.present()) call.check().fail("the gradient of a needs h");
    Device::run(call, params);
    for (const Tensor& result : results) stack.give(result);
  }
};

}  // namespace ssm::ops

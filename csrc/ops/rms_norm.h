// The norm's operators.
#pragma once

#include "ops/rows.h"
#include "params/rms_norm.h"

namespace ssm::ops {

template <typename Device>
class RmsNorm {
 public:
  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("rms_norm", &boxed_forward);
    library.impl("_rms_norm_backward", &boxed_backward<false>);
    library.impl("_rms_norm_backward.into", &boxed_backward<true>);
  }

 private:
  struct Arguments {
    Tensor x;
    OptionalTensor weight, bias;
    double eps;
    OptionalTensor z;
    bool norm_before_gate;
    std::optional<int64_t> group_size;
    OptionalTensor residual;

    explicit Arguments(Stack& stack)
        : x(stack.next<Tensor>()),
          weight(stack.next<OptionalTensor>()),
          bias(stack.next<OptionalTensor>()),
          eps(stack.next<double>()),
          z(stack.next<OptionalTensor>()),
          norm_before_gate(stack.next<bool>()),
          group_size(stack.next<std::optional<int64_t>>()),
          residual(stack.next<OptionalTensor>()) {}

    // Returns the number of groups.
    int64_t view(const Call& call, Rows& rows, rms_norm::Inputs& in) const {
      const int64_t width = rows.width();
      rows.add_input("x", x, in.x), rows.add_input("z", z, in.z);
      rows.add_input("residual", residual, in.residual);
      in.weight = call.view("weight", weight), in.bias = call.view("bias", bias);
      in.eps = static_cast<float>(eps), in.norm_before_gate = norm_before_gate;
      const int64_t groups = rms_norm::check(in, width, group_size ? &*group_size : nullptr);
      in.weight = unflatten(in.weight, 0, groups), in.bias = unflatten(in.bias, 0, groups);
      return groups;
    }
  };

  template <typename Params>
  static void run(const Call& call, Rows& rows, int64_t groups, Params& params) {
    rows.arrange(groups);
    const int64_t* size = params.in.x.size;
    params.shape = {size[0], size[1], size[2], size[3]};
    Device::run(call, params);
    rows.finish();
  }

  static void boxed_forward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);

    const Call call(rms_norm::kName, args.x);
    Rows rows(call, args.x);
    rms_norm::ForwardParams params{};
    const int64_t groups = args.view(call, rows, params.in);
    const bool adds = params.in.residual.present();
    const Tensor y = call.empty_like(args.x);
    const Tensor sum = adds ? call.empty_like(args.x, args.residual->scalar_type())
                            : call.empty({0}, ScalarType::Float);
    params.y = call.view("y", y);
    if (adds) params.sum = call.view("sum", sum);
    rows.add_result(y, params.y), rows.add_result(sum, params.sum);
    run(call, rows, groups, params);

    stack.give(y);
    stack.give(sum);
  }

  template <bool kInto>
  static void boxed_backward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);
    const auto grad_y = stack.next<Tensor>();
    const auto grad_sum = stack.next<OptionalTensor>();
    const Wanted wanted(stack, kInto);

    const Call call(rms_norm::kName, args.x);
    Rows rows(call, args.x);
    rms_norm::BackwardParams params{};
    const int64_t groups = args.view(call, rows, params.in);
    rows.add_input("grad_y", grad_y, params.grad_y);
    if (params.in.residual.present()) rows.add_input("grad_sum", grad_sum, params.grad_sum);

    rms_norm::Gradients& grad = params.grad;
    const std::vector<Tensor> results =
        call.new_gradients(wanted, {{args.x, &grad.x},
                                    {args.weight, &grad.weight},
                                    {args.bias, &grad.bias},
                                    {args.z, &grad.z},
                                    {args.residual, &grad.residual}});
    grad.weight = unflatten(grad.weight, 0, groups), grad.bias = unflatten(grad.bias, 0, groups);
    for (const auto& [i, view] : {std::pair(0, &grad.x), {3, &grad.z}, {4, &grad.residual}}) {
      rows.add_result(wanted.destination(i).value_or(results[i]), *view);
    }
    run(call, rows, groups, params);
    for (const Tensor& result : results) stack.give(result);
  }
};

}  // namespace ssm::ops

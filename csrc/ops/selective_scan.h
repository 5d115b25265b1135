// The selective scan's operators.
#pragma once

#include "ops/scan_arguments.h"
#include "params/selective_scan.h"

namespace ssm::ops {

template <typename Device>
class SelectiveScan {
 public:
  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("selective_scan", &boxed_forward<false>);
    library.impl("_selective_scan_forward", &boxed_forward<true>);
    library.impl("_selective_scan_summary", &boxed_summary);
    library.impl("_selective_scan_backward", &boxed_backward<false>);
    library.impl("_selective_scan_backward.into", &boxed_backward<true>);
  }

 private:
  using Inputs = selective_scan::Inputs;
  using Shape = selective_scan::Shape;

  // The arguments that all the schemas begin with.
  struct Arguments : ScanArguments {
    bool reverse;

    explicit Arguments(Stack& stack) : ScanArguments(stack), reverse(stack.next<bool>()) {}

    Shape view(const Call& call, Inputs& in) const {
      ScanArguments::view(call, in);
      in.reverse = reverse;
      const Shape shape = selective_scan::check(in);
      Device::check_indices(call, in.sequences, shape.length);
      return shape;
    }
  };

  template <bool kCheckpoints>
  static void boxed_forward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);
    const auto out_dtype = stack.next<std::optional<ScalarType>>();

    const Call call(selective_scan::kName, args.x);
    selective_scan::ForwardParams params{};
    const Shape s = params.shape = args.view(call, params.in);
    if (out_dtype) call.check().floating("out_dtype", dtype_of(*out_dtype));

    const Tensor y = call.empty_like(args.x, out_dtype);
    const Tensor final_state = call.empty({s.state_rows, s.dim, s.states}, ScalarType::Float);
    params.y = call.view("y", y);
    params.final_state = call.view("final_state", final_state);
    OptionalTensor checkpoints;
    if (kCheckpoints) {
      checkpoints = call.empty({s.checkpoint_floats()}, ScalarType::Float);
      params.checkpoints = static_cast<float*>(checkpoints->data_ptr());
    }
    Device::run(call, params);

    stack.give(y);
    stack.give(final_state);
    if (kCheckpoints) stack.give(*checkpoints);
  }

  static void boxed_summary(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);

    const Call call(selective_scan::kName, args.x);
    selective_scan::ForwardParams params{};
    const Shape s = params.shape = args.view(call, params.in);
    if (params.in.sequences.cu_seqlens.present()) call.check().fail("a summary has no cu_seqlens");
    const Tensor final_state = call.empty({s.batch, s.dim, s.states}, ScalarType::Float);
    const Tensor dt_sums = call.empty({s.batch, s.dim}, ScalarType::Float);
    params.final_state = call.view("final_state", final_state);
    params.dt_sums = call.view("dt_sums", dt_sums);
    Device::run(call, params);

    stack.give(final_state);
    stack.give(dt_sums);
  }

  template <bool kInto>
  static void boxed_backward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const Arguments args(stack);
    const auto checkpoints = stack.next<Tensor>();
    const auto grad_y = stack.next<Tensor>();
    const auto grad_final_state = stack.next<OptionalTensor>();
    const Wanted wanted(stack, kInto);

    const Call call(selective_scan::kName, args.x);
    selective_scan::BackwardParams params{};
    const Shape s = params.shape = args.view(call, params.in);
    params.grad_y =
        call.incoming("grad_y", grad_y, "(batch, dim, length)", {s.batch, s.dim, s.length});
    params.grad_final_state = call.incoming("grad_final_state", grad_final_state, "(rows, dim, N)",
                                            {s.state_rows, s.dim, s.states});

    const std::vector<Tensor> results = args.new_gradients(call, wanted, params.grad);
    if (!params.only_summary()) {
      const TensorView saved = call.view("checkpoints", checkpoints);
      params.checkpoints = static_cast<const float*>(saved.data);
      const Checker& check = call.check();
      check.shape("checkpoints", saved, "(batch * tiles * dim * N,)", {s.checkpoint_floats()});
      if (saved.dtype != DType::kFloat32 || !checkpoints.is_contiguous()) {
        check.fail("checkpoints must be contiguous and float32");
      }
    }
    Device::run(call, params);
    for (const Tensor& result : results) stack.give(result);
  }
};

}  // namespace ssm::ops

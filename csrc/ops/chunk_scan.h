// The chunk scan's operators.
#pragma once

#include "ops/scan_arguments.h"
#include "params/chunk_scan.h"

namespace ssm::ops {

template <typename Device>
class ChunkScan {
 public:
  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("chunk_scan", &boxed_forward<true>);
    library.impl("_chunk_scan_summary", &boxed_forward<false>);
    library.impl("_chunk_scan_backward", &boxed_backward<false>);
    library.impl("_chunk_scan_backward.into", &boxed_backward<true>);
  }

 private:
  using Shape = chunk_scan::Shape;

  static Shape view(const Call& call, const ScanArguments& args, chunk_scan::Inputs& in) {
    args.view(call, in);
    const Shape shape = chunk_scan::check(in);
    Device::check_indices(call, in.sequences, shape.length);
    return shape;
  }

  template <bool kOutput>
  static void boxed_forward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const ScanArguments args(stack);

    const Call call(chunk_scan::kName, args.x);
    chunk_scan::ForwardParams params{};
    const Shape s = params.shape = view(call, args, params.in);
    const OptionalTensor y = kOutput ? OptionalTensor(call.empty_like(args.x)) : std::nullopt;
    const Tensor final_state =
        call.empty({s.state_rows, s.heads, s.head_dim, s.states}, ScalarType::Float);
    if (!kOutput) params.in.C = params.in.D = params.in.z = {};
    params.y = call.view("y", y);
    params.final_state = call.view("final_state", final_state);
    Device::run(call, params);

    if (kOutput) stack.give(*y);
    stack.give(final_state);
  }

  template <bool kInto>
  static void boxed_backward(StableIValue* values, uint64_t, uint64_t) {
    Stack stack(values);
    const ScanArguments args(stack);
    const auto grad_y = stack.next<Tensor>();
    const auto grad_final_state = stack.next<OptionalTensor>();
    const Wanted wanted(stack, kInto);

    const Call call(chunk_scan::kName, args.x);
    chunk_scan::BackwardParams params{};
    const Shape s = params.shape = view(call, args, params.in);
    params.grad_y = call.incoming("grad_y", grad_y, "(batch, length, H, P)",
                                  {s.batch, s.length, s.heads, s.head_dim});
    params.grad_final_state = call.incoming("grad_final_state", grad_final_state, "(rows, H, P, N)",
                                            {s.state_rows, s.heads, s.head_dim, s.states});

    const std::vector<Tensor> results = args.new_gradients(call, wanted, params.grad);
    Device::run(call, params);
    for (const Tensor& result : results) stack.give(result);
  }
};

}  // namespace ssm::ops

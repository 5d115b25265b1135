// The convolution's operators.
#pragma once

#include "ops/registry.h"
#include "params/causal_conv1d.h"

namespace ssm::causal_conv1d {

using ops::Call;

template <typename Device>
void forward(Call& call) {
  ForwardParams params = read(call);
  const Shape& s = params.shape;
  params.y = call.new_result_like("x");
  params.final_state = call.new_result({s.state_rows, s.dim, s.kept});
  Device::run(call, params);
}

template <typename Device>
void backward(Call& call) {
  auto params = ops::backward_params<BackwardParams>(read(call));
  const Shape& s = params.shape;
  params.grad_y = call.floating("grad_y").has_shape_of(call.floating("x"));
  params.grad_final_state = call.floating("grad_final_state")
                                .has_shape("(rows, dim, width - 1)", {s.state_rows, s.dim, s.kept});
  params.grad.x = call.gradient("x");
  params.grad.weight = call.gradient("weight");
  params.grad.bias = call.gradient("bias");
  params.grad.state = call.gradient("initial_state");
  Device::run(call, params);
}

template <typename Device>
void update(Call& call) {
  UpdateParams params = read_update(call);
  const TensorView out = ops::view_of(call.tensor("out"));
  const bool may_be_x =
      out.data != params.in.weight.data && (!Device::kIsCuda || params.reads_each_input_once());
  params.y = ops::view_of(call.output_like(*call.tensor("x"), may_be_x));
  Device::run(call, with_steps(params));
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  const std::string filter = "Tensor x, Tensor weight, Tensor? bias=None, int activation=0, ";
  const std::string arguments =
      filter + "Tensor? initial_state=None, " + ops::kSequenceArguments + ", bool reverse=False";
  registry.add("causal_conv1d(" + arguments + ") -> (Tensor, Tensor)", forward<Device>, read);
  registry.add(ops::backward_schema("causal_conv1d", arguments, ops::kScanGradients),
               backward<Device>);
  registry.add_update("causal_conv1d_update",
                      filter + ops::kPrefillArguments + ", " + ops::kCheckpointArguments +
                          ", Tensor? num_accepted=None",
                      update<Device>, read_update);
}

}  // namespace ssm::causal_conv1d

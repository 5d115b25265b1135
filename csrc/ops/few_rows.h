// A linear layer for a few rows, without a gradient.
#pragma once

#include "ops/registry.h"
#include "params/few_rows.h"

namespace ssm::few_rows {

template <typename Device>
void linear(ops::Call& call) {
  const Operand x = call.floating("x").has_rank("(batch, length, inputs)", 3);
  const Operand weight = call.floating("weight").has_type_of(x);
  const int64_t outputs = weight.size(0);
  Params params;
  params.x = x;
  params.weight = weight.has_shape("(outputs, inputs)", {outputs, x.width()});
  params.bias = call.floating("bias").has_shape("(outputs,)", {outputs});
  constexpr int kLimit = max_rows(Device::kIsCuda);
  if (params.rows() > kLimit) x.fail_shape("have at most " + std::to_string(kLimit) + " rows");
  if (!params.has_contiguous_weight_rows()) call.fail("weight must have contiguous rows");
  params.y = call.new_result({x.size(0), x.size(1), outputs}, call.tensor("x")->scalar_type());
  Device::run(call, params);
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  registry.add("_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", linear<Device>);
}

}  // namespace ssm::few_rows

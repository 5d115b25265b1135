// A Mamba-2 layer's convolution, step, gate and norm as one operator.
#pragma once

#include "ops/registry.h"
#include "params/mamba2_step.h"

namespace ssm::mamba2_step {

template <typename Device>
void step(ops::Call& call) {
  Params params = read(call);
  const ops::Tensor& x = *call.tensor("x");
  const int64_t batch = params.shape.batch, dim = params.dim();
  params.y = x.dim() == 3 ? call.new_result({batch, params.shape.tokens, dim}, x.scalar_type())
                          : unsqueeze(call.new_result({batch, dim}, x.scalar_type()), 1);
  Device::run(call, params);
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  registry.add(
      "mamba2_step(Tensor(a!) conv_state, Tensor(b!) state, Tensor x, Tensor dt, Tensor A, "
      "Tensor conv_weight, Tensor? conv_bias=None, Tensor? D=None, Tensor? z=None, "
      "Tensor? dt_bias=None, bool dt_softplus=False, float[]? dt_limit=None, "
      "Tensor? norm_weight=None, float eps=1e-05, bool norm_before_gate=False, " +
          ops::kSlotArguments + ") -> Tensor",
      step<Device>, read);
}

}  // namespace ssm::mamba2_step

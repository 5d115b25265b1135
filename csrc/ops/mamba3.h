// The scan of Mamba-3, and its prefill and step on pools.
#pragma once

#include "ops/registry.h"
#include "params/mamba3.h"

namespace ssm::mamba3 {

using ops::Call;

// A y with an axis of ranks is contiguous. Any other is laid out like x.
inline TensorView new_y(Call& call, const Shape& s, const Axes& axes) {
  const ops::Tensor& x = *call.tensor("x");
  if (!axes.returns_each_rank) return axes.of_y(ops::view_of(call.output_like(x)));
  const ops::Tensor like =
      axes.has_time ? call.empty({s.batch, s.length, s.ranks, s.heads, s.head_dim}, x.scalar_type())
                    : call.empty({s.batch, s.ranks, s.heads, s.head_dim}, x.scalar_type());
  const bool has_out = call.tensor("out").has_value();
  return axes.of_y(ops::view_of(has_out ? call.output_like(like) : call.add_result(like)));
}

template <typename Device>
void forward(Call& call) {
  const Axes axes(call);
  ForwardParams params = read(call);
  const Shape& s = params.shape;
  params.y = new_y(call, s, axes);
  States final;
  final.phase = call.new_result({s.state_rows, s.heads, s.pairs});
  final.S = call.new_result({s.state_rows, s.heads, s.head_dim, s.states});
  final.B = axes.has_ranks ? call.new_result({s.state_rows, s.ranks, s.heads, s.states})
                           : call.new_result({s.state_rows, s.heads, s.states});
  final.x = call.new_result({s.state_rows, s.heads, s.head_dim});
  params.final = axes.of_states(final);
  Device::run(call, params);
}

template <typename Device>
void backward(Call& call) {
  BackwardParams params = read_backward(call);
  Tensors grad;
  for (const NamedTensor& tensor : kNamedTensors) grad.*tensor.member = call.gradient(tensor.name);
  grad.initial = {call.gradient("initial_phase"), call.gradient("initial_state"),
                  call.gradient("initial_B"), call.gradient("initial_x")};
  params.grad = Axes(call).of_tensors(grad);
  Device::run(call, params);
}

template <typename Device>
void update(Call& call) {
  UpdateParams params = read_update(call);
  params.scan.y = new_y(call, params.scan.shape, Axes(call));
  Device::run(call, params);
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  const std::string recurrence =
      "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor trap, Tensor rate, "
      "Tensor? D=None, Tensor? z=None, Tensor? dt_bias=None, bool dt_softplus=False, "
      "int A_form=0, float A_floor=0., Tensor? B_bias=None, Tensor? C_bias=None, "
      "Tensor? x_weight=None, Tensor? z_weight=None, Tensor? y_weight=None, int pairing=0, ";
  const std::string scan = recurrence +
                           "Tensor? initial_phase=None, Tensor? initial_state=None, "
                           "Tensor? initial_B=None, Tensor? initial_x=None, " +
                           ops::kSequenceArguments;
  registry.add("mamba3_scan(" + scan + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
               forward<Device>, read);
  registry.add(ops::backward_schema("mamba3_scan", scan,
                                    "Tensor grad_y, Tensor? grad_final_phase, "
                                    "Tensor? grad_final_state, Tensor? grad_final_B, "
                                    "Tensor? grad_final_x"),
               backward<Device>);

  const std::string on_pools =
      "(Tensor(a!) phase_state, Tensor(b!) state, Tensor(c!) B_state, Tensor(d!) x_state, " +
      recurrence + ops::kPrefillArguments;
  registry.add("mamba3_update" + on_pools + ") -> Tensor", update<Device>, read_update);
  registry.add("mamba3_update.out" + on_pools + ", Tensor(e!)? out=None) -> ()", update<Device>,
               read_update);
}

}  // namespace ssm::mamba3

// The operators of the chunk scan, and of its two stages chunk_states and chunk_readout.
#pragma once

#include "ops/registry.h"
#include "params/chunk_stages.h"

namespace ssm::chunk_scan {

using ops::Call;

inline TensorView new_final_state(Call& call, const Shape& s) {
  return call.new_result({s.state_rows, s.heads, s.head_dim, s.states});
}

// An incoming gradient that the operator does not take is absent.
inline BackwardParams read_backward(Call& call, const ForwardParams& forward,
                                    bool has_final_state = true) {
  auto params = ops::backward_params<BackwardParams>(forward);
  const Shape& s = params.shape;
  params.grad_y = call.floating("grad_y").has_shape_of(call.floating("x"));
  const auto grad_final_state = call.floating("grad_final_state");
  if (has_final_state) {
    params.grad_final_state = grad_final_state.has_shape(
        "(rows, H, P, N)", {s.state_rows, s.heads, s.head_dim, s.states});
  }
  params.grad = ops::scan_gradients(call);
  return params;
}

// The final states of short rows are larger than their outputs. If they are not wanted, an empty
// tensor stands for them.
inline TensorView final_state_if_wanted(Call& call, const Shape& s) {
  if (call.flag("return_final_state")) return new_final_state(call, s);
  call.new_result({0});
  return {};
}

template <typename Device>
void forward(Call& call) {
  ForwardParams params = read(call);
  params.y = call.new_result_like("x");
  params.final_state = final_state_if_wanted(call, params.shape);
  Device::run(call, params);
}

template <typename Device>
void summary(Call& call) {
  ForwardParams params = read(call);
  params.in.C = params.in.D = params.in.z = {};
  params.final_state = final_state_if_wanted(call, params.shape);
  Device::run(call, params);
}

template <typename Device>
void backward(Call& call) {
  Device::run(call, read_backward(call, read(call), call.flag("return_final_state")));
}

template <typename Device>
void states(Call& call) {
  StatesParams params = read_states(call);
  const Shape& s = params.shape;
  const int64_t count = params.chunks.count(s.length);
  params.chunks.states = call.new_result({s.batch, count, s.heads, s.head_dim, s.states});
  params.chunks.dA_cumsum = call.new_result({s.batch, s.heads, count, params.chunks.size});
  params.final_state = new_final_state(call, s);
  Device::run(call, params);
}

template <typename Device>
void states_backward(Call& call) {
  const StatesParams forward = read_states(call);
  const Chunks incoming =
      read_chunks(call, forward.shape, forward.chunks.size, "grad_states", "grad_dA_cumsum");
  Device::run(call, StatesBackwardParams{read_backward(call, forward), forward.chunks, incoming});
}

template <typename Device>
void readout(Call& call) {
  ReadoutParams params = read_readout(call);
  params.y = call.new_result_like("x");
  Device::run(call, params);
}

template <typename Device>
void readout_backward(Call& call) {
  const ReadoutParams forward = read_readout(call);
  ReadoutBackwardParams params{read_backward(call, forward), forward.chunks, {}};
  params.grad_chunks.states = call.gradient("states");
  params.grad_chunks.dA_cumsum = call.gradient("dA_cumsum");
  Device::run(call, params);
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  using ops::backward_schema;
  const std::string scan = ops::kScanArguments + ", bool return_final_state=True";
  registry.add("chunk_scan(" + scan + ") -> (Tensor, Tensor)", forward<Device>, read);
  registry.add("_chunk_scan_summary(" + scan + ") -> Tensor", summary<Device>);
  registry.add(backward_schema("chunk_scan", scan, ops::kScanGradients), backward<Device>);

  const std::string of_states =
      "Tensor x, Tensor dt, Tensor A, Tensor B, SymInt chunk_size, Tensor? dt_bias=None, "
      "bool dt_softplus=False, float[]? dt_limit=None, Tensor? initial_state=None";
  registry.add("chunk_states(" + of_states + ") -> (Tensor, Tensor, Tensor)", states<Device>,
               read_states);
  registry.add(backward_schema("chunk_states", of_states,
                               "Tensor states, Tensor? grad_states, Tensor? grad_dA_cumsum, "
                               "Tensor? grad_final_state"),
               states_backward<Device>);

  const std::string of_readout =
      "Tensor x, Tensor states, Tensor C, Tensor dA_cumsum, Tensor? D=None";
  registry.add("chunk_readout(" + of_readout + ") -> Tensor", readout<Device>, read_readout);
  registry.add(backward_schema("chunk_readout", of_readout, "Tensor grad_y"),
               readout_backward<Device>);
}

}  // namespace ssm::chunk_scan

// The steps that the fused operators of mixer.h share.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "ops/call.h"
#include "params/mixer.h"

namespace ssm::mixer {

using ops::Call;
using ops::OptionalTensor;
using ops::Tensor;
using ops::view_of;

// A view that costs no call of the dispatcher. `offset` counts from the tensor's own start.
inline Tensor restrided(const Tensor& tensor, ops::Sizes sizes, ops::Sizes strides,
                        int64_t offset = 0) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.begin(),
                                                        strides.begin(), offset, &view));
  return Tensor(view);
}

inline Tensor transposed(const Tensor& m) {
  return restrided(m, {m.size(1), m.size(0)}, {m.stride(1), m.stride(0)});
}

inline Tensor first_columns(const Tensor& m, int64_t count) {
  return restrided(m, {m.size(0), count}, {m.stride(0), m.stride(1)});
}

inline Tensor product(const Tensor& out, const Tensor& left, const Tensor& right) {
  return ops::aten("aten::mm", "out", left, right, out);
}

// out = x @ weight.T + addend. The addend may be `out` itself.
inline Tensor linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                     const OptionalTensor& addend = std::nullopt) {
  if (!addend) return product(out, x, transposed(weight));
  return ops::aten("aten::linear", "out", x, weight, addend, out);
}

// An activation is a matrix with a row for each token.
template <typename Device, typename Model>
class Layer {
 protected:
  Layer(Call& call, const Model& model) : call_(call), m_(model) {
    const OptionalTensor& A_log = call.tensor(m_.names().A_log);
    if (!A_log || m_.is_step()) return;
    A_ = call.tensor(m_.names().made_A) ? *call.tensor(m_.names().made_A) : make_A(*A_log);
    m_.A = view_of(A_);
  }

  Tensor make_A(const Tensor& A_log) const {
    // Our own allocations say "out of memory" when they fail, and torch's would not.
    Tensor A = call_.empty_like(A_log, ops::ScalarType::Float);
    const bool is_float32 = m_.A.dtype == DType::kFloat32;
    ops::aten("aten::exp", "out", is_float32 ? A_log : torch::stable::copy_(A, A_log), A);
    return ops::aten("aten::neg_", "", A);
  }

  bool has_output_projection() const { return call_.tensor("out_weight").has_value(); }

  Tensor matrix(int64_t width, bool is_channel_first = false) const {
    const ops::ScalarType dtype = call_.tensor("projected")->scalar_type();
    const int64_t tokens = m_.batch * m_.length;
    return is_channel_first ? transposed(call_.empty({width, tokens}, dtype))
                            : call_.empty({tokens, width}, dtype);
  }

  // Its view as (batch, length, width).
  TensorView by_step(const Tensor& matrix) const {
    TensorView view = unsqueeze(view_of(matrix), 0);
    view.size[0] = m_.batch;
    view.size[1] = m_.length;
    view.stride[0] = m_.length * view.stride[1];
    return view;
  }

  // It copies a tensor (batch, length, width) that is not contiguous, as a product would.
  Tensor as_matrix(const Tensor& tensor) const {
    const int64_t width = tensor.size(2);
    if (tensor.is_contiguous()) return restrided(tensor, {m_.batch * m_.length, width}, {width, 1});
    const Tensor copy = matrix(width);
    Tensor steps = as_steps(copy);
    torch::stable::copy_(steps, tensor);
    return copy;
  }

  // It takes a matrix with contiguous rows back to (batch, length, width).
  Tensor as_steps(const Tensor& matrix) const {
    const int64_t width = matrix.size(1);
    return restrided(matrix, {m_.batch, m_.length, width}, {m_.length * width, width, 1});
  }

  template <typename Params>
  void run_scan(const Params& params) const {
    if (!m_.has_cache()) return Device::run(call_, params);
    Device::run(call_,
                ScanUpdate<Params>{params, m_.ssm_state, SlotMapping(m_.slots, m_.ssm_state)});
  }

  void convolve(const Tensor& y) const {
    const TensorView x = m_.conv_input(m_.projected);
    if (m_.has_cache()) {
      auto params = m_.template convolution<causal_conv1d::UpdateParams>(x);
      params.y = transpose(by_step(y), 1, 2);
      params.set_slots(m_.slots);
      return Device::run(call_, params);
    }
    auto params = m_.template convolution<causal_conv1d::ForwardParams>(x);
    params.y = transpose(by_step(y), 1, 2);
    Device::run(call_, params);
  }

  // The first result is y itself if the call has no output projection.
  void add_output(Tensor y) const {
    if (const OptionalTensor& weight = call_.tensor("out_weight")) {
      y = linear(matrix(weight->size(0)), y, *weight, call_.tensor("out_bias"));
    }
    call_.add_result(as_steps(y));
  }

  void add_made_A() const { call_.add_result(A_ ? *A_ : call_.empty({0}, ops::ScalarType::Float)); }

  bool is_differentiated() const { return call_.has_result("made_A"); }

  // What follows is for the backward pass.

  Tensor new_grad_projected() const {
    const OptionalTensor& wanted = call_.gradient_tensor("projected");
    return wanted ? *wanted : call_.empty_like(*call_.tensor("projected"));
  }

  void differentiate_weight(const char* name, const Tensor& grad_y, const Tensor& x) const {
    if (const OptionalTensor& gradient = call_.gradient_tensor(name)) {
      product(*gradient, transposed(grad_y), x);
    }
  }

  // Calls body(grad_y, y), where y is the input of the output projection, and then finds the
  // gradients of that projection. `body` must write y if that is present, and it then is grad_y's
  // memory. `saved_y` spares it that.
  template <typename Body>
  void differentiate_output(bool is_channel_first, const OptionalTensor& saved_y, Body body) const {
    if (!has_output_projection()) return body(view_of(call_.tensor("grad_out")), TensorView{});
    const Tensor grad_out = as_matrix(*call_.tensor("grad_out"));
    const Tensor buffer =
        product(matrix(m_.dim, is_channel_first), grad_out, *call_.tensor("out_weight"));
    const OptionalTensor& grad_weight = call_.gradient_tensor("out_weight");
    body(by_step(buffer), grad_weight && !saved_y ? by_step(buffer) : TensorView{});
    if (grad_weight) product(*grad_weight, transposed(grad_out), saved_y.value_or(buffer));
    if (OptionalTensor gradient = call_.gradient_tensor("out_bias")) {
      const int64_t tokens_axis[] = {0};
      torch::stable::sum_out(*gradient, grad_out, tokens_axis);
    }
  }

  // `params` has the gradients of the activations and of D. This adds the others.
  template <typename Params>
  void differentiate_scan(Params params) const {
    const OptionalTensor& grad_A_log = call_.gradient_tensor(m_.names().A_log);
    const OptionalTensor grad_A =
        grad_A_log ? call_.empty_like(*A_) : call_.gradient_tensor(m_.names().A);
    params.grad.A = view_of(grad_A);
    params.grad.dt_bias = call_.gradient(m_.names().dt_bias);
    Device::run(call_, params);
    if (grad_A_log) ops::aten("aten::mul", "out", *grad_A, *A_, *grad_A_log);
  }

  void differentiate_convolution(const Tensor& grad_y, const Tensor& grad_projected) const {
    auto params =
        m_.template convolution<causal_conv1d::BackwardParams>(m_.conv_input(m_.projected));
    params.grad_y = transpose(by_step(grad_y), 1, 2);
    params.grad.x = transpose(m_.conv_input(view_of(grad_projected)), 1, 2);
    params.grad.weight = as_filter(call_.gradient(m_.names().conv_weight));
    params.grad.bias = call_.gradient(m_.names().conv_bias);
    Device::run(call_, params);
  }

  Call& call_;
  Model m_;
  OptionalTensor A_;  // It is -exp(A_log).
};

}  // namespace ssm::mixer

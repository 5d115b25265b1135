// All of a Mamba layer after its input projection, as one operator for each model and pass.
//
// The backward pass computes the convolution and dt again, which is cheap, and its kernels write
// the input of the output projection again as they go. So the forward pass saves only one large
// tensor beside its arguments: Mamba's checkpoints, or Mamba-2's scan result.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "ops/registry.h"
#include "params/few_rows.h"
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

// out = x @ weight.T + addend. The addend may be `out` itself.
inline Tensor linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                     const OptionalTensor& addend = std::nullopt) {
  return ops::aten("aten::linear", "out", x, weight, addend, out);
}

// The steps that both models share. An activation is a matrix with a row for each token.
template <typename Device, typename Model>
class Layer {
 protected:
  Layer(Call& call, const Model& model) : call_(call), m_(model) {
    const OptionalTensor& A_log = call.tensor("A_log");
    if (!A_log || m_.is_step()) return;
    A_ = call.tensor("made_A") ? *call.tensor("made_A") : make_A(*A_log);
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

  // The first result is y itself if the call has no output projection. A_ follows it in training.
  void add_output(Tensor y) const {
    if (const OptionalTensor& weight = call_.tensor("out_weight")) {
      y = linear(matrix(weight->size(0)), y, *weight, call_.tensor("out_bias"));
    }
    call_.add_result(as_steps(y));
    if (is_differentiated()) call_.add_result(A_ ? *A_ : call_.empty({0}, ops::ScalarType::Float));
  }

  bool is_differentiated() const { return call_.has_result("made_A"); }

  // What follows is for the backward pass.

  Tensor new_grad_projected() const {
    const OptionalTensor& wanted = call_.gradient_tensor("projected");
    return wanted ? *wanted : call_.empty_like(*call_.tensor("projected"));
  }

  void differentiate_weight(const char* name, const Tensor& grad_y, const Tensor& x) const {
    if (const OptionalTensor& gradient = call_.gradient_tensor(name)) {
      linear(*gradient, transposed(grad_y), transposed(x));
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
        linear(matrix(m_.dim, is_channel_first), grad_out, transposed(*call_.tensor("out_weight")));
    const OptionalTensor& grad_weight = call_.gradient_tensor("out_weight");
    body(by_step(buffer), grad_weight && !saved_y ? by_step(buffer) : TensorView{});
    if (grad_weight)
      linear(*grad_weight, transposed(grad_out), transposed(saved_y.value_or(buffer)));
    if (OptionalTensor gradient = call_.gradient_tensor("out_bias")) {
      const int64_t tokens_axis[] = {0};
      torch::stable::sum_out(*gradient, grad_out, tokens_axis);
    }
  }

  // `params` has the gradients of the activations and of D. This adds the others.
  template <typename Params>
  void differentiate_scan(Params params) const {
    const OptionalTensor& grad_A_log = call_.gradient_tensor("A_log");
    const OptionalTensor grad_A = grad_A_log ? call_.empty_like(*A_) : call_.gradient_tensor("A");
    params.grad.A = view_of(grad_A);
    params.grad.dt_bias = call_.gradient("dt_bias");
    Device::run(call_, params);
    if (grad_A_log) ops::aten("aten::mul", "out", *grad_A, *A_, *grad_A_log);
  }

  void differentiate_convolution(const Tensor& grad_y, const Tensor& grad_projected) const {
    auto params =
        m_.template convolution<causal_conv1d::BackwardParams>(m_.conv_input(m_.projected));
    params.grad_y = transpose(by_step(grad_y), 1, 2);
    params.grad.x = transpose(m_.conv_input(view_of(grad_projected)), 1, 2);
    params.grad.weight = as_filter(call_.gradient("conv_weight"));
    params.grad.bias = call_.gradient("conv_bias");
    Device::run(call_, params);
  }

  Call& call_;
  Model m_;
  OptionalTensor A_;  // It is -exp(A_log).
};

template <typename Device>
class Mamba1Layer : Layer<Device, Mamba1> {
 public:
  static void forward(Call& call) { Mamba1Layer(call).run_forward(); }
  static void backward(Call& call) { Mamba1Layer(call).run_backward(); }

 private:
  using Base = Layer<Device, Mamba1>;
  using Base::by_step, Base::call_, Base::m_, Base::matrix;

  explicit Mamba1Layer(Call& call) : Base(call, read_mamba1(call)) {}

  // mamba_ssm's own layer has time contiguous, and the kernels are fastest if all tensors agree.
  bool is_channel_first() const {
    return m_.projected.stride[2] != 1 && this->has_output_projection();
  }

  Tensor channels() const { return matrix(m_.dim, is_channel_first()); }

  // A decoding step's few rows have a kernel of their own.
  Tensor project(const Tensor& out, const Tensor& x, const Tensor& weight) const {
    const few_rows::Params params{
        .x = by_step(x), .weight = view_of(weight), .bias = {}, .y = by_step(out)};
    const bool has_few_rows = params.rows() <= few_rows::max_rows(Device::kIsCuda);
    if (!m_.is_step() || !has_few_rows || !params.has_contiguous_weight_rows()) {
      return linear(out, x, weight);
    }
    Device::run(call_, params);
    return out;
  }

  // The input of dt's projection. On processors with bfloat16 products, torch 2.10 ignores the
  // stride of an only column, so no product may read or write one in place.
  Tensor low_rank(const Tensor& selected) const {
    const Tensor columns = first_columns(selected, m_.dt_rank);
    if (m_.dt_rank != 1) return columns;
    Tensor copy = matrix(1);
    return torch::stable::copy_(copy, columns);
  }

  Tensor dt_of(const Tensor& selected) const {
    return project(channels(), low_rank(selected), *call_.tensor("dt_weight"));
  }

  Tensor scan(const Tensor& x, const Tensor& dt, const Tensor& selected, float* checkpoints) const {
    const Tensor y = channels();
    if (m_.is_step()) {
      state_update::Params params = m_.step();
      m_.split(m_.projected, by_step(x), by_step(dt), by_step(selected), params.in);
      params.y = by_step(y);
      Device::run(call_, in_widest_form(params));
      return y;
    }
    auto params =
        m_.template scan<selective_scan::ForwardParams>(by_step(x), by_step(dt), by_step(selected));
    params.y = transpose(by_step(y), 1, 2);
    params.checkpoints = checkpoints;
    this->run_scan(params);
    return y;
  }

  Tensor new_checkpoints(bool is_wanted) const {
    return call_.empty({is_wanted ? m_.scan_shape().checkpoint_floats() : 0},
                       ops::ScalarType::Float);
  }

  static float* floats_of(const OptionalTensor& checkpoints) {
    return checkpoints && checkpoints->numel() > 0 ? static_cast<float*>(view_of(checkpoints).data)
                                                   : nullptr;
  }

  Tensor mix(const Tensor& selected, const OptionalTensor& checkpoints) const {
    const Tensor x = channels();
    this->convolve(x);
    project(selected, x, *call_.tensor("x_weight"));
    return scan(x, dt_of(selected), selected, floats_of(checkpoints));
  }

  void run_forward() const {
    const Tensor selected = matrix(m_.selected_width());
    if (!this->is_differentiated()) return this->add_output(mix(selected, std::nullopt));
    const Tensor checkpoints = new_checkpoints(m_.keeps_checkpoints());
    this->add_output(mix(selected, checkpoints));
    call_.add_result(selected);
    call_.add_result(checkpoints);
  }

  // Differentiates the scan and the output projection. It returns the gradient of x, and that of dt
  // replaces dt.
  Tensor differentiate_mix(const Tensor& x, const Tensor& dt, const Tensor& selected,
                           const Tensor& grad_selected, const Tensor& grad_projected) const {
    OptionalTensor checkpoints = call_.tensor("checkpoints"), rescanned;
    if (!checkpoints || !m_.keeps_checkpoints()) {
      checkpoints = new_checkpoints(true);
      rescanned = scan(x, dt, selected, floats_of(checkpoints));
    }
    const Tensor grad_x = channels();
    auto params = m_.template scan<selective_scan::BackwardParams>(by_step(x), by_step(dt),
                                                                   by_step(selected));
    params.checkpoints = floats_of(checkpoints);
    m_.split(view_of(grad_projected), by_step(grad_x), by_step(dt), by_step(grad_selected),
             params.grad);
    params.grad.D = call_.gradient("D");
    const auto run = [&](const TensorView& grad_y, const TensorView& y) {
      params.grad_y = transpose(grad_y, 1, 2);
      params.y = transpose(y, 1, 2);
      this->differentiate_scan(params);
    };
    this->differentiate_output(is_channel_first(), rescanned, run);
    return grad_x;
  }

  // cuBLAS's fast kernels need rows of whole 16 bytes, which Vim's 44 columns are not.
  Tensor new_grad_selected() const {
    const int64_t row_bytes = m_.selected_width() * element_bytes(m_.projected.dtype);
    return matrix(m_.selected_width(), /*is_channel_first=*/Device::kIsCuda && row_bytes % 16 != 0);
  }

  void differentiate_low_rank(const Tensor& grad_dt, const Tensor& grad_selected) const {
    const Tensor weight = transposed(*call_.tensor("dt_weight"));
    Tensor columns = first_columns(grad_selected, m_.dt_rank);
    if (m_.dt_rank == 1) {
      torch::stable::copy_(columns, linear(matrix(1), grad_dt, weight));
    } else {
      linear(columns, grad_dt, weight);
    }
  }

  void run_backward() const {
    const Tensor& selected = *call_.tensor("selected");
    const Tensor grad_projected = this->new_grad_projected();
    const Tensor grad_selected = new_grad_selected();
    const Tensor x = channels();
    this->convolve(x);
    const Tensor dt = dt_of(selected);
    const Tensor grad_x = differentiate_mix(x, dt, selected, grad_selected, grad_projected);
    const Tensor& grad_dt = dt;

    differentiate_low_rank(grad_dt, grad_selected);
    this->differentiate_weight("dt_weight", grad_dt, low_rank(selected));
    this->differentiate_weight("x_weight", grad_selected, x);
    linear(grad_x, grad_selected, transposed(*call_.tensor("x_weight")), grad_x);
    this->differentiate_convolution(grad_x, grad_projected);
  }
};

template <typename Device>
class Mamba2Layer : Layer<Device, Mamba2> {
 public:
  static void forward(Call& call) { Mamba2Layer(call).run_forward(); }
  static void backward(Call& call) { Mamba2Layer(call).run_backward(); }

 private:
  using Base = Layer<Device, Mamba2>;
  using Base::by_step, Base::call_, Base::m_, Base::matrix;

  explicit Mamba2Layer(Call& call) : Base(call, read_mamba2(call)) {}

  Tensor convolve_and_scan() const {
    const Tensor xBC = matrix(m_.channels);
    const Tensor y = matrix(m_.dim);
    this->convolve(xBC);
    auto params = m_.template scan<chunk_scan::ForwardParams>(by_step(xBC));
    params.y = m_.by_head(by_step(y));
    this->run_scan(params);
    return y;
  }

  Tensor normed(const Tensor& scanned) const {
    if (!m_.has_norm()) return scanned;
    const Tensor y = matrix(m_.dim);
    auto params = m_.template norm<rms_norm::ForwardParams>(by_step(scanned));
    params.y = by_step(y);
    Device::run(call_, in_groups(params));
    return y;
  }

  void run_step() const {
    mamba2_step::Params params = m_.step();
    params.y =
        call_.new_result({m_.batch, m_.length, m_.dim}, call_.tensor("projected")->scalar_type());
    Device::run(call_, params);
  }

  void run_forward() const {
    if (m_.is_step()) return run_step();
    const Tensor scanned = convolve_and_scan();
    this->add_output(normed(scanned));
    if (this->is_differentiated()) call_.add_result(m_.keeps_scanned ? scanned : matrix(0));
  }

  // It returns the gradient of the scan's result.
  Tensor differentiate_norm(const Tensor& grad_projected) const {
    const Tensor grad_scanned = matrix(m_.dim);
    auto params = m_.template norm<rms_norm::BackwardParams>(by_step(*call_.tensor("scanned")));
    params.grad.x = by_step(grad_scanned);
    params.grad.z = m_.gate(view_of(grad_projected));
    params.grad.weight = call_.gradient("norm_weight");
    const auto run = [&](const TensorView& grad_y, const TensorView& y) {
      params.grad_y = grad_y;
      params.y = y;
      Device::run(call_, in_groups(params));
    };
    this->differentiate_output(/*is_channel_first=*/false, std::nullopt, run);
    return grad_scanned;
  }

  void run_backward() const {
    const Tensor grad_projected = this->new_grad_projected();
    const auto run = [&](const TensorView& grad_scanned, const TensorView&) {
      differentiate_mix(grad_scanned, grad_projected);
    };
    if (m_.has_norm()) return run(by_step(differentiate_norm(grad_projected)), {});
    this->differentiate_output(/*is_channel_first=*/false, call_.tensor("scanned"), run);
  }

  // Differentiates the scan and the convolution.
  void differentiate_mix(const TensorView& grad_scanned, const Tensor& grad_projected) const {
    const Tensor xBC = matrix(m_.channels);
    this->convolve(xBC);
    const Tensor grad_xBC = matrix(m_.channels);
    auto params = m_.template scan<chunk_scan::BackwardParams>(by_step(xBC));
    params.grad_y = m_.by_head(grad_scanned);
    m_.split(view_of(grad_projected), by_step(grad_xBC), params.grad);
    params.grad.D = m_.D_by_head(call_.gradient("D"));
    this->differentiate_scan(params);
    this->differentiate_convolution(grad_xBC, grad_projected);
  }
};

inline const std::string kLayerArguments =
    "Tensor projected, Tensor conv_weight, Tensor? conv_bias, Tensor? A, Tensor? A_log, "
    "Tensor? D, Tensor? dt_bias, ";

// The parts of the schemas in which the models differ.
struct OwnSchemas {
  std::string parameters;  // These follow the arguments that both models have.
  std::string options;     // These come last in a call without a cache.
  std::string results;     // The forward pass adds these for the backward pass.
  std::string saved;       // The backward pass takes them in this form.
};

template <typename Kernels>
void add_model(ops::Registry& registry, const std::string& name, const OwnSchemas& own,
               ops::Registry::Check read) {
  const std::string layer = kLayerArguments + own.parameters;
  const std::string scan = layer + ", Tensor? out_weight=None, Tensor? out_bias=None, " +
                           ops::kSequenceArguments + own.options;
  registry.add("_" + name + "(" + scan + ") -> Tensor", Kernels::forward, read);
  registry.add(
      "_" + name + "_forward(" + scan + ") -> (Tensor, Tensor made_A, " + own.results + ")",
      Kernels::forward);
  registry.add(
      ops::backward_schema(name, scan, "Tensor made_A, " + own.saved + ", Tensor grad_out"),
      Kernels::backward);
  registry.add("_" + name + "_step(Tensor(a!) conv_state, Tensor(b!) ssm_state, " + layer +
                   ", Tensor? state_indices=None, Tensor? dst_indices=None) -> Tensor",
               Kernels::forward, read);
  registry.add("_" + name + "_prefill(Tensor(a!) conv_state, Tensor(b!) ssm_state, " + layer +
                   ", Tensor has_initial_state) -> Tensor",
               Kernels::forward, read);
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  add_model<Mamba1Layer<Device>>(registry, "mamba_mixer",
                                 {.parameters = "Tensor x_weight, Tensor dt_weight",
                                  .options = ", bool reverse=False",
                                  .results = "Tensor selected, Tensor checkpoints",
                                  .saved = "Tensor selected, Tensor? checkpoints"},
                                 read_mamba1);
  const std::string mamba2 =
      "float[]? dt_limit, int groups, Tensor? norm_weight, float eps, bool norm_before_gate";
  add_model<Mamba2Layer<Device>>(
      registry, "mamba2_mixer",
      {.parameters = mamba2, .options = "", .results = "Tensor scanned", .saved = "Tensor scanned"},
      read_mamba2);
  registry.add(
      "_mamba2_mixer_deferred_step(Tensor(a!) conv_state, Tensor(b!) ssm_state, "
      "Tensor(c!) ring_x, Tensor(d!) ring_B, Tensor(e!) ring_dt, " +
          kLayerArguments + mamba2 + ", Tensor positions) -> Tensor",
      Mamba2Layer<Device>::forward, read_mamba2);
}

}  // namespace ssm::mixer

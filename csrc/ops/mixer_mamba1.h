// The fused operators of Mamba-1, in one direction and in both.
#pragma once

#include "ops/mixer_layer.h"
#include "params/few_rows.h"

namespace ssm::mixer {

template <typename Device>
class BiMambaLayer;

template <typename Device>
class Mamba1Layer : Layer<Device, Mamba1> {
 public:
  static void forward(Call& call) { Mamba1Layer(call).run_forward(); }
  static void backward(Call& call) { Mamba1Layer(call).run_backward(); }

 private:
  friend class BiMambaLayer<Device>;
  using Base = Layer<Device, Mamba1>;
  using Base::by_step, Base::call_, Base::m_, Base::matrix;

  struct Mixed {
    Tensor y, selected;
    OptionalTensor checkpoints;  // Only a call that is differentiated has them.
  };

  // mamba_ssm's own layer has time contiguous, and the kernels are fastest if all tensors agree.
  explicit Mamba1Layer(Call& call)
      : Base(call, read_mamba1(call)),
        is_channel_first_(m_.projected.stride[2] != 1 && this->has_output_projection()) {}

  Mamba1Layer(Call& call, const Mamba1& direction) : Base(call, direction) {}

  Tensor channels() const { return matrix(m_.dim, is_channel_first_); }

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
    return project(channels(), low_rank(selected), *call_.tensor(m_.names().dt_weight));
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

  Mixed mix() const {
    const Tensor x = channels(), selected = matrix(m_.selected_width());
    OptionalTensor checkpoints;
    if (this->is_differentiated()) checkpoints = new_checkpoints(m_.keeps_checkpoints());
    this->convolve(x);
    project(selected, x, *call_.tensor(m_.names().x_weight));
    return {scan(x, dt_of(selected), selected, floats_of(checkpoints)), selected, checkpoints};
  }

  void add_saved(const Mixed& mixed) const {
    this->add_made_A();
    call_.add_result(mixed.selected);
    call_.add_result(*mixed.checkpoints);
  }

  void run_forward() const {
    const Mixed mixed = mix();
    this->add_output(mixed.y);
    if (this->is_differentiated()) add_saved(mixed);
  }

  // Differentiates the scan. It returns the gradient of x, and that of dt replaces dt.
  template <typename Output>
  Tensor differentiate_mix(const Tensor& x, const Tensor& dt, const Tensor& selected,
                           const Tensor& grad_selected, const Tensor& grad_projected,
                           Output output) const {
    OptionalTensor checkpoints = call_.tensor(m_.names().checkpoints), rescanned;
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
    params.grad.D = call_.gradient(m_.names().D);
    const auto run = [&](const TensorView& grad_y, const TensorView& y) {
      params.grad_y = transpose(grad_y, 1, 2);
      params.y = transpose(y, 1, 2);
      this->differentiate_scan(params);
    };
    output(rescanned, run);
    return grad_x;
  }

  // cuBLAS's fast kernels need rows of whole 16 bytes, which Vim's 44 columns are not.
  Tensor new_grad_selected() const {
    const int64_t row_bytes = m_.selected_width() * element_bytes(m_.projected.dtype);
    return matrix(m_.selected_width(), /*is_channel_first=*/Device::kIsCuda && row_bytes % 16 != 0);
  }

  void differentiate_low_rank(const Tensor& grad_dt, const Tensor& grad_selected) const {
    const Tensor& weight = *call_.tensor(m_.names().dt_weight);
    Tensor columns = first_columns(grad_selected, m_.dt_rank);
    if (m_.dt_rank == 1) {
      torch::stable::copy_(columns, product(matrix(1), grad_dt, weight));
    } else {
      product(columns, grad_dt, weight);
    }
  }

  // output(y, run) must call `run` as `differentiate_output` calls its body. It gets y only if the
  // scan has run forward again.
  template <typename Output>
  void differentiate(const Tensor& grad_projected, Output output) const {
    const Tensor& selected = *call_.tensor(m_.names().selected);
    const Tensor grad_selected = new_grad_selected();
    const Tensor x = channels();
    this->convolve(x);
    const Tensor dt = dt_of(selected);
    const Tensor grad_x = differentiate_mix(x, dt, selected, grad_selected, grad_projected, output);
    const Tensor& grad_dt = dt;

    differentiate_low_rank(grad_dt, grad_selected);
    this->differentiate_weight(m_.names().dt_weight, grad_dt, low_rank(selected));
    this->differentiate_weight(m_.names().x_weight, grad_selected, x);
    linear(grad_x, grad_selected, transposed(*call_.tensor(m_.names().x_weight)), grad_x);
    this->differentiate_convolution(grad_x, grad_projected);
  }

  void run_backward() const {
    differentiate(this->new_grad_projected(), [&](const OptionalTensor& y, auto run) {
      this->differentiate_output(is_channel_first_, y, run);
    });
  }

  const bool is_channel_first_ = false;
};

// It saves the sum of its two scans, which no one backward kernel could write again.
template <typename Device>
class BiMambaLayer {
 public:
  static void forward(Call& call) { BiMambaLayer(call, read_bimamba(call)).run_forward(); }
  static void backward(Call& call) { BiMambaLayer(call, read_bimamba(call)).run_backward(); }

 private:
  using Direction = Mamba1Layer<Device>;

  BiMambaLayer(Call& call, const BiMamba& model)
      : call_(call), onward_(call, model.onward), reverse_(call, model.reverse) {}

  void run_forward() const {
    const auto first = onward_.mix(), second = reverse_.mix();
    const Tensor mixed = call_.sum(first.y, second.y);
    onward_.add_output(mixed);
    if (!onward_.is_differentiated()) return;
    onward_.add_saved(first);
    reverse_.add_saved(second);
    call_.add_result(onward_.has_output_projection() ? mixed : onward_.matrix(0));
  }

  // It returns the direction's share of the gradient of `projected`.
  Tensor differentiate(const Direction& direction, const TensorView& grad_y) const {
    const Tensor share = call_.empty_like(*call_.tensor("projected"));
    direction.differentiate(share, [&](const OptionalTensor&, auto run) { run(grad_y, {}); });
    return share;
  }

  void run_backward() const {
    OptionalTensor first, second;
    const auto run = [&](const TensorView& grad_y, const TensorView&) {
      first = differentiate(onward_, grad_y);
      second = differentiate(reverse_, grad_y);
    };
    onward_.differentiate_output(/*is_channel_first=*/false, call_.tensor("mixed"), run);
    if (OptionalTensor* result = call_.gradient_result("projected")) {
      *result = call_.sum(*first, *second);
    }
  }

  Call& call_;
  const Direction onward_, reverse_;
};

}  // namespace ssm::mixer

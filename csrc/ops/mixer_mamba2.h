// The fused operators of Mamba-2.
#pragma once

#include "ops/mixer_layer.h"

namespace ssm::mixer {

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
    if (!this->is_differentiated()) return;
    this->add_made_A();
    call_.add_result(m_.keeps_scanned ? scanned : matrix(0));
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

}  // namespace ssm::mixer

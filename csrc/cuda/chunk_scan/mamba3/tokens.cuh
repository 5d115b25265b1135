// dt, trap and A as the small kernels read them.
#pragma once

#include "cuda/chunk_scan/mamba3/context.cuh"
#include "cuda/common/mamba3_formulas.cuh"
#include "cuda/common/view.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// One token of one head.
struct Token {
  float dt, dt_slope;
  float now_share, late_share;  // They add up to one.

  __device__ __forceinline__ float now() const { return dt * now_share; }
  __device__ __forceinline__ float late() const { return dt * late_share; }
};

struct Tokens {
  using AForm = ssm::mamba3::AForm;

  DeviceView<3> dt, trap, A;
  DeviceView<1> bias;
  DtTransform transform;
  AForm form;
  float floor;

  Tokens() = default;
  explicit Tokens(const Inputs& in)
      : dt(in.dt),
        trap(in.trap),
        A(in.A),
        bias(in.dt_bias),
        transform(in.dt_transform),
        form(in.A_form),
        floor(in.A_floor) {}

  // A token's inputs, whose loads may still be in flight.
  struct Raw {
    Fetched dt, bias, trap, A;
  };

  __device__ __forceinline__ Raw fetch(int64_t batch, int64_t token, int64_t head,
                                       bool exists = true) const {
    return {dt.fetch(exists, batch, token, head), bias.fetch(exists, head),
            trap.fetch(exists, batch, token, head), A.fetch(exists, batch, token, head)};
  }

  // A token that does not exist has a dt of zero.
  __device__ __forceinline__ Token token(const Raw& raw, bool exists = true) const {
    float value[] = {dt.widen(raw.dt) + bias.widen(raw.bias)}, slope[1];
    transform_dt(transform, value, slope);
    const float logit = trap.widen(raw.trap);
    return {exists ? value[0] : 0.0f, slope[0], sigmoid(logit), sigmoid(-logit)};
  }

  __device__ __forceinline__ DecayRate decay(const Raw& raw) const {
    return decay_rate(form, floor, A.widen(raw.A));
  }
};

}  // namespace ssm::cuda::chunk_scan::mamba3

// How Mamba-3's kernels get a token's decay and phases from its inputs.
#pragma once

#include "cuda/common/dt.cuh"
#include "params/mamba3.h"

namespace ssm::cuda {

inline constexpr float kPi = 3.14159265f;
inline constexpr float kInversePi = 0.318309886f;

// The logarithm of a token's decay is `rate` times its dt, or else `rate` itself.
struct DecayRate {
  float rate;
  float slope;  // The derivative of `rate` by the argument A.
  bool is_times_dt;

  __device__ __forceinline__ float log_decay(float dt) const {
    return is_times_dt ? rate * dt : rate;
  }
};

__device__ __forceinline__ DecayRate decay_rate(ssm::mamba3::AForm form, float floor, float A) {
  using ssm::mamba3::AForm;
  if (form == AForm::kDirect || form == AForm::kLogDecay) return {A, 1.0f, form == AForm::kDirect};
  float speed[] = {A}, slope[1];
  transform_dt({/*softplus=*/form == AForm::kSoftplus}, speed, slope);
  if (form == AForm::kHeavyTail) {
    speed[0] = A >= 0.0f ? 1.0f + A : ptx::reciprocal(1.0f - A);
    slope[0] = A >= 0.0f ? 1.0f : speed[0] * speed[0];
  }
  return {-ptx::max_or_nan(speed[0], floor), speed[0] >= floor ? -slope[0] : 0.0f, true};
}

// Returns the angle by which a pair turns in a dt of 1.
__device__ __forceinline__ float phase_speed(float rate) { return kPi * tanhf(rate); }

// Brings an angle into [0, 2 pi). One that is there already keeps its bits, and NaN stays NaN.
__device__ __forceinline__ float wrapped_phase(float angle) {
  constexpr float kTurn = 2 * kPi;
  float rest = fmaf(floorf(angle * (0.5f * kInversePi)), -kTurn, angle);
  if (rest < 0.0f) rest += kTurn;
  return rest < 0.0f || rest >= kTurn ? 0.0f : rest;
}

}  // namespace ssm::cuda

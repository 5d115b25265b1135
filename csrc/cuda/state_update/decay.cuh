// How the step's kernels get from A to the decay.
#pragma once

#include "cuda/common/math.cuh"

namespace ssm::cuda::state_update {

// Replaces each value of A, or of log(-A), by the r with exp(dt * A) = exp2(dt * r).
template <int kCount>
__device__ __forceinline__ void to_rates(float (&values)[kCount], bool is_A_log) {
  if (is_A_log) {
#pragma unroll
    for (float& value : values) value = -ptx::exp2(value * kLog2e);
  }
#pragma unroll
  for (float& value : values) value = scale_for_exp2(value);
}

__device__ __forceinline__ float to_rate(float value, bool is_A_log) {
  float values[] = {value};
  to_rates(values, is_A_log);
  return values[0];
}

}  // namespace ssm::cuda::state_update

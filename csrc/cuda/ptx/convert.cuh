// Conversions for which CUDA C++ has no functions.
#pragma once

#include <cstdint>

namespace ssm::cuda::ptx {

// These round two floats to one word. Where that would give an infinity, they give the largest
// finite value.
__device__ __forceinline__ uint32_t narrow_to_finite_bfloat16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t narrow_to_finite_float16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace ssm::cuda::ptx

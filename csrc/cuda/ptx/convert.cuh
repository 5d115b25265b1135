// A conversion for which CUDA C++ has no function.
#pragma once

#include <cstdint>

namespace ssm::cuda::ptx {

// Rounds two floats to a word of bfloat16. Where that would give an infinity, it gives the largest
// finite value.
__device__ __forceinline__ uint32_t narrow_to_finite_bfloat16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace ssm::cuda::ptx

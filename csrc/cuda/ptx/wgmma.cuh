// wgmma, the asynchronous matrix product of a warpgroup on sm_90a. Each instruction here computes d
// (64 x 64) += a (64 x 16) * b (16 x 64), or overwrites d if `add` is false.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace ssm::cuda::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

// Describes an operand in shared memory. The PTX manual defines the two offsets for each layout.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, int leading_bytes,
                                                      int stride_bytes, bool swizzle_128) {
  const uint32_t low = (address >> 4) + (leading_bytes >> 4 << 16);
  const uint32_t high = stride_bytes >> 4 | (swizzle_128 ? 1u << 30 : 0u);
  return uint64_t{high} << 32 | low;
}

#define SSM_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SSM_WGMMA_AS(types, operands, ...)                                                      \
  asm volatile(                                                                                 \
      "{ .reg .pred p; setp.ne.b32 p, %32, 0; "                                                 \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                       \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands "; }"       \
      : SSM_FOUR(0), SSM_FOUR(4), SSM_FOUR(8), SSM_FOUR(12), SSM_FOUR(16), SSM_FOUR(20),        \
        SSM_FOUR(24), SSM_FOUR(28)                                                              \
      : "r"(int{add}), __VA_ARGS__)
#define SSM_WGMMA(...)                               \
  if constexpr (std::is_same_v<T, __half>) {         \
    SSM_WGMMA_AS("f16.f16", __VA_ARGS__);            \
  } else {                                           \
    static_assert(std::is_same_v<T, __nv_bfloat16>); \
    SSM_WGMMA_AS("bf16.bf16", __VA_ARGS__);          \
  }

// An operand is MN-major if k runs across its rows in memory, and K-major if k runs along them.
// This form takes `a` from registers.
template <typename T, bool kMnMajorB>
__device__ __forceinline__ void wgmma(float (&d)[32], const uint32_t* a, uint64_t b, bool add) {
  SSM_WGMMA("{%33, %34, %35, %36}, %37, p, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
            "l"(b), "n"(int{kMnMajorB}))
}

// This form takes both operands from shared memory.
template <typename T, bool kMnMajorA, bool kMnMajorB>
__device__ __forceinline__ void wgmma(float (&d)[32], uint64_t a, uint64_t b, bool add) {
  SSM_WGMMA("%33, %34, p, 1, 1, %35, %36", "l"(a), "l"(b), "n"(int{kMnMajorA}), "n"(int{kMnMajorB}))
}

#undef SSM_FOUR
#undef SSM_WGMMA_AS
#undef SSM_WGMMA

// Keeps the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void fence_operand(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i]));
}

template <int kCount>
__device__ __forceinline__ void fence_operand(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i]));
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all of the warpgroup's committed groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace ssm::cuda::ptx

// For functions that the CPU and the CUDA kernels share.
#pragma once

#ifdef __CUDACC__
#define SSM_ANY_DEVICE __host__ __device__ __forceinline__
#define SSM_IN_KERNEL __device__ __forceinline__
#else
#define SSM_ANY_DEVICE inline
#define SSM_IN_KERNEL inline __attribute__((always_inline))
#endif

#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/common/device.h"

namespace ssm::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("ssm_cuda: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall with this GPU in TORCH_CUDA_ARCH_LIST; it needs sm_80 or later.";
  }
  cudaGetLastError();  // Or the next launch would report this failure again.
  throw std::runtime_error(message);
}

// Raises a kernel's limit on the current device. It never falls, as another thread or a captured
// graph may be about to launch the same kernel with more.
void allow_shared_bytes(const void* kernel, int bytes);

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

inline constexpr int64_t kMostOuterBlocks = 65535;

// An empty grid launches nothing. Few kernels use its other two axes, as those are so short.
template <typename Args>
void launch(void (*kernel)(Args), LaunchShape shape, StreamHandle stream, const Args& args,
            unsigned y_blocks = 1, unsigned z_blocks = 1) {
  constexpr int kDefaultSharedLimit = 48 * 1024;
  if (shape.blocks == 0 || y_blocks == 0 || z_blocks == 0) return;
  if (shape.blocks > INT32_MAX) throw std::runtime_error("ssm_cuda: more than 2^31 thread blocks");
  if (shape.shared_bytes > kDefaultSharedLimit) {
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  }
  kernel<<<dim3(static_cast<unsigned>(shape.blocks), y_blocks, z_blocks), shape.threads,
           shape.shared_bytes, static_cast<cudaStream_t>(stream)>>>(args);
  check(cudaGetLastError());
}

constexpr int kPortableCluster = 8;

// A cluster of more than one block needs sm_90, which also takes twice the portable size.
template <typename Args>
void launch_in_clusters(void (*kernel)(Args), LaunchShape shape, int cluster_blocks,
                        StreamHandle stream, const Args& args) {
  if (cluster_blocks == 1 || shape.blocks == 0 || shape.blocks > INT32_MAX)
    return launch(kernel, shape, stream, args);
  if (cluster_blocks > kPortableCluster)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(shape.blocks)),
                                  dim3(shape.threads),
                                  static_cast<size_t>(shape.shared_bytes),
                                  static_cast<cudaStream_t>(stream),
                                  &cluster,
                                  1};
  check(cudaLaunchKernelEx(&config, kernel, args));
}

__device__ __forceinline__ int64_t global_thread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

}  // namespace ssm::cuda

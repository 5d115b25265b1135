// A decoding step is a chain of kernels that each take a few microseconds, much of it to start. On
// Hopper a dependent kernel starts while the previous one still runs.
//
// Every thread of such a kernel calls join_previous_kernel before it reads or writes global memory,
// and before it returns. That goes for weights too, which the previous kernel may have cast. Until
// then it may compute addresses, and prefetch into L2.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/ptx/grid.cuh"

namespace ssm::cuda {

__device__ __forceinline__ void join_previous_kernel() {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
}

struct DependentGrid {
  unsigned y_blocks = 1, z_blocks = 1;
  unsigned cluster_blocks = 1;  // Along the first axis. More than one needs Hopper.
};

// This is `launch` for such a kernel.
template <typename Args>
void launch_dependent(void (*kernel)(Args), LaunchShape shape, StreamHandle stream,
                      const Args& args, DependentGrid grid = {}) {
  const bool is_usual =
      shape.blocks > 0 && shape.blocks <= INT32_MAX && grid.y_blocks > 0 && grid.z_blocks > 0;
  if (!is_usual || !current_device().hopper) {
    return launch(kernel, shape, stream, args, grid.y_blocks, grid.z_blocks);
  }
  if (shape.shared_bytes > 0) {
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster_blocks, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks), grid.y_blocks, grid.z_blocks);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  config.numAttrs = grid.cluster_blocks > 1 ? 2 : 1;
  check(cudaLaunchKernelEx(&config, kernel, args));
}

}  // namespace ssm::cuda

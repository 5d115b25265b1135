// Programmatic dependent launch. Before sm_90 these do nothing.
#pragma once

namespace ssm::cuda::ptx {

// Once all blocks have called this or ended, the stream's next kernel may start if it is dependent.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the stream's previous kernel has ended, and its writes can be seen.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ssm::cuda::ptx

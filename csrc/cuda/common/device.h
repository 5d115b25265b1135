// What a plan knows about a GPU. This header needs no CUDA toolkit.
#pragma once

namespace ssm::cuda {

struct Device {
  int multiprocessors;
  int shared_bytes;     // Shared memory of one multiprocessor.
  bool hopper = false;  // Whether it runs this build's wgmma kernels.
};

// The calling thread's current device.
Device current_device();

// A cudaStream_t.
using StreamHandle = void*;

}  // namespace ssm::cuda

#pragma once

#include "runners/cuda_steps.h"

namespace ssm::runners {

// This runner works on the calling thread's current GPU.
template <typename Memory>
class Cuda : public CudaSteps<Memory> {
 public:
  Cuda(const Memory& memory, cuda::StreamHandle stream, const Overrides& overrides,
       bool dry = false)
      : CudaSteps<Memory>(memory, stream, overrides, dry) {}

  using CudaSteps<Memory>::run;
};

}  // namespace ssm::runners

#pragma once

#include "runners/cuda_steps.h"
#include "runners/mamba2_step.h"

namespace ssm::runners {

// This runner works on the calling thread's current GPU.
template <typename Memory>
class Cuda : public CudaSteps<Memory> {
 public:
  Cuda(const Memory& memory, cuda::StreamHandle stream, const Overrides& overrides,
       bool dry = false)
      : CudaSteps<Memory>(memory, stream, overrides, dry) {}

  using CudaSteps<Memory>::run;

  // A dry run asks for the memory of the parts, which the stream of the real call may need.
  void run(mamba2_step::Params params) const {
    cuda::mamba2_step::Plan plan{};
    if (!this->dry()) plan = fitted_to_stream(params, this->plan_for(params), this->stream());
    if (plan.cluster_blocks == 0) return run_in_parts(*this, this->memory(), params);
    this->with_checked_step(params.mapping, params.rows(), [&] { this->run_plan(params, plan); });
  }
};

}  // namespace ssm::runners

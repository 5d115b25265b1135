// A Mamba-2 layer's step as one kernel on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/mamba2_step.h"

namespace ssm::cuda::mamba2_step {

using ssm::mamba2_step::Params;

struct Plan {
  // So many blocks share one group of one row. With none, the kernel does not suit the call, and
  // the runner launches the three operators' own.
  int cluster_blocks;

  static constexpr const char* kName = "mamba2_step";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("cluster_blocks", cluster_blocks);
  }
};

Plan plan(const Params& params, const Device& device, const NoOverrides&);

// A stream may have only part of the GPU, and then takes smaller clusters.
Plan fitted_to_stream(const Params& params, Plan plan, StreamHandle stream);

inline int64_t workspace_bytes(const Params&, const Plan&) { return 0; }
void run(const Params& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::mamba2_step

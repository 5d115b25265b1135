// The single step on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/state_update.h"

namespace ssm::cuda::state_update {

using ssm::state_update::Params;

struct Plan {
  bool aligned;       // Whether the state moves in 16-byte accesses.
  bool single_token;  // Whether the kernel of single_token.cu runs, and not the general one.

  static constexpr const char* kName = "state_update";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("aligned", aligned);
    visit("single_token", single_token);
  }
};

Plan plan(const Params& params, const Device& device, const NoOverrides&);
int64_t workspace_bytes(const Params& params, const Plan& plan);
void run(const Params& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::state_update

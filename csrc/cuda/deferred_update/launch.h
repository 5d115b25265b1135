// The step with deferred writes on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/deferred_update.h"

namespace ssm::cuda::deferred_update {

using ssm::deferred_update::Params;

// No choice here changes a bit of the results.
struct Plan {
  int warp_channels;  // A warp has so many channels of one head: 16, 32 or 64.
  int shared_bytes;

  static constexpr const char* kName = "deferred_update";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("warp_channels", warp_channels);
    visit("shared_bytes", shared_bytes);
  }
};

Plan plan(const Params& params, const Device& device, const NoOverrides&);
inline int64_t workspace_bytes(const Params&, const Plan&) { return 0; }
void run(const Params& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::deferred_update

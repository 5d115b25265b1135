// The step with deferred writes on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/deferred_update.h"

namespace ssm::cuda::deferred_update {

using ssm::deferred_update::Params;

// A block has a tile of whole heads of one group, or of some channels of one head. The plan does
// not depend on the batch.
struct Plan {
  int tile_heads;
  int tile_channels;  // It is a multiple of 8, and may exceed P.
  int shared_bytes;

  static constexpr const char* kName = "deferred_update";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("tile_heads", tile_heads);
    visit("tile_channels", tile_channels);
    visit("shared_bytes", shared_bytes);
  }
};

Plan plan(const Params& params, const Device& device, const NoOverrides&);
inline int64_t workspace_bytes(const Params&, const Plan&) { return 0; }
void run(const Params& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::deferred_update

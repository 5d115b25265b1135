// Mamba-3 in place on its four pools, on the current GPU, in the form of common/plan.h. A step is
// one kernel. A prefill is the scan between a Gather and a Scatter.
#pragma once

#include "cuda/common/plan.h"
#include "params/mamba3.h"
#include "params/workspace.h"

namespace ssm::cuda::mamba3_update {

using ssm::mamba3::States;
using ssm::mamba3::UpdateParams;

// Says whether the step's kernel takes this call. Under batch invariance, a sequence of one token
// needs the bits that the scan gives it in a packed batch. The step then takes only the calls that
// have no axis of time.
inline bool is_step(const UpdateParams& params, const Guarantees& guarantees) {
  const auto& scan = params.scan;
  return scan.shape.length == 1 && !scan.in.sequences.packed() &&
         (!guarantees.batch_invariant || scan.in.x.stride[1] == 0);
}

struct Plan {
  bool one_tile;          // Whether a head's state is a single tile that moves in 16-byte accesses.
  int ranks;              // The kernel has so many, and those that the call lacks are zero.
  int most_checked_rows;  // A call with more rows needs a kernel before it to check them.

  static constexpr const char* kName = "mamba3_update";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("one_tile", one_tile);
    visit("ranks", ranks);
    visit("most_checked_rows", most_checked_rows);
  }
};

// These three are the step.
Plan plan(const UpdateParams& params, const Device&, const NoOverrides&);
inline int64_t workspace_bytes(const UpdateParams&, const Plan&) { return 0; }
void run(const UpdateParams& params, const Plan& plan, void* workspace, StreamHandle stream);

// Returns float32 states for each row of a prefill.
States take_states(const UpdateParams& params, Workspace& workspace);

// Fills the scan's initial states from the pools. A row that is fresh or has no source gets zeros.
struct Gather {
  const UpdateParams& update;
};

// Writes the scan's final states to the pools, and fills the output of each row without a source.
struct Scatter {
  const UpdateParams& update;
};

inline NoPlan plan(const Gather&, const Device&, const NoOverrides&) { return {}; }
inline int64_t workspace_bytes(const Gather&, NoPlan) { return 0; }
void run(const Gather& gather, NoPlan, void* workspace, StreamHandle stream);

inline NoPlan plan(const Scatter&, const Device&, const NoOverrides&) { return {}; }
inline int64_t workspace_bytes(const Scatter&, NoPlan) { return 0; }
void run(const Scatter& scatter, NoPlan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::mamba3_update

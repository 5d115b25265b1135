// The norm on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/rms_norm.h"

namespace ssm::cuda::rms_norm {

using ssm::rms_norm::BackwardParams;
using ssm::rms_norm::ForwardParams;

struct Plan {
  int row_threads;    // This many threads share one group of one row.
  int block_rows;     // A block has this many such row groups.
  int64_t parts;      // The backward pass takes this many rows at a time. Each leaves partial sums.
  bool copies_ahead;  // Whether the backward pass has room for its next row in shared memory.

  static constexpr const char* kName = "rms_norm";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("row_threads", row_threads);
    visit("block_rows", block_rows);
    visit("parts", parts);
    visit("copies_ahead", copies_ahead);
  }
};

Plan plan(const ForwardParams& params, const Device& device, const NoOverrides&);
Plan plan(const BackwardParams& params, const Device& device, const NoOverrides&);

inline int64_t workspace_bytes(const ForwardParams&, const Plan&) { return 0; }
int64_t workspace_bytes(const BackwardParams& params, const Plan& plan);

void run(const ForwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);
void run(const BackwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::rms_norm

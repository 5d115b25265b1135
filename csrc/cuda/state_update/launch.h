// The single step on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/state_update.h"

namespace ssm::cuda::state_update {

using ssm::state_update::Params;

struct Plan {
  bool aligned;           // Whether the state moves in 16-byte accesses.
  bool thread_tiles;      // Whether a kernel on thread tiles runs, and not the general one.
  bool single_token;      // Whether that is the one of single_token.cu, and not of few_tokens.cu.
  int most_checked_rows;  // A call with more rows needs a kernel before it to check them.

  static constexpr const char* kName = "state_update";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("aligned", aligned);
    visit("thread_tiles", thread_tiles);
    visit("single_token", single_token);
    visit("most_checked_rows", most_checked_rows);
  }
};

Plan plan(const Params& params, const Device& device, const NoOverrides&);
int64_t workspace_bytes(const Params& params, const Plan& plan);
void run(const Params& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::state_update

// The single step on the CPU. These functions do not allocate.
#pragma once

#include "params/state_update.h"

namespace ssm::cpu::state_update {

using ssm::state_update::Params;

struct Plan {
  int threads;
};

Plan plan(const Params& params, int threads);
int64_t workspace_bytes(const Params& params, const Plan& plan);
void run(const Params& params, const Plan& plan, void* workspace);

}  // namespace ssm::cpu::state_update

// The norm on the CPU. These functions do not allocate.
#pragma once

#include "params/rms_norm.h"

namespace ssm::cpu::rms_norm {

using ssm::rms_norm::BackwardParams;
using ssm::rms_norm::ForwardParams;

// A task is some rows.
struct Plan {
  int64_t task_rows, tasks;
  int threads;
};

Plan plan(const ForwardParams& params, int threads);
Plan plan(const BackwardParams& params, int threads);

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan);
int64_t workspace_bytes(const BackwardParams& params, const Plan& plan);

void run(const ForwardParams& params, const Plan& plan, void* workspace);
void run(const BackwardParams& params, const Plan& plan, void* workspace);

}  // namespace ssm::cpu::rms_norm

// The convolution on the CPU. These functions do not allocate.
#pragma once

#include "params/causal_conv1d.h"

namespace ssm::cpu::causal_conv1d {

using ssm::causal_conv1d::BackwardParams;
using ssm::causal_conv1d::ForwardParams;
using ssm::causal_conv1d::UpdateParams;

// A task is some channels over the whole length of a batch row, or in the update of a sequence.
struct Plan {
  int64_t task_channels, row_tasks, tasks;
  int threads;
};

Plan plan(const ForwardParams& params, int threads);
Plan plan(const BackwardParams& params, int threads);
Plan plan(const UpdateParams& params, int threads);

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan);
int64_t workspace_bytes(const BackwardParams& params, const Plan& plan);
int64_t workspace_bytes(const UpdateParams& params, const Plan& plan);

void run(const ForwardParams& params, const Plan& plan, void* workspace);
void run(const BackwardParams& params, const Plan& plan, void* workspace);
void run(const UpdateParams& params, const Plan& plan, void* workspace);

}  // namespace ssm::cpu::causal_conv1d

// The convolution on the current GPU. These functions neither allocate nor synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/causal_conv1d.h"

namespace ssm::cuda::causal_conv1d {

using ssm::causal_conv1d::BackwardParams;
using ssm::causal_conv1d::ForwardParams;
using ssm::causal_conv1d::UpdateParams;

struct Plan {
  int multiprocessors;
  // For tests: the kernels of runs.cu at any size if positive, never if negative.
  int64_t forced_runs;
};

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan);
int64_t workspace_bytes(const BackwardParams& params, const Plan& plan);
int64_t workspace_bytes(const UpdateParams& params, const Plan& plan);

void run(const ForwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);
void run(const BackwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);
void run(const UpdateParams& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::causal_conv1d

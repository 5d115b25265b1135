// The convolution on the current GPU. These functions neither allocate nor synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/causal_conv1d.h"

namespace ssm::cuda::causal_conv1d {

using ssm::causal_conv1d::BackwardParams;
using ssm::causal_conv1d::ForwardParams;
using ssm::causal_conv1d::UpdateParams;

int64_t workspace_bytes(const ForwardParams& params);
int64_t workspace_bytes(const BackwardParams& params);
int64_t workspace_bytes(const UpdateParams& params);

void run(const ForwardParams& params, void* workspace, StreamHandle stream);
void run(const BackwardParams& params, void* workspace, StreamHandle stream);
void run(const UpdateParams& params, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::causal_conv1d

// The norm on the current GPU. These functions neither allocate nor synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/rms_norm.h"

namespace ssm::cuda::rms_norm {

using ssm::rms_norm::BackwardParams;
using ssm::rms_norm::ForwardParams;

inline int64_t workspace_bytes(const ForwardParams&) { return 0; }
int64_t workspace_bytes(const BackwardParams& params);

void run(const ForwardParams& params, void* workspace, StreamHandle stream);
void run(const BackwardParams& params, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::rms_norm

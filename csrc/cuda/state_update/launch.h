// The single step on the current GPU. These functions neither allocate nor synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/state_update.h"

namespace ssm::cuda::state_update {

using ssm::state_update::Params;

int64_t workspace_bytes(const Params& params);
void run(const Params& params, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::state_update

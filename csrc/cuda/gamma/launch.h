// Gamma on the current GPU. These functions neither allocate nor synchronise.
#pragma once

#include "cuda/common/device.h"
#include "params/gamma.h"

namespace ssm::cuda::gamma {

using ssm::gamma::ExponentialParams;
using ssm::gamma::RecurrenceParams;
using ssm::gamma::UpdateParams;

int64_t workspace_bytes(const ExponentialParams& params);
int64_t workspace_bytes(const RecurrenceParams& params);
int64_t workspace_bytes(const UpdateParams& params);

void run(const ExponentialParams& params, void* workspace, StreamHandle stream);
void run(const RecurrenceParams& params, void* workspace, StreamHandle stream);
void run(const UpdateParams& params, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::gamma

// The selective scan on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/selective_scan/plan.h"
#include "params/scan_update.h"

namespace ssm::cuda::selective_scan {

using ssm::selective_scan::BackwardParams;
using ssm::selective_scan::ForwardParams;

Plan plan(const ForwardParams& params, const Device& device, const Overrides& overrides);
Plan plan(const SelectiveScanUpdate& update, const Device& device, const Overrides& overrides);
Plan plan(const BackwardParams& params, const Device& device, const Overrides& overrides);

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan);
int64_t workspace_bytes(const SelectiveScanUpdate& update, const Plan& plan);
int64_t workspace_bytes(const BackwardParams& params, const Plan& plan);

void run(const ForwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);
void run(const SelectiveScanUpdate& update, const Plan& plan, void* workspace, StreamHandle stream);
void run(const BackwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::selective_scan

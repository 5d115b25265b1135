// The linear scan on the CPU. These functions do not allocate.
#pragma once

#include "cpu/common/sweep_plan.h"
#include "params/linear_scan.h"

namespace ssm::cpu::linear_scan {

using ssm::linear_scan::BackwardParams;
using ssm::linear_scan::ForwardParams;

SweepPlan plan(const ForwardParams& params, int threads);
SweepPlan plan(const BackwardParams& params, int threads);

inline int64_t workspace_bytes(const ForwardParams&, const SweepPlan&) { return 0; }
int64_t workspace_bytes(const BackwardParams& params, const SweepPlan& plan);

void run(const ForwardParams& params, const SweepPlan& plan, void* workspace);
void run(const BackwardParams& params, const SweepPlan& plan, void* workspace);

}  // namespace ssm::cpu::linear_scan

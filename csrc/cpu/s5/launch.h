// S5 on the CPU. These functions do not allocate.
#pragma once

#include "cpu/common/sweep_plan.h"
#include "params/s5.h"

namespace ssm::cpu::s5 {

using ssm::s5::BackwardParams;
using ssm::s5::ForwardParams;
using ssm::s5::UpdateParams;

SweepPlan plan(const ForwardParams& params, int threads);
SweepPlan plan(const BackwardParams& params, int threads);
int plan(const UpdateParams& params, int threads);  // The threads to use.

inline int64_t workspace_bytes(const ForwardParams&, const SweepPlan&) { return 0; }
int64_t workspace_bytes(const BackwardParams& params, const SweepPlan& plan);
inline int64_t workspace_bytes(const UpdateParams&, int) { return 0; }

void run(const ForwardParams& params, const SweepPlan& plan, void* workspace);
void run(const BackwardParams& params, const SweepPlan& plan, void* workspace);
void run(const UpdateParams& params, int threads, void* workspace);

}  // namespace ssm::cpu::s5

#include "cpu/rms_norm/kernels.h"

namespace ssm::cpu::rms_norm {
namespace {

// The tasks set the order of the parameters' sums, so they follow from the shape alone.
Plan plan_rows(const ssm::rms_norm::Shape& s, int threads) {
  constexpr int64_t kMostTasks = 64, kTaskElements = 1 << 14;
  const int64_t task_rows = std::max(ceil_div(s.rows(), kMostTasks),
                                     ceil_div(kTaskElements, std::max<int64_t>(s.width(), 1)));
  return {task_rows, s.size == 0 ? 0 : ceil_div(s.rows(), task_rows), std::max(threads, 1)};
}

}  // namespace

Plan plan(const ForwardParams& params, int threads) { return plan_rows(params.shape, threads); }
Plan plan(const BackwardParams& params, int threads) { return plan_rows(params.shape, threads); }

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Buffers(params.shape, plan, false, w); });
}

int64_t workspace_bytes(const BackwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Buffers(params.shape, plan, true, w); });
}

void run(const ForwardParams& params, const Plan& plan, void* memory) {
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(rms_norm_forward)(params, plan, Buffers(params.shape, plan, false, workspace));
}

void run(const BackwardParams& params, const Plan& plan, void* memory) {
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(rms_norm_backward)(params, plan, Buffers(params.shape, plan, true, workspace));
}

}  // namespace ssm::cpu::rms_norm

#include "cpu/linear_scan/kernels.h"

namespace ssm::cpu::linear_scan {
namespace {

template <typename Params>
SweepPlan plan_sweep(const Params& params, int threads) {
  const TensorView& b = params.in.b;
  return {params.shape, 2, b.stride[1] == 1 && b.stride[2] != 1, threads};
}

}  // namespace

// Streamed lines wait in a few buffers, so they come from fewer rows at a time.
SweepPlan plan(const ForwardParams& params, int threads) {
  SweepPlan plan = plan_sweep(params, threads);
  if (is_streamed(params.h)) plan.run_steps = SweepPlan::kStreamedRunSteps, plan.ahead *= 2;
  return plan;
}

SweepPlan plan(const BackwardParams& params, int threads) { return plan_sweep(params, threads); }

int64_t workspace_bytes(const BackwardParams& params, const SweepPlan&) {
  return Workspace::measure(
      [&](Workspace& w) { StepGradient(params.grad.a, params.shape.batch, w); });
}

void run(const ForwardParams& params, const SweepPlan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(linear_scan_forward)(params, plan);
}

void run(const BackwardParams& params, const SweepPlan& plan, void* memory) {
  Workspace workspace(memory);
  const StepGradient grad_a(params.grad.a, params.shape.batch, workspace);
  SSM_FOR_ACTIVE_ISA(linear_scan_backward)(params, plan, grad_a);
}

}  // namespace ssm::cpu::linear_scan

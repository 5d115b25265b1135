#include "cpu/common/pages.h"
#include "cpu/s5/kernels.h"

namespace ssm::cpu::s5 {
namespace {

template <typename Params>
SweepPlan plan_sweep(const Params& params, int threads) {
  constexpr int kStepCost = 32;
  const TensorView& dt = params.in.dynamics.dt;
  return {params.shape, kStepCost, dt.rank == 3 && dt.stride[1] == 1 && dt.stride[2] != 1, threads};
}

}  // namespace

SweepPlan plan(const ForwardParams& params, int threads) { return plan_sweep(params, threads); }
SweepPlan plan(const BackwardParams& params, int threads) { return plan_sweep(params, threads); }

int plan(const UpdateParams& params, int threads) {
  return useful_threads(2 * params.batch() * params.features() * params.modes(), threads);
}

int64_t workspace_bytes(const BackwardParams& params, const SweepPlan&) {
  return Workspace::measure([&](Workspace& w) { Buffers(params, w); });
}

void run(const ForwardParams& params, const SweepPlan& plan, void*) {
  map_pages({params.h}, plan.threads);
  SSM_FOR_ACTIVE_ISA(s5_forward)(params, plan);
}

void run(const BackwardParams& params, const SweepPlan& plan, void* memory) {
  map_pages({params.grad.Bx, params.grad.dt, params.grad.deltaA}, plan.threads);
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(s5_backward)(params, plan, Buffers(params, workspace));
}

void run(const UpdateParams& params, int threads, void*) {
  SSM_FOR_ACTIVE_ISA(s5_update)(params, threads);
}

}  // namespace ssm::cpu::s5

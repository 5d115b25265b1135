#include "cpu/common/pages.h"
#include "cpu/linear_scan/kernels.h"

namespace ssm::cpu::linear_scan {
namespace {

template <typename Params>
SweepPlan plan_sweep(const Params& params, int threads) {
  const TensorView& b = params.in.b;
  return {params.shape, 2, b.stride[1] == 1 && b.stride[2] != 1, threads};
}

// Whether the result is too large for the caches and contiguous in whole, aligned vectors, and all
// three tensors are float32 with contiguous channels.
bool is_streamed(const ForwardParams& params) {
  constexpr int64_t kLarge = 32 << 20, kVectorBytes = kMostLanes * sizeof(float);
  const TensorView& h = params.h;
  for (const TensorView* view : {&params.in.a, &params.in.b, &h}) {
    if (view->dtype != DType::kFloat32 || view->stride[view->rank - 1] != 1) return false;
  }
  const int64_t row = h.size[1] * h.size[2];
  return h.size[0] * row * int64_t{sizeof(float)} >= kLarge && h.stride[1] == h.size[2] &&
         (h.size[0] == 1 || h.stride[0] == row) && h.size[2] % kMostLanes == 0 &&
         reinterpret_cast<uintptr_t>(h.data) % kVectorBytes == 0;
}

}  // namespace

SweepPlan plan(const ForwardParams& params, int threads) { return plan_sweep(params, threads); }
SweepPlan plan(const BackwardParams& params, int threads) { return plan_sweep(params, threads); }

int64_t workspace_bytes(const BackwardParams& params, const SweepPlan&) {
  return Workspace::measure(
      [&](Workspace& w) { StepGradient(params.grad.a, params.shape.batch, w); });
}

void run(const ForwardParams& params, const SweepPlan& plan, void*) {
  map_pages({params.h}, plan.threads);
  if (is_streamed(params)) return SSM_FOR_ACTIVE_ISA(linear_scan_streamed)(params, plan);
  SSM_FOR_ACTIVE_ISA(linear_scan_forward)(params, plan);
}

void run(const BackwardParams& params, const SweepPlan& plan, void* memory) {
  map_pages({params.grad.a, params.grad.b}, plan.threads);
  Workspace workspace(memory);
  const StepGradient grad_a(params.grad.a, params.shape.batch, workspace);
  SSM_FOR_ACTIVE_ISA(linear_scan_backward)(params, plan, grad_a);
}

}  // namespace ssm::cpu::linear_scan

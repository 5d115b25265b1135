#include "cpu/selective_scan/launch.h"

#include "cpu/common/pages.h"
#include "cpu/selective_scan/kernels.h"

namespace ssm::cpu::selective_scan {
namespace {

Buffers cut_buffers(const ForwardParams& p, const Plan& plan, Workspace& workspace) {
  return Buffers(p.shape, plan, false, workspace);
}

Buffers cut_buffers(const BackwardParams& p, const Plan& plan, Workspace& workspace) {
  const Shape& s = p.shape;
  Buffers buffers(s, plan, true, workspace);
  if (p.grad.B.present() || p.grad.C.present()) {
    buffers.projection_sums = workspace.take<float>(plan.tasks * 2 * s.states * s.length);
  }
  buffers.parameter_sums = workspace.take<float>(s.batch * (s.states + 2) * s.dim);
  return buffers;
}

TensorView checkpoints_view(const ForwardParams& p) {
  if (!p.checkpoints) return {};
  return {p.checkpoints, DType::kFloat32, 1, {p.shape.checkpoint_floats()}, {1}};
}

}  // namespace

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { cut_buffers(params, plan, w); });
}

int64_t workspace_bytes(const BackwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { cut_buffers(params, plan, w); });
}

void run(const ForwardParams& params, const Plan& plan, void* memory) {
  Workspace workspace(memory);
  const auto kernel = params.only_summary() ? SSM_FOR_ACTIVE_ISA(selective_scan_summary)
                                            : SSM_FOR_ACTIVE_ISA(selective_scan_forward);
  map_pages({params.y, checkpoints_view(params)}, plan.threads);
  kernel(params, plan, cut_buffers(params, plan, workspace));
}

void run(const BackwardParams& params, const Plan& plan, void* memory) {
  Workspace workspace(memory);
  const auto kernel = params.only_summary() ? SSM_FOR_ACTIVE_ISA(selective_scan_adjoint_summary)
                                            : SSM_FOR_ACTIVE_ISA(selective_scan_backward);
  map_pages({params.grad.x, params.grad.dt, params.grad.z}, plan.threads);
  kernel(params, plan, cut_buffers(params, plan, workspace));
}

}  // namespace ssm::cpu::selective_scan

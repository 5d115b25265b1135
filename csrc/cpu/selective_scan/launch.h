// The selective scan on the CPU. These functions do not allocate.
#pragma once

#include "cpu/common/pages.h"
#include "cpu/selective_scan/kernels.h"

namespace ssm::cpu::selective_scan {

inline void map_results(const ForwardParams& p, int threads) {
  const TensorView checkpoints{.data = p.checkpoints,
                               .rank = 1,
                               .size = {p.checkpoints ? p.shape.checkpoint_floats() : 0},
                               .stride = {1}};
  map_pages({p.y, checkpoints}, threads);
}

inline void map_results(const BackwardParams& p, int threads) {
  map_pages({p.grad.x, p.grad.dt, p.grad.z, p.y}, threads);
}

template <typename Params>
int64_t workspace_bytes(const Params& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Buffers(params, plan, w); });
}

template <typename Params>
void run(const Params& params, const Plan& plan, void* memory) {
  map_results(params, plan.threads);
  Workspace workspace(memory);
  const Buffers buffers(params, plan, workspace);
  if (params.only_summary()) return SSM_FOR_ACTIVE_ISA(summary_kernel(params, plan, buffers));
  SSM_FOR_ACTIVE_ISA(selective_scan_kernel(params, plan, buffers));
}

inline int64_t workspace_bytes(const SelectiveScanUpdate& update, const Plan& plan) {
  return workspace_bytes(update.scan, plan);
}

inline void run(const SelectiveScanUpdate& update, const Plan& plan, void* memory) {
  map_results(update.scan, plan.threads);
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(selective_scan_kernel(update, plan, Buffers(update.scan, plan, workspace)));
}

}  // namespace ssm::cpu::selective_scan

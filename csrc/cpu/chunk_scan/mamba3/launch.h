// Mamba-3's scan, prefill and step on the CPU. These functions do not allocate.
#pragma once

#include "cpu/chunk_scan/mamba3/kernels.h"
#include "cpu/common/pages.h"

namespace ssm::cpu::mamba3 {

inline int64_t workspace_bytes(const ForwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Buffers(params, plan, w); });
}

inline void run(const ForwardParams& params, const Plan& plan, void* memory) {
  map_pages({params.y}, plan.threads);
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(mamba3_kernel(params, plan, Buffers(params, plan, workspace)));
}

inline int64_t workspace_bytes(const BackwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Buffers(params, plan, w); });
}

inline void run(const BackwardParams& params, const Plan& plan, void* memory) {
  map_pages({params.grad.x, params.grad.z}, plan.threads);
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(mamba3_kernel(params, plan, Buffers(params, plan, workspace)));
}

inline int64_t workspace_bytes(const UpdateParams& update, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) {
    StepBuffers(update.scan.shape, plan.threads, w);
    if (!is_step(update)) Buffers(update.scan, plan, w);
  });
}

inline void run(const UpdateParams& update, const Plan& plan, void* memory) {
  Workspace workspace(memory);
  const StepBuffers steps(update.scan.shape, plan.threads, workspace);
  if (is_step(update)) return SSM_FOR_ACTIVE_ISA(mamba3_step_kernel(update, plan.threads, steps));
  map_pages({update.scan.y}, plan.threads);
  const Buffers buffers(update.scan, plan, workspace);
  SSM_FOR_ACTIVE_ISA(mamba3_prefill_kernel(update, plan, buffers, steps));
}

}  // namespace ssm::cpu::mamba3

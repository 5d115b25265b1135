// The chunk scan on the CPU. These functions do not allocate.
#pragma once

#include "cpu/chunk_scan/kernels.h"
#include "cpu/common/pages.h"

namespace ssm::cpu::chunk_scan {

inline void map_results(const ForwardParams& p, int threads) { map_pages({p.y}, threads); }

inline void map_results(const BackwardParams& p, int threads) {
  map_pages({p.grad.x, p.grad.z}, threads);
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
  SSM_FOR_ACTIVE_ISA(chunk_scan_kernel(params, plan, buffers));
}

inline int64_t workspace_bytes(const ChunkScanUpdate& update, const Plan& plan) {
  return workspace_bytes(update.scan, plan);
}

inline void run(const ChunkScanUpdate& update, const Plan& plan, void* memory) {
  map_results(update.scan, plan.threads);
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(chunk_scan_kernel(update, plan, Buffers(update.scan, plan, workspace)));
}

}  // namespace ssm::cpu::chunk_scan

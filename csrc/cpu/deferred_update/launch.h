// The step with deferred writes on the CPU. These functions do not allocate.
#pragma once

#include "cpu/deferred_update/kernels.h"

namespace ssm::cpu::deferred_update {

// The plan is the number of threads to use.
inline int plan(const Params& params, int threads) {
  const auto& s = params.shape;
  const int64_t passes = std::max<int64_t>(s.max_tokens, 1);
  return useful_threads(params.rows.count * passes * s.heads * s.head_dim * s.states, threads);
}

inline int64_t workspace_bytes(const Params& params, int threads) {
  return Workspace::measure([&](Workspace& w) { Buffers(params, threads, w); });
}

inline void run(const Params& params, int threads, void* memory) {
  Workspace workspace(memory);
  const Buffers buffers(params, threads, workspace);
  SSM_FOR_ACTIVE_ISA(deferred_update_kernel(params, threads, buffers));
}

}  // namespace ssm::cpu::deferred_update

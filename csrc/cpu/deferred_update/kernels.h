// What the launcher hands to the kernel of each instruction set.
#pragma once

#include "cpu/common/isa.h"
#include "params/deferred_update.h"
#include "params/workspace.h"

namespace ssm::cpu::deferred_update {

using ssm::deferred_update::Params;

// Each thread has rows of N floats: one for each entry's B, and one for each token's C.
struct Buffers {
  int64_t row_floats, thread_floats;
  float* threads;

  Buffers(const Params& p, int thread_count, Workspace& workspace)
      : row_floats(round_up_to_vectors(p.shape.states)),
        thread_floats((p.shape.entries + p.shape.max_tokens) * row_floats),
        threads(workspace.take<float>(thread_count * thread_floats)) {}
};

}  // namespace ssm::cpu::deferred_update

SSM_DECLARE_FOR_EACH_ISA(void deferred_update_kernel(const deferred_update::Params&, int threads,
                                                     const deferred_update::Buffers&);)

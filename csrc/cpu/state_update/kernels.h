// What the launcher hands to the kernel of each instruction set.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/state_update/launch.h"
#include "params/workspace.h"

namespace ssm::cpu::state_update {

// A thread's rows of N floats: B, C, and the states and the A of a vector of channels.
struct Buffers {
  int64_t row_floats, thread_floats;
  float* threads;

  Buffers(const Params& p, const Plan& plan, Workspace& workspace)
      : row_floats(in_whole_vectors(p.shape.states)),
        thread_floats((2 + 2 * kMostLanes) * row_floats),
        threads(workspace.take<float>(plan.threads * thread_floats)) {}
};

}  // namespace ssm::cpu::state_update

SSM_DECLARE_FOR_EACH_ISA(void update_states(const state_update::Params&, const state_update::Plan&,
                                            const state_update::Buffers&);)

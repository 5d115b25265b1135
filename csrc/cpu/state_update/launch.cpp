#include "cpu/state_update/kernels.h"

namespace ssm::cpu::state_update {

Plan plan(const Params& params, int threads) {
  const auto& s = params.shape;
  const int64_t cost = params.one_rate_a_channel() ? 1 : 6;
  return {useful_threads(cost * s.batch * s.tokens * s.heads * s.head_dim * s.states, threads)};
}

int64_t workspace_bytes(const Params& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Buffers(params, plan, w); });
}

void run(const Params& params, const Plan& plan, void* memory) {
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(update_states)(params, plan, Buffers(params, plan, workspace));
}

}  // namespace ssm::cpu::state_update

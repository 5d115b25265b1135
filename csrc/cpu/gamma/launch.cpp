#include "cpu/gamma/kernels.h"

namespace ssm::cpu::gamma {

int64_t workspace_bytes(const RecurrenceParams& params, int) {
  return Workspace::measure([&](Workspace& w) { Powers(params, w); });
}

void run(const RecurrenceParams& params, int threads, void* memory) {
  if (!params.has_work()) return;
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(gamma_recurrence)(params, Powers(params, workspace), threads);
}

int plan(const UpdateParams& p, int threads) {
  return useful_threads(p.batch() * p.hidden() * (p.hidden() + 2 * p.features()), threads);
}

int64_t workspace_bytes(const UpdateParams& params, int) {
  return Workspace::measure([&](Workspace& w) { params.next_state(w); });
}

void run(const UpdateParams& params, int threads, void* memory) {
  Workspace workspace(memory);
  SSM_FOR_ACTIVE_ISA(gamma_update)(params, params.next_state(workspace), threads);
}

}  // namespace ssm::cpu::gamma

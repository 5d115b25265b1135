#include "cpu/chunk_scan/launch.h"

#include "cpu/chunk_scan/kernels.h"
#include "cpu/common/pages.h"

namespace ssm::cpu::chunk_scan {
namespace {

Buffers cut_buffers(const ForwardParams& p, const Plan& plan, Workspace& workspace) {
  return Buffers(p.shape, plan, 0, workspace);
}

Buffers cut_buffers(const BackwardParams& p, const Plan& plan, Workspace& workspace) {
  const Shape& s = p.shape;
  // chunk_readout has no dt and carries nothing. It keeps only the states that it is reading.
  const int64_t kept_steps = p.in.dt.present() ? std::min(plan.segment_steps, s.length) : 1;
  Buffers buffers(s, plan, ceil_div(kept_steps, kChunkSteps), workspace);
  if (p.grad.B.present() || p.grad.C.present()) {
    const int64_t chunks = plan.tasks * ceil_div(s.length, kChunkSteps);
    buffers.projection_sums = workspace.take<float>(chunks * 2 * s.states * kChunkSteps);
  }
  buffers.parameter_sums =
      workspace.take<float>(s.batch * span_count(s) * s.heads * (2 + s.head_dim));
  return buffers;
}

void map_results(const ForwardParams& p, int threads) { map_pages({p.y}, threads); }

void map_results(const BackwardParams& p, int threads) { map_pages({p.grad.x, p.grad.z}, threads); }

template <typename Params>
void launch(Kernel<Params>* kernel, const Params& params, const Plan& plan, void* memory) {
  map_results(params, plan.threads);
  Workspace workspace(memory);
  kernel(params, plan, cut_buffers(params, plan, workspace));
}

}  // namespace

Scratch Buffers::scratch(const Shape& s, const Plan& plan, int thread) const {
  Workspace workspace(threads + thread * thread_bytes);
  return Scratch(s, plan, kept_chunks, workspace);
}

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { cut_buffers(params, plan, w); });
}

int64_t workspace_bytes(const BackwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { cut_buffers(params, plan, w); });
}

void run(const ForwardParams& params, const Plan& plan, void* memory) {
  launch(SSM_FOR_ACTIVE_ISA(chunk_scan_forward), params, plan, memory);
}

void run(const BackwardParams& params, const Plan& plan, void* memory) {
  launch(SSM_FOR_ACTIVE_ISA(chunk_scan_backward), params, plan, memory);
}

void run(const StatesParams& params, const Plan& plan, void* memory) {
  launch(SSM_FOR_ACTIVE_ISA(chunk_states_forward), params, plan, memory);
}

void run(const StatesBackwardParams& params, const Plan& plan, void* memory) {
  launch(SSM_FOR_ACTIVE_ISA(chunk_states_backward), params, plan, memory);
}

void run(const ReadoutParams& params, const Plan& plan, void* memory) {
  launch(SSM_FOR_ACTIVE_ISA(chunk_readout_forward), params, plan, memory);
}

void run(const ReadoutBackwardParams& params, const Plan& plan, void* memory) {
  launch(SSM_FOR_ACTIVE_ISA(chunk_readout_backward), params, plan, memory);
}

}  // namespace ssm::cpu::chunk_scan

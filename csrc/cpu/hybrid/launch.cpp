#include "cpu/hybrid/kernels.h"

namespace ssm::cpu::hybrid {
namespace {

int64_t elements(const TensorView& view) {
  int64_t count = 1;
  for (int axis = 0; axis < view.rank; ++axis) count *= view.size[axis];
  return count;
}

Plan plan_for(const TensorView& view, int threads) {
  constexpr int kElementWork = 4;
  return {useful_threads(kElementWork * elements(view), threads)};
}

}  // namespace

Plan plan(const SwigluParams& p, int threads) { return plan_for(p.a, threads); }
Plan plan(const SwigluBackwardParams& p, int threads) { return plan_for(p.a, threads); }
Plan plan(const SoftmaxParams& p, int threads) { return plan_for(p.x, threads); }
Plan plan(const SoftmaxBackwardParams& p, int threads) { return plan_for(p.y, threads); }
Plan plan(const DropoutParams& p, int threads) { return plan_for(p.x, threads); }
Plan plan(const RopeParams& p, int threads) { return plan_for(p.from[0], threads); }
Plan plan(const MergeParams& p, int threads) { return plan_for(p.parts, threads); }

// The splits set the order of the sums, so they follow from the shape alone.
DecodePlan plan(const DecodeParams& p, int threads) {
  constexpr int64_t kTasks = 64, kLeastSteps = 256, kMostSteps = 4096;
  const int64_t wanted =
      ceil_div(p.length() * p.k.size[0] * p.k.size[1], kTasks * kTileSteps) * kTileSteps;
  const int64_t length =
      p.split_length > 0 ? p.split_length : std::clamp(wanted, kLeastSteps, kMostSteps);
  return {useful_threads(elements(p.q) * p.length(), threads), length,
          ceil_div(p.length(), length)};
}

int64_t workspace_bytes(const DecodeParams& p, const DecodePlan& plan) {
  return Workspace::measure([&](Workspace& w) { DecodeBuffers(p, plan, w); });
}

void run(const SwigluParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_swiglu)(p, plan.threads);
}

void run(const SwigluBackwardParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_swiglu_backward)(p, plan.threads);
}

void run(const SoftmaxParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_softmax)(p, plan.threads);
}

void run(const SoftmaxBackwardParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_softmax_backward)(p, plan.threads);
}

void run(const DropoutParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_dropout)(p, plan.threads);
}

void run(const RopeParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_rope)(p, plan.threads);
}

void run(const MergeParams& p, const Plan& plan, void*) {
  SSM_FOR_ACTIVE_ISA(hybrid_merge)(p, plan.threads);
}

void run(const DecodeParams& p, const DecodePlan& plan, void* memory) {
  Workspace workspace(memory);
  const DecodeBuffers buffers(p, plan, workspace);
  SSM_FOR_ACTIVE_ISA(hybrid_decode)(p, plan, buffers);
  run(buffers.splits, hybrid::plan(buffers.splits, plan.threads), nullptr);
}

}  // namespace ssm::cpu::hybrid

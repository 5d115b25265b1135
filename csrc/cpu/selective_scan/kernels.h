// What the launcher hands to the kernels of each instruction set.
#pragma once

#include <type_traits>

#include "cpu/common/isa.h"
#include "cpu/selective_scan/plan.h"
#include "params/workspace.h"

namespace ssm::cpu::selective_scan {

using ssm::selective_scan::kTileSteps;

// The memory whose size depends on N. Its layout is the same for every instruction set.
struct Buffers {
  // A thread has these arrays, each of N * kMaxTaskChannels floats.
  enum StateArray { kBase2A, kStates, kGradStates, kGradA, kStateArrays };

  int64_t thread_floats;
  float* threads;

  // The tasks leave partial sums here. These are null in the forward pass, or if nobody needs them.
  float* grad_BC_partials = nullptr;    // (tasks, 2, N, length)
  float* parameter_partials = nullptr;  // (batch, N + 2, dim): the gradients of A, D and dt_bias

  template <typename Params>
  Buffers(const Params& p, const Plan& plan, Workspace& workspace) {
    constexpr bool kIsBackward = std::is_same_v<Params, BackwardParams>;
    const Shape& s = p.shape;
    // A run has its B and C, and in the backward pass a vector of terms for each of their
    // gradients.
    const int64_t run_floats = 2 * kTileSteps * (kIsBackward ? 1 + kMaxLanes : 1);
    thread_floats = s.states * (kStateArrays * kMaxTaskChannels + run_floats);
    threads = workspace.take<float>(plan.threads * thread_floats);
    if constexpr (kIsBackward) {
      if (p.grad.B.present() || p.grad.C.present()) {
        grad_BC_partials = workspace.take<float>(plan.tasks * 2 * s.states * s.length);
      }
      parameter_partials = workspace.take<float>(s.batch * (s.states + 2) * s.dim);
    }
  }
};

template <typename Params>
using Kernel = void(const Params&, const Plan&, const Buffers&);

}  // namespace ssm::cpu::selective_scan

SSM_DECLARE_FOR_EACH_ISA(
    selective_scan::Kernel<selective_scan::ForwardParams> selective_scan_kernel, summary_kernel;)
SSM_DECLARE_FOR_EACH_ISA(
    selective_scan::Kernel<selective_scan::BackwardParams> selective_scan_kernel, summary_kernel;)
SSM_DECLARE_FOR_EACH_ISA(selective_scan::Kernel<SelectiveScanUpdate> selective_scan_kernel;)

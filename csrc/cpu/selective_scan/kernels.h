// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/selective_scan/launch.h"
#include "params/workspace.h"

namespace ssm::cpu::selective_scan {

using ssm::selective_scan::kTileSteps;

// Memory whose size depends on N. Its layout is the same for every instruction set.
struct Buffers {
  // A thread's arrays, each of N * kMaxTaskChannels floats.
  enum StateArray { kRates, kStates, kCarries, kRateSums, kStateArrays };

  int64_t thread_floats;
  float* threads;

  // What each task leaves for the sums over tasks. Null in the forward pass or if not wanted.
  float* projection_sums = nullptr;  // (tasks, 2, N, length)
  float* parameter_sums = nullptr;   // (batch, N + 2, dim): dA, dD and the bias

  Buffers(const Shape& s, const Plan& plan, bool backward, Workspace& workspace) {
    // B and C of a run, and in the backward pass a vector of each of their gradients' terms.
    const int64_t run_floats = 2 * kTileSteps * (backward ? 1 + kMinTaskChannels : 1);
    thread_floats = s.states * (kStateArrays * kMaxTaskChannels + run_floats);
    threads = workspace.take<float>(plan.threads * thread_floats);
  }
};

template <typename Params>
using Kernel = void(const Params&, const Plan&, const Buffers&);

}  // namespace ssm::cpu::selective_scan

SSM_DECLARE_FOR_EACH_ISA(
    selective_scan::Kernel<selective_scan::ForwardParams> selective_scan_forward;)
SSM_DECLARE_FOR_EACH_ISA(
    selective_scan::Kernel<selective_scan::ForwardParams> selective_scan_summary;)
SSM_DECLARE_FOR_EACH_ISA(
    selective_scan::Kernel<selective_scan::BackwardParams> selective_scan_backward;)
SSM_DECLARE_FOR_EACH_ISA(
    selective_scan::Kernel<selective_scan::BackwardParams> selective_scan_adjoint_summary;)

// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/rms_norm/launch.h"
#include "params/workspace.h"

namespace ssm::cpu::rms_norm {

struct Buffers {
  // What a thread keeps of one group between its two passes.
  enum Array { kInput, kGate, kGateSlope, kIncoming, kArrays };

  int64_t group_floats;
  float* threads;
  float* parameter_sums;  // (tasks, 2, groups, group_floats): of the weight and the bias

  Buffers(const ssm::rms_norm::Shape& s, const Plan& plan, bool backward, Workspace& workspace)
      : group_floats(in_whole_vectors(s.size)),
        threads(workspace.take<float>(plan.threads * kArrays * group_floats)),
        parameter_sums(workspace.take<float>(backward * plan.tasks * 2 * s.groups * group_floats)) {
  }
};

}  // namespace ssm::cpu::rms_norm

SSM_DECLARE_FOR_EACH_ISA(void rms_norm_forward(const rms_norm::ForwardParams&,
                                               const rms_norm::Plan&, const rms_norm::Buffers&);
                         void rms_norm_backward(const rms_norm::BackwardParams&,
                                                const rms_norm::Plan&, const rms_norm::Buffers&);)

// What the launcher hands to the kernels of each instruction set.
#pragma once

#include "cpu/causal_conv1d/launch.h"
#include "cpu/common/isa.h"
#include "params/workspace.h"

namespace ssm::cpu::causal_conv1d {

using ssm::causal_conv1d::Shape;

inline constexpr int kRunSteps = 32;

struct Buffers {
  // Of each channel: its filter, which is the weights and the bias, and the inputs before a run.
  // The backward pass has as many again for their gradients.
  int64_t channel_floats;
  int64_t thread_floats;  // Those, and two windows of one vector of channels.
  float* threads;
  float* filter_sums;  // (batch, width + 1, dim)

  Buffers(const Shape& s, const Plan& plan, bool backward, Workspace& workspace)
      : channel_floats((1 + backward) * (s.width + 1 + s.kept)),
        thread_floats(plan.task_channels * channel_floats + 2 * kMostLanes * (s.kept + kRunSteps)),
        threads(workspace.take<float>(plan.threads * thread_floats)),
        filter_sums(workspace.take<float>(backward * s.batch * (s.width + 1) * s.dim)) {}
};

}  // namespace ssm::cpu::causal_conv1d

SSM_DECLARE_FOR_EACH_ISA(
    void conv_forward(const causal_conv1d::ForwardParams&, const causal_conv1d::Plan&,
                      const causal_conv1d::Buffers&);
    void conv_backward(const causal_conv1d::BackwardParams&, const causal_conv1d::Plan&,
                       const causal_conv1d::Buffers&);
    void conv_update(const causal_conv1d::UpdateParams&, const causal_conv1d::Plan&,
                     const causal_conv1d::Buffers&);)

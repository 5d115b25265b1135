// A Mamba-2 layer's step as three operators, for any device and any call.
#pragma once

#include "params/mamba2_step.h"
#include "params/workspace.h"

namespace ssm::runners {

template <typename Device, typename Memory>
void run_in_parts(const Device& device, const Memory& memory, const mamba2_step::Params& params) {
  TensorView convolved, scanned;
  const auto cut = [&](Workspace& workspace) {
    convolved = workspace.take_contiguous(params.in.xBC);
    scanned = params.has_norm() ? workspace.take_contiguous(params.y) : params.y;
  };
  memory.with_workspace(Workspace::measure(cut), [&](void* buffers) {
    Workspace workspace(buffers);
    cut(workspace);
    device.run(params.convolution(convolved));
    if (params.deferred) {
      device.run(params.deferred_step(convolved, scanned));
    } else {
      device.run(params.plain_step(convolved, scanned));
    }
    if (params.has_norm()) device.run(params.norm(scanned));
  });
}

}  // namespace ssm::runners

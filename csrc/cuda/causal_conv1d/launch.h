// The convolution on the current GPU, in the form of common/plan.h.
#pragma once

#include "cuda/common/plan.h"
#include "params/causal_conv1d.h"

namespace ssm::cuda::causal_conv1d {

using ssm::causal_conv1d::BackwardParams;
using ssm::causal_conv1d::ForwardParams;
using ssm::causal_conv1d::UpdateParams;

struct Overrides {
  // If positive, the thread-tile kernels run wherever they can. If negative, they never run.
  int thread_tiles = 0;

  static constexpr const char* kName = "causal_conv1d";

  template <typename Visit>
  void fields(Visit visit) {
    visit("thread_tiles", thread_tiles);
  }
};

struct Plan {
  bool any_width;  // Whether the filter is too wide for registers. The next two then do not count.
  bool channel_last;      // Whether the channels of x are closer together than its steps.
  bool thread_tiles;      // Whether the kernels of thread_tiles.cu replace the streaming ones.
  bool vector_channels;   // Whether a thread of the update has 16 bytes of channels, and not one.
  int most_checked_rows;  // An update with more rows needs a kernel before it to check them.
  int multiprocessors;

  static constexpr const char* kName = "causal_conv1d";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("any_width", any_width);
    visit("channel_last", channel_last);
    visit("thread_tiles", thread_tiles);
    visit("vector_channels", vector_channels);
    visit("most_checked_rows", most_checked_rows);
  }
};

Plan plan(const ForwardParams& params, const Device& device, const Overrides& overrides);
Plan plan(const BackwardParams& params, const Device& device, const Overrides& overrides);
Plan plan(const UpdateParams& params, const Device& device, const Overrides& overrides);

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan);
int64_t workspace_bytes(const BackwardParams& params, const Plan& plan);
int64_t workspace_bytes(const UpdateParams& params, const Plan& plan);

void run(const ForwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);
void run(const BackwardParams& params, const Plan& plan, void* workspace, StreamHandle stream);
void run(const UpdateParams& params, const Plan& plan, void* workspace, StreamHandle stream);

}  // namespace ssm::cuda::causal_conv1d

// Decides whether the scans for few states can move a call's activations, and how.
#pragma once

#include <climits>

#include "cuda/selective_scan/few_states/args.cuh"

namespace ssm::cuda::selective_scan::few_states {

// See Workload::plain_rows. Within a block, an element's offset must also fit 32 bits.
inline bool have_plain_rows(const Shape& shape, const Sequences& sequences, Views activations) {
  const int64_t channel_stride = (*activations.begin())->stride[kChannelAxis];
  const auto is_plain = [&](const TensorView* view) {
    return !view->present() ||
           (view->stride[kStepAxis] == 1 && view->stride[kChannelAxis] == channel_stride);
  };
  constexpr int64_t kLimit = INT_MAX / (2 * kMaxBlockChannels);
  return !sequences.packed() && std::all_of(activations.begin(), activations.end(), is_plain) &&
         std::max({std::abs(channel_stride), shape.length, shape.dim}) <= kLimit;
}

inline Extras extras_of(const Shape& shape, const ssm::selective_scan::Inputs& in, const Plan& plan,
                        Views activations) {
  const auto has_quads = [](const TensorView* view) {
    if (!view->present()) return true;
    const int64_t first = reinterpret_cast<uintptr_t>(view->data) / element_bytes(view->dtype);
    return (first | view->stride[kBatchAxis] | view->stride[kChannelAxis]) % kQuad == 0;
  };
  Extras extras{};
  extras.block_channels = plan.few_states_channels;
  extras.channel_stride = static_cast<int>(in.x.stride[kChannelAxis]);
  extras.begin = static_cast<int>(in.reverse ? shape.tiles() * kTileSteps - shape.length : 0);
  extras.end = extras.begin + static_cast<int>(shape.length);
  extras.has_quads = !in.reverse && shape.length % kQuad == 0 &&
                     std::all_of(activations.begin(), activations.end(), has_quads);
  extras.bc[0] = DeviceView<4, Strides::kBytes>(ssm::selective_scan::grouped(in.B));
  extras.bc[1] = DeviceView<4, Strides::kBytes>(ssm::selective_scan::grouped(in.C));
  return extras;
}

}  // namespace ssm::cuda::selective_scan::few_states

// dt and A as the small kernels read them.
#pragma once

#include "cuda/chunk_scan/plan.h"
#include "cuda/common/dt.cuh"
#include "cuda/common/elements.cuh"

namespace ssm::cuda::chunk_scan {

// Below this log2, a step's decay is zero in float32 anyway. Without the bound, one huge dt would
// swamp the running sums, and spoil the differences between all later ones.
inline constexpr float kLeastExponent = -128.0f;

// dt has its heads side by side, and the tile kernels have time so. A block therefore turns a
// panel of a chunk's steps by 32 heads around in shared memory.
inline constexpr int kPanelHeads = kWarpSize, kPanelWarps = 8;
inline constexpr int kPanelThreads = kPanelWarps * kWarpSize;
inline constexpr int kThreadSteps = kChunkSteps / kPanelWarps;
using Panel = float[kPanelHeads][kChunkSteps + 1];

struct Decays {
  Elements<3> dt;
  Elements<1> A, bias;
  DtTransform transform;

  explicit Decays(const ssm::chunk_scan::Inputs& in)
      : dt(in.dt), A(in.A), bias(in.dt_bias), transform(in.dt_transform) {}

  // The steps from `first` on. Those from `end` on have dt = 0 and slope = 0.
  template <int kCount>
  __device__ __forceinline__ void load(float (&values)[kCount], float (&slope)[kCount],
                                       int64_t batch, int64_t head, int64_t first,
                                       int64_t end) const {
    dt.gather(values,
              [&](int i) { return first + i < end ? dt.offset(batch, first + i, head) : kAbsent; });
    const float shift = first < end ? bias.load(head) : 0.0f;
#pragma unroll
    for (float& value : values) value += shift;
    transform_dt(transform, values, slope);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first + i >= end) values[i] = slope[i] = 0.0f;
    }
  }
};

}  // namespace ssm::cuda::chunk_scan

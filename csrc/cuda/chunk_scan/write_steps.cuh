// What the kernels that prepare a recurrence's steps share.
#pragma once

#include <algorithm>

#include "cuda/chunk_scan/dt.cuh"
#include "cuda/chunk_scan/steps.cuh"

namespace ssm::cuda::chunk_scan {

// Returns how many blocks a batch row has along time, for each `block_heads` of its heads.
inline int64_t step_blocks(const Problem& p, int block_heads) {
  constexpr int64_t kEnoughBlocks = 4096;  // Beyond these, warps loop over several chunks.
  const int64_t chunk_blocks = p.shape.batch * ceil_div(p.shape.heads, block_heads);
  return std::min(expected_chunks(p), ceil_div(kEnoughBlocks, std::max<int64_t>(chunk_blocks, 1)));
}

// A warp writes a chunk's steps, of which a lane has `lane` and `lane + 32`. log_decay(i)
// gives the natural logarithm of the decay of its i-th.
template <typename Sum, typename LogDecay>
__device__ __forceinline__ void write_steps(Step* out, const float (&dt)[2], LogDecay log_decay,
                                            int count, bool counts_from_start) {
  constexpr bool kPrecise = std::is_same_v<Sum, double>;
  constexpr auto kToBase2 = static_cast<Sum>(1.4426950408889634);
  const int lane = tiles::lane();
  Sum sum[2];
  for (int i = 0; i < 2; ++i) {
    const int step = lane + i * kWarpSize;
    const Sum exponent = step < count ? log_decay(i) * kToBase2 : Sum{0};
    sum[i] = scan_warp(exponent < kMinLog2Decay ? Sum{kMinLog2Decay} : exponent);
  }
  sum[1] += __shfl_sync(kAllLanes, sum[0], kWarpSize - 1);
  const Sum total = __shfl_sync(kAllLanes, sum[1], kWarpSize - 1);
  for (int i = 0; i < 2; ++i) {
    const Sum cumsum = counts_from_start ? sum[i] : sum[i] - total;
    const auto rounded = static_cast<float>(cumsum);
    Step step{};
    step.cumsum = rounded;
    step.dt = dt[i];
    if constexpr (kPrecise) {
      // The hardware's exp2 has a bias, which would add up over the chunks of a slow decay.
      step.from_start = static_cast<float>(exp2(sum[i]));
      step.extra = static_cast<float>(cumsum - rounded);
    } else {
      step.from_start = ptx::exp2(sum[i]);
      step.extra = dt[i] * ptx::exp2(total - sum[i]);
    }
    if (lane + i * kWarpSize < count) out[lane + i * kWarpSize] = step;
  }
}

}  // namespace ssm::cuda::chunk_scan

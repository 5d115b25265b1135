// In float16 a consumer's state stays scaled from one chunk to the next, each row by its own power
// of two. One scale serves two operands: the weighted x that is added to the state, and the state
// itself in the next chunk's S C^T. It is chosen for the larger of the weighted x and the decayed
// state. The headroom is for B, and keep_in_range takes care of a B that needs more.
#pragma once

#include "cuda/chunk_scan/block.cuh"

namespace ssm::cuda::chunk_scan {

struct UpdateScaling {
  RowFactors scale;
  bool x_is_finite = true;  // This is the same for the whole warp.
};

// Returns the largest magnitude among the thread's values in each of its two rows, or a NaN.
__device__ __forceinline__ float2 row_amax_or_nan(const Fragment<__half>& x) {
  const auto pair = [&](int i) { return __habs2(pair_of<__half2>(x.words[i])); };
  __half2 amax[] = {pair(0), pair(1)};
  unrolled<kThreadValues / 2 - 2>(
      [&](int i) { amax[i % 2] = __hmax2_nan(amax[i % 2], pair(i + 2)); });
  return __half22float2(
      __hmax2_nan(__lows2half2(amax[0], amax[1]), __highs2half2(amax[0], amax[1])));
}

// Returns the largest magnitude among a chunk's weights. Whole warps must call it.
__device__ __forceinline__ float weight_amax(const Step* steps) {
  const auto weight = [&](int step) { return fabsf(steps[step].weight<__half>(false)); };
  const float own = fmaxf(weight(lane()), weight(lane() + kWarpSize));
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)));
}

// Returns the scale in which the state leaves a chunk. `decayed` is the true amax of what remains
// of each row. Whole warps must call it.
//
// The largest x times the largest weight is a cheap bound on the weighted x. It is too loose if x
// is large only where the weights are small. The chunk's last steps nearly always show that it is
// not, and otherwise the exact amax is found.
__device__ __forceinline__ UpdateScaling update_scaling(const Fragment<__half>& x,
                                                        const Step* steps, float2 decayed) {
  constexpr float kMaxLooseness = 1024.0f;
  constexpr int kLast = kThreadValues - 1;
  const auto with_state = [&](float first, float second) {
    return max_across_rows({fmaxf(fabsf(first), decayed.x), fmaxf(fabsf(second), decayed.y)});
  };
  const float2 of_x = row_amax_or_nan(x);
  const float largest = weight_amax(steps), last = steps[column_of(kLast)].weight<__half>(false);
  float2 amax = with_state(of_x.x * largest, of_x.y * largest);
  const float2 at_least = with_state(x[kLast - 2] * last, x[kLast] * last);
  const bool is_loose[] = {amax.x > kMaxLooseness * at_least.x,
                           amax.y > kMaxLooseness * at_least.y};
  if (__builtin_expect(__any_sync(kAllLanes, is_loose[0] || is_loose[1]), false)) {
    const Accumulator weighted[] = {weigh(x, steps, kChunkSteps, false)};
    const float2 own = row_amax(weighted), exact = with_state(own.x, own.y);
    amax = {is_loose[0] ? exact.x : amax.x, is_loose[1] ? exact.y : amax.y};
  }
  return {{{scaling_with_headroom(amax.x).scale, scaling_with_headroom(amax.y).scale}},
          !__any_sync(kAllLanes, !isfinite(of_x.x + of_x.y))};
}

}  // namespace ssm::cuda::chunk_scan

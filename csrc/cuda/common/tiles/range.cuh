// float32 values that become float16 operands may lie far outside its range. They are scaled by a
// power of two first, and the product is scaled back. For the other types all this compiles away.
#pragma once

#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::tiles {

template <typename T>
inline constexpr bool kNeedsScale = std::is_same_v<T, __half>;

struct Scale {
  float into = 1.0f, back = 1.0f;
};

// One warpgroup's. Two sets take turns, so that a single barrier is enough for each use.
struct RangeSlots {
  uint32_t largest[2][kGroupWarps];
};

template <typename T>
class Range {
 public:
  __device__ __forceinline__ explicit Range(RangeSlots& slots) : slots_(slots) {}

  // The whole warpgroup calls it.
  template <int kTiles>
  __device__ __forceinline__ Scale fit(const Accumulator (&values)[kTiles]) {
    if constexpr (!kNeedsScale<T>) return {};
    float largest[2] = {};
    unrolled<kTiles * kValues>([&](int i) {
      largest[i % 2] = fmaxf(largest[i % 2], fabsf(values[i / kValues][i % kValues]));
    });
    uint32_t* slots = slots_.largest[turn_ ^= 1];
    const uint32_t bits =
        __reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(largest[0], largest[1])));
    if (lane() == 0) slots[warp_in_group()] = bits;
    sync_warpgroup();
    const int exponent = (max(max(slots[0], slots[1]), max(slots[2], slots[3])) >> 23) - kBias;
    const int shift = max(-kMostShift, min(kTopExponent - exponent, kMostShift));
    return {__int_as_float((kBias + shift) << 23), __int_as_float((kBias - shift) << 23)};
  }

  __device__ __forceinline__ Scale fit(const Accumulator& values) {
    const Accumulator one[] = {values};
    return fit(one);
  }

 private:
  static constexpr int kBias = 127;
  static constexpr int kTopExponent = 14;  // One below float16's last, so rounding cannot overflow.
  static constexpr int kMostShift = 40;    // Sums that are scaled along stay within float32.

  RangeSlots& slots_;
  int turn_ = 0;
};

}  // namespace ssm::cuda::tiles

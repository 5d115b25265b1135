// Amax scaling. float32 values that become float16 operands may lie far outside float16's range.
// They are first multiplied by a power of two that follows from their largest magnitude (amax), and
// the product is multiplied by its inverse. For the other types all this compiles away.
//
// Where an operand's rows stay apart in the product, each row has a scale of its own. A large step
// or channel then costs the others no precision.
#pragma once

#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::tiles {

template <typename T>
inline constexpr bool kNeedsScale = std::is_same_v<T, __half>;

struct Scaling {
  float scale = 1.0f;    // Brings true values into range.
  float inverse = 1.0f;  // Gives scaled values their true size.
};

// A scale is a power of two between these. They keep the accumulators, which are scaled too, within
// float32. Where a product adds to nothing, its operand may be brought down from any size.
inline constexpr int kMinShift = -64, kMaxShift = 40, kAnyShift = -114;

// Returns the scaling for values whose magnitude is at most `amax`.
__device__ __forceinline__ Scaling amax_scaling(float amax, int min_shift = kMinShift) {
  constexpr int kBias = 127;
  // This is one below float16's largest exponent, so that rounding cannot overflow.
  constexpr int kTopExponent = 14;
  const int exponent = (__float_as_int(amax) >> 23) - kBias;
  const int shift = max(min_shift, min(kTopExponent - exponent, kMaxShift));
  return {__int_as_float((kBias + shift) << 23), __int_as_float((kBias - shift) << 23)};
}

__device__ __forceinline__ float inverse_of_scale(float power_of_two) {
  return __uint_as_float(0x7f000000u - __float_as_uint(power_of_two));
}

// Returns the largest magnitude among the thread's values in each of its two rows.
template <int kTiles>
__device__ __forceinline__ float2 row_amax(const Accumulator (&values)[kTiles]) {
  float amax[2] = {};
  unrolled<kTiles * kThreadValues>([&](int i) {
    float& of_row = amax[half_of(i % kThreadValues)];
    of_row = fmaxf(of_row, fabsf(values[i / kThreadValues][i % kThreadValues]));
  });
  return {amax[0], amax[1]};
}

struct RowScaling {
  RowFactors scale, inverse;
};

// Returns a scaling for each row of tiles that lie side by side. Whole warps must call it.
template <typename T, int kTiles>
__device__ __forceinline__ RowScaling amax_row_scaling(const Accumulator (&values)[kTiles],
                                                       int min_shift = kMinShift) {
  if constexpr (!kNeedsScale<T>) return {};
  const float2 own = row_amax(values);
  RowScaling rows;
  unrolled<2>([&](int half) {
    float amax = half ? own.y : own.x;
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, 1));
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, 2));
    const Scaling scaling = amax_scaling(amax, min_shift);
    rows.scale.of_half[half] = scaling.scale;
    rows.inverse.of_half[half] = scaling.inverse;
  });
  return rows;
}

template <typename T>
__device__ __forceinline__ RowScaling amax_row_scaling(const Accumulator& values) {
  const Accumulator one[] = {values};
  return amax_row_scaling<T>(one);
}

// The scalings of a tile's rows in shared memory, for a warpgroup that has those rows as its
// columns. Only the upper half of each inverse is stored, which is exact for a power of two.
struct SharedRowScaling {
  uint16_t upper_halves[kTileSize];

  __device__ __forceinline__ void store(const RowScaling& rows) {
    const int half = lane() % 4;
    const float inverse = half ? rows.inverse.of_half[1] : rows.inverse.of_half[0];
    if (half < 2) upper_halves[own_row(half)] = __float_as_uint(inverse) >> 16;
  }

  // Returns the scaling of the column that holds the thread's value i.
  __device__ __forceinline__ Scaling of_column(int i) const {
    constexpr uint32_t kTwiceTheBias = 0x7f007f00;
    const uint32_t pair = *reinterpret_cast<const uint32_t*>(upper_halves + column_of(i - i % 2));
    return {unpack_pair<__nv_bfloat16>(kTwiceTheBias - pair, i % 2),
            unpack_pair<__nv_bfloat16>(pair, i % 2)};
  }
};

// Shared memory for the TileAmax of one warpgroup. Its calls alternate between two sets of slots,
// so that each call needs only one barrier.
struct AmaxSlots {
  uint32_t amax[2][kWarpgroupWarps];
};

// Finds one scaling for whole tiles.
template <typename T>
class TileAmax {
 public:
  __device__ __forceinline__ explicit TileAmax(AmaxSlots& slots) : slots_(slots) {}

  // The whole warpgroup must call it.
  template <int kTiles>
  __device__ __forceinline__ Scaling scaling(const Accumulator (&values)[kTiles]) {
    if constexpr (!kNeedsScale<T>) return {};
    const float2 own = row_amax(values);
    uint32_t* slots = slots_.amax[set_ ^= 1];
    const uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(own.x, own.y)));
    if (lane() == 0) slots[warp_in_warpgroup()] = bits;
    sync_warpgroup();  // Every warp has written its slot.
    return amax_scaling(__uint_as_float(max(max(slots[0], slots[1]), max(slots[2], slots[3]))));
  }

  __device__ __forceinline__ Scaling scaling(const Accumulator& values) {
    const Accumulator one[] = {values};
    return scaling(one);
  }

 private:
  AmaxSlots& slots_;
  int set_ = 0;
};

}  // namespace ssm::cuda::tiles

// Amax scaling. float32 values that become float16 operands may lie far outside float16's range.
// They are first multiplied by a power of two that follows from their largest magnitude (amax), and
// the product is multiplied by its inverse. For the other types all this compiles away.
//
// Where an operand's rows stay apart in the product, each row has a scale of its own. A large step
// or channel then costs the others no precision.
#pragma once

#include "cuda/common/tiles/tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ssm::cuda::tiles {

template <typename T>
inline constexpr bool kNeedsScale = std::is_same_v<T, __half>;

struct Scaling {
  float scale = 1.0f;    // Brings true values into range.
  float inverse = 1.0f;  // Gives scaled values their true size.
};

// A scale is a power of two between these. They keep the accumulators, which are scaled too, within
// float32.
inline constexpr int kMinShift = -64, kMaxShift = 40;

// This is one below float16's largest exponent, so that rounding cannot overflow.
inline constexpr int kTopExponent = 14;

// Returns the scaling that gives `amax` the exponent `target`.
__device__ __forceinline__ Scaling amax_scaling(float amax, int target = kTopExponent,
                                                int min_shift = kMinShift) {
  constexpr int kBias = 127;
  const int exponent = (__float_as_int(amax) >> 23) - kBias;
  const int shift = max(min_shift, min(target - exponent, kMaxShift));
  return {__int_as_float((kBias + shift) << 23), __int_as_float((kBias - shift) << 23)};
}

// Returns a scaling that leaves the values room to grow. It brings them down from any size.
__device__ __forceinline__ Scaling scaling_with_headroom(float amax) {
  constexpr int kTarget = 8, kInfinity = 128;
  return amax_scaling(amax, kTarget, kTarget - kInfinity);
}

__device__ __forceinline__ float inverse_of_scale(float power_of_two) {
  return __uint_as_float(0x7f000000u - __float_as_uint(power_of_two));
}

// These two view the same bits as a pair of 16-bit values and as a word.
template <typename Pair>
__device__ __forceinline__ Pair pair_of(uint32_t word) {
  return reinterpret_cast<const Pair&>(word);
}

template <typename Pair>
__device__ __forceinline__ uint32_t word_of(Pair pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// Returns the largest magnitude among the thread's values in each of its two rows, cut off after
// the upper half of its bits. Those halves are compared as float16, which has the same order and of
// which Hopper compares three at once. Magnitudes above 2^121 then look like NaNs, and are ignored.
// Of each tile it takes the first kValues.
template <int kValues = kThreadValues, int kTiles>
__device__ __forceinline__ float2 row_amax(const Accumulator (&values)[kTiles]) {
  uint32_t amax[2] = {};
  unrolled<kTiles * kValues>([&](int i) {
    // Without the fence, the compiler keeps a second copy of the values as integers.
    float value[] = {values[i / kValues][i % kValues]};
    ptx::fence_operand(value);
    const uint32_t bits = __float_as_uint(value[0]);
    uint32_t& of_row = amax[half_of(i % kValues)];
    of_row = word_of(__hmax2(pair_of<__half2>(of_row), __habs2(pair_of<__half2>(bits))));
  });
  return {unpack_pair<__nv_bfloat16>(amax[0], 1), unpack_pair<__nv_bfloat16>(amax[1], 1)};
}

// Returns the maximum of each magnitude over the four lanes that share two rows, cut off as above.
__device__ __forceinline__ float2 max_across_rows(float2 own) {
  using Pair = __nv_bfloat162;
  uint32_t both = __byte_perm(__float_as_uint(own.x), __float_as_uint(own.y), 0x7632);
  unrolled<2>([&](int i) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, both, 1 << i);
    both = word_of(__hmax2(pair_of<Pair>(both), pair_of<Pair>(other)));
  });
  return {unpack_pair<__nv_bfloat16>(both, 0), unpack_pair<__nv_bfloat16>(both, 1)};
}

// For values that are usually in range as they are. A row whose amax is not is scaled in place, and
// its `inverse` is updated. Returns each row's amax after that. Whole warps must call it.
template <int kValues = kThreadValues, int kTiles>
__device__ __forceinline__ float2 keep_in_range(Accumulator (&values)[kTiles],
                                                RowFactors& inverse) {
  // In such a row, the spacing of float16's subnormals is at most 2^-20 of the amax.
  constexpr float kLowest = 0.0625f, kLimit = 2 << kTopExponent;
  const auto is_outside = [](float amax) {
    return (amax >= kLimit) | ((amax < kLowest) & (amax > 0));
  };
  const float2 found = max_across_rows(row_amax<kValues>(values));
  float amax[] = {found.x, found.y};
  if (__builtin_expect(__any_sync(kAllLanes, is_outside(amax[0]) | is_outside(amax[1])), false)) {
    RowFactors scale;
    unrolled<2>([&](int half) {
      const Scaling row = is_outside(amax[half]) ? scaling_with_headroom(amax[half]) : Scaling{};
      scale.of_half[half] = row.scale;
      inverse.of_half[half] *= row.inverse;
      amax[half] *= row.scale;
    });
    unrolled<kTiles * kValues>(
        [&](int i) { values[i / kValues][i % kValues] *= scale.of_half[half_of(i % kValues)]; });
  }
  return {amax[0], amax[1]};
}

// Does the same for one tile that has its true size, and returns the inverses. A thread's
// values after the first kValues must be zero.
template <int kValues>
__device__ __forceinline__ RowFactors keep_in_range(Accumulator& values) {
  Accumulator one[] = {values};
  RowFactors inverse;
  keep_in_range<kValues>(one, inverse);
  values = one[0];
  return inverse;
}

__device__ __forceinline__ RowFactors inverse_of_scale(const RowFactors& rows) {
  return {{inverse_of_scale(rows.of_half[0]), inverse_of_scale(rows.of_half[1])}};
}

struct RowScaling {
  RowFactors scale, inverse;
};

// Returns a scaling for each row. Whole warps must call it.
template <typename T>
__device__ __forceinline__ RowScaling amax_row_scaling(const Accumulator& values) {
  if constexpr (!kNeedsScale<T>) return {};
  const Accumulator one[] = {values};
  const float2 amax = max_across_rows(row_amax(one));
  const Scaling first = amax_scaling(amax.x), second = amax_scaling(amax.y);
  return {{{first.scale, second.scale}}, {{first.inverse, second.inverse}}};
}

// The scalings of a tile's rows in shared memory, for a warpgroup that has those rows as its
// columns. Only the upper half of each inverse is stored, which is exact for a power of two.
struct SharedRowScaling {
  uint16_t upper_halves[kTileSize];

  __device__ __forceinline__ void store(const RowFactors& inverses) {
    const int half = lane() % 4;
    const float inverse = half ? inverses.of_half[1] : inverses.of_half[0];
    if (half < 2) upper_halves[own_row(half)] = __float_as_uint(inverse) >> 16;
  }

  // Returns whether any row has a scale other than 1. Whole warps must call it.
  __device__ __forceinline__ bool has_any() const {
    constexpr uint32_t kTwoOnes = 0x3f803f80;
    return __any_sync(kAllLanes,
                      reinterpret_cast<const uint32_t*>(upper_halves)[lane()] != kTwoOnes);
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

  // Returns the scaling for the values times `factors`. The whole warpgroup must call it.
  template <int kTiles>
  __device__ __forceinline__ Scaling scaling(const Accumulator (&values)[kTiles],
                                             const RowFactors& factors = {}) {
    if constexpr (!kNeedsScale<T>) return {};
    const float2 own = row_amax(values);
    uint32_t* slots = slots_.amax[set_ ^= 1];
    const float larger = fmaxf(own.x * factors.of_half[0], own.y * factors.of_half[1]);
    const uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(larger));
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

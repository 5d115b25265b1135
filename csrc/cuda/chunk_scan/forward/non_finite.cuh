// M is zero where a step comes after the output, but in x^T M^T zero times a NaN or an infinity is
// NaN. So a warp that finds one among its channels of x takes it out of the products, and makes NaN
// of just the outputs that it reaches. The earlier outputs keep their bits.
#pragma once

#include "cuda/common/tiles/amax.cuh"

namespace ssm::cuda::chunk_scan {

// Returns true if the warp has a value that is not finite, and rarely also for very large values.
// In float16 the search for x's amax answers that (state_scaling.cuh).
template <typename T>
__device__ __forceinline__ bool may_be_non_finite(const tiles::Fragment<T>& x) {
  using namespace tiles;
  bool found;
  if constexpr (kIsFloat<T>) {
    float zero = 0.0f;
    unrolled<kThreadValues>([&](int i) { zero = fmaf(x[i], 0.0f, zero); });
    found = zero != 0.0f;
  } else {
    // In bfloat16's range, one product can look at two pairs of values.
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    using Pair = __nv_bfloat162;
    const auto pair = [](uint32_t word) { return reinterpret_cast<const Pair&>(word); };
    Pair sum = pair(0);
    unrolled<kThreadValues / 4>(
        [&](int i) { sum = __hfma2(pair(x.words[2 * i]), pair(x.words[2 * i + 1]), sum); });
    const Pair zero = __hmul2(sum, pair(0));
    found = (reinterpret_cast<const uint32_t&>(zero) & 0x7fff7fffu) != 0;
  }
  return __any_sync(kAllLanes, found);
}

// Sets the non-finite values to zero in the tile x^T, whose rows are channels like those of y^T. A
// channel's outputs become NaN from its first such step on, and so does its state. Two lanes go
// through each of the warp's channels an element at a time, since a consumer has no registers to
// spare.
template <typename Mma, typename AnyTile, typename State>
__device__ __forceinline__ void take_out_non_finite(AnyTile x, tiles::Accumulator& y,
                                                    State& state) {
  using namespace tiles;
  using T = typename AnyTile::Element;
  constexpr float kNaN = __builtin_nanf("");
  // This keeps the addresses below from being computed ahead of the rare call.
  const int thread = ptx::pinned(threadIdx.x);
  const int row =
      thread / kWarpSize % kWarpgroupWarps * 16 + thread % kWarpSize / 4 + thread % 2 * 8;
  int first = kTileSize;
#pragma unroll 1
  for (int step = thread / 2 % 2; step < kTileSize; step += 2) {
    T& element = x.element(row, step);
    if (isfinite(static_cast<float>(element))) continue;
    element = T(0.0f);
    first = min(first, step);
  }
  Mma::fence_async_proxy();
  __syncwarp();  // The warp loads its rows of x again after this.
  first = min(first, __shfl_xor_sync(kAllLanes, first, 2));
  RowFactors factors;
  unrolled<2>([&](int half) {
    const int of_row = __shfl_sync(kAllLanes, first, half, 4);
    if (of_row < kTileSize) factors.of_half[half] = kNaN;
    unrolled<kThreadValues>([&](int i) {
      if (half_of(i) == half && column_step(i) >= of_row - 2 * (thread % 4)) y[i] = kNaN;
    });
  });
  state *= factors;
}

}  // namespace ssm::cuda::chunk_scan

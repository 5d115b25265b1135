// Sums of a tile's rows for each rank, which are the gradients of the biases and the weights.
//
// A thread's two rows have the same rank, so it first adds those. One tile in shared memory then
// holds the terms of two such sums: one in the first half of each warp's rows, and one in the
// second.
#pragma once

#include "cuda/chunk_scan/mamba3/args.cuh"
#include "cuda/common/tiles/global_matrix.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

template <typename T>
__device__ __forceinline__ float2 widen(typename tiles::GlobalMatrix<T>::Pair pair) {
  if constexpr (tiles::kIsFloat<T>) {
    return pair;
  } else {
    return {tiles::unpack_pair<T>(pair, 0), tiles::unpack_pair<T>(pair, 1)};
  }
}

// Fills one half of `terms`.
template <typename T>
__device__ __forceinline__ void put_terms(tiles::Fragment<T>& terms, int half,
                                          const tiles::Accumulator& values) {
  using namespace tiles;
  Accumulator both;
  unrolled<kThreadValues>([&](int i) { both[i] = values[i & ~2] + values[i | 2]; });
  const Fragment<T> rounded(both);
  constexpr int kWordValues = 4 / sizeof(T);
  unrolled<kThreadValues / kWordValues>([&](int i) {
    if (half_of(i * kWordValues) == half) terms.words[i] = rounded.words[i];
  });
}

// The partial sums to which one warp adds half of such a tile. No other warp touches them. A lane
// has the tile's columns 2 lane and 2 lane + 1.
struct RankSums {
  float* first;  // The lane's sums for the first rank.
  int64_t rank_stride;
  int token_rows;

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_l2(first + (tiles::lane() / 4 & (token_rows - 1)) * rank_stride);
  }

  template <typename T>
  __device__ __forceinline__ void add(tiles::Tile<T> terms, int half) const {
    using namespace tiles;
    using Pair = typename GlobalMatrix<T>::Pair;
    constexpr int kHalfRows = kWarpRows / 2;
#pragma unroll 1
    for (int rank = 0; rank < token_rows; ++rank) {
      float2& total = *reinterpret_cast<float2*>(first + rank * rank_stride);
      const float2 old = total;
      float2 sum{};
#pragma unroll 1
      for (int row = half * kHalfRows + rank; row < (half + 1) * kHalfRows; row += token_rows) {
        unrolled<kWarpgroupWarps>([&](int warp) {
          const Pair pair = *terms.template at<Pair>(row, 2 * lane(), warp * kWarpRows);
          sum = cuda::add(sum, widen<T>(pair));
        });
      }
      total = cuda::add(old, sum);
    }
  }
};

}  // namespace ssm::cuda::chunk_scan::mamba3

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

// One warp adds one half of such a tile to partial sums that only it touches. A lane has the tile's
// columns 2 lane and 2 lane + 1. `to` has their sums for the first rank.
template <typename T>
__device__ __forceinline__ void add_rank_sums(float* to, int64_t rank_stride, tiles::Tile<T> terms,
                                              int half, int token_rows) {
  using namespace tiles;
  constexpr int kHalfRows = kWarpRows / 2;
  float2 sums[kHalfRows];
  unrolled<kHalfRows>([&](int row) {
    sums[row] = row < token_rows ? *reinterpret_cast<float2*>(to + row * rank_stride) : float2{};
  });
#pragma unroll 1
  for (int first = half * kHalfRows; first < kChunkSteps; first += kWarpRows) {
    unrolled<kHalfRows>([&](int row) {
      using Pair = typename GlobalMatrix<T>::Pair;
      sums[row] = add(sums[row], widen<T>(*terms.template at<Pair>(row, 2 * lane(), first)));
    });
  }
  unrolled<3>([&](int step) {
    const int rows = kHalfRows / 2 >> step;
    unrolled<kHalfRows / 2>([&](int row) {
      if (row < rows && token_rows <= rows) sums[row] = add(sums[row], sums[row + rows]);
    });
  });
  unrolled<kHalfRows>([&](int row) {
    if (row < token_rows) *reinterpret_cast<float2*>(to + row * rank_stride) = sums[row];
  });
}

}  // namespace ssm::cuda::chunk_scan::mamba3

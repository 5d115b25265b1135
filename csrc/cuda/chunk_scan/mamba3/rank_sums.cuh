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
// has the tile's columns 2 lane and 2 lane + 1. Making these starts the loads of the old sums.
class RankSums {
  static constexpr int kHalfRows = kWarpRows / 2;

 public:
  // `first` has the lane's sums for the first rank. If it is null, `add` does nothing.
  __device__ __forceinline__ RankSums(float* first, int64_t rank_stride, int token_rows)
      : first_(first), rank_stride_(rank_stride), token_rows_(first ? token_rows : 0) {
    tiles::unrolled<kHalfRows>(
        [&](int rank) { old_[rank] = rank < token_rows_ ? of_rank(rank) : float2{}; });
  }

  template <typename T>
  __device__ __forceinline__ void add(tiles::Tile<T> terms, int half) const {
    using namespace tiles;
    if (token_rows_ == 0) return;
    float2 sums[kHalfRows] = {};
#pragma unroll 1
    for (int first = half * kHalfRows; first < kChunkSteps; first += kWarpRows) {
      unrolled<kHalfRows>([&](int row) {
        using Pair = typename GlobalMatrix<T>::Pair;
        sums[row] = cuda::add(sums[row], widen<T>(*terms.template at<Pair>(row, 2 * lane(), first)));
      });
    }
    unrolled<3>([&](int step) {
      const int rows = kHalfRows / 2 >> step;
      unrolled<kHalfRows / 2>([&](int row) {
        if (row < rows && token_rows_ <= rows) sums[row] = cuda::add(sums[row], sums[row + rows]);
      });
    });
    unrolled<kHalfRows>([&](int rank) {
      if (rank < token_rows_) of_rank(rank) = cuda::add(old_[rank], sums[rank]);
    });
  }

 private:
  __device__ __forceinline__ float2& of_rank(int rank) const {
    return *reinterpret_cast<float2*>(first_ + rank * rank_stride_);
  }

  float* first_;
  int64_t rank_stride_;
  int token_rows_;
  float2 old_[kHalfRows];
};

}  // namespace ssm::cuda::chunk_scan::mamba3

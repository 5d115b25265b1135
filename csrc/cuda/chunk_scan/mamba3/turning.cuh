// The phases of a chunk, and the tiles of k and q that they turn. All of this is in the layout of
// an Accumulator, and a warp needs nothing from the others.
#pragma once

#include "cuda/chunk_scan/mamba3/head_chunk.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

inline constexpr int kThreadPairs = kTilePairs / 4;  // A thread has so many in each of its rows.

// This has a number for each pair of an Accumulator.
struct PerPair {
  float of[2][kThreadPairs];  // By half, and then by pair.

  // Calls body(half, pair, the index in an Accumulator of the pair's first value).
  template <typename Body>
  static __device__ __forceinline__ void each(Body body) {
    unrolled<2 * kThreadPairs>([&](int i) { body(i % 2, i / 2, 2 * i); });
  }

  // Replaces each number with the sum over the warp's rows from its own on.
  __device__ __forceinline__ void sum_to_last_row() {
    unrolled<3>([&](int step) {
      each([&](int half, int pair, int) {
        const float other = __shfl_down_sync(kAllLanes, of[half][pair], 4 << step);
        if (lane() + (4 << step) < kWarpSize) of[half][pair] += other;
      });
    });
    unrolled<kThreadPairs>(
        [&](int pair) { of[0][pair] += __shfl_sync(kAllLanes, of[1][pair], lane() % 4); });
  }
};

// Returns the rate at which the dot product of a pair of `values` with `gradient` changes as that
// pair turns.
template <typename Values, typename Gradient>
__device__ __forceinline__ float cross(const Values& values, const Gradient& gradient, int first) {
  return fmaf(values[first], gradient[first + 1], -values[first + 1] * gradient[first]);
}

__device__ __forceinline__ PerPair load_speeds(const HeadChunk& at, int k) {
  const PhaseTable& table = at.mamba3.phases;
  const int head = table.speed_heads > 1 ? at.tile.head : 0;
  PerPair speeds;
  unrolled<2>([&](int half) {
    const int64_t row = at.batch_token(half) * table.speed_heads + head;
    load_words(speeds.of[half], table.speeds + row * table.width + at.first_pair(k),
               at.has_row(half));
  });
  return speeds;
}

// The thread's phases in one tile along N, as they are stored. Making one starts its loads.
template <typename T>
class TilePhases {
 public:
  TilePhases() = default;

  // A tile that does not turn loads nothing.
  __device__ __forceinline__ TilePhases(const HeadChunk& at, int k) {
    const PhaseTable& table = at.mamba3.phases;
    const int tokens = at.args.chunks.length >> at.mamba3.rank_shift;
    const Phase<T>* const of_head = static_cast<const Phase<T>*>(table.of_tokens) +
                                    at.batch_head() * tokens * table.width + at.first_pair(k);
    unrolled<2>([&](int half) {
      load_words(words_[half], of_head + int64_t{at.token(half)} * table.width,
                 at.has_row(half) && table.turns(at.tile_n(k)));
    });
  }

  __device__ __forceinline__ float radians(int half, int pair) const {
    if constexpr (kIsFloat<T>) {
      return __uint_as_float(words_[half][pair]) * kTwoPi;
    } else {
      return unpack_pair<__half>(words_[half][pair / 2], pair % 2) * kTwoPi;
    }
  }

 private:
  uint32_t words_[2][kThreadPairs * sizeof(Phase<T>) / 4];
};

// Turns the pair whose first value has this index.
__device__ __forceinline__ void turn(Accumulator& values, int first, float cosine, float sine) {
  const float a = values[first], b = values[first + 1];
  values[first] = fmaf(a, cosine, -b * sine);
  values[first + 1] = fmaf(a, sine, b * cosine);
}

// Turns tiles that have the same phases, or with a `sense` of -1 turns them back.
template <int kCount, typename T>
__device__ __forceinline__ void turn(Accumulator* tiles, const TilePhases<T>& phases, float sense) {
  PerPair::each([&](int half, int pair, int first) {
    const float angle = phases.radians(half, pair);
    const float cosine = __cosf(angle), sine = sense * __sinf(angle);
    unrolled<kCount>([&](int i) { turn(tiles[i], first, cosine, sine); });
  });
}

// Makes k of B, or q of C, in place. It has kSides sides from `first_side` on, whose tiles lie one
// after the other. The rows after the chunk's last get the bias, and have no weight.
template <typename Mma, int kTilesN, int kSides>
class Turner {
  using T = typename Mma::Element;

 public:
  // This starts the loads of the phases, so it should come before the wait for the tiles.
  __device__ __forceinline__ Turner(const HeadChunk& at, int first_side)
      : at_(at), first_side_(first_side) {
    unrolled<kTilesN>([&](int k) { phases_[k] = TilePhases<T>(at, k); });
  }

  __device__ __forceinline__ void build(typename Mma::TensorOperand tiles) {
#pragma unroll 1
    for (int k = 0; k < kTilesN; ++k) {
      // Each branch has its own loads and stores, so that only a few values are wide at a time.
      if (at_.mamba3.phases.turns(at_.tile_n(k))) {
        build_tile<true>(tiles[k], k);
      } else {
        build_tile<false>(tiles[k], k);
      }
      phases_[0] = phases_[kTilesN - 1];
    }
    Mma::fence_async_proxy();
  }

 private:
  template <bool kTurns>
  __device__ __forceinline__ void build_tile(typename Mma::TensorOperand first, int k) const {
    Accumulator values[kSides];
    unrolled<kSides>([&](int i) {
      float bias[2 * kThreadPairs];
      const int64_t offset = at_.rank_head() * at_.mamba3.state_width + at_.first_packed(k);
      load_words(bias, at_.mamba3.bias[first_side_ + i] + offset, true);
      const Fragment<T> raw = typename Mma::TensorTile{first[i * kTilesN].data}.load();
      unrolled<kThreadValues>([&](int j) { values[i][j] = raw[j] + bias[place_in_row(j)]; });
    });
    if constexpr (kTurns) turn<kSides>(values, phases_[0], 1.0f);
    // Every lane must have read the warp's rows, which have the same bytes in either form.
    if constexpr (kIsFloat<T>) __syncwarp();
    unrolled<kSides>([&](int i) { Mma::store(first[i * kTilesN], Operand<T>(values[i])); });
  }

  const HeadChunk& at_;
  int first_side_;
  TilePhases<T> phases_[kTilesN];
};

}  // namespace ssm::cuda::chunk_scan::mamba3

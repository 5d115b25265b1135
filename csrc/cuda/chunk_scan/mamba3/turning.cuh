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

// The thread's phases in kTiles tiles along N, as they are stored. Making them starts their loads.
template <typename T, int kTiles>
class Phases {
  static constexpr int kWordPairs = 4 / sizeof(Phase<T>), kTileWords = kThreadPairs / kWordPairs;

 public:
  Phases() = default;

  // A tile that does not turn loads nothing.
  __device__ __forceinline__ explicit Phases(const HeadChunk& at, int first_tile = 0) {
    const PhaseTable& table = at.mamba3.phases;
    const int shift = at.mamba3.rank_shift;
    const int64_t token = (at.batch_head() * at.args.chunks.length + at.chunk.start) >> shift;
    const Phase<T>* const of_chunk =
        static_cast<const Phase<T>*>(table.of_tokens) + token * table.width;
    unrolled<2>([&](int half) {
      const Phase<T>* const row =
          of_chunk + ((own_row(half) >> shift) * table.width + at.first_pair(first_tile));
      unrolled<kTiles>([&](int k) {
        uint32_t words[kTileWords];
        load_words<Reuse::kNone>(words, row + k * kTilePairs,
                                 at.has_row(half) && table.turns(at.tile_n(first_tile + k)));
        unrolled<kTileWords>([&](int i) { words_[half][k * kTileWords + i] = words[i]; });
      });
    });
  }

  __device__ __forceinline__ float radians(int half, int pair) const {
    if constexpr (kIsFloat<T>) {
      return __uint_as_float(words_[half][pair]) * kTwoPi;
    } else {
      return unpack_pair<__half>(words_[half][pair / 2], pair % 2) * kTwoPi;
    }
  }

  // Moves the later pairs of each row into the places of the first kPairs.
  template <int kPairs>
  __device__ __forceinline__ void drop() {
    constexpr int kWords = kPairs / kWordPairs;
    unrolled<2>([&](int half) {
      unrolled<kTiles * kTileWords - kWords>(
          [&](int i) { words_[half][i] = words_[half][i + kWords]; });
    });
  }

 private:
  uint32_t words_[2][kTiles * kTileWords];
};

// Turns the pair whose first value has this index.
__device__ __forceinline__ void turn(Accumulator& values, int first, float cosine, float sine) {
  const float a = values[first], b = values[first + 1];
  values[first] = fmaf(a, cosine, -b * sine);
  values[first + 1] = fmaf(a, sine, b * cosine);
}

// Turns the first kColumns columns of tiles that have the same phases, or with a `sense` of -1
// turns them back.
template <int kCount, int kColumns = kTileSize, typename AnyPhases>
__device__ __forceinline__ void turn(Accumulator* tiles, const AnyPhases& phases, float sense) {
  PerPair::each([&](int half, int pair, int first) {
    if (first >= kColumns / 2) return;
    const float angle = phases.radians(half, pair);
    const float cosine = __cosf(angle), sine = sense * __sinf(angle);
    unrolled<kCount>([&](int i) { turn(tiles[i], first, cosine, sine); });
  });
}

// Makes k of B, or q of C, in place, for kSides sides from `first_side` on. Their tiles lie one
// after the other. The rows after the chunk's last get the bias, and have no weight.
//
// The loop takes pieces of half a tile, to keep the code short (see ../forward/kernel.cuh). A tile
// of float32 goes whole, since only a warp's whole rows have the same bytes once they are split.
template <typename Mma, int kTilesN, int kSides>
__device__ __forceinline__ void build_turned(typename Mma::TensorOperand tiles,
                                             Phases<typename Mma::Element, kTilesN> phases,
                                             const HeadChunk& at, int first_side) {
  using T = typename Mma::Element;
  constexpr int kColumns = kIsFloat<T> ? kTileSize : kTileSize / 2;
  const int64_t first_bias = at.rank_head() * at.mamba3.state_width + at.first_packed(0);
#pragma unroll 1
  for (int column = 0; column < kTilesN * kTileSize; column += kColumns) {
    const int k = column / kTileSize, first = column % kTileSize;
    Accumulator values[kSides];
    unrolled<kSides>([&](int i) {
      float bias[kColumns / 4];
      load_words(bias, at.mamba3.bias[first_side + i] + first_bias + (k * kTileSize + first / 4),
                 true);
      const typename Mma::TensorTile tile{tiles[i * kTilesN + k].data};
      const Fragment<T> raw = tile.template load<kColumns>(first);
      unrolled<kColumns / 2>([&](int j) { values[i][j] = raw[j] + bias[place_in_row(j)]; });
    });
    if (at.mamba3.phases.turns(at.tile_n(k))) turn<kSides, kColumns>(values, phases, 1.0f);
    phases.template drop<kColumns / 8>();
    unrolled<kSides>([&](int i) {
      if constexpr (kIsFloat<T>) {
        Mma::store(tiles[i * kTilesN + k], Operand<T>(values[i]));
      } else {
        Mma::template store_columns<kColumns>(tiles[i * kTilesN + k], first, Operand<T>(values[i]));
      }
    });
  }
  Mma::fence_async_proxy();
}

}  // namespace ssm::cuda::chunk_scan::mamba3

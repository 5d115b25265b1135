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

  // Moves the later pairs of each row into the places of the first kPairs.
  template <int kPairs>
  __device__ __forceinline__ void drop() {
    unrolled<2>([&](int half) {
      unrolled<kThreadPairs - kPairs>([&](int pair) { of[half][pair] = of[half][pair + kPairs]; });
    });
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

// Turns the pair whose first value has this index.
__device__ __forceinline__ void turn(Accumulator& values, int first, float cosine, float sine) {
  const float a = values[first], b = values[first + 1];
  values[first] = fmaf(a, cosine, -b * sine);
  values[first + 1] = fmaf(a, sine, b * cosine);
}

// Turns the first kColumns columns of tiles that have the same phases, or with a `sense` of -1
// turns them back.
template <int kCount, int kColumns = kTileSize>
__device__ __forceinline__ void turn(Accumulator* tiles, const PerPair& phases, float sense) {
  PerPair::each([&](int half, int pair, int first) {
    if (first >= kColumns / 2) return;
    const float angle = phases.of[half][pair];
    const float cosine = __cosf(angle), sine = sense * __sinf(angle);
    unrolled<kCount>([&](int i) { turn(tiles[i], first, cosine, sine); });
  });
}

// One head's phases, in the launch's tiles along N. It finds its addresses once for all chunks.
class HeadPhases {
 public:
  __device__ __forceinline__ explicit HeadPhases(const HeadChunk& at)
      : table_(at.mamba3.phases),
        rank_shift_(at.mamba3.rank_shift),
        first_tile_(at.tile_n(0)),
        first_pair_(at.first_pair(0)),
        of_head_(table_.of_tokens + at.batch_head() * token(at.args.chunks.length) * table_.width) {
  }

  __device__ __forceinline__ bool turns(int k) const { return table_.turns(first_tile_ + k); }

  // Starts the loads of the thread's phases in tile k, unless that does not turn.
  __device__ __forceinline__ PerPair load(const Chunk& chunk, int k = 0) const {
    const int rows = turns(k) ? chunk.steps() : 0;
    PerPair radians;
    unrolled<2>([&](int half) {
      const int own = token(own_row(half)) * table_.width + first_pair_ + k * kTilePairs;
      load_words<Reuse::kNone>(radians.of[half], of_row(chunk.start) + own, own_row(half) < rows);
    });
    return radians;
  }

  // Prefetches a chunk's worth of phases from `ahead` rows after this chunk's start. The whole
  // warpgroup calls it. The next head's rows follow this one's, and a prefetch beyond the table has
  // no effect.
  __device__ __forceinline__ void prefetch(const Chunk& chunk, int ahead) const {
    const int own = (threadIdx.x % kWarpgroupThreads >> rank_shift_) * (table_.width / 2);
    ptx::prefetch_l2(of_row(chunk.start) + int64_t{token(ahead)} * table_.width + own);
  }

 private:
  __device__ __forceinline__ int token(int row) const { return row >> rank_shift_; }

  __device__ __forceinline__ const float* of_row(int row) const {
    return of_head_ + int64_t{token(row)} * table_.width;
  }

  const PhaseTable& table_;
  int rank_shift_, first_tile_, first_pair_;
  const float* of_head_;
};

// Makes one head's k of B, or q of C, in place, for kSides sides from `first_side` on.
template <typename Mma, int kTilesN, int kSides>
class Turner {
  using T = typename Mma::Element;
  using TensorOperand = typename Mma::TensorOperand;

  // The loops take pieces of half a tile, to keep the code short (see ../forward/kernel.cuh). A
  // tile of float32 goes whole, since only a warp's whole rows have the same bytes once they are
  // split.
  static constexpr int kColumns = kIsFloat<T> ? kTileSize : kTileSize / 2;

 public:
  const HeadPhases phases;

  __device__ __forceinline__ Turner(const HeadChunk& at, int first_side) : phases(at) {
    const int64_t first = at.rank_head() * at.mamba3.state_width + at.first_packed(0);
    unrolled<kSides>([&](int i) { bias_[i] = at.mamba3.bias[first_side + i] + first; });
  }

  // The sides' tiles lie one after the other. The rows after the chunk's last get the bias, and
  // have no weight. The caller loads the first tile's phases while it waits for the tiles. The
  // others seldom turn, and theirs are loaded here to spare registers.
  __device__ __forceinline__ void build(TensorOperand tiles, const Chunk& chunk,
                                        PerPair radians) const {
    int k = 0;
#pragma unroll 1
    for (; k < kTilesN && phases.turns(k); ++k) {
      if (k > 0) radians = phases.load(chunk, k);
#pragma unroll 1
      for (int first = 0; first < kTileSize; first += kColumns) {
        build_piece(tiles, k, first, &radians);
        radians.drop<kColumns / 8>();
      }
    }
#pragma unroll 1
    for (int column = k * kTileSize; column < kTilesN * kTileSize; column += kColumns) {
      build_piece(tiles, column / kTileSize, column % kTileSize, nullptr);
    }
    Mma::fence_async_proxy();
  }

 private:
  // The piece starts at the column `first` of tile k. Without phases it only gets its bias.
  __device__ __forceinline__ void build_piece(TensorOperand tiles, int k, int first,
                                              const PerPair* radians) const {
    Accumulator values[kSides];
    unrolled<kSides>([&](int i) {
      float bias[kColumns / 4];
      load_words(bias, bias_[i] + (k * kTileSize + first / 4), true);
      const typename Mma::TensorTile tile{tiles[i * kTilesN + k].data};
      const Fragment<T> raw = tile.template load<kColumns>(first);
      unrolled<kColumns / 2>([&](int j) { values[i][j] = raw[j] + bias[place_in_row(j)]; });
    });
    if (radians) turn<kSides, kColumns>(values, *radians, 1.0f);
    unrolled<kSides>([&](int i) {
      if constexpr (kIsFloat<T>) {
        Mma::store(tiles[i * kTilesN + k], Operand<T>(values[i]));
      } else {
        Mma::template store_columns<kColumns>(tiles[i * kTilesN + k], first, Operand<T>(values[i]));
      }
    });
  }

  const float* bias_[kSides];  // They point to the thread's first column.
};

}  // namespace ssm::cuda::chunk_scan::mamba3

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

  // Replaces each number with the sum over the warp's rows up to its own, or from its own on.
  template <bool kFromEnd>
  __device__ __forceinline__ void scan_rows() {
    const int passed = kFromEnd ? 7 - lane() / 4 : lane() / 4;
    unrolled<3>([&](int step) {
      each([&](int half, int pair, int) {
        const float other = kFromEnd ? __shfl_down_sync(kAllLanes, of[half][pair], 4 << step)
                                     : __shfl_up_sync(kAllLanes, of[half][pair], 4 << step);
        if (passed >= 1 << step) of[half][pair] += other;
      });
    });
    const int last_lane = lane() % 4 + (kFromEnd ? 0 : kWarpSize - 4);
    unrolled<kThreadPairs>([&](int pair) {
      of[!kFromEnd][pair] += __shfl_sync(kAllLanes, of[kFromEnd][pair], last_lane);
    });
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

// The launch's tile k must be one that turns.
__device__ __forceinline__ PerPair find_phases(const HeadChunk& at, int k) {
  const PhaseTable& table = at.mamba3.phases;
  const int warp = warp_in_warpgroup();
  const int64_t slot = at.batch_head() * table.slots + at.chunk.start / kWarpRows;
  const float* const of_chunk = table.data + slot * table.width + at.first_pair(k);
  const int entry = at.args.chunks.entry_row(at.chunk, false);
  const float* const initial =
      table.initial + at.state_head(entry) * table.width + at.first_pair(k);
  const bool opens = at.chunk.opens(false);
  float start[kThreadPairs], since_start[kThreadPairs];
  load_words(start, opens ? initial : of_chunk,
             !opens || (table.initial && entry != Boundaries::kNoRow));
  load_words(since_start, of_chunk + warp * table.width,
             warp > 0 && warp * kWarpRows < at.chunk.steps());
  const float dt[] = {at.row_weights(0).dt, at.row_weights(1).dt};
  PerPair phases = load_speeds(at, k);
  PerPair::each([&](int half, int pair, int) { phases.of[half][pair] *= dt[half]; });
  phases.scan_rows<false>();
  PerPair::each([&](int half, int pair, int) {
    phases.of[half][pair] = wrapped(phases.of[half][pair] + (start[pair] + since_start[pair]));
  });
  return phases;
}

// Turns the pair whose first value has this index.
__device__ __forceinline__ void turn(Accumulator& values, int first, float cosine, float sine) {
  const float a = values[first], b = values[first + 1];
  values[first] = fmaf(a, cosine, -b * sine);
  values[first + 1] = fmaf(a, sine, b * cosine);
}

// Turns tiles that have the same phases, or with a `sense` of -1 turns them back.
template <int kCount>
__device__ __forceinline__ void turn(Accumulator* tiles, const PerPair& phases, float sense) {
  PerPair::each([&](int half, int pair, int first) {
    const float angle = phases.of[half][pair] * (sense * kTwoPi);
    const float cosine = __cosf(angle), sine = __sinf(angle);
    unrolled<kCount>([&](int i) { turn(tiles[i], first, cosine, sine); });
  });
}

template <typename T>
__device__ __forceinline__ Fragment<T> load_projection(const HeadChunk& at, int side, int k) {
  constexpr int kPairWords = 2 * sizeof(T) / 4;
  Fragment<T> out;
  unrolled<2>([&](int half) {
    uint32_t words[kThreadPairs * kPairWords];
    load_words(words, static_cast<const T*>(at.mamba3.bc[side]) + at.bc_offset(half, k),
               at.has_row(half));
    unrolled<kThreadPairs * kPairWords>([&](int i) {
      out.words[(i / kPairWords * 2 + half) * kPairWords + i % kPairWords] = words[i];
    });
  });
  return out;
}

// Writes the tiles of k from B, or of q from C, for kSides sides from `first_side` on. The two
// sides lie one after the other. The rows after the chunk's last get the turned bias, and have no
// weight.
template <typename Mma, int kTilesN, int kSides>
__device__ __forceinline__ void build_turned(typename Mma::TensorOperand to, const HeadChunk& at,
                                             int first_side) {
  using T = typename Mma::Element;
#pragma unroll 1
  for (int k = 0; k < kTilesN; ++k) {
    Fragment<T> raw[kSides];
    unrolled<kSides>([&](int i) { raw[i] = load_projection<T>(at, first_side + i, k); });
    const bool turns = at.mamba3.phases.turns(at.tile_n(k));
    PerPair phases;
    if (turns) phases = find_phases(at, k);
    Accumulator values[kSides];
    unrolled<kSides>([&](int i) {
      float bias[2 * kThreadPairs];
      const int64_t offset = at.rank_head() * at.mamba3.state_width + at.first_packed(k);
      load_words(bias, at.mamba3.bias[first_side + i] + offset, true);
      unrolled<kThreadValues>([&](int j) { values[i][j] = raw[i][j] + bias[place_in_row(j)]; });
    });
    if (turns) turn<kSides>(values, phases, 1.0f);
    unrolled<kSides>([&](int i) { Mma::store(to[i * kTilesN + k], Operand<T>(values[i])); });
  }
}

}  // namespace ssm::cuda::chunk_scan::mamba3

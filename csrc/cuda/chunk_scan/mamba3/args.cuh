// Mamba-3 as the tile kernels see it. params/mamba3.h has the recurrence.
//
// Rows. The tile kernels scan rows, and a token has one for each rank. The ranks are padded to a
// power of two, so a chunk never cuts a token. A token's decay and its advance of the phases belong
// to its first row. Its rows reach one another with the weight `now`, and later rows with Step::dt.
//
// Orders of the N states. Small kernels convert between these three, so that the tile kernels need
// to know neither the pairing nor the caller's strides.
//
//   order   used for                                      pair i
//   given   the caller's tensors                          as the pairing says
//   packed  biases, phases, and the gradients of B and C  2i and 2i + 1
//   tile    B, C, the columns of tiles, and states        both members in one thread
//
// A thread's 16 columns of a tile are neighbours in packed order, so it moves them as whole
// vectors.
//
// Phases count revolutions, and not radians, so that dropping the whole ones is exact.
#pragma once

#include "cuda/chunk_scan/plan.h"
#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

inline constexpr int kTilePairs = kTileStates / 2;
inline constexpr int kWarpRows = kChunkSteps / tiles::kWarpgroupWarps;
inline constexpr float kTwoPi = 6.28318531f;

// Takes a column from packed order to tile order.
__device__ __forceinline__ int tile_column(int packed) {
  const int pair = packed % kTileStates / 2;
  return packed / kTileStates * kTileStates + pair % 8 * 8 + pair / 8 * 2 + packed % 2;
}

// Takes a column from tile order to packed order.
__device__ __forceinline__ int packed_column(int column) {
  const int pair = column % kTileStates / 2;
  return column / kTileStates * kTileStates + pair % 4 * 16 + pair / 4 * 2 + column % 2;
}

// Takes a column from packed order to the given one, or from tile order if `from_tiles` is set.
// Padding lands beyond the given states.
struct GivenOrder {
  int states = 0;
  bool by_halves = false, from_tiles = false;

  __device__ __forceinline__ int operator()(int column) const {
    const int packed = from_tiles ? packed_column(column) : column;
    return by_halves && packed < states ? packed / 2 + packed % 2 * (states / 2) : packed;
  }
};

// Drops the whole revolutions, and leaves at most half of one either way.
__device__ __forceinline__ float wrapped(float phase) {
  constexpr float kRounds = 12582912.0f;  // A sum with 1.5 * 2^23 has no bits below one.
  return phase - __fadd_rn(__fadd_rn(phase, kRounds), -kRounds);
}

// What a row needs beside its Step.
struct alignas(8) RowWeights {
  float now;  // The weight with which the token reaches itself.
  float dt;   // It is zero in all but a token's first row.
};

struct PhaseTable {
  float* of_tokens = nullptr;  // (batch, H, tokens, width). Only these are in radians.
  // (batch, H, slots, width): the phases at which the chunks start, unless they open a sequence. A
  // chunk's slot is its position over 64. As with Checkpoints, no two share one.
  float* of_chunks = nullptr;
  const float* initial = nullptr;  // (state rows, H, width). It may be null.
  // (batch, tokens, speed_heads, width): the revolutions for each unit of dt. Padding is zero.
  const float* speeds = nullptr;
  int slots = 0, speed_heads = 1;
  int width = 0;  // It is K, rounded up to whole tiles.

  __device__ __forceinline__ bool turns(int tile) const { return tile * kTilePairs < width; }
};

// A tileable tensor of shape (batch, tokens, R, H, P), in the operands' type. It may be absent.
struct TokenTensor {
  void* data = nullptr;
  int64_t stride[4] = {};
  int width = 0;
  bool has_ranks = false;  // If not, a load repeats it for each rank, and a store sums the ranks.

  TokenTensor() = default;
  // The view may lack the axis of the ranks.
  explicit TokenTensor(const TensorView& given) : has_ranks(given.rank == 5) {
    if (!given.present()) return;
    const TensorView view = has_ranks ? given : unsqueeze(given, 2);
    data = view.data;
    for (int axis = 0; axis < 4; ++axis) stride[axis] = view.stride[axis];
    width = static_cast<int>(view.size[4]);
  }
};

// What MIMO adds. The tile kernels then copy no activation, since they build those tiles too.
struct Mixing {
  TokenTensor x, z, y, grad_y, grad_x, grad_z;
  // Each is (ranks, H, width). The padding is zero.
  const float *x_weight = nullptr, *z_weight = nullptr, *y_weight = nullptr;
  int width = 0;  // It is P, rounded up to whole head tiles.

  // These are partial sums of shape (parts, ranks, H, width), which start from zero. The backward
  // kernel adds to the first. The forward kernel adds to the others, in its run for dz.
  float *grad_x_weight = nullptr, *grad_z_weight = nullptr, *grad_y_weight = nullptr;

  // Only the launch with the last state tile has a whole o or dv.
  void drop_results() {
    y = {};
    grad_x_weight = grad_y_weight = nullptr;
  }
};

// The partial sums that the backward kernel adds to. They start from zero, and are packed.
struct PartialGradients {
  float* bc[2] = {};    // (head blocks, batch, rows, G, state_width)
  float* bias[2] = {};  // (batch, grid chunks, tiles of a head, ranks, H, state_width)
  // (parts, batch, tokens, phases.width): the phases' gradient times dt. Each head tile has a part,
  // or each head block of a launch if the heads share their rates.
  float* speeds = nullptr;
  bool shares_speeds = false;
  // (state rows, H, phases.width): what the final states give to the gradient of every phase of
  // their sequence. It may be null.
  const float* from_final = nullptr;
};

struct Args {
  int ranks = 1;       // These are the caller's.
  int rank_shift = 0;  // A token has 1 << rank_shift rows.
  int groups = 1;
  int state_width = 0;  // It is N, rounded up to whole state tiles.

  const float* bias[2] = {};          // (ranks, H, state_width)
  RowWeights* row_weights = nullptr;  // (batch, H, rows)
  PhaseTable phases;
  Mixing mixing;
  PartialGradients grad;

  __host__ __device__ __forceinline__ bool is_mimo() const { return mixing.x_weight; }
  __host__ __device__ __forceinline__ int token_rows() const { return 1 << rank_shift; }

  // A thread's two rows have the same rank.
  __device__ __forceinline__ int own_rank() const { return tiles::lane() / 4 & (token_rows() - 1); }

  // Returns whether the thread's value i of a diagonal 8 x 8 block joins two rows of one token.
  __device__ __forceinline__ bool is_within_token(int i) const {
    return ((tiles::first_column() + i % 2) ^ tiles::lane() / 4) < token_rows();
  }
};

}  // namespace ssm::cuda::chunk_scan::mamba3

// The arguments of the step's kernel, and how it divides a head's state into tiles.
#pragma once

#include "cuda/common/divisor.cuh"
#include "cuda/common/step_row.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/mamba3_update/launch.h"

namespace ssm::cuda::mamba3_update {

// A tile has this many channels, this many pairs, and two runs of this many states.
inline constexpr int kRunSize = 64;
inline constexpr int kTileColumns = 2 * kRunSize;

// These are all the tensors that the step reads, except S. They are grouped by their last axis.
enum Input : unsigned {
  // The states, for each rank.
  kB,
  kC,
  kBBias,
  kCBias,
  kLastK,
  // The channels, for each rank.
  kXWeight,
  kZWeight,
  kYWeight,
  // The channels.
  kX,
  kZ,
  kLastX,
  // The pairs.
  kRate,
  kPhase,
  // These have one value for a head.
  kDt,
  kDtBias,
  kA,
  kTrap,
  kD,
  kInputs
};

// The axes are a row or a slot, a head or a group, a rank, and the last one. An axis that the
// tensor lacks has stride 0.
using InputView = VectorView<4>;

struct StepArgs {
  Divisor heads, group_heads;
  int64_t channels, states, pairs;
  unsigned ranks;
  int zero = 0;
  bool has_indices, has_halves, returns_each_rank, has_D, has_z, has_x_weight, has_y_weight;
  ssm::mamba3::AForm A_form;
  float A_floor;
  DtTransform dt_transform;
  VectorView<4> state;
  DeviceView<4> y;
  InputView inputs[kInputs];
  StepIndices indices;

  explicit StepArgs(const UpdateParams& params);
};

// Adjacent elements of an axis, of which there are at most kRunSize.
struct Run {
  int64_t first;
  int count;

  static __device__ __forceinline__ Run until(int64_t end, int64_t first) {
    return {first, static_cast<int>(max(min(end - first, int64_t{kRunSize}), int64_t{0}))};
  }
};

// A tile has some channels of a head, and both states of some pairs. Its columns are the states of
// the low run, and from kRunSize on those of the high run. With pairing by halves, each run lies in
// one half.
struct Tile {
  Run channels, turning_pairs, low, high;

  __device__ __forceinline__ Tile(const StepArgs& args, int64_t channel, int64_t pair)
      : channels(Run::until(args.channels, channel)),
        turning_pairs(Run::until(args.pairs, pair)),
        low(args.has_halves ? Run::until(args.states / 2, pair)
                            : Run::until(args.states, 2 * pair)),
        high(Run::until(args.states, low.first + (args.has_halves ? args.states / 2 : kRunSize))) {}

  __device__ __forceinline__ Run states(bool is_high) const { return is_high ? high : low; }
};

}  // namespace ssm::cuda::mamba3_update

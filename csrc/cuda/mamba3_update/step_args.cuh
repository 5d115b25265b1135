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
// clang-format off
enum Input : unsigned {
  kB, kC, kBBias, kCBias, kLastK,  // The states, for each rank.
  kXWeight, kZWeight, kYWeight,    // The channels, for each rank.
  kX, kZ, kLastX,                  // The channels.
  kRate, kPhase,                   // The pairs.
  kDt, kDtBias, kA, kTrap, kD,     // None: these have one value for a head.
  kInputs
};
// clang-format on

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

// A tile has some channels of a head, and both states of some pairs. Its columns are the states of
// the low run, and from kRunSize on those of the high run. With pairing by halves, each run lies in
// one half. An Index of 32 bits must hold the call's sizes.
template <typename Index>
struct Tile {
  // A run is up to kRunSize adjacent elements of an axis.
  struct Run {
    Index first;
    int count;
  };

  Run channels, turning_pairs, low, high;

  __device__ __forceinline__ Tile(const StepArgs& args, Index channel, Index pair) {
    const auto run = [](Index first, int64_t end) {
      const Index left = static_cast<Index>(end) - first;
      return Run{first, static_cast<int>(max(min(left, Index{kRunSize}), Index{0}))};
    };
    const Index half = static_cast<Index>(args.states) >> 1;
    channels = run(channel, args.channels);
    turning_pairs = run(pair, args.pairs);
    low = run(args.has_halves ? pair : 2 * pair, args.has_halves ? half : args.states);
    high = run(low.first + (args.has_halves ? half : kRunSize), args.states);
  }

  __device__ __forceinline__ Run states(bool is_high) const { return is_high ? high : low; }
};

}  // namespace ssm::cuda::mamba3_update

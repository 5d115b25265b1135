// What Mamba-3 adds to a Problem.
#pragma once

#include "cuda/chunk_scan/mamba3/args.cuh"
#include "params/mamba3.h"

namespace ssm::cuda::chunk_scan::mamba3 {

using ssm::mamba3::Inputs;
using ssm::mamba3::Shape;

struct Context {
  const Shape& shape;
  const Inputs& in;
  DType type;  // That of the products' operands.
  Args args;
  TensorView B, C;  // (batch, rows, G, state_width), in the operands' type and tile order.
  // (state rows, H, phases.width): the phases at which the sequences end. prepare_steps fills it.
  float* last_phases = nullptr;

  GivenOrder order() const {
    return {static_cast<int>(shape.states), in.pairing == ssm::mamba3::Pairing::kHalves};
  }

  // A head without channels still has phases, so it gets one channel of zeros.
  int64_t channels() const { return shape.head_dim > 0 ? shape.head_dim : 1; }
  int64_t tiles_per_head() const { return ceil_div(channels(), kHeadTileChannels); }
};

}  // namespace ssm::cuda::chunk_scan::mamba3

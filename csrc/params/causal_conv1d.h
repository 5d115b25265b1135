// The causal depthwise convolution, for each channel:
//
//   y_t = activation(bias + sum over k of weight_k * x_(t - (width - 1) + k))
//
// A state holds the inputs before the first step, oldest first.
#pragma once

#include "params/pool.h"
#include "params/recurrence.h"

namespace ssm::causal_conv1d {

// x       (batch, dim, length); the update's may lack the last axis
// weight  (dim, width)
// bias    (dim,)
// state   (state rows, dim, width - 1); the update's is (slots, dim, width - 1 or more)
struct Inputs {
  TensorView x, weight, bias, state;
  Sequences sequences;
  bool silu = false;
  bool reverse = false;
};

struct Shape {
  int64_t batch, dim, length, width, state_rows;
  int64_t kept;  // The inputs in a state.
};

struct ForwardParams {
  Shape shape;
  Inputs in;
  TensorView y;
  TensorView final_state;  // float32
};

// A gradient that is absent is not computed.
struct Gradients {
  TensorView x, weight, bias, state;
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  TensorView grad_y;
  TensorView grad_final_state;  // Absent means zero.
  Gradients grad;
};

// Here x and y have the axis of steps.
struct UpdateParams {
  Shape shape;
  Inputs in;
  TensorView y;
  SlotMapping mapping;

  PoolRows rows() const { return {shape.state_rows, shape.length, in.sequences.cu_seqlens}; }
};

// These leave the results absent.
ForwardParams read(const Arguments& args);
UpdateParams read_update(const Arguments& args);

// Gives x and y the axis of steps, which the caller of an update may leave out.
inline UpdateParams with_steps(UpdateParams params) {
  if (params.in.x.rank == 3) return params;
  params.in.x = unsqueeze(params.in.x, 2);
  params.y = unsqueeze(params.y, 2);
  return params;
}

}  // namespace ssm::causal_conv1d

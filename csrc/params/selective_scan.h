// The selective scan (Mamba-1), for each channel d and state n:
//
//   h_t = exp(dt_t * A) * h_(t-1) + dt_t * x_t * B_t
//   y_t = (C_t . h_t + D * x_t) * silu(z_t)
#pragma once

#include <initializer_list>

#include "params/recurrence.h"
#include "params/tensor.h"

namespace ssm::selective_scan {

// The forward pass keeps the state that enters each tile of this many steps, and the backward pass
// recomputes the rest. Tiles are counted from step 0 in both directions, which keeps them aligned.
inline constexpr int kTileSteps = 32;

// x, dt, z       (batch, dim, length)
// A              (dim, N)
// B, C           (batch, N, length) or (batch, G, N, length)
// D, dt_bias     (dim,)
// initial_state  (state rows, dim, N)
struct Inputs : ScanInputs {
  bool reverse = false;
};

struct Shape {
  int64_t batch, dim, length, states, groups, state_rows;

  int64_t tiles() const { return ceil_div(length, kTileSteps); }
  int64_t checkpoint_floats() const { return batch * tiles() * dim * states; }
  int64_t group_channels() const { return dim / groups; }
};

struct ForwardParams {
  Shape shape;
  Inputs in;
  TensorView y;
  TensorView final_state;  // float32; it may be absent, except in a summary
  float* checkpoints;      // (batch, tiles, dim * N), in an order of the device's own; or null

  // (batch, dim). If present, the call is a summary: it has no y, checkpoints or cu_seqlens. A sum
  // means nothing in a row of several sequences.
  TensorView dt_sums;

  bool only_summary() const { return dt_sums.present(); }
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  const float* checkpoints;
  TensorView grad_y;
  TensorView grad_final_state;  // Absent means zero.
  ScanGradients grad;           // Its dt may be in.dt itself.
  TensorView y;  // If present, the forward pass's y is written again. It may be grad_y.

  // Whether a walk of the state's gradient is all that is needed. That takes no checkpoints.
  bool only_summary() const {
    return !grad.any_but_initial_state() && !y.present() && !in.sequences.cu_seqlens.present();
  }
};

// It leaves the results absent.
ForwardParams read(const Arguments& args);

// B, C or one of their gradients as (batch, G, N, length).
inline TensorView grouped(const TensorView& view) {
  return view.rank == 3 ? unsqueeze(view, 1) : view;
}

}  // namespace ssm::selective_scan

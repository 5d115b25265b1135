// The chunk scan (Mamba-2). Each head has one decay a step, and a state of P by N values:
//
//   h_t = exp(dt_t * A) * h_(t-1) + dt_t * x_t B_t^T
//   y_t = (h_t C_t + D * x_t) * silu(z_t)
#pragma once

#include "params/pool.h"
#include "params/recurrence.h"
#include "params/tensor.h"

namespace ssm::chunk_scan {

// x, z           (batch, length, H, P)
// dt             (batch, length, H)
// A, dt_bias     (H,)
// B, C           (batch, length, G, N)
// D              (H,) or (H, P)
// initial_state  (state rows, H, P, N)
using Inputs = ScanInputs;

struct Shape {
  int64_t batch, length, heads, head_dim, groups, states, state_rows;

  int64_t group_heads() const { return heads / groups; }
};

struct ForwardParams {
  Shape shape;
  Inputs in;
  // Either may be absent.
  TensorView y;
  TensorView final_state;  // float32
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  TensorView grad_y;
  TensorView grad_final_state;  // Absent means zero.
  ScanGradients grad;
};

// It leaves the results absent. The operator may lack B or C.
ForwardParams read(const Arguments& args);

}  // namespace ssm::chunk_scan

// Arguments that the recurrences share.
#pragma once

#include <cmath>

#include "params/tensor.h"

namespace ssm {

// dt = clamp(softplus(dt + bias), min, max). The bias is a tensor of the operator.
struct DtTransform {
  bool softplus = false;
  bool clamp = false;
  float min = 0;
  float max = 0;
};

// It leaves out a clamp that nothing can reach.
inline DtTransform limited_dt(bool softplus, float min, float max) {
  const bool never_reached = min <= (softplus ? 0 : -INFINITY) && max == INFINITY;
  return {softplus, !never_reached, min, max};
}

// Where the state restarts. At most one of the two is present.
struct Sequences {
  TensorView seq_idx;     // (batch, length)
  TensorView cu_seqlens;  // (sequences + 1,)

  bool packed() const { return seq_idx.present() || cu_seqlens.present(); }

  // Rows of the initial and the final state.
  int64_t state_rows(int64_t batch) const {
    return cu_seqlens.present() ? cu_seqlens.size[0] - 1 : batch;
  }
};

// Of a recurrence that has one number of state for each channel.
struct StepShape {
  int64_t batch, length, dim;
};

// The shapes are each operator's own. An optional tensor may be absent.
struct ScanInputs {
  TensorView x, dt, A, B, C, D, z, dt_bias, initial_state;
  Sequences sequences;
  DtTransform dt_transform;
};

// A gradient that is absent is not computed.
struct ScanGradients {
  TensorView x, dt, A, B, C, D, z, dt_bias, initial_state;

  bool any_but_initial_state() const {
    for (const TensorView* view : {&x, &dt, &A, &B, &C, &D, &z, &dt_bias}) {
      if (view->present()) return true;
    }
    return false;
  }
};

}  // namespace ssm

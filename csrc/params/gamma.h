// Gamma, whose state goes through a dense matrix.
#pragma once

#include "params/checker.h"
#include "params/workspace.h"

namespace ssm::gamma {

inline constexpr const char* kScanName = "gamma_scan";
inline constexpr const char* kUpdateName = "gamma_update";

// M = exp(Z), and X is the mean of exp(s Z) over s in [0, 1]. With a direction, they are instead
// the derivatives of these along it. All are (hidden, hidden), float64.
struct ExponentialParams {
  TensorView Z, direction, M, X;
};

// h_t += M h_(t-1), in place and in order, or with `reverse` h_t += M h_(t+1).
//
// h  (batch, length, hidden), contiguous float32
// M  (hidden, hidden), float64
struct RecurrenceParams {
  TensorView h, M;
  bool reverse = false;
};

// One Euler step: h += dt * (A h + B u), and y = C h + D * u.
//
// state  (batch, hidden)
// u, y   (batch, features)
// A      (hidden, hidden)
// B      (hidden, features)
// C      (features, hidden)
// D      (features,)
struct UpdateParams {
  TensorView state, u, A, B, C, D, y;
  TensorView dt;       // Without axes.
  float plain_dt = 0;  // If that is absent.

  int64_t batch() const { return u.size[0]; }
  int64_t features() const { return u.size[1]; }
  int64_t hidden() const { return A.size[0]; }

  // Every element of the new state reads all of the old, so it is first written here.
  TensorView next_state(Workspace& workspace) const {
    TensorView next = state;
    next.dtype = DType::kFloat32;
    return workspace.take_contiguous(next);
  }
};

// These throw unless the inputs fit together. They read no tensor's memory.
void check(const ExponentialParams& params);
void check(const RecurrenceParams& params);
void check(const UpdateParams& params);

}  // namespace ssm::gamma

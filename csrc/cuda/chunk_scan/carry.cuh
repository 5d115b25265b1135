// The small kernels that move states without matrix products. States are (batch, rows, H, P, N).
#pragma once

#include <cfloat>

#include "cuda/chunk_scan/problem.h"
#include "cuda/common/device.h"

namespace ssm::cuda::chunk_scan {

// This stands in place of a decay where the state before does not matter, even if it is NaN.
inline constexpr float kRestarts = -1.0f;

// With a positive A the decay of many steps can overflow where no state does. It is then given as
// minus its root, which stays finite so that a zero stays a zero.
__device__ __forceinline__ float carried_decay(double decay) {
  return decay > FLT_MAX ? -static_cast<float>(fmin(sqrt(decay), double{FLT_MAX}))
                         : static_cast<float>(decay);
}

// A scan over rows of states. It starts from `first`, ends in `last`, and does this for each row:
//
//   entering[row] = state
//   state = decays[row] * state + terms[row]
//
// An absent input is zero, and an absent result is not written. `terms` may be the same memory as
// `entering`, and may lack the last row. All the states are float32 and tileable.
struct Carry {
  TensorView entering, terms;
  const float* decays = nullptr;  // (batch, rows, H), from carried_decay
  TensorView first, last;         // Each has one row.
  bool reverse = false;
};

void carry_states(const Carry& carry, StreamHandle stream);

// No scan visits a sequence that has no steps, so this copies its state from `from` to `to`.
void copy_empty_sequences(const TensorView& to, const TensorView& from, const Sequences& sequences,
                          int64_t length, StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan

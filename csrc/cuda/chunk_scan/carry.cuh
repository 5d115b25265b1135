// The passing of states that needs no products. States are (batch, rows, H, P, N).
#pragma once

#include <cfloat>

#include "cuda/chunk_scan/problem.h"
#include "cuda/common/device.h"

namespace ssm::cuda::chunk_scan {

// In place of a decay: the state before does not matter, even if it is NaN.
inline constexpr float kRestarts = -1.0f;

// With a positive A the decay of many steps can overflow where no state does. It is then given as
// minus its root, which stays finite so that a zero stays a zero.
__device__ __forceinline__ float carried_decay(double decay) {
  return decay > FLT_MAX ? -static_cast<float>(fmin(sqrt(decay), double{FLT_MAX}))
                         : static_cast<float>(decay);
}

// From `first`, for each row in turn: entering = state; state = decay * state + term. What is
// absent is zero, or is not written. `terms` may be `entering`, and may lack the last row. All are
// float32 with whole pieces.
struct Carry {
  TensorView entering, terms;
  const float* decays;     // (batch, rows, H), from carried_decay
  TensorView first, last;  // Of one row.
  bool reverse = false;
};

void carry_states(const Carry& carry, StreamHandle stream);

// No walk visits a sequence without steps, so this hands its state through.
void pass_empty_sequences(const TensorView& to, const TensorView& from, const Sequences& sequences,
                          int64_t length, StreamHandle stream, const PoolSlots& slots = {});

void find_slots(const PoolSlots& slots, const Routes& routes, int64_t rows, StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan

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
  TensorView final_state;  // float32, or absent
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

// A GPU keeps a filter of up to this many taps in registers, and as many inputs.
inline constexpr int kRegisterTaps = 4;

// With num_accepted, a slot is a sliding window. A row's history is the width - 1 entries from
// max(num_accepted - 1, 0) on. A row with tokens overwrites the window's first entries with its
// history and its inputs, less the oldest of all those. The steps after the last row give zeros.
struct SlidingWindow {
  int64_t most_tokens;  // A row may have this many tokens, and this many may have been accepted.

  explicit SSM_ANY_DEVICE SlidingWindow(const Shape& s) : most_tokens(s.kept - s.width + 2) {}

  SSM_ANY_DEVICE bool holds(int64_t tokens) const { return tokens >= 0 && tokens <= most_tokens; }
  static SSM_ANY_DEVICE int64_t first_entry(int64_t accepted) {
    return accepted > 0 ? accepted - 1 : 0;
  }
};

// Here x and y have the axis of steps.
struct UpdateParams {
  Shape shape;
  Inputs in;
  TensorView y;
  Slots slots;
  SlotMapping mapping;
  TensorView num_accepted;  // (rows,)

  // The state must have been set.
  void set_slots(const Slots& given) {
    slots = given;
    mapping = SlotMapping(given, in.state);
  }

  // Whether a GPU takes each row's tokens one after another. Otherwise the call is a prefill.
  bool is_step() const {
    constexpr int64_t kFewTokens = 8;
    if (num_accepted.present()) return true;
    return !in.sequences.packed() && (shape.length <= kFewTokens || mapping.per_token());
  }

  bool fits_registers() const {
    return shape.length <= INT32_MAX / 2 && shape.width <= kRegisterTaps &&
           (shape.kept <= kRegisterTaps || num_accepted.present());
  }

  // Whether y may be x on a GPU. On the CPU it always may.
  bool reads_each_input_once() const { return is_step() && fits_registers(); }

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

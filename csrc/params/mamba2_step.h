// A decoding step of a Mamba-2 layer between its two projections:
//
//   x, B, C = silu(the convolution's update of xBC)
//   y       = the gated norm of the scan's step, or the step with its own gate
#pragma once

#include <optional>

#include "params/causal_conv1d.h"
#include "params/deferred_update.h"
#include "params/rms_norm.h"
#include "params/state_update.h"

namespace ssm::mamba2_step {

// conv_state   (slots, channels, width - 1 or more), where channels = H * P + 2 * G * N
// state        (slots, H, P, N)
// xBC          (batch, tokens, channels)
// dt           (batch, tokens, H)
// z            (batch, tokens, H * P)
// conv_weight  (channels, width)
// conv_bias    (channels,)
// A, dt_bias   (H,)
// D            (H,) or (H, P)
struct Inputs {
  TensorView conv_state, state, xBC, dt, z, conv_weight, conv_bias, A, D, dt_bias;
  DtTransform dt_transform;
  bool is_A_log = false;  // If set, A is -exp of what that tensor holds.
  rms_norm::Inputs norm;  // Only its parameters count. Without a weight there is no norm.
  Slots slots;
};

struct Params {
  state_update::Shape shape;
  Inputs in;
  TensorView y;  // (batch, tokens, H * P)
  SlotMapping mapping;

  // If this is set, the step defers its writes. It has the ring and its counters.
  std::optional<deferred_update::Params> deferred;

  int64_t dim() const { return shape.heads * shape.head_dim; }
  bool has_norm() const { return in.norm.weight.present(); }
  PoolRows rows() const { return {shape.batch, shape.tokens, {}}; }

  // The step as three operators. `convolved` is like xBC, and `scanned` is like y.
  causal_conv1d::UpdateParams convolution(const TensorView& convolved) const;
  state_update::Params plain_step(const TensorView& convolved, const TensorView& scanned) const;
  deferred_update::Params deferred_step(const TensorView& convolved,
                                        const TensorView& scanned) const;
  rms_norm::ForwardParams norm(const TensorView& scanned) const;
};

// It leaves y absent.
Params read(const Arguments& args);

// Cuts both pools to the slots that they have in common, and reads the indices into them.
void read_common_slots(const Arguments& args, TensorView& conv_state, TensorView& state,
                       const PoolRows& rows, Targets targets, Slots& slots);

}  // namespace ssm::mamba2_step

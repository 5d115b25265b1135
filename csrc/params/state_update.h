// One or a few steps of either selective recurrence, on a pool of states:
//
//   h = exp(dt * A) * h + dt * x * B
//   y = (h . C + D * x) * silu(z)
#pragma once

#include "params/pool.h"
#include "params/recurrence.h"

namespace ssm::state_update {

// The activations may have an axis of tokens after the batch. With cu_seqlens the batch is 1, and
// they may leave it out. The tokens after the last offset give zeros.
//
//             Mamba-1               Mamba-2
// state       (slots, dim, N)       (slots, H, P, N)
// x, z, out   (batch, dim)          (batch, H, P)
// dt          as x                  (batch, H) or as x
// A           (dim, N)              (H,) or (H, P, N)
// B, C        (batch, [G,] N)       (batch, G, N)
// D, dt_bias  (dim,)                (H,) or (H, P)
struct Inputs {
  TensorView state, x, dt, A, B, C, D, z, dt_bias;
  TensorView cu_seqlens;
  DtTransform dt_transform;
  Slots slots;
  bool is_A_log = false;  // Whether the kernels take -exp(A) in place of A.
};

// A group of Mamba-1 counts as a head.
struct Shape {
  int64_t batch, tokens, heads, head_dim, states, groups;
};

// For the kernels every tensor has the axes of Mamba-2's widest form, tokens included. An axis that
// the caller left out has stride 0.
struct Params {
  Shape shape;
  Inputs in;
  TensorView y;
  SlotMapping mapping;

  PoolRows rows() const {
    return {in.cu_seqlens.present() ? in.cu_seqlens.size[0] - 1 : shape.batch, shape.tokens,
            in.cu_seqlens};
  }

  bool has_one_A_per_channel() const { return in.A.stride[2] == 0 || shape.states <= 1; }
};

// It leaves y absent, and the tensors in the caller's shapes.
Params read(const Arguments& args);

// Brings the tensors, y included, to the shapes that the kernels expect.
Params in_widest_form(Params params);

}  // namespace ssm::state_update

// The recurrence of Mamba-3. A head has a state S of P by N values and K phases, and r runs over
// the R ranks:
//
//   now_t, late_t = dt_t * sigmoid(trap_t), dt_t * sigmoid(-trap_t)
//   phase_t       = (phase_(t-1) + pi * tanh(rate_t) * dt_t) mod 2 pi
//   k_tr, q_tr    = B_tr + B_bias_r and C_tr + C_bias_r, with pair i turned by phase_t[i]
//   v_tr          = x_t * x_weight_r
//   U_t           = sum_r v_tr k_tr^T
//   S_t           = decay_t * (S_(t-1) + late_t * U_(t-1)) + now_t * U_t
//   y_t           = sum_r y_weight_r * (S_t q_tr + D * v_tr) * silu(z_t * z_weight_r)
//
// The scans carry W_t = S_t + late_(t+1) * U_t in place of S. That is the state of a chunk scan
// whose input has the weight now_t + late_(t+1), except that a token reaches its own output with
// now_t alone. At the end of a sequence W is S.
#pragma once

#include "params/pool.h"
#include "params/recurrence.h"
#include "params/tensor.h"

namespace ssm::mamba3 {

inline constexpr int kMaxRanks = 8;

// How the argument A gives the logarithm of a step's decay.
enum class AForm {
  kDirect,     // dt * A
  kLogDecay,   // A
  kHeavyTail,  // -dt * max(f, floor), where f is 1 + A from zero up, and 1 / (1 - A) below
  kSoftplus,   // -dt * max(softplus(A), floor)
};

// Pair i is the states 2i and 2i + 1, or the states i and i + N / 2.
enum class Pairing { kAdjacent, kHalves };

struct Shape {
  int64_t batch, length, heads, head_dim, groups, states, state_rows;
  int64_t ranks, pairs;

  int64_t group_heads() const { return heads / groups; }
};

// The views here have every axis, even if the caller's tensors lack those of the ranks or of time.
struct States {
  TensorView phase;  // (rows, H, K)
  TensorView S;      // (rows, H, P, N)
  TensorView B;      // (rows, R, H, N): the last token's k
  TensorView x;      // (rows, H, P): the last token's x
};

// These are the inputs, or their gradients. An absent input is left out of the recurrence, and an
// absent gradient is not computed.
struct Tensors {
  TensorView x, z;         // (batch, length, H, P)
  TensorView dt, A, trap;  // (batch, length, H)
  TensorView B, C;         // (batch, length, R, G, N)
  // (batch, length, H, K). If the heads share it, their axis has size 1 and stride 0.
  TensorView rate;
  TensorView D, dt_bias;      // (H,)
  TensorView B_bias, C_bias;  // (H, R, N)
  // (H, R, P). MIMO has x_weight, and z_weight if it has z. SISO has none of them.
  TensorView x_weight, z_weight, y_weight;
  States initial;
};

struct Inputs : Tensors {
  Sequences sequences;
  DtTransform dt_transform;  // It has no clamp.
  AForm A_form;
  float A_floor;
  Pairing pairing;

  bool is_mimo() const { return x_weight.present(); }
  bool returns_each_rank() const { return is_mimo() && !y_weight.present(); }
};

// y and its gradient are (batch, length, R, H, P) if the call returns each rank. Otherwise that
// axis has size 1 and stride 0.
struct ForwardParams {
  Shape shape;
  Inputs in;
  TensorView y;
  States final;  // float32
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  TensorView grad_y;
  States grad_final;  // Absent means zero.
  Tensors grad;
};

// A prefill or a step, in place on four pools. The scan has neither initial nor final states.
struct UpdateParams {
  ForwardParams scan;
  States pools;  // The phases are float32.
  SlotMapping mapping;
  Slots slots;  // The step on a GPU loads the mapping's indices itself.

  PoolRows rows() const {
    return {scan.shape.state_rows, scan.shape.length, scan.in.sequences.cu_seqlens};
  }
};

// The axes that a call's tensors have. Its functions add the missing ones to a view.
struct Axes {
  bool has_time, has_ranks, returns_each_rank;

  explicit Axes(const Arguments& args);

  TensorView by_token(const TensorView& view) const { return has_time ? view : unsqueeze(view, 1); }
  TensorView by_rank(const TensorView& view, int axis) const {
    return has_ranks ? view : unsqueeze(view, axis);
  }
  TensorView of_y(const TensorView& view) const {
    return returns_each_rank ? by_token(view) : unsqueeze(by_token(view), 2);
  }
  States of_states(States states) const {
    states.B = by_rank(states.B, 1);
    return states;
  }
  Tensors of_tensors(Tensors given) const;
};

// The arguments that a scan and an update share, by their names in the schemas.
struct NamedTensor {
  const char* name;
  TensorView Tensors::* member;
};

inline constexpr NamedTensor kNamedTensors[] = {
    {"x", &Tensors::x},
    {"dt", &Tensors::dt},
    {"A", &Tensors::A},
    {"B", &Tensors::B},
    {"C", &Tensors::C},
    {"trap", &Tensors::trap},
    {"rate", &Tensors::rate},
    {"D", &Tensors::D},
    {"z", &Tensors::z},
    {"dt_bias", &Tensors::dt_bias},
    {"B_bias", &Tensors::B_bias},
    {"C_bias", &Tensors::C_bias},
    {"x_weight", &Tensors::x_weight},
    {"z_weight", &Tensors::z_weight},
    {"y_weight", &Tensors::y_weight},
};

// These leave the results absent.
ForwardParams read(const Arguments& args);
BackwardParams read_backward(const Arguments& args);
UpdateParams read_update(const Arguments& args);

// Checks a tensor that the caller gives for y, and adds its missing axes.
TensorView read_result(const Arguments& args, const Shape& shape, const char* name);

}  // namespace ssm::mamba3

// All of a Mamba layer after its input projection, in terms of the other operators' params.
//
// Activations are (batch, length, width). The functions here cut them into each operator's tensors
// by pointer arithmetic, which in Python would cost a small call more than its kernels do.
#pragma once

#include <type_traits>

#include "params/causal_conv1d.h"
#include "params/chunk_scan.h"
#include "params/mamba2_step.h"
#include "params/rms_norm.h"
#include "params/scan_update.h"
#include "params/selective_scan.h"
#include "params/state_update.h"

namespace ssm::mixer {

// The names of the arguments that a BiMamba has once for each direction in time.
struct Names {
  const char *conv_weight, *conv_bias, *A, *A_log, *made_A, *D, *dt_bias;
  const char *x_weight, *dt_weight, *selected, *checkpoints;
};

inline constexpr Names kNames{"conv_weight", "conv_bias", "A",          "A_log",
                              "made_A",      "D",         "dt_bias",    "x_weight",
                              "dt_weight",   "selected",  "checkpoints"};
inline constexpr Names kReverseNames{"conv_weight_b", "conv_bias_b", "A_b",          "A_log_b",
                                     "made_A_b",      "D_b",         "dt_bias_b",    "x_weight_b",
                                     "dt_weight_b",   "selected_b",  "checkpoints_b"};

// What every model has.
struct Mixer {
  int64_t batch, length;
  int64_t dim;       // The scan's channels.
  int64_t channels;  // The convolution's.
  int64_t states;
  TensorView projected, conv_weight, conv_bias, A, D, dt_bias;
  Sequences sequences;
  DtTransform dt_transform;
  bool reverse;  // Only a BiMamba's second direction runs backwards in time.

  // Only a step or a prefill has these. A step's kernels take A_log in place of A.
  TensorView conv_state, ssm_state;
  Slots slots;
  bool is_A_log;

  const Names& names() const { return reverse ? kReverseNames : kNames; }
  bool has_cache() const { return conv_state.present(); }
  bool is_step() const { return has_cache() && !slots.has_initial_state.present(); }

  // The convolution of x, with silu. `Params` is that of any of its passes.
  template <typename Params>
  Params convolution(const TensorView& x) const {
    Params params{};
    params.shape.batch = batch;
    params.shape.dim = channels;
    params.shape.length = length;
    params.shape.width = conv_weight.size[1];
    params.shape.state_rows = sequences.state_rows(batch);
    params.shape.kept = conv_state.present() ? conv_state.size[2] : conv_weight.size[1] - 1;
    params.in.x = transpose(x, 1, 2);
    params.in.weight = conv_weight;
    params.in.bias = conv_bias;
    params.in.state = conv_state;
    params.in.sequences = sequences;
    params.in.silu = true;
    params.in.reverse = reverse;
    return params;
  }

  // A scan's or a step's params, without the activations.
  template <typename Params>
  Params with_parameters() const {
    Params params{};
    params.shape.batch = batch;
    params.shape.states = states;
    params.in.A = A;
    params.in.D = D;
    params.in.dt_bias = dt_bias;
    params.in.dt_transform = dt_transform;
    return params;
  }
};

// `projected` holds x and z. The convolution's result is projected to `selected`, which holds the
// input of dt's projection, B and C.
struct Mamba1 : Mixer {
  int64_t dt_rank;

  // A step's params, without the activations.
  state_update::Params step() const;

  selective_scan::Shape scan_shape() const {
    return {batch, dim, length, states, /*groups=*/1, sequences.state_rows(batch)};
  }

  // The forward pass saves the scan's checkpoints if those of a tile are no larger than its x.
  // Otherwise the backward pass scans forward again.
  bool keeps_checkpoints() const {
    return states * element_bytes(DType::kFloat32) <=
           selective_scan::kTileSteps * element_bytes(projected.dtype);
  }

  int64_t selected_width() const { return dt_rank + 2 * states; }
  TensorView conv_input(const TensorView& whole) const { return narrow(whole, 2, 0, dim); }

  // Sets the activations of a step, or of a scan's inputs or gradients.
  template <typename Tensors>
  void split(const TensorView& whole, const TensorView& x, const TensorView& dt,
             const TensorView& selected, Tensors& scan) const {
    scan.x = x;
    scan.dt = dt;
    scan.B = narrow(selected, 2, dt_rank, states);
    scan.C = narrow(selected, 2, dt_rank + states, states);
    scan.z = narrow(whole, 2, dim, dim);
    if constexpr (!std::is_same_v<Tensors, state_update::Inputs>) {
      for (TensorView* view : {&scan.x, &scan.dt, &scan.B, &scan.C, &scan.z}) {
        *view = transpose(*view, 1, 2);
      }
    }
  }

  template <typename Params>
  Params scan(const TensorView& x, const TensorView& dt, const TensorView& selected) const {
    auto params = with_parameters<Params>();
    params.shape = scan_shape();
    params.in.sequences = sequences;
    params.in.reverse = reverse;
    split(projected, x, dt, selected, params.in);
    return params;
  }
};

// Both directions read the same `projected`, and the output projection takes the sum of their
// scans.
struct BiMamba {
  Mamba1 onward, reverse;
};

// `projected` holds z, the convolution's input and dt. The convolution's result holds x, B and C.
struct Mamba2 : Mixer {
  int64_t heads, groups;
  rms_norm::Inputs norm_inputs;  // Without a weight there is no norm, and the scan has the gate.
  std::optional<deferred_update::Params> deferred;  // A step may have a ring.

  bool keeps_scanned;  // Only a norm and an output projection need the scan's result again.

  // It leaves y absent.
  mamba2_step::Params step() const;

  bool has_norm() const { return norm_inputs.weight.present(); }
  TensorView gate(const TensorView& whole) const { return narrow(whole, 2, 0, dim); }
  TensorView conv_input(const TensorView& whole) const { return narrow(whole, 2, dim, channels); }
  TensorView by_head(const TensorView& view) const { return unflatten(view, 2, heads); }

  // The layer keeps a D for each channel as (dim,). This also serves its gradient.
  TensorView D_by_head(const TensorView& view) const {
    return view.rank == 1 && view.size[0] != heads ? unflatten(view, 0, heads) : view;
  }

  // Sets the activations of a scan's inputs or gradients.
  template <typename Tensors>
  void split(const TensorView& whole, const TensorView& xBC, Tensors& scan) const {
    const int64_t width = groups * states;
    scan.x = by_head(narrow(xBC, 2, 0, dim));
    scan.B = unflatten(narrow(xBC, 2, dim, width), 2, groups);
    scan.C = unflatten(narrow(xBC, 2, dim + width, width), 2, groups);
    scan.dt = narrow(whole, 2, dim + channels, heads);
    if (!has_norm()) scan.z = by_head(gate(whole));
  }

  template <typename Params>
  Params scan(const TensorView& xBC) const {
    auto params = with_parameters<Params>();
    params.shape.length = length;
    params.shape.heads = heads;
    params.shape.head_dim = dim / heads;
    params.shape.groups = groups;
    params.shape.state_rows = sequences.state_rows(batch);
    params.in.sequences = sequences;
    split(projected, xBC, params.in);
    return params;
  }

  // The gated norm of the scan's result. The params still need rms_norm::in_groups.
  template <typename Params>
  Params norm(const TensorView& y) const {
    Params params{};
    params.shape.groups = groups;
    params.shape.size = dim / groups;
    params.in = norm_inputs;
    params.in.x = y;
    params.in.z = gate(projected);
    return params;
  }
};

// A layer's own convolution keeps its weight as (channels, 1, width). This also serves a gradient.
inline TensorView as_filter(const TensorView& weight) {
  return weight.rank == 3 ? squeeze(weight, 1) : weight;
}

// If the call has A_log in place of A, that is in A, and the caller of a scan must replace it.
Mamba1 read_mamba1(const Arguments& args);
BiMamba read_bimamba(const Arguments& args);
Mamba2 read_mamba2(const Arguments& args);

}  // namespace ssm::mixer

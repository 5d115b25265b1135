// What both passes of Mamba-3 make from its inputs before the tile kernels run.
#pragma once

#include "cuda/chunk_scan/mamba3/context.cuh"
#include "cuda/chunk_scan/mamba3/packing.cuh"
#include "cuda/chunk_scan/problem.h"
#include "cuda/common/tiles/staged.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Returns the chunk scan over rows that has these inputs. It still lacks its states and its
// context.
Problem problem_of(const Shape& shape, const Inputs& in);

// Takes the axis of the ranks off y or its gradient, unless the call returns each rank.
inline TensorView without_unused_ranks(const TensorView& y, const Inputs& in) {
  return in.returns_each_rank() ? y : squeeze(y, 2);
}

// Views a bias or a weight of shape (H, R, width) as (1, 1, R, H, width), which is how it is
// packed.
inline TensorView as_packed_parameter(const TensorView& view) {
  return with_leading_axes(transpose(view, 0, 1), 5);
}

// The constructor only takes buffers from the workspace.
class Operands {
 public:
  Operands(const Shape& shape, const Inputs& in, const Plan& plan, Workspace& workspace);
  Operands(const Operands&) = delete;

  Context context;
  float* first_state = nullptr;  // The W that enters each sequence, or null if that is zero.

  // Takes the memory for a W of each sequence.
  float* take_states(Workspace& workspace) const;
  // Returns such memory as a Problem has it. It is absent if the pointer is null.
  TensorView as_states(float* states) const;

  // Returns the problem with its context and its initial state.
  Problem problem() const;

  // Returns an activation in the form that MIMO's builders move. For SISO it is absent.
  Staged stage_if_mimo(const TensorView& view, Workspace& workspace) const;

  // The packed shapes of B and C, of the biases, and of the weights.
  TensorView projection_shape() const;
  TensorView bias_shape() const { return parameter_shape(context.args.state_width); }
  TensorView weight_shape() const { return parameter_shape(context.args.mixing.width); }

  // Packs the inputs, and copies in MIMO's activations and `others` where needed.
  void prepare(Staged::List others, StreamHandle stream) const;

 private:
  TensorView parameter_shape(int64_t width) const;
  template <typename T = float>
  T* packed(const TensorView& given, const TensorView& shape, Workspace& workspace,
            GivenOrder order = {}, Conversion conversion = Conversion::kNone);
  void pack_phases(Workspace& workspace);
  void pack_weights(Workspace& workspace);

  Staged x_, z_;
  PackingJobs jobs_;
};

}  // namespace ssm::cuda::chunk_scan::mamba3

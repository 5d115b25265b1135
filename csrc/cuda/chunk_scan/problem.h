// The one form in which the GPU kernels see chunk_scan and its two stages.
#pragma once

#include <limits>

#include "params/chunk_scan.h"

namespace ssm::cuda::chunk_scan {

namespace mamba3 {
struct Context;
}

// Gives a state the axis that it lacks: the batch under cu_seqlens, and otherwise the sequence.
inline TensorView with_rows(const TensorView& state, const Sequences& sequences) {
  return unsqueeze(state, sequences.cu_seqlens.present() ? 0 : 1);
}

// Every state has five axes here: (batch, sequences of a batch row, H, P, N). An absent input is
// zero, and an absent result is not computed.
struct Problem {
  ssm::chunk_scan::Shape shape;
  ssm::chunk_scan::Inputs in;
  // The stages treat each of the caller's chunks as a sequence.
  int64_t period = std::numeric_limits<int64_t>::max();
  TensorView dA_cumsum;  // The readout has it in place of dt and A.

  TensorView y, final_state;

  // A prefill has these in place of an initial and a final state. The pool is (slots, H, P, N).
  TensorView pool;
  SlotMapping mapping;
  bool stages_states = false;  // Whether the tile kernels cannot address the pool.

  TensorView grad_y, grad_final_state;
  // This is a result of the readout, and an incoming gradient of chunk_states.
  TensorView grad_dA_cumsum;
  ScanGradients grad;

  // Under Mamba-3 the context stands in for dt, A, B, C and their gradients. A step is then one of
  // a token's 1 << rank_shift rows, but the sequences still count tokens.
  const mamba3::Context* mamba3 = nullptr;
  int rank_shift = 0;
  bool mixes_ranks = false;            // Whether the context has the activations too.
  bool differentiates_mixing = false;  // Whether the backward pass needs MIMO's output again.

  bool has_output() const { return y.present() || mixes_ranks; }
  bool readout() const { return dA_cumsum.present(); }
  bool has_narrow_states() const { return pool.dtype != DType::kFloat32 && !stages_states; }
  bool keeps_checkpoints() const { return mapping.has_checkpoints(); }
};

}  // namespace ssm::cuda::chunk_scan

// The one form in which the GPU kernels see chunk_scan and its two stages.
#pragma once

#include <limits>

#include "params/chunk_scan.h"

namespace ssm::cuda::chunk_scan {

// Where the states are in a pool: the slot that each row starts from and the one that it writes, or
// Boundaries::kNoRow. Of a state's first two axes, one then has the slots and the other stride 0.
struct PoolSlots {
  int *initial = nullptr, *final = nullptr;
};

// Every state has five axes here: (batch, sequences of a batch row, H, P, N). A tensor that is
// absent is zero, or is not computed.
struct Problem {
  ssm::chunk_scan::Shape shape;
  ssm::chunk_scan::Inputs in;
  // The stages treat each of the caller's chunks as a sequence.
  int64_t period = std::numeric_limits<int64_t>::max();
  TensorView dA_cumsum;  // The readout has it in place of dt and A.

  TensorView y, final_state;
  PoolSlots slots;

  TensorView grad_y, grad_final_state;
  TensorView grad_dA_cumsum;  // A result of the readout, and an incoming gradient of chunk_states.
  ScanGradients grad;

  bool readout() const { return dA_cumsum.present(); }
};

}  // namespace ssm::cuda::chunk_scan

// The gradients of what Mamba-3's steps and phases are made from.
#pragma once

#include "cuda/chunk_scan/mamba3/steps.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

struct StepGradients {
  const float* of_rows;  // What the backward kernel has left.
  // (state rows, H): the gradient of the first token's `late`. It may be null.
  const float* of_first_late;
  TensorView dt, A, trap;
  float *D, *dt_bias;  // These are partial sums of shape (batch, step_blocks, H).
};

void differentiate_steps(const StepGradients& grad, const Context& context, const Problem& problem,
                         const ChunkTable& chunks, StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan::mamba3

// Mamba-3's steps and phases, and the gradients of what they are made from.
#pragma once

#include "cuda/chunk_scan/mamba3/context.cuh"
#include "cuda/chunk_scan/steps.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Fills `steps`, which is (batch, H, rows), and the context's row weights and phases. The speeds
// and the initial phases must have been packed.
void prepare_steps(Step* steps, const Context& context, const Problem& problem,
                   const ChunkTable& chunks, StreamHandle stream);

// Returns how many blocks along time the two small kernels have for a batch row.
int64_t step_blocks(const Problem& problem);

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

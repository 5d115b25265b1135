// Mamba-3's steps.
#pragma once

#include "cuda/chunk_scan/mamba3/context.cuh"
#include "cuda/chunk_scan/steps.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Fills `steps`, which is (batch, H, rows), and the context's row weights and phases. The speeds
// and the initial phases must have been packed.
void prepare_steps(Step* steps, const Context& context, const Problem& problem,
                   const ChunkTable& chunks, StreamHandle stream);

// Returns how many blocks along time a StepGrid has for a batch row.
int64_t step_blocks(const Problem& problem);

}  // namespace ssm::cuda::chunk_scan::mamba3

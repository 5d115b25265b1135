// Mamba-3's phases.
#pragma once

#include "cuda/chunk_scan/mamba3/context.cuh"
#include "cuda/chunk_scan/steps.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Fills the context's table of phases, and its last phases. The row weights must have been written.
void prepare_phases(const Context& context, const Problem& problem, const ChunkTable& chunks,
                    StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan::mamba3

// What the tile kernels read of dt and A, and what they write of their gradients. Small kernels do
// the rest, so that types, strides and the transform of dt stay out of the large ones.
#pragma once

#include "cuda/chunk_scan/chunks.cuh"
#include "cuda/chunk_scan/problem.h"
#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::chunk_scan {

// One step of one head. A chunk is padded with steps of all zeros, which change nothing.
struct alignas(16) Step {
  // The running sum of the log2 of the decays, less a constant of the chunk. A pass that gives y
  // counts from the chunk's start, so that no later step can change an output. The other passes
  // count from its last step, whose sum is then zero like that of the padding.
  float cumsum;
  float dt;
  // The decay of the state that entered the chunk, up to and including this step.
  float from_start;
  // For the 16-bit types, this is dt times the decay to the chunk's end. For float32 it is what
  // `cumsum` lost in rounding, since a difference of two sums may be far smaller than they are.
  float extra;

  template <typename T>
  __device__ __forceinline__ float decay_from(const Step& earlier) const {
    const float exponent = cumsum - earlier.cumsum;
    return ptx::exp2(tiles::kIsFloat<T> ? exponent + (extra - earlier.extra) : exponent);
  }

  // Returns the step's weight in the state that leaves the chunk: that of x B^T forward, or of dy
  // C^T in reverse. `last` may be left out where the sums count from the chunk's last step.
  template <typename T>
  __device__ __forceinline__ float weight(bool reverse, const Step& last = {}) const {
    if constexpr (tiles::kIsFloat<T>) return reverse ? from_start : dt * last.decay_from<T>(*this);
    return *(reverse ? &from_start : &extra);
  }
};

static_assert(sizeof(Step) * kChunkSteps == kStepsBytes);

// The gradients that the backward kernel leaves for each step of each head tile, in an array of
// shape (batch, head tiles, kStepGradients, length).
enum StepGradient {
  kGradDt,        // The gradient of dt through dt x B^T alone.
  kGradLogDecay,  // The gradient of dt A, or in the readout that of log(from_start).
  kGradD,         // x . dy, which is a term of the gradient of D.
  kStepGradients,

  // Mamba-3 has two more. Its kGradDt leaves out the rows of the same token.
  kGradNow = kStepGradients,  // The gradient of the weight between the rows of one token.
  kGradAdvance,               // The gradient of the token's dt through the phases.
  kMamba3StepGradients,
};

// Fills `steps`, which is (batch, H, length). The readout's steps have only from_start, and so add
// nothing to the state.
void prepare_steps(Step* steps, const Problem& problem, const ChunkTable& chunks, DType type,
                   StreamHandle stream);

// Writes the running sums of dt A within the caller's chunks, and each chunk's total decay into
// `decays`, which is (batch, chunks, H). dA_cumsum may be absent.
void sum_decays(const TensorView& dA_cumsum, float* decays, const Shape& shape,
                const ssm::chunk_scan::Inputs& in, int64_t chunk_size, StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan

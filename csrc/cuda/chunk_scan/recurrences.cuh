// The recurrences that the tile kernels compute. Each is a compile-time policy with these members:
//
//   kUpdatesState  whether x B^T enters the state. If it does not, a chunk has no scores, and the
//                  state is the same throughout a sequence.
//   kNarrowStates  whether the initial and final states have a 16-bit type, and not float32.
//   kBuildsTiles   whether each head has a B and a C of its own, which are built from the group's.
//   chunk_decay    the factor by which the state decays across a chunk.
//
// The decays within a chunk come from its Steps, which prepare_steps fills for each recurrence.
#pragma once

#include "cuda/chunk_scan/steps.cuh"

namespace ssm::cuda::chunk_scan {

// chunk_scan and chunk_states: h_t = exp(dt_t A) h_(t-1) + dt_t x_t B_t^T, and y_t = h_t C_t + D
// x_t.
struct Mamba2 {
  static constexpr bool kUpdatesState = true;
  static constexpr bool kBuildsTiles = false;
  static constexpr bool kNarrowStates = false;

  static __device__ __forceinline__ float chunk_decay(const Step* steps, const Chunk& chunk) {
    return steps[chunk.steps() - 1].from_start;
  }
};

// A prefill on a 16-bit pool. It has kernels of its own, because the code for a second type of
// state slows every scan by a few percent. It has neither a backward nor a time-major kernel.
struct Mamba2OnNarrowPool : Mamba2 {
  static constexpr bool kNarrowStates = true;
};

// mamba3_scan: the same recurrence over the rows that mamba3/args.cuh describes.
struct Mamba3 : Mamba2 {
  static constexpr bool kBuildsTiles = true;
};

// chunk_readout: y_t = from_start_t h C_t + D x_t, where h is given for each of the caller's
// chunks. Here from_start counts from the start of the caller's chunk, so h itself never decays.
struct Readout {
  static constexpr bool kUpdatesState = false;
  static constexpr bool kBuildsTiles = false;
  static constexpr bool kNarrowStates = false;

  static __device__ __forceinline__ float chunk_decay(const Step*, const Chunk&) { return 1.0f; }
};

}  // namespace ssm::cuda::chunk_scan

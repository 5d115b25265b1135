// The four states at the two ends of each sequence, and their gradients.
//
// The tile kernels carry only W (params/mamba3.h). Here it is a float32 tensor of shape (state
// rows, H, channels, state_width) in tile order. A sequence without tokens passes all four through.
#pragma once

#include "cuda/chunk_scan/chunks.cuh"
#include "cuda/chunk_scan/mamba3/context.cuh"
#include "cuda/common/device.h"

namespace ssm::cuda::chunk_scan::mamba3 {

using ssm::mamba3::States;

// Writes the first W, which is S + late (the previous token's v k^T). Given only an S, it brings
// that into tile order.
void enter_states(float* first, const States& given, const Context& context, StreamHandle stream);

// Writes the final states, of which S is the last W.
void leave_states(const States& final, const float* last, const Context& context,
                  StreamHandle stream);

// Each pointer may be null.
struct EdgeGradients {
  const float *first = nullptr, *grad_first = nullptr;  // W and its gradient
  const float *last = nullptr, *grad_last = nullptr;
  States final, initial;  // The gradients that come in, and those that are wanted.
  TensorView x;           // The gradient of x.

  ChunkTable chunks;

  float* from_final = nullptr;  // PartialGradients::from_final
  float* first_late = nullptr;  // (state rows, H)
  // Each state row has a part of its own in the partial sums of these two.
  float *B_bias = nullptr, *x_weight = nullptr;
};

// This comes before the backward kernel. It writes from_final, and adds the final B's terms to dB
// and to its bias.
void differentiate_final_states(const EdgeGradients& grad, const Context& context,
                                StreamHandle stream);

// This comes after dx has been written, and adds the final x's gradient to that. It writes the
// initial states' gradients, first_late, and the terms of x_weight.
void differentiate_initial_states(const EdgeGradients& grad, const Context& context,
                                  StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan::mamba3

// The gradients of dt, A, the bias, D and dA_cumsum, which follow from the backward kernel's
// StepGradients.
#pragma once

#include "cuda/chunk_scan/problem.h"
#include "cuda/chunk_scan/steps.cuh"

namespace ssm::cuda::chunk_scan {

class DtGradients {
 public:
  DtGradients(const Problem& problem, Workspace& workspace);

  // These return the memory that the backward kernel fills. The second may be null.
  float* data() const { return steps_; }
  float* channel_terms() const { return channel_terms_; }

  // These come before and after the backward kernel's launches.
  void start(const ChunkTable& chunks, StreamHandle stream) const;
  void finish(StreamHandle stream) const;

 private:
  void finish_cumsum(StreamHandle stream) const;
  void finish_steps(StreamHandle stream) const;
  int64_t terms_per_channel() const;

  const Problem& problem_;
  int64_t panels_;  // The panels of 64 steps in the whole batch.
  float* steps_;
  float* head_terms_;               // (3, H, panels): terms of dA, the bias's gradient and dD.
  float* channel_terms_ = nullptr;  // These are BackwardArgs::grad_D.
  float* cumsum_terms_ = nullptr;   // (batch, H, length): what reaches dt A from dA_cumsum.
};

}  // namespace ssm::cuda::chunk_scan

// The forward and the backward pass of a problem: their buffers, and the order of their launches.
#pragma once

#include "cuda/chunk_scan/dt_gradients.cuh"
#include "cuda/chunk_scan/scan.cuh"

namespace ssm::cuda::chunk_scan {

// If the problem has no y, this only finds the final states.
class ForwardPass {
 public:
  ForwardPass(const Problem& problem, const Plan& plan, Workspace& workspace);
  void run(StreamHandle stream) const;

 private:
  void compute_y(StreamHandle stream) const;
  void compute_final_states(StreamHandle stream) const;

  const Problem& problem_;
  const Plan& plan_;
  Scan scan_;
  Staged z_, y_, final_state_;
  TensorView sums_;
  SplitBuffers splits_;
};

// The launches come in this order, where each is needed:
//
//   the gate's gradient, and the forward kernel for dz
//   for each state tile, and each round's groups:
//     for each round's head tiles: state passing in both directions, then the backward kernel
//     the sums of dB and dC over the head blocks
//   the gradients of dt, A, the bias and D
class BackwardPass {
 public:
  BackwardPass(const Problem& problem, const Plan& plan, Workspace& workspace);

  void run(StreamHandle stream) const {
    start(stream);
    finish(stream);
  }

  // Mamba-3 has launches of its own between these two, and in place of the last step above. `start`
  // ends with the forward kernel, which also writes the problem's final state if it has one.
  void start(StreamHandle stream) const;
  void finish(StreamHandle stream) const;
  const ChunkTable& chunks() const { return scan_.chunks(); }
  const float* grad_steps() const { return grad_steps_.data(); }

 private:
  bool repeats_forward() const;
  bool forward_takes_gate() const;
  // Returns the gradient of y before the gate.
  const TensorView& grad_y() const { return gated_.present() ? gated_ : grad_y_.view(); }

  Checkpoints take_checkpoints(const TensorView& edge_states, Workspace& workspace) const;
  void run_gate(StreamHandle stream) const;
  void repeat_forward(StreamHandle stream) const;
  void run_groups(int state_tile, int64_t first_group, StreamHandle stream) const;
  void run_round(int state_tile, const Round& round, const TensorView (&grad_bc)[2],
                 StreamHandle stream) const;

  const Problem& problem_;
  const Plan& plan_;
  bool needs_backward_kernel_;
  Scan scan_;
  Staged z_, grad_y_, grad_final_state_, grad_x_, grad_z_, grad_B_, grad_C_, grad_initial_state_;
  DtGradients grad_steps_;
  TensorView gated_, grad_x_sums_, grad_z_sums_;
  SplitBuffers forward_splits_, splits_[2];
  Checkpoints checkpoints_[2];
  bool writes_bc_directly_;     // This holds if one head block has a whole group.
  float* bc_partials_[2] = {};  // Otherwise each leaves its partial dB and dC here.
};

}  // namespace ssm::cuda::chunk_scan

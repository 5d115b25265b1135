// The memory in which Mamba-3's backward pass adds up its gradients, and their last sums.
#pragma once

#include "cuda/chunk_scan/mamba3/edges.cuh"
#include "cuda/chunk_scan/mamba3/operands.cuh"
#include "cuda/chunk_scan/mamba3/step_gradients.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Returns whether MIMO needs o, and so one more run of the forward kernel.
inline bool differentiates_mixing(const ssm::mamba3::BackwardParams& params) {
  const ssm::mamba3::Tensors& grad = params.grad;
  return params.in.is_mimo() &&
         (grad.z.present() || grad.z_weight.present() || grad.y_weight.present());
}

// The constructor takes the buffers, and enters them in the context.
class Gradients {
 public:
  Gradients(const ssm::mamba3::BackwardParams& params, const Plan& plan, Operands& operands,
            Workspace& workspace);

  EdgeGradients edges;
  StepGradients steps;  // It lacks `of_rows`.
  float *last_state = nullptr, *grad_last_state = nullptr, *grad_first_state = nullptr;

  void clear(StreamHandle stream) const;
  void finish(StreamHandle stream) const { sums_.unpack(stream); }

 private:
  void take_edges(const Operands& operands, Workspace& workspace);
  void take_projections(const Plan& plan, Operands& operands, Workspace& workspace);
  void take_speeds(const Plan& plan, Context& context, Workspace& workspace);
  void take_weights(const Plan& plan, Operands& operands, Workspace& workspace);
  void take_heads(Workspace& workspace);

  // Takes so many parts of this shape, and has their sum written to `result` in the end.
  float* take_parts(const TensorView& result, TensorView shape, int64_t parts, Workspace& workspace,
                    GivenOrder order = {});

  const ssm::mamba3::BackwardParams& params_;
  char *partials_begin_, *partials_end_;
  PackingJobs sums_;
};

}  // namespace ssm::cuda::chunk_scan::mamba3

// States Mamba-3's scan as a Problem, and adds what comes before and after that problem's pass.
#include "cuda/chunk_scan/launch.h"
#include "cuda/chunk_scan/mamba3/gradients.cuh"
#include "cuda/chunk_scan/passes.cuh"
#include "cuda/chunk_scan/planner.h"

namespace ssm::cuda::chunk_scan {
namespace mamba3 {
namespace {

using ssm::mamba3::BackwardParams;
using ssm::mamba3::ForwardParams;

// The two operations' constructors only take buffers from the workspace.
class Forward {
 public:
  Forward(const ForwardParams& params, const Plan& plan, Workspace& workspace)
      : params_(params),
        operands_(params.shape, params.in, plan, workspace),
        y_(operands_.stage_if_mimo(given_y(), workspace)),
        last_state_(operands_.take_states(workspace)),
        problem_(make_problem()),
        pass_(problem_, plan, workspace) {
    operands_.context.args.mixing.y = TokenTensor(y_.view());
  }

  void run(StreamHandle stream) const {
    operands_.prepare({}, stream);
    pass_.run(stream);
    copy_out({&y_}, stream);
    leave_states(params_.final, last_state_, operands_.context, stream);
  }

 private:
  TensorView given_y() const { return without_unused_ranks(params_.y, params_.in); }

  Problem make_problem() const {
    Problem p = operands_.problem();
    if (!p.mixes_ranks) p.y = given_y();
    p.final_state = operands_.as_states(last_state_);
    return p;
  }

  const ForwardParams& params_;
  Operands operands_;
  Staged y_;
  float* last_state_;
  Problem problem_;
  ForwardPass pass_;
};

class Backward {
 public:
  Backward(const BackwardParams& params, const Plan& plan, Workspace& workspace)
      : params_(params),
        operands_(params.shape, params.in, plan, workspace),
        grad_y_(operands_.stage_if_mimo(given_grad_y(), workspace)),
        grad_x_(operands_.stage_if_mimo(params.grad.x, workspace)),
        grad_z_(operands_.stage_if_mimo(params.grad.z, workspace)),
        gradients_(params, plan, operands_, workspace),
        problem_(make_problem()),
        pass_(problem_, plan, workspace) {
    Mixing& mixing = operands_.context.args.mixing;
    mixing.grad_y = TokenTensor(grad_y_.view());
    mixing.grad_x = TokenTensor(grad_x_.view());
    mixing.grad_z = TokenTensor(grad_z_.view());
    gradients_.edges.chunks = pass_.chunks();
    gradients_.steps.of_rows = pass_.grad_steps();
  }

  void run(StreamHandle stream) const {
    const Context& context = operands_.context;
    gradients_.clear(stream);
    operands_.prepare({&grad_y_}, stream);
    if (gradients_.grad_last_state) {
      States only_S;
      only_S.S = params_.grad_final.S;
      enter_states(gradients_.grad_last_state, only_S, context, stream);
    }
    pass_.start(stream);
    differentiate_final_states(gradients_.edges, context, stream);
    pass_.finish(stream);
    copy_out({&grad_x_, &grad_z_}, stream);
    differentiate_initial_states(gradients_.edges, context, stream);
    differentiate_steps(gradients_.steps, context, problem_, pass_.chunks(), stream);
    gradients_.finish(stream);
  }

 private:
  TensorView given_grad_y() const { return without_unused_ranks(params_.grad_y, params_.in); }

  Problem make_problem() const {
    Problem p = operands_.problem();
    p.final_state = operands_.as_states(gradients_.last_state);
    p.grad_final_state = operands_.as_states(gradients_.grad_last_state);
    p.grad.initial_state = operands_.as_states(gradients_.grad_first_state);
    p.differentiates_mixing = differentiates_mixing(params_);
    if (!p.mixes_ranks) {
      p.grad_y = given_grad_y();
      p.grad.x = params_.grad.x;
      p.grad.z = params_.grad.z;
    }
    return p;
  }

  const BackwardParams& params_;
  Operands operands_;
  Staged grad_y_, grad_x_, grad_z_;
  Gradients gradients_;
  Problem problem_;
  BackwardPass pass_;
};

// float16 runs as float32, since its range would need a scale for each of the tiles that are built.
Workload workload_of(const Shape& shape, const Inputs& in, const TensorView& grad_y) {
  const Problem p = problem_of(shape, in);
  Workload work;
  work.shape = p.shape;
  work.type = DType::kBFloat16;
  for (const TensorView* view : {&in.x, &in.B, &in.C, &in.z, &grad_y}) {
    if (view->present() && view->dtype != DType::kBFloat16) work.type = DType::kFloat32;
  }
  work.chunks = expected_chunks(p);
  work.edge_rows = 0;
  work.gated = p.in.z.present();
  work.builds_tiles = true;
  return work;
}

template <typename Operation, typename Params>
int64_t measure(const Params& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { Operation{params, plan, w}; });
}

template <typename Operation, typename Params>
void perform(const Params& params, const Plan& plan, void* memory, StreamHandle stream) {
  Workspace workspace(memory);
  Operation(params, plan, workspace).run(stream);
}

}  // namespace
}  // namespace mamba3

Plan plan(const mamba3::ForwardParams& params, const Device& device, const Overrides& overrides) {
  Workload work = mamba3::workload_of(params.shape, params.in, {});
  work.batch_invariant = overrides.batch_invariant;
  return Planner(work, device, overrides).forward();
}

Plan plan(const mamba3::BackwardParams& params, const Device& device, const Overrides& overrides) {
  const ssm::mamba3::Inputs& in = params.in;
  Workload work = mamba3::workload_of(params.shape, in, params.grad_y);
  const int edges =
      (in.initial.S.present() || in.initial.B.present()) + params.grad_final.S.present();
  work.edge_rows = edges * (in.sequences.cu_seqlens.present() ? params.shape.state_rows : 1);
  work.is_backward = true;
  return Planner(work, device, overrides).backward();
}

int64_t workspace_bytes(const mamba3::ForwardParams& params, const Plan& plan) {
  return mamba3::measure<mamba3::Forward>(params, plan);
}

int64_t workspace_bytes(const mamba3::BackwardParams& params, const Plan& plan) {
  return mamba3::measure<mamba3::Backward>(params, plan);
}

void run(const mamba3::ForwardParams& params, const Plan& plan, void* workspace,
         StreamHandle stream) {
  mamba3::perform<mamba3::Forward>(params, plan, workspace, stream);
}

void run(const mamba3::BackwardParams& params, const Plan& plan, void* workspace,
         StreamHandle stream) {
  mamba3::perform<mamba3::Backward>(params, plan, workspace, stream);
}

}  // namespace ssm::cuda::chunk_scan

// chunk_readout and its backward pass: the part of the chunk scan that reads the entering state.
#include "cpu/chunk_scan/stages.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace chunks;

// Sets the task's decays.since_start, and returns the running sums that they come from.
PerStep stage_running_sums(Task& task, const Chunks& chunks, Subchunk subchunk, int head) {
  const PerStep sums = RunningSum(task, chunks.dA_cumsum, head, subchunk.chunk)
                           .load(subchunk.offset, task.run.steps);
  for (int v = 0; v < kChunkVectors; ++v) {
    task.decays.since_start.vectors[v] = exp2(clamp_max(sums.vectors[v], 0.0f) * kLog2e);
  }
  return sums;
}

struct ForwardTask : Task {
  using Task::Task;

  void scan(const chunk_scan::ReadoutParams& params) {
    const TensorView states = chunk_rows(*this, params.chunks.states);
    for_each_subchunk(*this, params.chunks.size, false, [&](Subchunk subchunk) {
      stage_B_or_C(C, in.C);
      for (int head = 0; head < heads; ++head) {
        const VectorMatrix h = state(scratch.states, head);
        if (subchunk.is_first) load_state(h, states, subchunk.chunk, head);
        stage_running_sums(*this, params.chunks, subchunk, head);
        if (in.D.present()) load(x, in.x, head);
        multiply_by_D(y, x, head);
        add_from_state(decays.since_start, C, h);
        store(y, params.y, head);
      }
    });
  }
};

struct BackwardTask : GradientTask {
  using GradientTask::GradientTask;

  void scan(const chunk_scan::ReadoutBackwardParams& stage) {
    decays.whole = 1.0f;
    for_each_subchunk(*this, stage.chunks.size, false, [&](Subchunk subchunk) {
      stage_B_or_C(C, in.C);
      clear_grad_BC();
      for (int head = 0; head < heads; ++head) {
        const PerStep sums = stage_running_sums(*this, stage.chunks, subchunk, head);
        load(dy, params.grad_y, head);
        if (grad.x.present()) {
          multiply_by_D(y, dy, head);
          store(y, grad.x, head);
        }
        if (grad.D.present()) {
          load(x, in.x, head);
          add_grad_D(head);
        }
        if (stage.grad_chunks.states.present())
          add_grad_state(stage.grad_chunks.states, subchunk, head);
        if (grad_BC_partials || stage.grad_chunks.dA_cumsum.present())
          differentiate_readout(stage, sums, subchunk, head);
      }
      if (grad_BC_partials) save_grad_BC_partials(grad_B, grad_C);
    });
  }

  void add_grad_state(const TensorView& to, Subchunk subchunk, int head) {
    const VectorMatrix sum = state(scratch.states, head);
    if (subchunk.is_first) std::memset(sum.data, 0, shape.states * width * sizeof(Vec));
    pass_state(sum, sum, C, decays.since_start, dy);
    if (subchunk.is_last) store_state(sum, chunk_rows(*this, to), subchunk.chunk, head);
  }

  // Finds the gradients that need the state: the head's share of dC, and that of dA_cumsum.
  void differentiate_readout(const chunk_scan::ReadoutBackwardParams& stage, const PerStep& sums,
                             Subchunk subchunk, int head) {
    const VectorMatrix h = checkpoint(0, head);
    if (subchunk.is_first)
      load_state(h, chunk_rows(*this, stage.chunks.states), subchunk.chunk, head);
    transpose_steps(dy_transposed, dy, shape.head_dim);
    PerStep terms = add_state_terms(grad_C, C, h, dy_transposed, decays.since_start);
    for (int v = 0; v < vectors; ++v) {
      terms.vectors[v] =
          sums.vectors[v] > 0.0f ? Vec{} : terms.vectors[v] * decays.since_start.vectors[v];
    }
    const RunningSum to(*this, stage.grad_chunks.dA_cumsum, head, subchunk.chunk);
    to.store(terms, subchunk.offset, run.steps);
    if (run.has_last) to.fill_from(subchunk.offset + run.steps, 0.0f);
  }
};

}  // namespace

void chunk_scan_kernel(const chunk_scan::ReadoutParams& params, const Plan& plan,
                       const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params.shape, params.in, plan, buffers, index, thread).scan(params);
  });
}

void chunk_scan_kernel(const chunk_scan::ReadoutBackwardParams& params, const Plan& plan,
                       const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index, thread).scan(params);
  });
  reduce_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

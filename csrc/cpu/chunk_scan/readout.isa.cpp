// chunk_readout and its backward pass: the part of the chunk scan that reads the entering state.
#include "cpu/chunk_scan/stages.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace chunks;

// Sets the task's decays.since_start, and returns the running sums that they come from.
PerStep stage_running_sums(Task& task, const Chunks& chunks, Piece piece, int head) {
  const PerStep sums =
      RunningSum(task, chunks.dA_cumsum, head, piece.chunk).load(piece.offset, task.run.steps);
  for (int v = 0; v < kChunkVectors; ++v) {
    task.decays.since_start.vectors[v] = exp2(at_most(sums.vectors[v], 0.0f) * kLog2e);
  }
  return sums;
}

struct ForwardTask : Task {
  using Task::Task;

  void scan(const chunk_scan::ReadoutParams& params) {
    const TensorView states = chunk_rows(*this, params.chunks.states);
    for_each_piece(*this, params.chunks.size, false, [&](Piece piece) {
      stage_projection(C, in.C);
      for (int head = 0; head < heads; ++head) {
        const VectorMatrix h = state(scratch.states, head);
        if (piece.opens) load_state(h, states, piece.chunk, head);
        stage_running_sums(*this, params.chunks, piece, head);
        if (in.D.present()) load(x, in.x, head);
        apply_skip(y, x, head);
        add_from_state(decays.since_start, C, h);
        store(y, params.y, head);
      }
    });
  }
};

struct BackwardTask : AdjointTask {
  using AdjointTask::AdjointTask;

  void scan(const chunk_scan::ReadoutBackwardParams& own) {
    decays.whole = 1.0f;
    for_each_piece(*this, own.chunks.size, false, [&](Piece piece) {
      stage_projection(C, in.C);
      clear_projection_gradients();
      for (int head = 0; head < heads; ++head) {
        const PerStep sums = stage_running_sums(*this, own.chunks, piece, head);
        load(dy, params.grad_y, head);
        if (grad.x.present()) apply_skip(y, dy, head), store(y, grad.x, head);
        if (grad.D.present()) load(x, in.x, head), add_skip_sums(head);
        if (own.grad_chunks.states.present()) add_grad_state(own.grad_chunks.states, piece, head);
        if (projection_sums || own.grad_chunks.dA_cumsum.present())
          pass_state(own, sums, piece, head);
      }
      if (projection_sums) save_projection_sums();
    });
  }

  void add_grad_state(const TensorView& to, Piece piece, int head) {
    const VectorMatrix sum = state(scratch.states, head);
    if (piece.opens) std::memset(sum.data, 0, shape.states * width * sizeof(Vec));
    carry(sum, sum, C, decays.since_start, dy);
    if (piece.closes) store_state(sum, chunk_rows(*this, to), piece.chunk, head);
  }

  // The gradients that need the state: the head's share of dC, and that of dA_cumsum.
  void pass_state(const chunk_scan::ReadoutBackwardParams& own, const PerStep& sums, Piece piece,
                  int head) {
    const VectorMatrix h = checkpoint(0, head);
    if (piece.opens) load_state(h, chunk_rows(*this, own.chunks.states), piece.chunk, head);
    turn(dy_by_step, dy, shape.head_dim);
    PerStep terms = add_state_terms(grad_C, C, h, dy_by_step, decays.since_start);
    for (int v = 0; v < vectors; ++v) {
      terms.vectors[v] =
          sums.vectors[v] > 0.0f ? Vec{} : terms.vectors[v] * decays.since_start.vectors[v];
    }
    const RunningSum to(*this, own.grad_chunks.dA_cumsum, head, piece.chunk);
    to.store(terms, piece.offset, run.steps);
    if (run.has_last) to.fill_from(piece.offset + run.steps, 0.0f);
  }
};

}  // namespace

void chunk_readout_forward(const chunk_scan::ReadoutParams& params, const Plan& plan,
                           const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params.shape, params.in, plan, buffers, index, thread).scan(params);
  });
}

void chunk_readout_backward(const chunk_scan::ReadoutBackwardParams& params, const Plan& plan,
                            const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index, thread).scan(params);
  });
  gather_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

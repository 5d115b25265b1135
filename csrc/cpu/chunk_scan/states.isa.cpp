// chunk_states and its backward pass: the part of the chunk scan that passes the state on.
#include "cpu/chunk_scan/stages.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace chunks;

struct ForwardTask : Task {
  using Task::Task;

  double log_decays[chunk_scan::kMaxTaskHeads];

  void scan(const chunk_scan::StatesParams& params) {
    const TensorView states = chunk_rows(*this, params.chunks.states);
    pass_through_empty(in.initial_state, params.final_state);
    for_each_subchunk(*this, params.chunks.size, false, [&](Subchunk subchunk) {
      stage_B_or_C(B, in.B);
      for (int head = 0; head < heads; ++head) {
        const VectorMatrix h = state(scratch.states, head);
        if (run.has_first) load_state(h, in.initial_state, batch, head);
        if (subchunk.is_first) store_state(h, states, subchunk.chunk, head);
        stage_head(head);
        if (first_channel == 0)
          write_running_sum({*this, params.chunks.dA_cumsum, head, subchunk.chunk}, subchunk, head);
        queue_prefetches(head, false, {&in.x});
        pass_state(h, h, B, input_weights(), x);
        if (run.has_last) store_state(h, params.final_state, batch, head);
      }
    });
  }

  void write_running_sum(const RunningSum& to, Subchunk subchunk, int head) {
    const double A = per_head(in.A, head)[0];
    double sum = subchunk.is_first ? 0 : log_decays[head];
    PerStep sums{};
    for (int t = 0; t < run.steps; ++t) {
      sum += decays.dt[t] * A;
      sums[t] = static_cast<float>(sum);
    }
    log_decays[head] = sum;
    to.store(sums, subchunk.offset, run.steps);
    if (run.has_last) to.fill_from(subchunk.offset + run.steps, sums[run.steps - 1]);
  }
};

struct BackwardTask : GradientTask {
  const chunk_scan::StatesBackwardParams& stage;
  const TensorView states, grad_states;
  // Each head's gradient of dA_cumsum is summed from the current run to the chunk's end.
  double later_sums[chunk_scan::kMaxTaskHeads];

  BackwardTask(const chunk_scan::StatesBackwardParams& stage, const Plan& plan,
               const Buffers& buffers, int64_t index, int thread)
      : GradientTask(stage, plan, buffers, index, thread),
        stage(stage),
        states(chunk_rows(*this, stage.chunks.states)),
        grad_states(chunk_rows(*this, stage.grad_chunks.states)) {}

  void scan() {
    pass_through_empty(params.grad_final_state, grad.initial_state);
    if (needs_decay_gradients())
      for_each_subchunk(*this, stage.chunks.size, false, [&](Subchunk p) { checkpoint_next(p); });
    for_each_subchunk(*this, stage.chunks.size, true, [&](Subchunk subchunk) {
      stage_B_or_C(B, in.B);
      clear_grad_BC();
      for (int head = 0; head < heads; ++head) differentiate_head(subchunk, head);
      if (grad_BC_partials) save_grad_BC_partials(grad_B, grad_C);
    });
  }

  VectorMatrix entering_state(Subchunk subchunk, int head) const {
    if (!subchunk.is_first) return checkpoint(run.begin, head);
    load_state(rows(scratch.initial_state), states, subchunk.chunk, head);
    return rows(scratch.initial_state);
  }

  void checkpoint_next(Subchunk subchunk) {
    if (subchunk.is_last) return;
    stage_B_or_C(B, in.B);
    for (int head = 0; head < heads; ++head) {
      stage_head(head);
      pass_state(checkpoint(run.begin + run.steps, head), entering_state(subchunk, head), B,
                 input_weights(), x);
    }
  }

  void differentiate_head(Subchunk subchunk, int head) {
    const VectorMatrix grad_state = state(scratch.states, head);
    if (run.has_last) load_state(grad_state, params.grad_final_state, batch, head);
    stage_head(head);
    if (grad.x.present()) {
      std::memset(y.data, 0, run.steps * width * sizeof(Vec));
      add_from_state(input_weights(), B, grad_state);
      store(y, grad.x, head);
    }
    if (needs_decay_gradients()) {
      transpose_steps(x_transposed, x, shape.head_dim);
      finish_decays(entering_state(subchunk, head), grad_state, {},
                    through_running_sum(subchunk, head), head);
    }

    const VectorMatrix direct = rows(scratch.initial_state);
    if (subchunk.is_first) load_state(direct, grad_states, subchunk.chunk, head);
    for (int64_t i = 0; i < shape.states * width; ++i) {
      grad_state.data[i] =
          decays.whole * grad_state.data[i] + (subchunk.is_first ? direct.data[i] : Vec{});
    }
    if (run.has_first) store_state(grad_state, grad.initial_state, batch, head);
  }

  // Finds the gradient that each step's log-decay gets from dA_cumsum.
  PerStep through_running_sum(Subchunk subchunk, int head) {
    const RunningSum incoming(*this, stage.grad_chunks.dA_cumsum, head, subchunk.chunk);
    double sum =
        subchunk.is_last ? incoming.sum_from(subchunk.offset + run.steps) : later_sums[head];
    PerStep sums = incoming.load(subchunk.offset, run.steps);
    for (int t = run.steps - 1; t >= 0; --t) {
      sum += sums[t];
      sums[t] = static_cast<float>(sum);
    }
    later_sums[head] = sum;
    return sums;
  }
};

}  // namespace

void chunk_scan_kernel(const chunk_scan::StatesParams& params, const Plan& plan,
                       const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params.shape, params.in, plan, buffers, index, thread).scan(params);
  });
}

void chunk_scan_kernel(const chunk_scan::StatesBackwardParams& params, const Plan& plan,
                       const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index, thread).scan();
  });
  reduce_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

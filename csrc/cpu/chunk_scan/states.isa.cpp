// chunk_states and its backward pass: the part of the chunk scan that carries the state.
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
    for_each_piece(*this, params.chunks.size, false, [&](Piece piece) {
      stage_projection(B, in.B);
      for (int head = 0; head < heads; ++head) {
        const VectorMatrix h = state(scratch.states, head);
        if (run.has_first) load_state(h, in.initial_state, batch, head);
        if (piece.opens) store_state(h, states, piece.chunk, head);
        stage_head(head);
        if (first_channel == 0)
          write_running_sum({*this, params.chunks.dA_cumsum, head, piece.chunk}, piece, head);
        look_ahead(head, false, {&in.x});
        carry(h, h, B, input_weights(), x);
        if (run.has_last) store_state(h, params.final_state, batch, head);
      }
    });
  }

  void write_running_sum(const RunningSum& to, Piece piece, int head) {
    const double A = per_head(in.A, head)[0];
    double sum = piece.opens ? 0 : log_decays[head];
    PerStep sums{};
    for (int t = 0; t < run.steps; ++t) sums[t] = static_cast<float>(sum += decays.dt[t] * A);
    log_decays[head] = sum;
    to.store(sums, piece.offset, run.steps);
    if (run.has_last) to.fill_from(piece.offset + run.steps, sums[run.steps - 1]);
  }
};

struct BackwardTask : AdjointTask {
  const chunk_scan::StatesBackwardParams& own;
  const TensorView states, grad_states;
  double later_sums[chunk_scan::kMaxTaskHeads];  // Of dA_cumsum's gradient, to the chunk's end.

  BackwardTask(const chunk_scan::StatesBackwardParams& own, const Plan& plan,
               const Buffers& buffers, int64_t index, int thread)
      : AdjointTask(own, plan, buffers, index, thread),
        own(own),
        states(chunk_rows(*this, own.chunks.states)),
        grad_states(chunk_rows(*this, own.grad_chunks.states)) {}

  void scan() {
    pass_through_empty(params.grad_final_state, grad.initial_state);
    if (wants_decays())
      for_each_piece(*this, own.chunks.size, false, [&](Piece p) { checkpoint_next(p); });
    for_each_piece(*this, own.chunks.size, true, [&](Piece piece) {
      stage_projection(B, in.B);
      clear_projection_gradients();
      for (int head = 0; head < heads; ++head) sweep_head(piece, head);
      if (projection_sums) save_projection_sums();
    });
  }

  VectorMatrix entering_state(Piece piece, int head) const {
    if (!piece.opens) return checkpoint(run.begin, head);
    load_state(rows(scratch.first_state), states, piece.chunk, head);
    return rows(scratch.first_state);
  }

  void checkpoint_next(Piece piece) {
    if (piece.closes) return;
    stage_projection(B, in.B);
    for (int head = 0; head < heads; ++head) {
      stage_head(head);
      carry(checkpoint(run.begin + run.steps, head), entering_state(piece, head), B,
            input_weights(), x);
    }
  }

  void sweep_head(Piece piece, int head) {
    const VectorMatrix leaving = state(scratch.states, head);  // Its gradient.
    if (run.has_last) load_state(leaving, params.grad_final_state, batch, head);
    stage_head(head);
    if (grad.x.present()) {
      std::memset(y.data, 0, run.steps * width * sizeof(Vec));
      add_from_state(input_weights(), B, leaving);
      store(y, grad.x, head);
    }
    if (wants_decays()) {
      turn(x_by_step, x, shape.head_dim);
      finish_decays(entering_state(piece, head), leaving, {}, through_running_sum(piece, head),
                    head);
    }

    const VectorMatrix direct = rows(scratch.first_state);
    if (piece.opens) load_state(direct, grad_states, piece.chunk, head);
    for (int64_t i = 0; i < shape.states * width; ++i) {
      leaving.data[i] = decays.whole * leaving.data[i] + (piece.opens ? direct.data[i] : Vec{});
    }
    if (run.has_first) store_state(leaving, grad.initial_state, batch, head);
  }

  // What each step's log-decay gets from dA_cumsum.
  PerStep through_running_sum(Piece piece, int head) {
    const RunningSum incoming(*this, own.grad_chunks.dA_cumsum, head, piece.chunk);
    double sum = piece.closes ? incoming.sum_from(piece.offset + run.steps) : later_sums[head];
    PerStep sums = incoming.load(piece.offset, run.steps);
    for (int t = run.steps - 1; t >= 0; --t) sums[t] = static_cast<float>(sum += sums[t]);
    later_sums[head] = sum;
    return sums;
  }
};

}  // namespace

void chunk_states_forward(const chunk_scan::StatesParams& params, const Plan& plan,
                          const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params.shape, params.in, plan, buffers, index, thread).scan(params);
  });
}

void chunk_states_backward(const chunk_scan::StatesBackwardParams& params, const Plan& plan,
                           const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index, thread).scan();
  });
  gather_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

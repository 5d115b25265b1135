// The backward chunk scan. A task first passes its heads' states forward and keeps them at the
// start of every chunk, so the forward pass saves nothing. It then takes the chunks in reverse,
// carrying dS, the gradient of the state that leaves a chunk. With dy the gradient before the gate:
//
//   dx_s = until_end_s * dt_s * B_s dS + sum_(t >= s) scores_ts * dy_t + D * dy_s
//   dB_s = until_end_s * dt_s * dS x_s + sum_(t >= s) dCB_ts * C_t
//   dC_t = since_start_t * S dy_t      + sum_(s <= t) dCB_ts * B_s
//
// The gradient of a step's log-decay is the sum over the paths that cross that step. It is added up
// as such: the usual difference of two running sums cancels to noise where decay is fast.
#include "cpu/chunk_scan/backward_task.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace chunks;

struct BackwardTask : GradientTask {
  const bool needs_decays = needs_decay_gradients();
  const bool needs_states = needs_decays || grad.z.present();

  using GradientTask::GradientTask;

  void scan() {
    if (begin == 0) pass_through_empty(params.grad_final_state, grad.initial_state);
    if (needs_states) for_each_chunk(false, [&] { checkpoint_next_chunk(); });
    for_each_chunk(true, [&] {
      if (run.begin >= end) return pass_gradient_only();
      if (run.begin < begin) return;
      stage_BC();
      grad_CB = {};
      clear_grad_BC();
      for (int head = 0; head < heads; ++head) differentiate_head(head);
      if (!grad_BC_partials) return;
      add_CB_terms(grad_CB);  // It is summed over the heads.
      save_grad_BC_partials(grad_B, grad_C);
    });
  }

  // A run starts either a sequence or a chunk.
  VectorMatrix entering_state(int head) const {
    if (!run.has_first) return checkpoint(run.begin, head);
    const VectorMatrix first = rows(scratch.initial_state);
    load_state(first, in.initial_state, run.first_row, head);
    return first;
  }

  void checkpoint_next_chunk() {
    if (run.has_last || run.begin + run.steps >= end) return;
    stage_B_or_C(B, in.B);
    for (int head = 0; head < heads; ++head) {
      stage_head(head);
      queue_prefetches(head, false, {&in.x});
      pass_state(checkpoint(run.begin + run.steps, head), entering_state(head), B, input_weights(),
                 x);
    }
  }

  // The chunks after the task's split only pass dS on.
  void pass_gradient_only() {
    if (run.has_first) return;
    stage_B_or_C(C, in.C);
    for (int head = 0; head < heads; ++head) {
      const VectorMatrix grad_state = state(scratch.states, head);
      if (run.has_last) load_state(grad_state, params.grad_final_state, run.last_row, head);
      stage_decays(head);
      load(dy, params.grad_y, head);
      if (in.z.present()) differentiate_gate({}, head, /*needs_grad_z=*/false);
      queue_prefetches(head, true, {&params.grad_y, &in.z});
      pass_state(grad_state, grad_state, C, decays.since_start, dy);
    }
  }

  void differentiate_head(int head) {
    const VectorMatrix grad_state = state(scratch.states, head);
    const VectorMatrix entering = needs_states ? entering_state(head) : VectorMatrix{};
    if (run.has_last) load_state(grad_state, params.grad_final_state, run.last_row, head);
    stage_head(head);
    if (needs_states || grad.x.present()) mask_scores();
    load(dy, params.grad_y, head);
    if (in.z.present()) differentiate_gate(entering, head, grad.z.present());
    if (grad.D.present()) add_grad_D(head);
    if (grad.x.present()) write_grad_x(grad_state, head);
    queue_prefetches(head, true, {&in.x, &params.grad_y, &in.z, &grad.x});
    if (needs_states) queue_checkpoint(head);
    if (needs_decays) differentiate_decays(entering, grad_state, head);
    pass_state(grad_state, grad_state, C, decays.since_start, dy);
    if (run.has_first) store_state(grad_state, grad.initial_state, run.first_row, head);
  }

  // Turns dy into the gradient before the gate, and may write that of z.
  void differentiate_gate(VectorMatrix entering, int head, bool needs_grad_z) {
    if (needs_grad_z) read_out(entering, head);
    load(temporary, in.z, head);
    for (int64_t i = 0; i < run.steps * width; ++i) {
      const GateGradients gate(dy.data[i], temporary.data[i]);
      if (needs_grad_z) y.data[i] *= gate.grad_z_per_y;
      dy.data[i] = gate.grad_y;
    }
    if (needs_grad_z) store(y, grad.z, head);
  }

  void write_grad_x(VectorMatrix grad_state, int head) {
    combine<Triangle::kUpper>(input_weights(), B, grad_state, dy, head);
    store(y, grad.x, head);
  }

  // Finds the head's share of dB and dC, and the gradients of dt, its bias and A.
  void differentiate_decays(VectorMatrix entering, VectorMatrix grad_state, int head) {
    PerStep direct{};
    const PerStep crossing = paths_to_outputs(entering, direct);
    finish_decays(entering, grad_state, direct, crossing, head);
  }
};

}  // namespace

void chunk_scan_kernel(const BackwardParams& params, const Plan& plan, const Buffers& buffers) {
  parallel_tasks(plan.tasks * plan.splits, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index % plan.tasks, thread, index / plan.tasks).scan();
  });
  reduce_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

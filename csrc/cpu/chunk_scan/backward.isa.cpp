// The backward chunk scan. A task first walks its heads' states forward and keeps them at the start
// of every chunk, so the forward pass saves nothing. It then takes the chunks in reverse, carrying
// dS, the gradient of the state that leaves a chunk. With dy the gradient before the gate:
//
//   dx_s = until_end_s * dt_s * B_s dS + sum_(t >= s) mixing_ts * dy_t + D * dy_s
//   dB_s = until_end_s * dt_s * dS x_s + sum_(t >= s) doverlap_ts * C_t
//   dC_t = since_start_t * S dy_t      + sum_(s <= t) doverlap_ts * B_s
//
// The gradient of a step's log-decay is the sum over the paths that cross that step. It is added up
// as such: the usual difference of two running sums cancels to noise where decay is fast.
#include "cpu/chunk_scan/adjoint.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace chunks;

struct BackwardTask : AdjointTask {
  const bool needs_decays = wants_decays(), needs_states = needs_decays || grad.z.present();
  PerPair grad_overlap;  // Summed over the heads.

  using AdjointTask::AdjointTask;

  void scan() {
    if (begin == 0) pass_through_empty(params.grad_final_state, grad.initial_state);
    if (needs_states) for_each_chunk(false, [&] { checkpoint_next_chunk(); });
    for_each_chunk(true, [&] {
      if (run.begin >= end) return lead_gradient_in();
      if (run.begin < begin) return;
      stage_projections();
      grad_overlap = {};
      clear_projection_gradients();
      for (int head = 0; head < heads; ++head) sweep_head(head);
      if (projection_sums) add_overlap_terms(), save_projection_sums();
    });
  }

  // A run starts either a sequence or a chunk.
  VectorMatrix entering_state(int head) const {
    if (!run.has_first) return checkpoint(run.begin, head);
    const VectorMatrix first = rows(scratch.first_state);
    load_state(first, in.initial_state, run.first_row, head);
    return first;
  }

  void checkpoint_next_chunk() {
    if (run.has_last || run.begin + run.steps >= end) return;
    stage_projection(B, in.B);
    for (int head = 0; head < heads; ++head) {
      stage_head(head);
      look_ahead(head, false, {&in.x});
      carry(checkpoint(run.begin + run.steps, head), entering_state(head), B, input_weights(), x);
    }
  }

  // Of the chunks after the segment, only dS matters.
  void lead_gradient_in() {
    if (run.has_first) return;
    stage_projection(C, in.C);
    for (int head = 0; head < heads; ++head) {
      const VectorMatrix leaving = state(scratch.states, head);
      if (run.has_last) load_state(leaving, params.grad_final_state, run.last_row, head);
      stage_decays(head);
      load(dy, params.grad_y, head);
      if (in.z.present()) pass_gate({}, head, /*wanted=*/false);
      look_ahead(head, true, {&params.grad_y, &in.z});
      carry(leaving, leaving, C, decays.since_start, dy);
    }
  }

  void sweep_head(int head) {
    const VectorMatrix leaving = state(scratch.states, head);  // Its gradient.
    const VectorMatrix entering = needs_states ? entering_state(head) : VectorMatrix{};
    if (run.has_last) load_state(leaving, params.grad_final_state, run.last_row, head);
    stage_head(head);
    if (needs_states || grad.x.present()) form_mixing();
    load(dy, params.grad_y, head);
    if (in.z.present()) pass_gate(entering, head, grad.z.present());
    if (grad.D.present()) add_skip_sums(head);
    if (grad.x.present()) write_grad_x(leaving, head);
    look_ahead(head, true, {&in.x, &params.grad_y, &in.z, &grad.x});
    if (needs_states) look_ahead_to_checkpoint(head);
    if (needs_decays) sweep_decays(entering, leaving, head);
    carry(leaving, leaving, C, decays.since_start, dy);
    if (run.has_first) store_state(leaving, grad.initial_state, run.first_row, head);
  }

  // `wanted` says whether dz is.
  void pass_gate(VectorMatrix entering, int head, bool wanted) {
    if (wanted) read_out(entering, head);
    load(spare, in.z, head);
    for (int64_t i = 0; i < run.steps * width; ++i) {
      const Vec z = spare.data[i], s = sigmoid(z), scaled = dy.data[i] * s;
      if (wanted) y.data[i] *= scaled * (z * (1.0f - s) + 1.0f);
      dy.data[i] = scaled * z;
    }
    if (wanted) store(y, grad.z, head);
  }

  void write_grad_x(VectorMatrix leaving, int head) {
    combine<Part::kUpper>(input_weights(), B, leaving, dy, head);
    store(y, grad.x, head);
  }

  // The head's share of dB and dC, and the gradients of dt, its bias and A.
  void sweep_decays(VectorMatrix entering, VectorMatrix leaving, int head) {
    turn(x_by_step, x, shape.head_dim);
    turn(dy_by_step, dy, shape.head_dim);
    const PerStep from_start = add_state_terms(grad_C, C, entering, dy_by_step, decays.since_start);
    PerStep direct{}, crossing = paths_within(direct);

    float after = 0.0f;
    for (int t = run.steps - 1; t >= 0; --t)
      crossing[t] += after += decays.since_start[t] * from_start[t];
    finish_decays(entering, leaving, direct, crossing, head);
  }

  // The paths from x_s to y_t inside the chunk. Adds those that start at each step, without its dt,
  // to `direct`, and returns those that cross each step's decay.
  PerStep paths_within(PerStep& direct) {
    PerPair grad_mixing;
    Product{dy, x_by_step, run.steps, shape.head_dim, vectors}.for_each<kChunkVectors>(
        [&](int64_t t, int64_t v, Vec sum) { grad_mixing.at(t, v) = sum; });
    Vec terms[kChunkSteps] = {};
    for (int v = 0; v < vectors; ++v) {
      const Vec s = steps_of(v), dt = decays.dt.vectors[v];
      Vec ending_later{};
      for (int t = run.steps - 1; t >= v * kLanes; --t) {
        const float step = t;
        const Vec decayed = grad_mixing.at(t, v) * decays.between.at(t, v);
        grad_overlap.at(t, v) += s <= step ? decayed * dt : Vec{};
        ending_later += s <= step ? decayed * overlap.at(t, v) : Vec{};
        terms[t] += s < step ? ending_later * dt : Vec{};
      }
      direct.vectors[v] = ending_later;
    }
    PerStep crossing{};
    for (int v = 0; v < vectors; ++v) crossing.vectors[v] = lane_sums(terms + v * kLanes);
    return crossing;
  }

  void add_overlap_terms() {
    PerPair turned;
    turn(turned.matrix(), grad_overlap.matrix(), vectors * kLanes);
    const auto add = [&](VectorMatrix gradient, VectorMatrix other, PerPair& weights) {
      Product{other, weights.matrix(), shape.states, run.steps, vectors}.for_each<kChunkVectors>(
          [gradient](int64_t n, int64_t v, Vec sum) { gradient[n][v] += sum; });
    };
    add(grad_B, C, grad_overlap);
    add(grad_C, B, turned);
  }
};

}  // namespace

void chunk_scan_backward(const BackwardParams& params, const Plan& plan, const Buffers& buffers) {
  parallel_tasks(plan.tasks * plan.segments, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index % plan.tasks, thread, index / plan.tasks).scan();
  });
  gather_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

// Mamba-3's backward scan. As in the chunk scan's, a task keeps the state at the start of every
// chunk, here with the phases, and then takes the chunks in reverse. The same products give dv, and
// each head's dk and dq, which are turned back before they are summed over the heads.
//
// Write a x b = a_0 * b_1 - a_1 * b_0 for a pair. The gradient of a step's advance of the phase is
// the sum of k x dk + q x dq from that step to the end of the sequence. That sum cancels, and over
// a long sequence only noise would remain. But turning a chunk's entering W, and all k and q from
// there on, changes no output and only turns the final states. So at the start of a chunk the sum
// is
//
//   S_final x dS_final + k_final x dk_final - W x dW
//
// and only the chunk's own terms are subtracted from it. Those of a token with itself cancel
// exactly. They are left out, since with a fast decay they dwarf all the others.
#include "cpu/chunk_scan/backward_task.h"
#include "cpu/chunk_scan/mamba3/reduce.h"
#include "cpu/chunk_scan/mamba3/task.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace turning;
using mamba3::BackwardParams;

constexpr float kPi = Phases::kTurn / 2;

SSM_INLINE void add_to(float* sums, int64_t column, Vec term) {
  const int64_t at = column * kLanes;
  store_lanes(load_lanes<Vec>(sums, at, 1, kLanes) + term, sums, at, 1, kLanes);
}

struct BackwardTask : TurningTask<chunks::GradientTask> {
  const BackwardParams& call;
  const mamba3::Tensors& wanted = call.grad;
  const States& grad_final = call.grad_final;
  const Buffers& buffers;
  float* const rate_partials;
  const TensorView first_grad_y = rank_of(call.grad_y, 0);

  const bool needs_phases =
      buffers.token_terms || wanted.rate.present() || wanted.initial.phase.present();
  const bool needs_k_and_q = grad_BC_partials || wanted.B_bias.present() || wanted.C_bias.present();
  const bool needs_outputs =
      wanted.z.present() || wanted.z_weight.present() || wanted.y_weight.present();
  const bool needs_v = wanted.x.present() || wanted.x_weight.present();
  const bool needs_states = needs_phases || needs_k_and_q || needs_outputs;

  BackwardTask(const BackwardParams& call, const chunk_scan::BackwardParams& shared,
               const Plan& plan, const Buffers& buffers, int64_t index, int thread, int64_t split)
      : TurningTask(call.shape, call.in, buffers.scratch(call.shape, plan, thread), shared, plan,
                    buffers.shared, index, thread, split),
        call(call),
        buffers(buffers),
        rate_partials(buffers.rate_partials
                          ? buffers.rate_partials + index * shape.length * padded.K
                          : nullptr) {
    std::fill_n(own.from_end, heads * padded.K, 0.0f);
  }

  void scan() {
    if (begin == 0) pass_through_empty(grad_final, wanted.initial);
    for_each_chunk(false, [&] { checkpoint_next_chunk(); });
    for_each_chunk(true, [&] {
      if (run.begin >= end) return pass_gradient_only();
      if (run.begin < begin) return;
      stage_group(own.group_B, inputs.B);
      stage_group(own.group_C, inputs.C);
      for (int head = 0; head < heads; ++head) differentiate_head(head);
      if (grad_BC_partials)
        save_grad_BC_partials(with_time_last(own.grad_B), with_time_last(own.grad_C));
    });
  }

  Phases* phases_at(int64_t step, int head) const {
    return phases_before(step / chunking.chunk_steps, head);
  }

  void stage_tokens_and_phasors(int head) {
    stage_tokens(head);
    pass_phases(reinterpret_cast<Phases*>(own.passing_phases), phases_at(run.begin, head),
                inputs.initial, head);
    stage_phasors();
  }

  // A run starts either a sequence or a chunk.
  VectorMatrix entering_state(int head) const {
    if (!run.has_first) return checkpoint(run.begin, head);
    const VectorMatrix first = rows(scratch.initial_state);
    load_first_state(first, inputs.initial, head);
    return first;
  }

  // The chunks after the task's split need their phases too.
  void checkpoint_next_chunk() {
    if (run.has_last) return;
    const int64_t next = run.begin + run.steps;
    const bool passes_state = needs_states && next < end;
    if (passes_state) stage_group(own.group_B, inputs.B);
    for (int head = 0; head < heads; ++head) {
      stage_tokens(head);
      pass_phases(phases_at(next, head), phases_at(run.begin, head), inputs.initial, head);
      if (!passes_state) continue;
      stage_phasors();
      stage_k(head);
      stage_v(head);
      queue_prefetches(head, false, {&inputs.x});
      pass_state(checkpoint(next, head), entering_state(head), B, input_weights(), x);
    }
  }

  // The chunks after the task's split only pass dW on.
  void pass_gradient_only() {
    if (run.has_first) return;
    stage_group(own.group_C, inputs.C);
    for (int head = 0; head < heads; ++head) {
      const VectorMatrix grad_state = state(scratch.states, head);
      if (run.has_last) load_state(grad_state, grad_final.S, run.last_row, head);
      stage_tokens_and_phasors(head);
      stage_q(head);
      differentiate_gate(head, /*has_outputs=*/false);
      queue_prefetches(head, true, {&first_grad_y, &inputs.z});
      pass_state(grad_state, grad_state, C, decays.since_start, dy);
    }
  }

  void differentiate_head(int head) {
    const VectorMatrix grad_state = state(scratch.states, head);
    if (run.has_last) load_state(grad_state, grad_final.S, run.last_row, head);
    stage_tokens_and_phasors(head);
    stage_k(head);
    stage_q(head);
    stage_v(head);
    const VectorMatrix entering =
        needs_states || run.has_first ? entering_state(head) : VectorMatrix{};
    stage_scores();
    if (needs_outputs) read_rows_out(entering, head);
    differentiate_gate(head, needs_outputs);
    if (wanted.D.present()) add_grad_D(head);
    if (needs_v) differentiate_v(grad_state, head);
    if (needs_phases && run.has_last) turn_final_states(entering, grad_state, head);
    queue_prefetches(head, true, {&inputs.x, &first_grad_y, &inputs.z, &wanted.x});
    if (needs_states) queue_checkpoint(head);
    if (needs_phases || needs_k_and_q) differentiate_paths(entering, grad_state, head);
    pass_state(grad_state, grad_state, C, decays.since_start, dy);
    if (needs_phases) differentiate_phases(entering, grad_state, head);
    if (needs_k_and_q) finish_k_and_q(head);
    if (run.has_first) differentiate_first_state(grad_state, head);
  }

  // Gives the partial sums of one rank of a bias or a weight.
  float* partials_of_rank(int head, int64_t place, int rank) const {
    const int64_t row = parameter(head, place).columns * kLanes;
    return partials_of(head) + chunks::kGradD + shape.head_dim + place + rank * row;
  }

  // Leaves in dy the gradient of each row's output before the gate. If y has those outputs, it also
  // finds the gradients of z and of the two weights that follow them.
  void differentiate_gate(int head, bool has_outputs) {
    const VectorMatrix z_weight = parameter(head, layout.z_weight), z = token_z;
    const VectorMatrix y_weight = parameter(head, layout.y_weight), incoming = by_token;
    const VectorMatrix outputs = y, grad_outputs = dy, grad_z = temporary;
    const bool has_z = inputs.z.present();
    if (has_z) load(z, inputs.z, head);
    for (int r = 0, count = ranks; r < count; ++r) {
      if (r == 0 || inputs.returns_each_rank()) load(incoming, rank_of(call.grad_y, r), head);
      for (int64_t c = 0; c < width; ++c) {
        const Vec of_z = z_weight[r][c], of_y = y_weight[r][c];
        Vec grad_z_weight{}, grad_y_weight{};
        for (int t = 0, row = r, steps = run.steps; t < steps; ++t, row += count) {
          Vec ungated = incoming[t][c];
          if (has_z) {
            const GateGradients gate(ungated, z[t][c] * of_z);
            ungated = gate.grad_y;
            if (has_outputs) {
              const Vec of_gate = gate.grad_z_per_y * outputs[row][c] * of_y;
              grad_z_weight += of_gate * z[t][c];
              grad_z[t][c] = (r == 0 ? Vec{} : grad_z[t][c]) + of_gate * of_z;
            }
          }
          if (has_outputs) grad_y_weight += ungated * outputs[row][c];
          grad_outputs[row][c] = ungated * of_y;
        }
        if (!has_outputs) continue;
        add_to(partials_of_rank(head, layout.z_weight, r), c, grad_z_weight);
        add_to(partials_of_rank(head, layout.y_weight, r), c, grad_y_weight);
      }
    }
    if (has_outputs && wanted.z.present()) store(grad_z, wanted.z, head);
  }

  // Takes dv, with a row for each rank of so many tokens, back to their x and to x_weight. It adds
  // to grad_x.
  void add_grad_x(VectorMatrix grad_x, VectorMatrix grad_v, VectorMatrix xs, int steps, int head) {
    const VectorMatrix weight = parameter(head, layout.x_weight);
    for (int r = 0, count = ranks; r < count; ++r) {
      for (int64_t c = 0; c < width; ++c) {
        const Vec factor = weight[r][c];
        Vec grad_weight{};
        for (int t = 0, row = r; t < steps; ++t, row += count) {
          grad_weight += grad_v[row][c] * xs[t][c];
          grad_x[t][c] += grad_v[row][c] * factor;
        }
        add_to(partials_of_rank(head, layout.x_weight, r), c, grad_weight);
      }
    }
  }

  void differentiate_v(VectorMatrix grad_state, int head) {
    combine<Triangle::kUpper>(input_weights(), B, grad_state, dy, head);
    complete_blocks<Triangle::kUpper>(dy);
    std::fill_n(by_token.data, run.steps * width, Vec{});
    if (run.has_last) {
      read_row(by_token[run.steps - 1], state_row_of(grad_final.x, run.last_row, first_head + head),
               channels);
    }
    add_grad_x(by_token, y, token_x, run.steps, head);
    if (wanted.x.present()) store(by_token, wanted.x, head);
  }

  float* token_terms(mamba3::TokenTerm term, int head) const {
    return buffers.token_terms_of(call.shape, batch, first_head + head, term) + run.begin;
  }

  // Finds dk and dq without the terms of a token with itself, and the gradients of the tokens'
  // weights and decays.
  void differentiate_paths(VectorMatrix entering, VectorMatrix grad_state, int head) {
    each_own_pair([this](int, int row, int other)
                      SSM_ALWAYS { decays.between.rows[row][other] = 0; });
    grad_CB = {};
    clear_grad_BC();
    PerStep direct{};
    PerStep crossing = paths_to_outputs(entering, direct);
    add_paths_to_end(entering, grad_state, direct, crossing);
    add_CB_terms(grad_CB);
    if (!buffers.token_terms) return;

    PerStep carried{}, within{};
    each_row([&](int t, int, int row) SSM_ALWAYS { carried[t] += direct[row]; });
    each_own_pair([&](int t, int row, int other) SSM_ALWAYS {
      within[t] += grad_scores.rows[row][other] * CB.rows[row][other];
    });
    for (int t = 0; t < run.steps; ++t) {
      token_terms(mamba3::kOfNow, head)[t] = carried[t] + within[t];
      token_terms(mamba3::kOfLogDecay, head)[t] = crossing[t * ranks];
      if (t + 1 < run.steps || !run.has_last)
        token_terms(mamba3::kOfLate, head)[t + 1] = carried[t];
    }
  }

  // Gives a x b, summed over the channels, for a vector of the pairs of two states.
  Vec cross(VectorMatrix a, VectorMatrix b, int64_t first_pair, int lanes) const {
    Vec sums[kLanes] = {};
    for (int i = 0; i < lanes; ++i) {
      const int64_t first = pairs.first(first_pair + i), second = pairs.second(first_pair + i);
      Vec sum{};
      for (int64_t c = 0; c < width; ++c)
        sum += a[first][c] * b[second][c] - a[second][c] * b[first][c];
      sums[i] = sum;
    }
    return lane_sums(sums);
  }

  Vec* from_end(int head) const { return as_vectors(own.from_end + head * padded.K); }

  // Finds the gradient of turning the final states, which every step of the sequence gets.
  void turn_final_states(VectorMatrix entering, VectorMatrix grad_state, int head) {
    const int64_t row = run.last_row, h = first_head + head;
    Vec* const sums = from_end(head);
    read_row(sums, state_row_of(grad_final.phase, row, h), pair_count);
    if (row != kNoRow && grad_final.S.present()) {
      const VectorMatrix leaving = rows(own.leaving_state);
      pass_state(leaving, entering, B, input_weights(), x);
      for_vectors(pair_count, [&](int64_t c, int64_t first, int lanes) {
        sums[c] += cross(leaving, grad_state, first, lanes);
      });
    }
    for (int r = 0; row != kNoRow && grad_final.B.present() && r < ranks; ++r) {
      float* const grad_k = own.by_row;
      read_row(as_vectors(grad_k), row_of(grad_final.B, row, r, h), shape.states);
      const float* const k = scratch.B + height - ranks + r;
      for (int64_t i = 0; i < pair_count; ++i) {
        const int64_t first = pairs.first(i), second = pairs.second(i);
        sums[i / kLanes][i % kLanes] +=
            k[first * kChunkSteps] * grad_k[second] - k[second * kChunkSteps] * grad_k[first];
      }
    }
  }

  // Leaves k x dk + q x dq in by_row, as a (rows, K) matrix.
  VectorMatrix cross_rows() const {
    const VectorMatrix by_pairs = with_time_last(own.crosses), by_row = by_pair(own.by_row);
    for (int64_t i = 0; i < pair_count; ++i) {
      const int64_t a = pairs.first(i), b = pairs.second(i);
      for (int v = 0, count = vectors; v < count; ++v) {
        by_pairs[i][v] = (B[a][v] * grad_B[b][v] - B[b][v] * grad_B[a][v]) +
                         (C[a][v] * grad_C[b][v] - C[b][v] * grad_C[a][v]);
      }
    }
    std::fill_n(by_row.data, height * pair_vectors, Vec{});
    each_panel_of_rows(by_row, pair_count, [&](int v, const Panel& panel) {
      panel.store_every(kChunkVectors, by_pairs[0] + v);
    });
    return by_row;
  }

  // Finds the gradients of the rate and of the initial phase, and what dt gets through the phases.
  // grad_state is that of the entering state by now.
  void differentiate_phases(VectorMatrix entering, VectorMatrix grad_state, int head) {
    const VectorMatrix crosses = cross_rows();
    const int64_t h = first_head + head;
    Vec of_dt[kChunkSteps] = {};
    for_vectors(pair_count, [&](int64_t c, int64_t first, int lanes) {
      // What comes from the final states may be far larger than the chunk's terms.
      const Vec constant = from_end(head)[c];
      Vec earlier = cross(entering, grad_state, first, lanes);
      if (run.has_first)
        state_row_of(wanted.initial.phase, run.first_row, h)
            .store(constant - earlier, first, lanes);
      for (int t = 0; t < run.steps; ++t) {
        const Vec of_advance = kPi * (constant - earlier);
        const Vec grad_rate = of_advance * dt[t] * slopes[t][c];
        of_dt[t] += of_advance * speeds[t][c];
        if (rate_partials) {
          Vec& sum = as_vectors(rate_partials + (run.begin + t) * padded.K)[c];
          sum = head == 0 ? grad_rate : sum + grad_rate;
        } else {
          row_of(wanted.rate, batch, run.begin + t, h).store(grad_rate, first, lanes);
        }
        for (int r = 0; r < ranks; ++r) earlier += crosses[t * ranks + r][c];
      }
    });
    for (int t = 0; buffers.token_terms && t < run.steps; t += kLanes) {
      store_lanes(lane_sums(of_dt + t), token_terms(mamba3::kOfDtByPhase, head), t, 1,
                  lanes_of(run.steps - t));
    }
  }

  // Adds the terms of a token with itself to dk or dq. `weights` has one block for each token, so a
  // vector of rows needs only the few rows around it.
  void add_own_terms(VectorMatrix gradient, VectorMatrix other, PerPair& weights) const {
    for (int v = 0; v < vectors; ++v) {
      const int first = v * kLanes / ranks * ranks;
      const int last = std::min<int>(ceil_div((v + 1) * kLanes, ranks) * ranks, height);
      const auto body = [=, right = &weights.at(first, v),
                         to = gradient[0] + v](auto block) SSM_ALWAYS {
        const ScalarMatrix left(reinterpret_cast<const float*>(other.data) + first, kChunkSteps, 1);
        block.add(left, with_time_last(right), last - first);
        block.each([&](int64_t n, int64_t, Vec sum) SSM_ALWAYS { to[n * kChunkVectors] += sum; });
      };
      for_each_panel<Vec, 8, 1>(shape.states, 0, 1, body);
    }
  }

  // Turns dk or dq back, and adds it to the gradients of the group's projection and of the bias.
  void add_grad_projection(VectorMatrix gradient, float* of_group, int64_t bias, int head) {
    turn</*kBack=*/true>(gradient);
    const VectorMatrix sums = with_time_last(of_group);
    for (int64_t n = 0; n < shape.states; ++n) {
      for (int v = 0, count = vectors; v < count; ++v)
        sums[n][v] = head == 0 ? gradient[n][v] : sums[n][v] + gradient[n][v];
    }
    for (int r = 0; r < ranks; ++r) {
      Ints has_rank[kChunkVectors];
      for (int v = 0; v < kChunkVectors; ++v) {
        has_rank[v] =
            (rank_of_row.at(r, v) > 0.0f) & (chunks::steps_of(v) < static_cast<float>(height));
      }
      float* const partials = partials_of_rank(head, bias, r);
      for_vectors(shape.states, [&](int64_t c, int64_t first, int lanes) SSM_ALWAYS {
        Vec terms[kLanes] = {};
        for (int i = 0; i < lanes; ++i) {
          for (int v = 0; v < kChunkVectors; ++v) {
            const Vec value = with_time_last(gradient.data)[first + i][v];
            terms[i] += bit_cast<Vec>(bit_cast<Ints>(value) & has_rank[v]);
          }
        }
        add_to(partials, c, lane_sums(terms));
      });
    }
  }

  void finish_k_and_q(int head) {
    PerPair to_k{}, to_q{};
    each_own_pair([&](int t, int row, int other) SSM_ALWAYS {
      to_k.rows[row][other] = to_q.rows[other][row] = now[t] * grad_scores.rows[row][other];
    });
    add_own_terms(grad_B, C, to_k);
    add_own_terms(grad_C, B, to_q);
    for (int r = 0; run.has_last && run.last_row != kNoRow && grad_final.B.present() && r < ranks;
         ++r) {
      read_row(as_vectors(own.by_row), row_of(grad_final.B, run.last_row, r, first_head + head),
               shape.states);
      for (int64_t n = 0; n < shape.states; ++n)
        scratch.grad_B[n * kChunkSteps + height - ranks + r] += own.by_row[n];
    }
    add_grad_projection(grad_B, own.grad_B, layout.B_bias, head);
    add_grad_projection(grad_C, own.grad_C, layout.C_bias, head);
  }

  // Takes the gradient of the first W back to the initial S, B and x, and to the first `late`.
  void differentiate_first_state(VectorMatrix grad_state, int head) {
    const int64_t row = run.first_row, h = first_head + head;
    const VectorMatrix grad_k = by_state(own.by_row), grad_v = y, grad_x = by_token;
    float grad_late = 0;
    std::fill_n(grad_k.data, ranks * grad_k.columns, Vec{});
    std::fill_n(grad_x.data, width, Vec{});
    if (has_earlier_token(inputs.initial)) {
      const VectorMatrix v = rows(own.first_v);
      const Product product{.left = by_state(own.first_k),
                            .right = grad_state,
                            .rows = ranks,
                            .depth = shape.states,
                            .columns = width};
      product.for_each([grad_v](int64_t r, int64_t c, Vec sum) { grad_v[r][c] = sum; });
      grad_late = chunks::dot(grad_v.data, v.data, ranks * width);
      for (int64_t i = 0; i < ranks * width; ++i) grad_v.data[i] *= first_late;
      add_grad_x(grad_x, grad_v, rows(own.first_x), 1, head);
      for (int r = 0; r < ranks; ++r) {
        for (int64_t n = 0; n < shape.states; ++n)
          own.by_row[r * padded.N + n] = first_late * chunks::dot(grad_state[n], v[r], width);
      }
    }
    if (buffers.token_terms) token_terms(mamba3::kOfLate, head)[0] = grad_late;
    store_state(grad_state, wanted.initial.S, row, head);
    write_row(grad_x.data, state_row_of(wanted.initial.x, row, h), channels);
    for (int r = 0; r < ranks; ++r)
      write_row(grad_k[r], state_row_of(wanted.initial.B, row, r, h), shape.states);
  }
};

}  // namespace

void mamba3_kernel(const BackwardParams& params, const Plan& plan, const Buffers& buffers) {
  const chunk_scan::BackwardParams shared = mamba3::shared_part(params);
  parallel_tasks(plan.tasks * plan.splits, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, shared, plan, buffers, index % plan.tasks, thread, index / plan.tasks)
        .scan();
  });
  turning::reduce_gradients(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

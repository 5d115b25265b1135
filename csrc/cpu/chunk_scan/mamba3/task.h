// What Mamba-3 adds to a task of the chunk scan, in both passes. See params/mamba3.h for W.
//
// The rows of a chunk are its tokens' ranks, so SISO is MIMO with one rank and weights of one. To
// the chunk scan's products, x is each row's v, B and C are the head's k and q, the state is W, and
// dt is now_t + late_(t+1). A token's decay lies in its first row. They are then right but for the
// block of a token with itself, which is full and has the weight now_t.
//
// The group's B and C are converted once for all of a task's heads. Each head adds its biases and
// turns them in scratch memory. There a vector holds rows, so a pair is any two vectors.
#pragma once

#include "cpu/chunk_scan/mamba3/tokens.h"
#include "cpu/chunk_scan/task.h"

namespace ssm::cpu::SSM_CPU_ISA::turning {

using chunks::kChunkSteps;
using chunks::kChunkVectors;
using chunks::PerPair;
using chunks::PerStep;
using chunks::with_time_last;
using mamba3::Buffers;
using mamba3::Plan;

// Base is the chunk scan's task for one of the passes.
template <typename Base>
struct TurningTask : Base {
  using Base::B, Base::C, Base::CB, Base::decays, Base::scores, Base::x, Base::y;
  using Base::batch, Base::first_head, Base::heads, Base::run, Base::shape;
  using Base::channels, Base::first_channel, Base::height, Base::vectors, Base::width;

  const Inputs& inputs;
  const mamba3::Scratch own;
  const Padded padded;
  const mamba3::ParameterLayout layout;
  const int ranks;
  const int64_t pair_count, pair_vectors;
  const Pairs pairs;
  const bool has_own_rates;
  const VectorMatrix token_x, token_z, by_token, speeds, slopes, cos, sin;

  PerPair rank_of_row{};  // Row r is one in the lanes of rank r.
  PerStep dt, now;        // These two are by token.
  float first_late;       // This is the `late` of the run's first token.

  template <typename... Shared>
  TurningTask(const mamba3::Shape& s, const Inputs& in, const mamba3::Scratch& own,
              const Shared&... shared)
      : Base(shared...),
        inputs(in),
        own(own),
        padded(s),
        layout(s),
        ranks(s.ranks),
        pair_count(s.pairs),
        pair_vectors(ceil_div(s.pairs, kLanes)),
        pairs(in.pairing, s.states),
        has_own_rates(in.rate.size[2] == s.heads),
        token_x(this->rows(own.x)),
        token_z(this->rows(own.z)),
        by_token(this->rows(own.by_token)),
        speeds(by_pair(own.speeds)),
        slopes(by_pair(own.slopes)),
        cos(with_time_last(own.cos)),
        sin(with_time_last(own.sin)) {
    for (int row = 0; row < kChunkSteps; ++row) rank_of_row.rows[row % ranks][row] = 1;
    for (int head = 0; head < heads; ++head) stage_parameters(head);
  }

  VectorMatrix by_pair(float* memory) const { return {as_vectors(memory), pair_vectors}; }
  VectorMatrix by_state(float* memory) const { return {as_vectors(memory), padded.N / kLanes}; }

  // Gives the (R, N) or (R, P) matrix at a place in the layout.
  VectorMatrix parameter(int head, int64_t place) const {
    return {.data = as_vectors(own.parameters + head * layout.floats + place),
            .columns = (place < layout.x_weight ? padded.N : padded.P) / kLanes};
  }

  // Gives the task's tile of a tensor whose last axis is P.
  TensorView tile_of(const TensorView& t) const {
    return narrow(t, t.rank - 1, first_channel, channels);
  }

  // Gives one rank of y or of its gradient.
  static TensorView rank_of(const TensorView& t, int rank) {
    return squeeze(narrow(t, 2, rank, 1), 2);
  }

  void stage_parameters(int head) const {
    const auto stage = [&](int64_t place, const TensorView& t, int64_t size, float absent) {
      for (int r = 0; r < ranks; ++r)
        read_row(parameter(head, place)[r], row_of(t, first_head + head, r), size, absent);
    };
    stage(layout.B_bias, inputs.B_bias, shape.states, 0);
    stage(layout.C_bias, inputs.C_bias, shape.states, 0);
    stage(layout.x_weight, tile_of(inputs.x_weight), channels, 1);
    stage(layout.z_weight, tile_of(inputs.z_weight), channels, 1);
    stage(layout.y_weight, tile_of(inputs.y_weight), channels, 1);
  }

  // Calls body(token, rank, row) for each row of the run.
  template <typename Body>
  SSM_INLINE void each_row(Body body) const {
    for (int t = 0, row = 0, steps = run.steps, count = ranks; t < steps; ++t) {
      for (int r = 0; r < count; ++r) body(t, r, row++);
    }
  }

  // Calls body(token, row, other) for every two rows of one token, which may be the same.
  template <typename Body>
  SSM_INLINE void each_own_pair(Body body) const {
    each_row([&](int t, int r, int row) SSM_ALWAYS {
      for (int other = row - r; other < row - r + ranks; ++other) body(t, row, other);
    });
  }

  void stage_group(float* to, const TensorView& t) const {
    const VectorMatrix by_row = by_state(own.by_row);
    each_row([&](int token, int r, int row) {
      read_row(by_row[row], row_of(t, batch, run.begin + token, r, this->group), shape.states);
    });
    this->transpose_steps(with_time_last(to), by_row, shape.states);
  }

  Tokens tokens(int64_t first, int64_t end, int head) const {
    return {batch, run.begin + first, first_head + head, lanes_of(end - first)};
  }

  void stage_tokens(int head) {
    PerStep log_decay, next_late{};
    const int followed = run.steps - run.has_last;
    for (int t = 0, v = 0; t < run.steps; t += kLanes, ++v) {
      const Trapezoid trapezoid(inputs, tokens(t, run.steps, head));
      dt.vectors[v] = trapezoid.dt.value;
      now.vectors[v] = trapezoid.now();
      log_decay.vectors[v] = LogDecay(inputs, tokens(t, run.steps, head), dt.vectors[v]).value;
      if (t == 0) first_late = trapezoid.late()[0];
      if (t >= followed) continue;
      next_late.vectors[v] = Trapezoid(inputs, tokens(t + 1, followed + 1, head)).late();
    }
    if (run.has_last) next_late[followed] = 0;
    PerStep exponents{};
    decays.dt = {};
    each_row([&](int t, int r, int row) SSM_ALWAYS {
      decays.dt[row] = now[t] + next_late[t];
      if (r == 0) exponents[row] = log_decay[t];
    });
    decays.compute(exponents, kLog2e, height, vectors);
  }

  // A shared rate stays from the run's first head on.
  void stage_speeds(int head) const {
    if (head > 0 && !has_own_rates) return;
    for (int t = 0; t < run.steps; ++t) {
      const Row rate =
          row_of(inputs.rate, batch, run.begin + t, has_own_rates ? first_head + head : 0);
      for_vectors(pair_count, [&](int64_t c, int64_t first, int lanes) SSM_ALWAYS {
        const Tanh tanh(rate.load(first, lanes));
        speeds[t][c] = tanh.value, slopes[t][c] = tanh.derivative;
      });
    }
  }

  Phases* phases_before(int64_t chunk, int head) const {
    return reinterpret_cast<Phases*>(own.phases + (chunk * heads + head) * padded.K);
  }

  // Takes the phases through the run, and leaves those of its rows in by_row. `before` is not read
  // at the start of a sequence. It needs stage_tokens.
  void pass_phases(Phases* after, const Phases* before, const States& initial, int head) const {
    stage_speeds(head);
    if (run.has_first) {
      const Row angles = state_row_of(initial.phase, run.first_row, first_head + head);
      for_vectors(pair_count, [&](int64_t c, int64_t first, int lanes) {
        after[c] = Phases::of_angles(angles.load(first, lanes));
      });
    } else if (after != before) {
      std::copy_n(before, pair_vectors, after);
    }
    const VectorMatrix by_row = by_pair(own.by_row);
    for (int t = 0; t < run.steps; ++t) {
      for (int64_t c = 0; c < pair_vectors; ++c) {
        after[c].advance(speeds[t][c], dt[t]);
        const Vec turns = after[c].turns();
        for (int r = 0; r < ranks; ++r) by_row[t * ranks + r][c] = turns;
      }
    }
  }

  // It needs pass_phases.
  void stage_phasors() const {
    this->transpose_steps(cos, by_pair(own.by_row), pair_count);
    const VectorMatrix re = with_time_last(own.cos), im = with_time_last(own.sin);
    for (int64_t i = 0; i < pair_count; ++i) {
      for (int v = 0, count = vectors; v < count; ++v) {
        const ComplexVec value = phasor(re[i][v]);
        re[i][v] = value.re, im[i][v] = value.im;
      }
    }
  }

  // Turns the pairs of a (N, rows) matrix, in the sense of the phases or against it.
  template <bool kBack = false>
  void turn(VectorMatrix matrix) const {
    for (int64_t i = 0; i < pair_count; ++i) {
      Vec *const first = matrix[pairs.first(i)], *const second = matrix[pairs.second(i)];
      const Vec *const re = cos[i], *const im = sin[i];
      for (int v = 0, count = vectors; v < count; ++v) {
        const ComplexVec pair =
            ComplexVec{first[v], second[v]} * ComplexVec{re[v], kBack ? -im[v] : im[v]};
        first[v] = pair.re, second[v] = pair.im;
      }
    }
  }

  // A product gives each row the bias of its rank.
  void stage_turned(VectorMatrix to, float* of_group, VectorMatrix bias) {
    const Product product{.left = ScalarMatrix(bias).transposed(),
                          .right = rank_of_row.matrix(),
                          .rows = shape.states,
                          .depth = ranks,
                          .columns = vectors};
    product.for_each<kChunkVectors>([to = to.data, of_group](int64_t n, int64_t v, Vec sum) {
      with_time_last(to)[n][v] = with_time_last(of_group)[n][v] + sum;
    });
    turn(to);
  }

  void stage_k(int head) { stage_turned(B, own.group_B, parameter(head, layout.B_bias)); }
  void stage_q(int head) { stage_turned(C, own.group_C, parameter(head, layout.C_bias)); }

  void stage_v(int head) const {
    this->load(token_x, inputs.x, head);
    const VectorMatrix weight = parameter(head, layout.x_weight), from = token_x, to = x;
    each_row([&](int t, int r, int row) SSM_ALWAYS {
      for (int64_t c = 0; c < to.columns; ++c) to[row][c] = from[t][c] * weight[r][c];
    });
  }

  bool has_earlier_token(const States& initial) const {
    return run.first_row != kNoRow && initial.B.present() && initial.x.present();
  }

  // Makes the first W of a sequence. It needs stage_tokens.
  void load_first_state(VectorMatrix to, const States& initial, int head) const {
    this->load_state(to, initial.S, run.first_row, head);
    if (!has_earlier_token(initial)) return;
    const VectorMatrix k = by_state(own.first_k), v = this->rows(own.first_v);
    Vec* const earlier_x = as_vectors(own.first_x);
    read_row(earlier_x, row_of(tile_of(initial.x), run.first_row, first_head + head), channels);
    for (int r = 0; r < ranks; ++r) {
      read_row(k[r], row_of(initial.B, run.first_row, r, first_head + head), shape.states);
      for (int64_t c = 0; c < width; ++c)
        v[r][c] = earlier_x[c] * parameter(head, layout.x_weight)[r][c];
    }
    const Product product{.left = ScalarMatrix(k).transposed(),
                          .right = v,
                          .rows = shape.states,
                          .depth = ranks,
                          .columns = width};
    product.for_each(
        [to, late = first_late](int64_t n, int64_t c, Vec sum) { to[n][c] += late * sum; });
  }

  // The next token's dt is in the chunk scan's weight, so it is replaced and not corrected.
  void stage_scores() {
    this->multiply_CB();
    this->mask_scores();
    each_own_pair([this](int t, int row, int other)
                      SSM_ALWAYS { scores.rows[row][other] = now[t] * CB.rows[row][other]; });
  }

  // Adds to y what a triangle of `combine` has left out of the tokens' own blocks.
  template <Triangle kTriangle>
  void complete_blocks(VectorMatrix values) const {
    const VectorMatrix sums = y;
    each_own_pair([&](int, int row, int other) SSM_ALWAYS {
      if (other <= row) return;
      const bool is_lower = kTriangle == Triangle::kLower;
      const int to = is_lower ? row : other, from = is_lower ? other : row;
      const float score = scores.rows[row][other];
      for (int64_t c = 0; c < sums.columns; ++c) sums[to][c] += score * values[from][c];
    });
  }

  // Leaves in y each row's output before the gate.
  void read_rows_out(VectorMatrix entering, int head) {
    this->read_out(entering, head);
    complete_blocks<Triangle::kLower>(x);
  }

  // Copies all four states of the task's heads, or their gradients.
  void copy_states(const States& from, int64_t from_row, const States& to, int64_t to_row) const {
    const auto copy = [](const Row& source, const Row& target, int64_t size) {
      for_vectors(size, [&](int64_t, int64_t first, int lanes) {
        target.store(source.load(first, lanes), first, lanes);
      });
    };
    for (int head = 0; head < heads; ++head) {
      const int64_t h = first_head + head;
      const VectorMatrix S = this->rows(own.leaving_state);
      this->load_state(S, from.S, from_row, head);
      this->store_state(S, to.S, to_row, head);
      if (first_channel > 0) continue;
      copy(state_row_of(from.x, from_row, h), state_row_of(to.x, to_row, h), shape.head_dim);
      copy(state_row_of(from.phase, from_row, h), state_row_of(to.phase, to_row, h), pair_count);
      for (int r = 0; r < ranks; ++r)
        copy(state_row_of(from.B, from_row, r, h), state_row_of(to.B, to_row, r, h), shape.states);
    }
  }

  // A sequence without steps ends in the states that it starts from.
  void pass_through_empty(const States& from, const States& to) const {
    for_each_empty_sequence(inputs.sequences, batch, shape.length,
                            [&](int64_t row) { copy_states(from, row, to, row); });
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::turning

// What the forward and the backward kernel share. With S the state that enters a chunk, as N rows
// of P, and L the decay from step s to step t:
//
//   y_t = since_start_t * C_t S + sum_(s <= t) (C_t . B_s) * L_ts * dt_s * x_s
//   S'  = whole * S + sum_s B_s^T (until_end_s * dt_s * x_s)
//
// A task takes all its heads through one chunk before the next, so that it converts B and C and
// multiplies them once. A chunk never holds steps of two sequences.
#pragma once

#include <initializer_list>

#include "cpu/chunk_scan/decays.h"
#include "cpu/chunk_scan/kernels.h"
#include "cpu/common/dt.h"
#include "cpu/common/lookahead.h"
#include "cpu/common/panel.h"
#include "cpu/common/parallel.h"
#include "cpu/common/sequences.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {

using chunk_scan::Buffers;
using chunk_scan::Plan;
using chunk_scan::Scratch;
using chunk_scan::Shape;

inline VectorMatrix by_step(float* memory) {
  return {reinterpret_cast<Vec*>(memory), kChunkVectors};
}

// Lanes of B, C or one of their gradients along time, for each state.
inline Panel projection(const TensorView& t, int64_t batch, int64_t group, int64_t step,
                        int64_t steps) {
  const int64_t offset = batch * t.stride[0] + step * t.stride[1] + group * t.stride[2];
  return {t, offset, t.stride[1], t.stride[3], lanes_of(steps), t.size[3]};
}

struct Task {
  const Shape& shape;
  const ScanInputs& in;
  const Scratch scratch;
  const int64_t first_channel, channels;  // Its slice of P.
  const int64_t width;                    // Vectors in a row of that.
  const VectorMatrix B, C, x, y, spare;
  int64_t batch, group, first_head;
  int heads;

  Run run;
  int vectors;      // That its steps fill.
  PerPair overlap;  // C_t . B_s
  PerPair mixing;   // What x_s adds to y_t.
  Decays decays;
  Lookahead lookahead;

  Task(const Shape& shape, const ScanInputs& in, const Plan& plan, const Buffers& buffers,
       int64_t index, int thread)
      : shape(shape),
        in(in),
        scratch(buffers.scratch(shape, plan, thread)),
        first_channel(index % plan.slices * plan.task_channels),
        channels(std::min(plan.task_channels, shape.head_dim - first_channel)),
        width((channels + kLanes - 1) / kLanes),
        B(by_step(scratch.B)),
        C(by_step(scratch.C)),
        x(rows(scratch.x)),
        y(rows(scratch.y)),
        spare(rows(scratch.spare)),
        batch(index / plan.slices / plan.group_tasks / shape.groups),
        group(index / plan.slices / plan.group_tasks % shape.groups) {
    const int64_t skipped = index / plan.slices % plan.group_tasks * plan.task_heads;
    const int64_t group_heads = shape.heads / shape.groups, remaining = group_heads - skipped;
    first_head = group * group_heads + skipped;
    heads = remaining < plan.task_heads ? static_cast<int>(remaining) : plan.task_heads;
  }

  VectorMatrix rows(float* memory) const { return {reinterpret_cast<Vec*>(memory), width}; }
  int lanes(int64_t column) const { return lanes_of(channels - column * kLanes); }
  int64_t channel(int64_t column) const { return first_channel + column * kLanes; }

  VectorMatrix state(float* states, int64_t index) const {
    return rows(states + index * shape.states * width * kLanes);
  }

  void start(const Run& next) { run = next, vectors = (run.steps + kLanes - 1) / kLanes; }

  template <typename Body>
  void for_each_chunk(bool descending, Body body) {
    RunCutter(in.sequences, batch, shape.length, kChunkSteps).for_each(descending, [&](Run next) {
      start(next);
      body();
    });
  }

  int64_t activation_offset(const TensorView& t, int64_t step, int head) const {
    return batch * t.stride[0] + step * t.stride[1] + (first_head + head) * t.stride[2];
  }

  Panel activation(const TensorView& t, int head, int64_t column) const {
    const int64_t offset = activation_offset(t, run.begin, head) + channel(column) * t.stride[3];
    return {t, offset, t.stride[3], t.stride[1], lanes(column), run.steps};
  }

  void load(VectorMatrix to, const TensorView& t, int head) const {
    for (int64_t c = 0; c < width; ++c) activation(t, head, c).load_every(width, to[0] + c);
  }

  void store(VectorMatrix from, const TensorView& t, int head) const {
    for (int64_t c = 0; c < width; ++c) activation(t, head, c).store_every(width, from[0] + c);
  }

  Panel state_column(const TensorView& t, int64_t row, int head, int64_t column) const {
    static const TensorView kAbsent;
    const int64_t offset =
        row * t.stride[0] + (first_head + head) * t.stride[1] + channel(column) * t.stride[2];
    return {
        row == kNoRow ? kAbsent : t, offset, t.stride[2], t.stride[3], lanes(column), shape.states};
  }

  void load_state(VectorMatrix to, const TensorView& t, int64_t row, int head) const {
    for (int64_t c = 0; c < width; ++c) state_column(t, row, head, c).load_every(width, to[0] + c);
  }

  void store_state(VectorMatrix from, const TensorView& t, int64_t row, int head) const {
    for (int64_t c = 0; c < width; ++c)
      state_column(t, row, head, c).store_every(width, from[0] + c);
  }

  void pass_through_empty(const TensorView& from, const TensorView& to) const {
    for_each_empty_sequence(in.sequences, batch, shape.length, [&](int64_t row) {
      for (int head = 0; head < heads; ++head) {
        load_state(state(scratch.states, head), from, row, head);
        store_state(state(scratch.states, head), to, row, head);
      }
    });
  }

  // A head's value in every lane, or zero if the tensor is absent.
  Vec per_head(const TensorView& t, int head) const {
    if (!t.present()) return Vec{};
    return splat(SSM_CPU_ISA::load(t.data, t.dtype, (first_head + head) * t.stride[0], 0, 1)[0]);
  }

  float rate(int head) const { return base2_rate(per_head(in.A, head))[0]; }

  Vec skip(int head, int64_t column) const {
    if (in.D.rank != 2) return per_head(in.D, head);
    const int64_t offset = (first_head + head) * in.D.stride[0] + channel(column) * in.D.stride[1];
    return SSM_CPU_ISA::load(in.D.data, in.D.dtype, offset, in.D.stride[1], lanes(column));
  }

  void stage_projection(VectorMatrix to, const TensorView& t) const {
    for (int v = 0; v < vectors; ++v) {
      projection(t, batch, group, run.begin + v * kLanes, run.steps - v * kLanes)
          .load_every(kChunkVectors, to[0] + v);
    }
  }

  void stage_projections() {
    stage_projection(B, in.B);
    stage_projection(C, in.C);
    Product{ScalarMatrix(C).transposed(), B, run.steps, shape.states, vectors}
        .for_each<kChunkVectors>([this](int64_t t, int64_t v, Vec sum) { overlap.at(t, v) = sum; });
  }

  void stage_head(int head) {
    load(x, in.x, head);
    const Vec bias = per_head(in.dt_bias, head);
    for (int v = 0; v < vectors; ++v) {
      const int64_t offset = activation_offset(in.dt, run.begin + v * kLanes, head);
      const Vec raw = SSM_CPU_ISA::load(in.dt.data, in.dt.dtype, offset, in.dt.stride[1],
                                        lanes_of(run.steps - v * kLanes));
      const Dt dt = transform_dt(in.dt_transform, raw, bias);
      decays.dt.vectors[v] = dt.value, decays.slope.vectors[v] = dt.slope;
    }
    decays.multiply_out(rate(head), run.steps, vectors);
  }

  // Queues what the head after this one will touch of these activations.
  void look_ahead(int head, bool descending, std::initializer_list<const TensorView*> all) {
    lookahead.restart();
    int64_t begin = run.begin, end = begin + run.steps;
    if (++head == heads) {
      head = 0, begin = descending ? begin - kChunkSteps : end, end = begin + kChunkSteps;
      begin = begin < 0 ? 0 : begin, end = end < shape.length ? end : shape.length;
    }
    for (const TensorView* t : all) {
      if (!t->present() || t->stride[3] != 1) continue;
      lookahead.add(*t, activation_offset(*t, begin, head) + first_channel, end - begin,
                    t->stride[1], channels);
    }
  }

  void form_mixing() {
    for (int v = 0; v < vectors; ++v) {
      const Vec s = steps_of(v), dt = decays.dt.vectors[v];
      for (int t = 0; t < run.steps; ++t) {
        mixing.at(t, v) =
            s <= static_cast<float>(t) ? overlap.at(t, v) * decays.between.at(t, v) * dt : Vec{};
      }
    }
  }

  // to = D * from, or zero without a D.
  void apply_skip(VectorMatrix to, VectorMatrix from, int head) const {
    const bool has_skip = in.D.present();
    for (int64_t c = 0; c < width; ++c) {
      const Vec D = skip(head, c);
      for (int t = 0; t < run.steps; ++t) to[t][c] = has_skip ? D * from[t][c] : Vec{};
    }
  }

  // y from the skip and from earlier chunks.
  void read_entering_state(VectorMatrix entering, int head) {
    apply_skip(y, x, head);
    const float* factors = &decays.since_start[0];
    Product{ScalarMatrix(C).transposed(), entering, run.steps, shape.states, width}.for_each(
        [y = y, factors](int64_t t, int64_t c, Vec sum) { y[t][c] += factors[t] * sum; });
  }

  // y before the gate. It needs form_mixing.
  void read_out(VectorMatrix entering, int head) {
    read_entering_state(entering, head);
    Product{mixing.matrix(), x, run.steps, run.steps, width, Part::kLower}.for_each(
        [y = y](int64_t t, int64_t c, Vec sum) { y[t][c] += sum; });
  }

  // to = whole * from + projections (weights * values): a state's step, and its gradient's too.
  void carry(VectorMatrix to, VectorMatrix from, VectorMatrix projections, const PerStep& weights,
             VectorMatrix values) {
    for (int t = 0; t < run.steps; ++t) {
      for (int64_t c = 0; c < width; ++c) spare[t][c] = weights[t] * values[t][c];
    }
    Product{projections, spare, shape.states, run.steps, width}.for_each(
        [to, from, whole = decays.whole](int64_t n, int64_t c, Vec sum) {
          to[n][c] = whole * from[n][c] + sum;
        },
        [this] { lookahead.cursor.step(); });
  }

  // What a step's x is multiplied by on its way into the state that leaves the chunk.
  PerStep input_weights() const {
    PerStep weights{};
    for (int v = 0; v < vectors; ++v)
      weights.vectors[v] = decays.until_end.vectors[v] * decays.dt.vectors[v];
    return weights;
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

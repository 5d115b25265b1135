// Which part of the tensors a task has, and how a chunk of it moves to and from its scratch memory.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "cpu/chunk_scan/decays.h"
#include "cpu/chunk_scan/kernels.h"
#include "cpu/common/lookahead.h"
#include "cpu/common/panel.h"
#include "cpu/common/parallel.h"
#include "cpu/common/sequences.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {

using chunk_scan::Buffers;
using chunk_scan::Plan;
using chunk_scan::Scratch;
using chunk_scan::Shape;

// Inside a product, this also shows the compiler that the stride is a constant.
SSM_INLINE VectorMatrix by_step(void* memory) { return {static_cast<Vec*>(memory), kChunkVectors}; }

// Lanes of B, C or one of their gradients along time, for each state.
inline Panel projection(const TensorView& t, int64_t batch, int64_t group, int64_t step,
                        int64_t steps) {
  const int64_t offset = batch * t.stride[0] + step * t.stride[1] + group * t.stride[2];
  return {t, offset, t.stride[1], t.stride[3], lanes_of(steps), t.size[3]};
}

struct Staging {
  const Shape& shape;
  const ScanInputs& in;
  const Scratch scratch;
  const int64_t first_channel, channels;  // Its slice of P.
  const int64_t width;                    // Vectors in a row of that.
  const VectorMatrix B, C, x, y, spare;
  int64_t batch, group, first_head;
  int heads;

  Run run;
  int vectors;  // That its steps fill.
  Lookahead lookahead;

  Staging(const Shape& shape, const ScanInputs& in, const Plan& plan, const Buffers& buffers,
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

  static bool has_rows(const TensorView& t) { return t.present() && t.stride[3] == 1; }

  // A step at a time: the steps share so few of the cache's sets that a line would be gone before
  // its second vector.
  template <typename Move>
  void each_vector(const TensorView& t, int head, Move move) const {
    const int64_t whole = channels / kLanes, rest = channels % kLanes, stride = t.stride[1];
    with_dtype(t.dtype, [&](auto dtype) SSM_ALWAYS {
      int64_t at = activation_offset(t, run.begin, head) + first_channel, i = 0;
      for (int steps = run.steps; steps > 0; --steps, at += stride) {
        for (int64_t c = 0; c < whole; ++c) move(dtype, at + c * kLanes, kLanes, i++);
        if (rest > 0) move(dtype, at + whole * kLanes, rest, i++);
      }
    });
  }

  void load(VectorMatrix to, const TensorView& t, int head) const {
    if (has_rows(t)) {
      return each_vector(t, head, [&](auto dtype, int64_t at, int lanes, int64_t i) SSM_ALWAYS {
        to.data[i] = SSM_CPU_ISA::load(t.data, dtype, at, 1, lanes);
      });
    }
    for (int64_t c = 0; c < width; ++c) activation(t, head, c).load_every(width, to[0] + c);
  }

  void store(VectorMatrix from, const TensorView& t, int head) const {
    if (has_rows(t)) {
      return each_vector(t, head, [&](auto dtype, int64_t at, int lanes, int64_t i) SSM_ALWAYS {
        SSM_CPU_ISA::store(from.data[i], t.data, dtype, at, 1, lanes);
      });
    }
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
};

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

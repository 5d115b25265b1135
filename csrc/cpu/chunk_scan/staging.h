// Which part of the tensors a task has, and how a chunk of it moves to and from its scratch memory.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "cpu/chunk_scan/decays.h"
#include "cpu/chunk_scan/kernels.h"
#include "cpu/common/panel.h"
#include "cpu/common/parallel.h"
#include "cpu/common/prefetch.h"
#include "cpu/common/sequences.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {

using chunk_scan::Buffers;
using chunk_scan::Plan;
using chunk_scan::Scratch;
using chunk_scan::Shape;

// Views memory as a matrix whose rows are a chunk's steps. Inside a product, this also shows the
// compiler that the stride is a constant.
SSM_INLINE VectorMatrix with_time_last(void* memory) {
  return {.data = static_cast<Vec*>(memory), .columns = kChunkVectors};
}

// Gives a vector of steps for each state, from B, C or one of their gradients.
inline Panel BC_panel(const TensorView& t, int64_t batch, int64_t group, int64_t step,
                      int64_t steps) {
  const int64_t offset = batch * t.stride[0] + step * t.stride[1] + group * t.stride[2];
  return {.tensor = t,
          .offset = offset,
          .lane_stride = t.stride[1],
          .vector_stride = t.stride[3],
          .lanes = lanes_of(steps),
          .count = t.size[3]};
}

struct Staging {
  const Shape& shape;
  const ScanInputs& in;
  const chunk_scan::Chunking chunking;
  const Scratch scratch;
  const int64_t first_channel, channels;  // These are the task's tile of P.
  const int64_t width;                    // So many vectors hold those channels.
  const VectorMatrix B, C, x, y, temporary;
  int64_t batch, group, first_head;
  int heads;

  Run run;
  int height;   // The run's steps make so many rows of the products.
  int vectors;  // So many vectors hold a value for each of those rows.
  PrefetchQueue prefetches;

  Staging(const Shape& shape, const ScanInputs& in, const Plan& plan, const Buffers& buffers,
          int64_t index, int thread)
      : shape(shape),
        in(in),
        chunking(plan.chunking),
        scratch(buffers.scratch(shape, plan, thread)),
        first_channel(index % plan.head_tiles * plan.task_channels),
        channels(std::min(plan.task_channels, shape.head_dim - first_channel)),
        width(ceil_div(channels, kLanes)),
        B(with_time_last(scratch.B)),
        C(with_time_last(scratch.C)),
        x(rows(scratch.x)),
        y(rows(scratch.y)),
        temporary(rows(scratch.temporary)),
        batch(index / plan.head_tiles / plan.group_tasks / shape.groups),
        group(index / plan.head_tiles / plan.group_tasks % shape.groups) {
    const int64_t first_in_group = index / plan.head_tiles % plan.group_tasks * plan.task_heads;
    first_head = group * shape.group_heads() + first_in_group;
    heads = std::min<int64_t>(plan.task_heads, shape.group_heads() - first_in_group);
  }

  VectorMatrix rows(float* memory) const {
    return {.data = reinterpret_cast<Vec*>(memory), .columns = width};
  }
  int lanes(int64_t column) const { return lanes_of(channels - column * kLanes); }
  int64_t channel(int64_t column) const { return first_channel + column * kLanes; }

  VectorMatrix state(float* states, int64_t index) const {
    return rows(states + index * shape.states * width * kLanes);
  }

  void start(const Run& next) {
    run = next;
    height = run.steps * chunking.ranks;
    vectors = ceil_div(height, kLanes);
  }

  template <typename Body>
  void for_each_chunk(bool descending, Body body, TileOrigin origin = TileOrigin::kBatchRow) {
    const RunCutter cutter(in.sequences, batch, shape.length, chunking.chunk_steps, origin);
    cutter.for_each(descending, [&](Run next) {
      start(next);
      body();
    });
  }

  int64_t activation_offset(const TensorView& t, int64_t step, int head) const {
    return batch * t.stride[0] + step * t.stride[1] + (first_head + head) * t.stride[2];
  }

  Panel activation(const TensorView& t, int head, int64_t column) const {
    const int64_t offset = activation_offset(t, run.begin, head) + channel(column) * t.stride[3];
    return {.tensor = t,
            .offset = offset,
            .lane_stride = t.stride[3],
            .vector_stride = t.stride[1],
            .lanes = lanes(column),
            .count = run.steps};
  }

  static bool has_rows(const TensorView& t) { return t.present() && t.stride[3] == 1; }

  // Calls move(dtype, offset, lanes, index) a step at a time. The steps share so few of the cache's
  // sets that a line would be gone before its second vector.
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
    const int64_t offset =
        row * t.stride[0] + (first_head + head) * t.stride[1] + channel(column) * t.stride[2];
    return {.tensor = unless_no_row(t, row),
            .offset = offset,
            .lane_stride = t.stride[2],
            .vector_stride = t.stride[3],
            .lanes = lanes(column),
            .count = shape.states};
  }

  void load_state(VectorMatrix to, const TensorView& t, int64_t row, int head) const {
    for (int64_t c = 0; c < width; ++c) state_column(t, row, head, c).load_every(width, to[0] + c);
  }

  void store_state(VectorMatrix from, const TensorView& t, int64_t row, int head) const {
    if (!t.present()) return;
    for (int64_t c = 0; c < width; ++c)
      state_column(t, row, head, c).store_every(width, from[0] + c);
  }

  // A sequence without steps ends in the state that it starts from.
  void pass_through_empty(const TensorView& from, const TensorView& to) const {
    for_each_empty_sequence(in.sequences, batch, shape.length, [&](int64_t row) {
      for (int head = 0; head < heads; ++head) {
        load_state(state(scratch.states, head), from, row, head);
        store_state(state(scratch.states, head), to, row, head);
      }
    });
  }

  // Gives a head's value in every lane, or zero if the tensor is absent.
  Vec per_head(const TensorView& t, int head) const {
    if (!t.present()) return Vec{};
    return splat(SSM_CPU_ISA::load(t.data, t.dtype, (first_head + head) * t.stride[0], 0, 1)[0]);
  }

  float base2_A(int head) const { return to_base2(per_head(in.A, head))[0]; }

  Vec load_D(int head, int64_t column) const {
    if (in.D.rank != 2) return per_head(in.D, head);
    const int64_t offset = (first_head + head) * in.D.stride[0] + channel(column) * in.D.stride[1];
    return SSM_CPU_ISA::load(in.D.data, in.D.dtype, offset, in.D.stride[1], lanes(column));
  }

  void stage_B_or_C(VectorMatrix to, const TensorView& t) const {
    for (int v = 0; v < vectors; ++v) {
      BC_panel(t, batch, group, run.begin + v * kLanes, run.steps - v * kLanes)
          .load_every(kChunkVectors, to[0] + v);
    }
  }

  // Gives a vector of rows for each of the first `count` columns of a matrix in scratch memory.
  template <typename Move>
  void each_panel_of_rows(VectorMatrix matrix, int64_t count, Move move) const {
    const TensorView floats{.data = matrix.data, .dtype = DType::kFloat32, .rank = 2};
    const int64_t row = matrix.columns * kLanes;
    for (int v = 0; v < vectors; ++v) {
      move(v, Panel{.tensor = floats,
                    .offset = v * kLanes * row,
                    .lane_stride = row,
                    .vector_stride = 1,
                    .lanes = lanes_of(height - v * kLanes),
                    .count = count});
    }
  }

  // Turns a (height, count) matrix into a (count, height) one.
  void transpose_steps(VectorMatrix to, VectorMatrix from, int64_t count) const {
    each_panel_of_rows(
        from, count, [to](int v, const Panel& rows) { rows.load_every(kChunkVectors, to[0] + v); });
  }

  // Queues what the head after this one will touch of these activations.
  void queue_prefetches(int head, bool descending, std::initializer_list<const TensorView*> all) {
    prefetches.restart();
    int64_t begin = run.begin, end = begin + run.steps;
    if (++head == heads) {
      head = 0;
      const int64_t next_chunk = descending ? begin - chunking.chunk_steps : end;
      begin = std::max<int64_t>(next_chunk, 0);
      end = std::min(next_chunk + chunking.chunk_steps, shape.length);
    }
    for (const TensorView* t : all) {
      if (!has_rows(*t)) continue;
      prefetches.add(*t, activation_offset(*t, begin, head) + first_channel, end - begin,
                     t->stride[1], channels);
    }
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

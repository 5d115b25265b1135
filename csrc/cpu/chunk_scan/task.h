// What the forward and the backward kernel share. With S the state that enters a chunk, as N rows
// of P, and L the decay from step s to step t:
//
//   y_t = since_start_t * C_t S + sum_(s <= t) (C_t . B_s) * L_ts * dt_s * x_s
//   S'  = whole * S + sum_s B_s^T (until_end_s * dt_s * x_s)
//
// A task takes all its heads through one chunk before the next, so that it converts B and C and
// multiplies them once. A chunk never holds steps of two sequences.
#pragma once

#include <algorithm>

#include "cpu/chunk_scan/staging.h"
#include "cpu/common/dt.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {

struct Task : Staging {
  PerPair CB;        // C_t . B_s
  PerPair scores{};  // The masked scores say how much of x_s is added to y_t.
  Decays decays;

  using Staging::Staging;

  void stage_BC() {
    stage_B_or_C(B, in.B);
    stage_B_or_C(C, in.C);
    multiply_CB();
  }

  void multiply_CB() {
    const Product product{.left = ScalarMatrix(C).transposed(),
                          .right = B,
                          .rows = height,
                          .depth = shape.states,
                          .columns = vectors};
    product.for_each<kChunkVectors>([this](int64_t t, int64_t v, Vec sum) { CB.at(t, v) = sum; });
  }

  void stage_head(int head) {
    load(x, in.x, head);
    stage_decays(head);
  }

  void stage_decays(int head) {
    const Vec bias = per_head(in.dt_bias, head);
    for (int v = 0; v < vectors; ++v) {
      const int64_t offset = activation_offset(in.dt, run.begin + v * kLanes, head);
      const Vec raw = SSM_CPU_ISA::load(in.dt.data, in.dt.dtype, offset, in.dt.stride[1],
                                        lanes_of(run.steps - v * kLanes));
      const Dt dt = transform_dt(in.dt_transform, raw, bias);
      decays.dt.vectors[v] = dt.value;
      decays.dt_derivative.vectors[v] = dt.derivative;
    }
    decays.compute(decays.dt, base2_A(head), height, vectors);
  }

  void mask_scores() {
    for (int v = 0; v < vectors; ++v) {
      const Vec s = steps_of(v), dt = decays.dt.vectors[v];
      const auto term = [&](int t) { return CB.at(t, v) * decays.between.at(t, v) * dt; };
      int t = v * kLanes;
      for (const int end = std::min(t + kLanes, height); t < end; ++t) {
        scores.at(t, v) = s <= static_cast<float>(t) ? term(t) : Vec{};
      }
      for (const int end = height; t < end; ++t) scores.at(t, v) = term(t);
    }
  }

  // to = D * from, or zero without a D.
  void multiply_by_D(VectorMatrix to, VectorMatrix from, int head) const {
    const bool has_D = in.D.present();
    for (int64_t c = 0; c < width; ++c) {
      const Vec D = load_D(head, c);
      for (int t = 0; t < height; ++t) to[t][c] = has_D ? D * from[t][c] : Vec{};
    }
  }

  // y += weights * (B_or_C^T state)
  void add_from_state(const PerStep& weights, VectorMatrix B_or_C, VectorMatrix state) const {
    const Product product{.left = ScalarMatrix(B_or_C).transposed(),
                          .right = state,
                          .rows = height,
                          .depth = shape.states,
                          .columns = width};
    product.for_each(
        [y = y, &weights](int64_t t, int64_t c, Vec sum) { y[t][c] += weights[t] * sum; });
  }

  // y = weights * (B_or_C^T state) + scores values + D * values, with each sum in a register
  // throughout. With kUpper it takes the transpose of `scores`, and gives dx. It needs mask_scores.
  template <Triangle kTriangle>
  void combine(const PerStep& weights, VectorMatrix B_or_C, VectorMatrix state, VectorMatrix values,
               int head) {
    Vec* const D = in.D.present() ? temporary.data : nullptr;
    for (int64_t c = 0; D && c < width; ++c) D[c] = load_D(head, c);
    const auto body = [=, &weights, y = y, pairs = scores.rows, steps = height,
                       states = shape.states](auto block) SSM_ALWAYS {
      const ScalarMatrix lower = with_time_last(pairs);
      const VectorMatrix right{values.data, y.columns};
      block.add(ScalarMatrix(with_time_last(B_or_C.data)).transposed(),
                VectorMatrix{state.data, y.columns}, states);
      block.each([&](int64_t t, int64_t, Vec& sum) SSM_ALWAYS { sum *= weights[t]; });
      block.template add_triangular<kTriangle>(
          kTriangle == Triangle::kLower ? lower : lower.transposed(), right, steps);
      if (D)
        block.each([&](int64_t t, int64_t c, Vec& sum) SSM_ALWAYS { sum += D[c] * right[t][c]; });
      block.each([&](int64_t t, int64_t c, Vec sum) SSM_ALWAYS { y[t][c] = sum; });
    };
    for_each_block(height, width, body);
  }

  // Leaves in y the output before the gate.
  void read_out(VectorMatrix entering, int head) {
    combine<Triangle::kLower>(decays.since_start, C, entering, x, head);
  }

  // to = whole * from + B_or_C (weights * values). This passes a state through a chunk, and its
  // gradient too.
  void pass_state(VectorMatrix to, VectorMatrix from, VectorMatrix B_or_C, const PerStep& weights,
                  VectorMatrix values) {
    const VectorMatrix right = temporary;
    const int steps = height;
    for (int t = 0; t < steps; ++t) {
      const float weight = weights[t];
      for (int64_t c = 0; c < right.columns; ++c) right[t][c] = weight * values[t][c];
    }
    const auto body = [=, queue = &prefetches, whole = decays.whole](auto block) SSM_ALWAYS {
      if (to.data != from.data) {  // A new checkpoint is not in the cache yet.
        block.each([&](int64_t n, int64_t c, Vec)
                       SSM_ALWAYS { __builtin_prefetch(to.data + n * right.columns + c, 1); });
      }
      queue->during([&](auto prefetch) SSM_ALWAYS {
        block.add(ScalarMatrix(with_time_last(B_or_C.data)), right, steps, prefetch);
      });
      block.each([&](int64_t n, int64_t c, Vec sum) SSM_ALWAYS {
        const int64_t at = n * right.columns + c;
        to.data[at] = whole * from.data[at] + sum;
      });
    };
    for_each_block(shape.states, width, body);
  }

  // Each step's x is multiplied by its weight on the way into the state that leaves the chunk.
  PerStep input_weights() const {
    PerStep weights{};
    for (int v = 0; v < vectors; ++v)
      weights.vectors[v] = decays.until_end.vectors[v] * decays.dt.vectors[v];
    return weights;
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

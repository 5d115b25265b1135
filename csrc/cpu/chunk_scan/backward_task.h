// What the backward kernels of the chunk scan and of its two stages share.
#pragma once

#include <algorithm>

#include "cpu/chunk_scan/task.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {

using chunk_scan::BackwardParams;

// These are the positions in a head's partial sums. D takes P of them.
enum { kGradA, kGradBias, kGradD };

inline float dot(const Vec* a, const Vec* b, int64_t count) {
  constexpr int kChains = 4;
  Vec sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += a[i + chain] * b[i + chain];
  }
  for (; i < count; ++i) sums[0] += a[i] * b[i];
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Adds up what the tasks left of dB, dC and the parameters' gradients, in a fixed order.
void reduce_gradients(const BackwardParams& params, const Plan& plan, const Buffers& buffers);

// This does so for A, dt_bias and D alone.
void reduce_parameters(const BackwardParams& params, const Plan& plan, const Buffers& buffers);

// Adds up `count` neighbours in a head's partial sums, over the batch and the blocks.
float sum_of_partials(const Shape& shape, const Plan& plan, const Buffers& buffers, int64_t head,
                      int64_t first, int64_t count);

// Adds up a chunk of dB (0) or dC (1) over the tasks of `row`, which is a batch row and a group.
void sum_grad_B_or_C(Vec* sums, const Shape& shape, const Plan& plan, const Buffers& buffers,
                     int64_t row, int64_t chunk, int which);

struct GradientTask : Task {
  const BackwardParams& params;
  const ScanGradients& grad;
  const VectorMatrix dy, x_transposed, dy_transposed, grad_B, grad_C;
  const int64_t begin, end;  // These bound the task's split of the sequence.
  const int64_t partial_floats;
  float *grad_BC_partials, *parameter_partials;
  PerPair grad_scores;  // dy_t . x_s
  PerPair grad_CB;

  GradientTask(const BackwardParams& params, const Plan& plan, const Buffers& buffers,
               int64_t index, int thread, int64_t split = 0)
      : Task(params.shape, params.in, plan, buffers, index, thread),
        params(params),
        grad(params.grad),
        dy(rows(scratch.dy)),
        x_transposed(with_time_last(scratch.x_transposed)),
        dy_transposed(with_time_last(scratch.dy_transposed)),
        grad_B(with_time_last(scratch.grad_B)),
        grad_C(with_time_last(scratch.grad_C)),
        begin(split * plan.split_steps),
        end(std::min(begin + plan.split_steps, shape.length)),
        partial_floats(buffers.partial_floats),
        grad_BC_partials(buffers.grad_BC_partials),
        parameter_partials(buffers.parameter_partials +
                           (batch * chunking.sum_blocks * shape.heads + first_head) *
                               partial_floats) {
    if (grad_BC_partials) {
      grad_BC_partials += index * chunking.chunks * 2 * shape.states * kChunkSteps;
    }
    for (int64_t step = begin; step < end; step += chunking.sum_block_steps) {
      std::memset(partials_at(step, 0), 0, heads * partial_floats * sizeof(float));
    }
  }

  // dB and dC come from the same products as the decays' gradients.
  bool needs_decay_gradients() const {
    return grad.dt.present() || grad.A.present() || grad.dt_bias.present() || grad_BC_partials;
  }

  // The chunks before the split all use the checkpoint of its first chunk.
  VectorMatrix checkpoint(int64_t step, int head) const {
    return state(scratch.checkpoints,
                 std::max<int64_t>(step - begin, 0) / chunking.chunk_steps * heads + head);
  }

  // Queues the checkpoint that the reverse pass reads after this head's.
  void queue_checkpoint(int head) {
    const VectorMatrix next =
        head + 1 < heads ? checkpoint(run.begin, head + 1) : checkpoint(run.begin - 1, 0);
    prefetches.add({.data = next.data, .dtype = DType::kFloat32}, 0, shape.states, width * kLanes,
                   width * kLanes);
  }

  float* partials_at(int64_t step, int head) const {
    return parameter_partials +
           (step / chunking.sum_block_steps * shape.heads + head) * partial_floats;
  }
  float* partials_of(int head) const { return partials_at(run.begin, head); }

  void add_grad_D(int head) const {
    for (int64_t c = 0; c < width; ++c) {
      Vec sum{};
      for (int t = 0; t < height; ++t) sum += dy[t][c] * x[t][c];
      const int64_t at = kGradD + c * kLanes;
      store_lanes(sum + load_lanes<Vec>(partials_of(head), at, 1, lanes(c)), partials_of(head), at,
                  1, lanes(c));
    }
  }

  // Adds weights * (states values) to a gradient of B or C. Returns that product, without the
  // weights, dotted with B or C itself.
  PerStep add_state_terms(VectorMatrix gradient, VectorMatrix B_or_C, VectorMatrix states,
                          VectorMatrix values, const PerStep& weights) {
    PerStep dots{};
    PrefetchQueue* const queue = &prefetches;
    const int64_t depth = shape.head_dim;
    const auto body = [=, &dots, &weights](auto block) SSM_ALWAYS {
      queue->during([&](auto prefetch) SSM_ALWAYS {
        block.add(ScalarMatrix(states), with_time_last(values.data), depth, prefetch);
      });
      Vec block_dots[kChunkVectors] = {};
      block.each([&](int64_t n, int64_t v, Vec sum) SSM_ALWAYS {
        with_time_last(gradient.data)[n][v] += weights.vectors[v] * sum;
        block_dots[v - block.column] += with_time_last(B_or_C.data)[n][v] * sum;
      });
      for (int v = 0; v < block.kWidth; ++v) dots.vectors[block.column + v] += block_dots[v];
    };
    for_each_block<Vec, kChunkVectors>(shape.states, vectors, body);
    return dots;
  }

  // Takes the paths that end in the chunk's outputs, as paths_within does, and those from the
  // entering state too. It adds to grad_C and to grad_CB.
  PerStep paths_to_outputs(VectorMatrix entering, PerStep& direct) {
    transpose_steps(x_transposed, x, shape.head_dim);
    transpose_steps(dy_transposed, dy, shape.head_dim);
    const PerStep from_start =
        add_state_terms(grad_C, C, entering, dy_transposed, decays.since_start);
    PerStep crossing = paths_within(direct);

    float after = 0.0f;
    for (int t = height - 1; t >= 0; --t) {
      after += decays.since_start[t] * from_start[t];
      crossing[t] += after;
    }
    return crossing;
  }

  // Takes the paths from x_s to y_t inside the chunk. It adds those that start at each step,
  // without its dt, to `direct`, and returns those that cross each step's decay.
  PerStep paths_within(PerStep& direct) {
    const Product product{.left = dy,
                          .right = x_transposed,
                          .rows = height,
                          .depth = shape.head_dim,
                          .columns = vectors};
    product.for_each<kChunkVectors>(
        [this](int64_t t, int64_t v, Vec sum) { grad_scores.at(t, v) = sum; });
    Vec terms[kChunkSteps] = {};
    for (int v = 0; v < vectors; ++v) {
      const Vec s = steps_of(v), dt = decays.dt.vectors[v];
      Vec ending_later{};
      for (int t = height - 1; t >= v * kLanes; --t) {
        const float step = t;
        const Vec decayed = grad_scores.at(t, v) * decays.between.at(t, v);
        grad_CB.at(t, v) += s <= step ? decayed * dt : Vec{};
        ending_later += s <= step ? decayed * CB.at(t, v) : Vec{};
        terms[t] += s < step ? ending_later * dt : Vec{};
      }
      direct.vectors[v] = ending_later;
    }
    PerStep crossing{};
    for (int v = 0; v < vectors; ++v) crossing.vectors[v] = lane_sums(terms + v * kLanes);
    return crossing;
  }

  // Adds to dB and dC what they get from a gradient of CB.
  void add_CB_terms(PerPair& of_CB) {
    PerPair transposed;
    transpose_steps(transposed.matrix(), of_CB.matrix(), vectors * kLanes);
    const auto add = [&](VectorMatrix gradient, VectorMatrix other, PerPair& weights) {
      const Product product{.left = other,
                            .right = weights.matrix(),
                            .rows = shape.states,
                            .depth = height,
                            .columns = vectors};
      product.for_each<kChunkVectors>(
          [gradient](int64_t n, int64_t v, Vec sum) { gradient[n][v] += sum; });
    };
    add(grad_B, C, of_CB);
    add(grad_C, B, transposed);
  }

  // Adds the paths that end in the leaving state to those that start at each step and that cross
  // it, and their share to dB. It needs x_transposed.
  void add_paths_to_end(VectorMatrix entering, VectorMatrix grad_state, PerStep& direct,
                        PerStep& crossing) {
    const PerStep weights = input_weights();
    const PerStep to_end = add_state_terms(grad_B, B, grad_state, x_transposed, weights);
    float before = decays.whole * dot(entering.data, grad_state.data, shape.states * width);
    for (int t = 0; t < height; ++t) {
      crossing[t] += before;
      before += weights[t] * to_end[t];
    }
    for (int v = 0; v < vectors; ++v)
      direct.vectors[v] += decays.until_end.vectors[v] * to_end.vectors[v];
  }

  // Takes the paths that do not end in the leaving state, and finds the head's share of dB, and the
  // gradients of dt, its bias and A.
  void finish_decays(VectorMatrix entering, VectorMatrix grad_state, PerStep direct,
                     PerStep crossing, int head) {
    add_paths_to_end(entering, grad_state, direct, crossing);
    const float A = base2_A(head) * kLn2;
    Vec grad_A{}, grad_bias{};
    for (int v = 0; v < vectors; ++v) {
      const auto exists = steps_of(v) < static_cast<float>(run.steps);
      const Vec grad_dt =
          (direct.vectors[v] + A * crossing.vectors[v]) * decays.dt_derivative.vectors[v];
      grad_A += exists ? crossing.vectors[v] * decays.dt.vectors[v] : Vec{};
      grad_bias += exists ? grad_dt : Vec{};
      if (!grad.dt.present()) continue;
      SSM_CPU_ISA::store(grad_dt, grad.dt.data, grad.dt.dtype,
                         activation_offset(grad.dt, run.begin + v * kLanes, head),
                         grad.dt.stride[1], lanes_of(run.steps - v * kLanes));
    }
    partials_of(head)[kGradA] += sum_of_lanes(grad_A);
    partials_of(head)[kGradBias] += sum_of_lanes(grad_bias);
  }

  void clear_grad_BC() const {
    for (VectorMatrix gradient : {grad_B, grad_C})
      std::memset(gradient.data, 0, shape.states * sizeof(PerStep));
  }

  void save_grad_BC_partials(VectorMatrix of_B, VectorMatrix of_C) const {
    float* to = grad_BC_partials +
                run.begin / chunking.chunk_steps * 2 * shape.states * kChunkSteps +
                run.begin % chunking.chunk_steps * chunking.ranks;
    for (VectorMatrix gradient : {of_B, of_C}) {
      for (int64_t n = 0; n < shape.states; ++n, to += kChunkSteps) {
        for (int v = 0; v < vectors; ++v)
          store_lanes(gradient[n][v], to, v * kLanes, 1, lanes_of(height - v * kLanes));
      }
    }
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

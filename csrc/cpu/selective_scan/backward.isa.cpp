// The backward scan. With a_t = exp(dt_t * A), dy the gradient before the gate, and g_t the
// gradient of h_t:
//
//   g_t  = dy_t * C_t + a_(t+1) * g_(t+1)         w_t = g_t * a_t * h_(t-1)
//   dB_t = sum_d g_t * dt_t * x_t                 dA  = sum_t w_t * dt_t
//   dC_t = sum_d h_t * dy_t                       ddt_t = sum_n w_t * A + x_t * g_t . B_t
//   dx_t = dt_t * g_t . B_t + D * dy_t
//
// Runs are taken against the scan's order. A few states at a time are recomputed through the run,
// keeping a and h in L1, and then taken in reverse. Each task leaves its share of the sums over
// channels and batch rows, and a second phase adds the shares in a fixed order.
#include "cpu/selective_scan/task.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using selective_scan::BackwardParams;

constexpr int kBlockStates = kLanes == 16 ? 4 : 2;  // The registers hold so many.
constexpr int kHalf = kLanes / 2;

// These are dB and dC of a run, not yet summed over lanes.
struct StateTerms {
  Steps B, C;
};

// Counts the states of a block that share one StateTerms. With the widest vectors two take half the
// lanes each, which halves what passes through L1. Narrower ones lose more to the shuffles than
// they gain.
constexpr int sharing(int width) { return kLanes == 16 && width > 1 ? 2 : 1; }

struct BackwardTask : Task {
  const BackwardParams& params;
  float* grad_BC_partials;  // (2, N, length), or null
  Steps x, dt, dt_derivative, dt_x, dy, gates, grad_z_per_y;
  Steps y, grad_dt_x, grad_exponent;  // These are sums over the states.
  Vec grad_D[kMaxVectors] = {}, grad_dt_bias[kMaxVectors] = {};

  BackwardTask(const BackwardParams& params, const Plan& plan, const Buffers& buffers,
               int64_t index, int thread)
      : Task(params.shape, params.in, plan, buffers, index, thread),
        params(params),
        grad_BC_partials(buffers.grad_BC_partials
                             ? buffers.grad_BC_partials + index * 2 * shape.states * shape.length
                             : nullptr) {}

  void scan(float* parameter_partials) {
    pass_through_empty(params.grad_final_state, params.grad.initial_state);
    std::memset(states(Buffers::kGradA, 0), 0, vectors * shape.states * sizeof(Vec));
    std::memset(grad_BC_terms(), 0, shape.states * sizeof(StateTerms));
    RunCutter(in.sequences, batch, shape.length, kTileSteps).for_each(!in.reverse, [&](Run run) {
      stage_BC(run);
      queue_prefetches(
          run, !in.reverse,
          {&in.x, &in.dt, &params.grad_y, &in.z, &params.grad.x, &params.grad.dt, &params.grad.z});
      for (int v = 0; v < vectors; ++v) scan_run(run, v);
      if (grad_BC_partials) save_grad_BC_partials(run);
    });
    save_parameter_partials(parameter_partials + batch * (shape.states + 2) * shape.dim);
  }

  StateTerms* grad_BC_terms() const {
    return reinterpret_cast<StateTerms*>(BC() + 2 * shape.states * kTileSteps);
  }

  void scan_run(const Run& run, int v) {
    Vec *h = states(Buffers::kStates, v), *grad_h = states(Buffers::kGradStates, v);
    if (entry(run).is_boundary) {
      state(in.initial_state, entry(run).row, v).load(h);
    } else {
      const int64_t offset = checkpoint_offset(run, v);
      for (int64_t n = 0; n < shape.states; ++n) {
        h[n] = load_lanes<Vec>(params.checkpoints, offset + n * lanes(v), 1, lanes(v));
      }
    }
    if (exit(run).is_boundary) state(params.grad_final_state, exit(run).row, v).load(grad_h);
    stage_inputs(run, v);
    StateTerms* terms = grad_BC_terms();
    with_exponential(run.sequence_steps, [&](auto exponential) {
      for_state_blocks<kBlockStates>(shape.states, [&](int64_t n, auto width) {
        if (!grad_BC_partials)
          return scan_states<width(), Terms::kSkip>(n, v, run.steps, terms, exponential);
        v == 0 ? scan_states<width(), Terms::kSet>(n, v, run.steps, terms, exponential)
               : scan_states<width(), Terms::kAdd>(n, v, run.steps, terms, exponential);
        terms += width() / sharing(width());
      });
    });
    write_gradients(run, v);
    if (entry(run).is_boundary) state(params.grad.initial_state, entry(run).row, v).store(grad_h);
  }

  void stage_inputs(const Run& run, int v) {
    activation(in.x, run, v).load(x, in.reverse);
    activation(in.dt, run, v).load(dt, in.reverse);
    activation(params.grad_y, run, v).load(dy, in.reverse);
    const DtTransform transform = in.dt_transform;
    for (int t = 0; t < run.steps; ++t) {
      const Dt prepared = transform_dt(transform, dt[t], dt_bias[v]);
      dt[t] = prepared.value;
      dt_derivative[t] = prepared.derivative;
      dt_x[t] = dt[t] * x[t];
      y[t] = D[v] * x[t];
      grad_dt_x[t] = grad_exponent[t] = Vec{};
    }
    if (!in.z.present()) return;
    Steps& z = grad_z_per_y;  // The loop replaces each z in place.
    activation(in.z, run, v).load(z, in.reverse);
    for (int t = 0; t < run.steps; ++t) {
      const GateGradients gate(dy[t], z[t]);
      gates[t] = silu(z[t]);
      grad_z_per_y[t] = gate.grad_z_per_y;
      dy[t] = gate.grad_y;
    }
  }

  // This says what scan_states does with its terms of dB and dC.
  enum class Terms { kSkip, kSet, kAdd };

  template <Terms kTerms, int kWidth>
  static SSM_INLINE void add_terms(StateTerms* terms, Steps StateTerms::* which, int t,
                                   const Vec (&of_states)[kWidth], Vec factor) {
    if constexpr (kTerms == Terms::kSkip) return;
    constexpr int kSharing = sharing(kWidth);
#pragma GCC unroll 8
    for (int s = 0; s < kWidth; s += kSharing) {
      Vec term = of_states[s] * factor;
      if constexpr (kSharing == 2) term = fold<kHalf>(term, of_states[s + 1] * factor);
      Vec& sum = (terms[s / kSharing].*which)[t];
      sum = kTerms == Terms::kSet ? term : sum + term;
    }
  }

  // Recomputes kWidth states through the run, and then takes their gradients back through it.
  template <int kWidth, Terms kTerms, typename Exponential>
  void scan_states(int64_t first, int v, int steps, StateTerms* terms, Exponential exponential) {
    using Decay = decltype(exponential(Vec{}));
    using Accumulator = decltype(Decay{} * Vec{});
    const float *B = BC() + first * kTileSteps, *C = B + shape.states * kTileSteps;
    Vec* grad_states = states(Buffers::kGradStates, v) + first;
    Vec* grad_A_totals = states(Buffers::kGradA, v) + first;
    Vec base2_A[kWidth], h[kWidth], grad_A[kWidth] = {};
    Accumulator grad_h[kWidth];
    for (int s = 0; s < kWidth; ++s) {
      base2_A[s] = states(Buffers::kBase2A, v)[first + s];
      h[s] = states(Buffers::kStates, v)[first + s];
      grad_h[s] = Accumulator{grad_states[s]};
    }

    Decay decay[kTileSteps][kWidth];
    Vec before[kTileSteps][kWidth];
    PrefetchQueue::Cursor cursor = prefetches.cursor;
    for (int t = 0; t < steps; ++t) {
      cursor.step();
      const Vec step = dt[t], input = dt_x[t], output = dy[t];
      Vec sum = y[t];
#pragma GCC unroll 8
      for (int s = 0; s < kWidth; ++s) {
        const Decay a = exponential(step * base2_A[s]);
        decay[t][s] = a;
        before[t][s] = h[s];
        h[s] = a * h[s] + input * B[s * kTileSteps + t];
        sum += h[s] * C[s * kTileSteps + t];
      }
      add_terms<kTerms>(terms, &StateTerms::C, t, h, output);
      y[t] = sum;
    }

    for (int t = steps - 1; t >= 0; --t) {
      cursor.step();
      const Vec step = dt[t], input = dt_x[t], output = dy[t];
      Vec dt_x_sum = grad_dt_x[t], exponent_sum = grad_exponent[t], g[kWidth];
#pragma GCC unroll 8
      for (int s = 0; s < kWidth; ++s) {
        g[s] = grad_h[s] + output * C[s * kTileSteps + t];
        grad_h[s] = decay[t][s] * g[s];
        const Vec w = Vec(grad_h[s]) * before[t][s];
        dt_x_sum += g[s] * B[s * kTileSteps + t];
        exponent_sum += w * base2_A[s];
        grad_A[s] += w * step;
      }
      add_terms<kTerms>(terms, &StateTerms::B, t, g, input);
      grad_dt_x[t] = dt_x_sum;
      grad_exponent[t] = exponent_sum;
    }
    prefetches.cursor = cursor;
    for (int s = 0; s < kWidth; ++s) {
      grad_states[s] = Vec(grad_h[s]);
      grad_A_totals[s] += grad_A[s];
    }
  }

  void write_gradients(const Run& run, int v) {
    Steps grad_x, grad_dt;
    Vec D_sum{}, bias_sum{};
    for (int t = 0; t < run.steps; ++t) {
      grad_x[t] = grad_dt_x[t] * dt[t] + D[v] * dy[t];
      grad_dt[t] = (grad_dt_x[t] * x[t] + grad_exponent[t] * kLn2) * dt_derivative[t];
      D_sum += dy[t] * x[t];
      bias_sum += grad_dt[t];
    }
    grad_D[v] += D_sum;
    grad_dt_bias[v] += bias_sum;
    activation(params.grad.x, run, v).store(grad_x, in.reverse);
    activation(params.grad.dt, run, v).store(grad_dt, in.reverse);
    if (params.y.present()) write_y(run, v);
    if (!params.grad.z.present()) return;
    for (int t = 0; t < run.steps; ++t) y[t] *= grad_z_per_y[t];
    activation(params.grad.z, run, v).store(y, in.reverse);
  }

  void write_y(const Run& run, int v) {
    for (int t = 0; t < run.steps; ++t) gates[t] = in.z.present() ? y[t] * gates[t] : y[t];
    activation(params.y, run, v).store(gates, in.reverse);
  }

  void save_grad_BC_partials(const Run& run) const {
    const StateTerms* terms = grad_BC_terms();
    for_state_blocks<kBlockStates>(shape.states, [&](int64_t first, auto width) {
      constexpr int kSharing = sharing(width());
      for (int64_t n = first; n < first + width(); n += kSharing, ++terms) {
        save_rows<kSharing>(terms->B, n, run);
        save_rows<kSharing>(terms->C, shape.states + n, run);
      }
    });
  }

  template <int kSharing>
  void save_rows(const Steps& terms, int64_t row, const Run& run) const {
    const int direction = in.reverse ? -1 : 1;
    const int64_t first = run.begin + (in.reverse ? run.steps - 1 : 0);
    for (int t = 0; t < run.steps; t += kLanes) {
      const auto save = [&](int64_t to, Vec sums) SSM_ALWAYS {
        store_lanes(sums, grad_BC_partials, to * shape.length + first + t * direction, direction,
                    lanes_of(run.steps - t));
      };
      if constexpr (kSharing == 2) {
        const Vec early = lane_sums<kHalf>(terms + t), late = lane_sums<kHalf>(terms + t + kHalf);
        save(row, interleave<kHalf, false>(early, late));
        save(row + 1, interleave<kHalf, true>(early, late));
      } else {
        save(row, lane_sums(terms + t));
      }
    }
  }

  void save_parameter_partials(float* to) const {
    for (int v = 0; v < vectors; ++v) {
      const auto save = [&](int64_t row, Vec sum) {
        store_lanes(sum, to, row * shape.dim + channel(v), 1, lanes(v));
      };
      for (int64_t n = 0; n < shape.states; ++n) save(n, states(Buffers::kGradA, v)[n]);
      save(shape.states, grad_D[v]);
      save(shape.states + 1, grad_dt_bias[v]);
    }
  }
};

// Writes the sum of `terms` rows of `width` floats, which lie `term_stride` apart, along an axis.
void sum_rows(const float* first, int64_t terms, int64_t term_stride, int64_t width,
              const TensorView& to, int64_t offset, int64_t stride) {
  if (!to.present()) return;
  constexpr int kVectors = 16;  // Taking so many of each term at a time reads them as streams.
  for (int64_t begin = 0; begin < width; begin += kVectors * kLanes) {
    const int64_t end = std::min<int64_t>(begin + kVectors * kLanes, width);
    Vec sums[kVectors] = {};
    for (int64_t term = 0; term < terms; ++term) {
      for (int64_t i = begin; i < end; i += kLanes) {
        sums[(i - begin) / kLanes] +=
            load_lanes<Vec>(first, term * term_stride + i, 1, lanes_of(end - i));
      }
    }
    for (int64_t i = begin; i < end; i += kLanes) {
      store(sums[(i - begin) / kLanes], to.data, to.dtype, offset + i * stride, stride,
            lanes_of(end - i));
    }
  }
}

void reduce_grad_BC(const BackwardParams& p, const Plan& plan, const float* sums) {
  const Shape& s = p.shape;
  const int64_t rows = 2 * s.states;
  parallel_tasks(s.batch * s.groups * rows, plan.threads, [&](int64_t index, int) {
    const int64_t row = index % rows, group_row = index / rows;
    const TensorView& to = row < s.states ? p.grad.B : p.grad.C;
    if (!to.present()) return;
    const int64_t offset = group_row / s.groups * to.stride[0] +
                           (to.rank == 4 ? group_row % s.groups * to.stride[1] : 0) +
                           row % s.states * to.stride[to.rank - 2];
    sum_rows(sums + (group_row * plan.group_tasks * rows + row) * s.length, plan.group_tasks,
             rows * s.length, s.length, to, offset, to.stride[to.rank - 1]);
  });
}

void reduce_parameters(const BackwardParams& p, const Plan& plan, const float* sums) {
  const Shape& s = p.shape;
  parallel_tasks(s.states + 2, plan.threads, [&](int64_t row, int) {
    const TensorView& to = row < s.states ? p.grad.A : row == s.states ? p.grad.D : p.grad.dt_bias;
    sum_rows(sums + row * s.dim, s.batch, (s.states + 2) * s.dim, s.dim, to,
             row < s.states ? row * to.stride[1] : 0, to.stride[0]);
  });
}

}  // namespace

void selective_scan_kernel(const BackwardParams& params, const Plan& plan, const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    BackwardTask(params, plan, buffers, index, thread).scan(buffers.parameter_partials);
  });
  if (buffers.grad_BC_partials) reduce_grad_BC(params, plan, buffers.grad_BC_partials);
  reduce_parameters(params, plan, buffers.parameter_partials);
}

}  // namespace ssm::cpu::SSM_CPU_ISA

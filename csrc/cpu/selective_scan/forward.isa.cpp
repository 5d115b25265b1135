// The forward scan:
//
//   h_t = exp(dt_t * A) * h_(t-1) + (dt_t * x_t) * B_t
//   y_t = (C_t . h_t + D * x_t) * silu(z_t)
//
// A few states at a time stay in registers through a run, and add their terms to y in L1.
#include "cpu/common/pool.h"
#include "cpu/selective_scan/task.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

constexpr int kBlockStates = 4;

struct ForwardTask : Task {
  const selective_scan::ForwardParams& params;
  Steps dt, dt_x, y;

  ForwardTask(const selective_scan::ForwardParams& params, const Plan& plan, const Buffers& buffers,
              int64_t index, int thread)
      : Task(params.shape, params.in, plan, buffers, index, thread), params(params) {}

  void scan() {
    pass_through_empty(in.initial_state, params.final_state);
    RunCutter(in.sequences, batch, shape.length, kTileSteps).for_each(in.reverse, [&](Run run) {
      scan(run);
    });
  }

  void scan(const Run& run) {
    stage_BC(run);
    queue_prefetches(run, in.reverse, {&in.dt, &in.x, &in.z, &params.y});
    for (int v = 0; v < vectors; ++v) scan_run(run, v);
  }

  void scan_run(const Run& run, int v) {
    Vec* h = states(Buffers::kStates, v);
    if (entry(run).is_boundary) {
      state(in.initial_state, entry(run).row, v).load(h);
    } else if (params.checkpoints) {
      const int64_t offset = checkpoint_offset(run, v);
      for (int64_t n = 0; n < shape.states; ++n) {
        store_lanes(h[n], params.checkpoints, offset + n * lanes(v), 1, lanes(v));
      }
    }
    stage_inputs(run, v);
    with_exponential(run.sequence_steps, [&](auto exponential) {
      for_state_blocks<kBlockStates>(shape.states, [&](int64_t n, auto width) {
        scan_states<width()>(h + n, states(Buffers::kBase2A, v) + n, BC() + n * kTileSteps,
                             run.steps, exponential);
      });
    });
    write_output(run, v);
    if (exit(run).is_boundary) state(params.final_state, exit(run).row, v).store(h);
  }

  void stage_inputs(const Run& run, int v) {
    activation(in.dt, run, v).load(dt, in.reverse);
    activation(in.x, run, v).load(dt_x, in.reverse);
    const DtTransform transform = in.dt_transform;
    const bool has_D = in.D.present();
    for (int t = 0; t < run.steps; ++t) {
      dt[t] = transform_dt(transform, dt[t], dt_bias[v]).value;
      y[t] = has_D ? D[v] * dt_x[t] : Vec{};
      dt_x[t] *= dt[t];
    }
  }

  // Takes kWidth states through the run, and adds their terms to y.
  template <int kWidth, typename Exponential>
  void scan_states(Vec* state, const Vec* A_in_memory, const float* B, int steps,
                   Exponential exponential) {
    const float* C = B + shape.states * kTileSteps;
    Vec h[kWidth], base2_A[kWidth];
    for (int s = 0; s < kWidth; ++s) {
      h[s] = state[s];
      base2_A[s] = A_in_memory[s];
    }
    PrefetchQueue::Cursor cursor = prefetches.cursor;
    for (int t = 0; t < steps; ++t) {
      cursor.step();
      Vec sum = y[t];
#pragma GCC unroll 8
      for (int s = 0; s < kWidth; ++s) {
        h[s] = exponential(dt[t] * base2_A[s]) * h[s] + dt_x[t] * B[s * kTileSteps + t];
        sum += h[s] * C[s * kTileSteps + t];
      }
      y[t] = sum;
    }
    prefetches.cursor = cursor;
    for (int s = 0; s < kWidth; ++s) state[s] = h[s];
  }

  void write_output(const Run& run, int v) {
    if (in.z.present()) {
      Steps z;
      activation(in.z, run, v).load(z, in.reverse);
      for (int t = 0; t < run.steps; ++t) y[t] *= silu(z[t]);
    }
    activation(params.y, run, v).store(y, in.reverse);
  }
};

// See update_pool.
struct UpdateTask : ForwardTask {
  using ForwardTask::ForwardTask;

  void fill(const Run& run, float value) {
    std::fill_n(y, run.steps, splat(value));
    for (int v = 0; v < vectors; ++v) activation(params.y, run, v).store(y);
  }

  void load_states(int64_t slot) const {
    for (int v = 0; v < vectors; ++v) {
      state(in.initial_state, slot, v).load(states(Buffers::kStates, v));
    }
  }

  void store_states(int64_t slot) const {
    for (int v = 0; v < vectors; ++v) {
      state(params.final_state, slot, v).store(states(Buffers::kStates, v));
    }
  }
};

}  // namespace

void selective_scan_kernel(const selective_scan::ForwardParams& params, const Plan& plan,
                           const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params, plan, buffers, index, thread).scan();
  });
}

void selective_scan_kernel(const SelectiveScanUpdate& update, const Plan& plan,
                           const Buffers& buffers) {
  const selective_scan::ForwardParams params = update.scan_on_pool();
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    UpdateTask task(params, plan, buffers, index, thread);
    update_pool(task, update.mapping, kTileSteps, TileOrigin::kBatchRow);
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

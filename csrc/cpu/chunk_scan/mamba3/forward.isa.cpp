// Mamba-3's forward scan and its prefill. See task.h.
#include "cpu/chunk_scan/mamba3/step.h"
#include "cpu/chunk_scan/mamba3/task.h"
#include "cpu/common/pool.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace turning;
using mamba3::ForwardParams;

// The chunks set the order of the sums, which must not depend on the sequences before.
constexpr TileOrigin kOrigin = TileOrigin::kSequence;

struct ForwardTask : TurningTask<chunks::Task> {
  const ForwardParams& params;
  const TensorView first_y;  // This is y, or its first rank.

  ForwardTask(const ForwardParams& params, const chunk_scan::ForwardParams& shared,
              const Plan& plan, const Buffers& buffers, int64_t index, int thread)
      : TurningTask(params.shape, params.in, buffers.scratch(params.shape, plan, thread),
                    shared.shape, shared.in, plan, buffers.shared, index, thread),
        params(params),
        first_y(rank_of(params.y, 0)) {}

  void scan() {
    pass_through_empty(inputs.initial, params.final);
    for_each_chunk(false, [&] { scan_chunk(); }, kOrigin);
  }

  void scan_chunk() {
    stage_group(own.group_B, inputs.B);
    stage_group(own.group_C, inputs.C);
    for (int head = 0; head < heads; ++head) scan_head(head);
  }

  void scan_head(int head) {
    const VectorMatrix W = state(scratch.states, head);
    Phases* const phases = phases_before(0, head);
    stage_tokens(head);
    pass_phases(phases, phases, inputs.initial, head);
    stage_phasors();
    stage_k(head);
    stage_q(head);
    stage_v(head);
    if (run.has_first) load_first_state(W, inputs.initial, head);
    stage_scores();
    read_rows_out(W, head);
    write_output(head);
    queue_prefetches(head, false, {&inputs.x, &inputs.z, &first_y});
    pass_state(W, W, B, input_weights(), x);
    if (run.has_last && run.last_row != kNoRow) store_final_states(W, phases, head);
  }

  void write_output(int head) {
    const VectorMatrix z_weight = parameter(head, layout.z_weight), z = token_z;
    const VectorMatrix y_weight = parameter(head, layout.y_weight), terms = y, sums = by_token;
    const bool has_z = inputs.z.present(), each_rank = inputs.returns_each_rank();
    if (has_z) load(z, inputs.z, head);
    for (int r = 0, count = ranks; r < count; ++r) {
      const bool is_first = r == 0 || each_rank;
      for (int t = 0, steps = run.steps; t < steps; ++t) {
        for (int64_t c = 0; c < sums.columns; ++c) {
          Vec term = terms[t * count + r][c] * y_weight[r][c];
          if (has_z) term *= silu(z[t][c] * z_weight[r][c]);
          sums[t][c] = is_first ? term : sums[t][c] + term;
        }
      }
      if (each_rank) store(sums, rank_of(params.y, r), head);
    }
    if (!each_rank) store(sums, first_y, head);
  }

  void store_final_states(VectorMatrix W, const Phases* phases, int head) const {
    const States& final = params.final;
    const int64_t row = run.last_row, h = first_head + head;
    store_state(W, final.S, row, head);
    write_row(token_x[run.steps - 1], row_of(tile_of(final.x), row, h), channels);
    if (first_channel > 0) return;
    const Row angles = row_of(final.phase, row, h);
    for_vectors(pair_count, [&](int64_t c, int64_t first, int lanes) {
      angles.store(phases[c].angles(), first, lanes);
    });
    for (int r = 0; r < ranks; ++r) {
      const Row k = row_of(final.B, row, r, h);
      for_vectors(shape.states, [&](int64_t, int64_t n, int lanes) {
        k.store(load_lanes<Vec>(B[n], height - ranks + r, kChunkSteps, lanes), n, lanes);
      });
    }
  }
};

// See update_pool. A sequence of one token takes a step, which gives it the bits of decoding.
struct UpdateTask : ForwardTask {
  const Stepper& stepper;
  int64_t held_slot = kNoRow;

  template <typename... Others>
  explicit UpdateTask(const Stepper& stepper, const Others&... others)
      : ForwardTask(others...), stepper(stepper) {}

  void scan(const Run& next) {
    start(next);
    if (run.sequence_steps > 1) return scan_chunk();
    for (int head = 0; head < heads; ++head)
      stepper.step({batch, run.begin, first_head + head, 1}, run.first_row, run.last_row);
  }

  void fill(const Run& next, float value) {
    start(next);
    for (int t = 0; t < run.steps; ++t) {
      for (int head = 0; head < heads; ++head)
        stepper.fill({batch, run.begin + t, first_head + head, 1}, value);
    }
  }

  // Only an empty sequence moves states, since there are no checkpoints.
  void load_states(int64_t slot) { held_slot = slot; }
  void store_states(int64_t slot) const {
    copy_states(inputs.initial, held_slot, params.final, slot);
  }
};

}  // namespace

void mamba3_kernel(const ForwardParams& params, const Plan& plan, const Buffers& buffers) {
  const chunk_scan::ForwardParams shared = mamba3::shared_part(params);
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params, shared, plan, buffers, index, thread).scan();
  });
}

void mamba3_prefill_kernel(const mamba3::UpdateParams& update, const Plan& plan,
                           const Buffers& buffers, const mamba3::StepBuffers& steps) {
  ForwardParams params = update.scan;
  params.in.initial = params.final = update.pools;
  const chunk_scan::ForwardParams shared = mamba3::shared_part(params);
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    const Stepper stepper(update, steps, thread);
    UpdateTask task(stepper, params, shared, plan, buffers, index, thread);
    update_pool(task, update.mapping, plan.chunking.chunk_steps, kOrigin);
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

// The forward chunk scan: three small matrix products for each head and chunk. See task.h.
#include "cpu/chunk_scan/task.h"
#include "cpu/common/pool.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using namespace chunks;

// The chunks set the order of the sums, which must not depend on the sequences before.
constexpr TileOrigin kOrigin = TileOrigin::kSequence;

struct ForwardTask : Task {
  const chunk_scan::ForwardParams& params;

  ForwardTask(const chunk_scan::ForwardParams& params, const Plan& plan, const Buffers& buffers,
              int64_t index, int thread)
      : Task(params.shape, params.in, plan, buffers, index, thread), params(params) {}

  void scan() {
    pass_through_empty(in.initial_state, params.final_state);
    for_each_chunk(false, [&] { scan_chunk(); }, kOrigin);
  }

  void scan_chunk() {
    if (params.y.present()) {
      stage_BC();
    } else {
      stage_B_or_C(B, in.B);
    }
    for (int head = 0; head < heads; ++head) scan_head(head);
  }

  void scan_head(int head) {
    const VectorMatrix h = state(scratch.states, head);
    if (run.has_first) load_state(h, in.initial_state, run.first_row, head);
    stage_head(head);
    if (params.y.present()) write_output(h, head);
    queue_prefetches(head, false, {&in.x, &in.z, &params.y});
    pass_state(h, h, B, input_weights(), x);
    if (run.has_last) store_state(h, params.final_state, run.last_row, head);
  }

  void write_output(VectorMatrix h, int head) {
    mask_scores();
    read_out(h, head);
    if (in.z.present()) {
      load(temporary, in.z, head);
      for (int64_t i = 0; i < run.steps * width; ++i) y.data[i] *= silu(temporary.data[i]);
    }
    store(y, params.y, head);
  }
};

// See update_pool.
struct UpdateTask : ForwardTask {
  using ForwardTask::ForwardTask;

  void scan(const Run& next) {
    start(next);
    scan_chunk();
  }

  void fill(const Run& next, float value) {
    start(next);
    std::fill_n(y.data, run.steps * width, splat(value));
    for (int head = 0; head < heads; ++head) store(y, params.y, head);
  }

  void load_states(int64_t slot) const {
    for (int head = 0; head < heads; ++head) {
      load_state(state(scratch.states, head), in.initial_state, slot, head);
    }
  }

  void store_states(int64_t slot) const {
    for (int head = 0; head < heads; ++head) {
      store_state(state(scratch.states, head), params.final_state, slot, head);
    }
  }
};

}  // namespace

void chunk_scan_kernel(const chunk_scan::ForwardParams& params, const Plan& plan,
                       const Buffers& buffers) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    ForwardTask(params, plan, buffers, index, thread).scan();
  });
}

void chunk_scan_kernel(const ChunkScanUpdate& update, const Plan& plan, const Buffers& buffers) {
  const chunk_scan::ForwardParams params = update.scan_on_pool();
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t index, int thread) {
    UpdateTask task(params, plan, buffers, index, thread);
    update_pool(task, update.mapping, kChunkSteps, kOrigin);
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

// The second phase of every backward pass, which adds up the partial sums of the tasks.
#include "cpu/chunk_scan/backward_task.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {
namespace {

void reduce_grad_BC(const BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  const int64_t chunks = plan.chunking.chunks;
  parallel_tasks(s.batch * s.groups * chunks, plan.threads, [&](int64_t index, int thread) {
    const int64_t chunk = index % chunks, row = index / chunks;
    Vec* sums = reinterpret_cast<Vec*>(buffers.scratch(s, plan, thread).B);
    for (int which = 0; which < 2; ++which) {
      const TensorView& to = which == 0 ? p.grad.B : p.grad.C;
      if (!to.present()) continue;
      sum_grad_B_or_C(sums, s, plan, buffers, row, chunk, which);
      for (int v = 0; v < kChunkVectors; ++v) {
        const int64_t step = chunk * kChunkSteps + v * kLanes;
        if (step >= s.length) break;
        BC_panel(to, row / s.groups, row % s.groups, step, s.length - step)
            .store_every(kChunkVectors, sums + v);
      }
    }
  });
}

}  // namespace

void sum_grad_B_or_C(Vec* sums, const Shape& s, const Plan& plan, const Buffers& buffers,
                     int64_t row, int64_t chunk, int which) {
  const int64_t chunks = plan.chunking.chunks, floats = s.states * kChunkSteps;
  std::memset(sums, 0, floats * sizeof(float));
  for (int64_t task = row * plan.group_tasks; task < (row + 1) * plan.group_tasks; ++task) {
    const auto* share = reinterpret_cast<const Vec*>(
        buffers.grad_BC_partials + ((task * chunks + chunk) * 2 + which) * floats);
    for (int64_t i = 0; i < floats / kLanes; ++i) sums[i] += share[i];
  }
}

float sum_of_partials(const Shape& s, const Plan& plan, const Buffers& buffers, int64_t head,
                      int64_t first, int64_t count) {
  double sum = 0;
  for (int64_t block = 0; block < s.batch * plan.chunking.sum_blocks; ++block) {
    const float* partials =
        buffers.parameter_partials + (block * s.heads + head) * buffers.partial_floats;
    for (int64_t i = first; i < first + count; ++i) sum += partials[i];
  }
  return static_cast<float>(sum);
}

void reduce_parameters(const BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  parallel_tasks(s.heads, plan.threads, [&](int64_t head, int) {
    const auto write = [&](const TensorView& to, int64_t offset, int64_t first, int64_t count) {
      if (!to.present()) return;
      const float sum = sum_of_partials(s, plan, buffers, head, first, count);
      store(splat(sum), to.data, to.dtype, head * to.stride[0] + offset, 1, 1);
    };
    write(p.grad.A, 0, kGradA, 1);
    write(p.grad.dt_bias, 0, kGradBias, 1);
    if (p.grad.D.rank != 2) return write(p.grad.D, 0, kGradD, s.head_dim);
    for (int64_t i = 0; i < s.head_dim; ++i) write(p.grad.D, i * p.grad.D.stride[1], kGradD + i, 1);
  });
}

void reduce_gradients(const BackwardParams& params, const Plan& plan, const Buffers& buffers) {
  if (buffers.grad_BC_partials) reduce_grad_BC(params, plan, buffers);
  reduce_parameters(params, plan, buffers);
}

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

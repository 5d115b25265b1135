// The second phase of Mamba-3's backward pass.
#include "cpu/chunk_scan/mamba3/reduce.h"

#include "cpu/chunk_scan/backward_task.h"

namespace ssm::cpu::SSM_CPU_ISA::turning {
namespace {

using mamba3::BackwardParams;
using mamba3::Buffers;
using mamba3::kChunkSteps;
using mamba3::Plan;
using mamba3::Shape;

// A token's `late` gets its gradient from the token before, which another task may have had. So the
// gradients of dt, its bias, A and trap are made here.
void finish_tokens(const BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  const int64_t blocks = plan.chunking.sum_blocks, block_steps = plan.chunking.sum_block_steps;
  parallel_tasks(s.batch * blocks, plan.threads, [&](int64_t index, int) {
    const int64_t batch = index / blocks, begin = index % blocks * block_steps;
    const int64_t end = std::min(begin + block_steps, s.length);
    for (int64_t head = 0; head < s.heads; ++head) {
      Vec grad_bias{};
      for (int64_t step = begin; step < end; step += kLanes) {
        const Tokens tokens{batch, step, head, lanes_of(end - step)};
        const auto of = [&](mamba3::TokenTerm term) {
          return load_lanes<Vec>(buffers.token_terms_of(s, batch, head, term), step, 1,
                                 tokens.lanes);
        };
        const Vec of_now = of(mamba3::kOfNow), of_late = of(mamba3::kOfLate);
        const Vec of_log_decay = of(mamba3::kOfLogDecay);
        const Trapezoid trapezoid(p.in, tokens);
        const LogDecay log_decay(p.in, tokens, trapezoid.dt.value);
        const Vec grad_dt = (of_now * trapezoid.now_share + of_late * trapezoid.late_share +
                             of_log_decay * log_decay.by_dt + of(mamba3::kOfDtByPhase)) *
                            trapezoid.dt.derivative;
        tokens.store(grad_dt, p.grad.dt);
        tokens.store(of_log_decay * log_decay.by_A, p.grad.A);
        tokens.store((of_now - of_late) * trapezoid.now() * trapezoid.late_share, p.grad.trap);
        grad_bias += grad_dt;
      }
      const int64_t first = (index * s.heads + head) * buffers.shared.partial_floats;
      buffers.shared.parameter_partials[first + chunks::kGradBias] = sum_of_lanes(grad_bias);
    }
  });
}

void reduce_grad_BC(const BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  const chunk_scan::Shape shared = mamba3::shared_part(s);
  const int64_t chunks = plan.chunking.chunks, chunk_steps = plan.chunking.chunk_steps;
  parallel_tasks(s.batch * s.groups * chunks, plan.threads, [&](int64_t index, int thread) {
    const int64_t chunk = index % chunks, row = index / chunks, begin = chunk * chunk_steps;
    const int64_t height = std::min(chunk_steps, s.length - begin) * s.ranks;
    const mamba3::Scratch scratch = buffers.scratch(s, plan, thread);
    const TensorView sums{.data = scratch.grad_B, .dtype = DType::kFloat32, .rank = 2};
    const VectorMatrix by_row{.data = as_vectors(scratch.by_row), .columns = Padded(s).N / kLanes};
    for (int which = 0; which < 2; ++which) {
      const TensorView& to = which == 0 ? p.grad.B : p.grad.C;
      if (!to.present()) continue;
      chunks::sum_grad_B_or_C(as_vectors(scratch.grad_B), shared, plan, buffers.shared, row, chunk,
                              which);
      for_vectors(s.states, [&](int64_t c, int64_t first, int lanes) {
        const Panel states{.tensor = sums,
                           .offset = first * kChunkSteps,
                           .lane_stride = kChunkSteps,
                           .vector_stride = 1,
                           .lanes = lanes,
                           .count = height};
        states.load_every(by_row.columns, by_row[0] + c);
      });
      for (int64_t i = 0; i < height; ++i) {
        const int64_t step = begin + i / s.ranks;
        write_row(by_row[i], row_of(to, row / s.groups, step, i % s.ranks, row % s.groups),
                  s.states);
      }
    }
  });
}

void reduce_grad_rate(const BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  const int64_t tasks = s.groups * plan.group_tasks, floats = Padded(s).K;
  parallel_shares(s.batch * s.length, plan.threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t batch = token / s.length, step = token % s.length;
      for_vectors(s.pairs, [&](int64_t c, int64_t first, int lanes) {
        Vec sum{};
        for (int64_t task = batch * tasks; task < (batch + 1) * tasks; ++task)
          sum += as_vectors(buffers.rate_partials + (task * s.length + step) * floats)[c];
        row_of(p.grad.rate, batch, step, 0).store(sum, first, lanes);
      });
    }
  });
}

void reduce_biases_and_weights(const BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  const chunk_scan::Shape shared = mamba3::shared_part(s);
  const mamba3::ParameterLayout layout(s);
  parallel_tasks(s.heads, plan.threads, [&](int64_t head, int) {
    const auto write = [&](const TensorView& to, int64_t place) {
      for (int64_t r = 0; to.present() && r < s.ranks; ++r) {
        const int64_t row =
            chunks::kGradD + s.head_dim + place + r * round_up_to_vectors(to.size[2]);
        for_vectors(to.size[2], [&](int64_t, int64_t first, int lanes) {
          Vec sums{};
          for (int i = 0; i < lanes; ++i)
            sums[i] =
                chunks::sum_of_partials(shared, plan, buffers.shared, head, row + first + i, 1);
          row_of(to, head, r).store(sums, first, lanes);
        });
      }
    };
    write(p.grad.B_bias, layout.B_bias);
    write(p.grad.C_bias, layout.C_bias);
    write(p.grad.x_weight, layout.x_weight);
    write(p.grad.z_weight, layout.z_weight);
    write(p.grad.y_weight, layout.y_weight);
  });
}

}  // namespace

void reduce_gradients(const BackwardParams& params, const Plan& plan, const Buffers& buffers) {
  if (buffers.token_terms) finish_tokens(params, plan, buffers);
  if (buffers.shared.grad_BC_partials) reduce_grad_BC(params, plan, buffers);
  if (buffers.rate_partials) reduce_grad_rate(params, plan, buffers);
  reduce_biases_and_weights(params, plan, buffers);
  chunks::reduce_parameters(mamba3::shared_part(params), plan, buffers.shared);
}

}  // namespace ssm::cpu::SSM_CPU_ISA::turning

// The norm and its gradients. With v what is normalised, r = 1 / sqrt(mean(v^2) + eps), and e the
// gradient of the norm's own result:
//
//   dv = r * e * weight - v * r^3 * mean(e * weight * v)
//
// A group is read once, and waits in the cache for its sums.
#include <cmath>

#include "cpu/common/parallel.h"
#include "cpu/common/row.h"
#include "cpu/rms_norm/kernels.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using rms_norm::Buffers;
using rms_norm::Plan;
using ssm::rms_norm::Inputs;
using ssm::rms_norm::Shape;

// A group is the part of one row that is normalised together.
struct Group {
  const Shape& shape;
  const Inputs& in;
  int64_t outer, inner, index;
  float* memory;
  int64_t group_floats;

  Row row(const TensorView& view) const {
    return {view, outer * view.stride[0] + inner * view.stride[1] + index * view.stride[2]};
  }
  Row parameter(const TensorView& view) const { return {view, index * view.stride[0]}; }
  Vec* array(Buffers::Array which) const {
    return reinterpret_cast<Vec*>(memory + which * group_floats);
  }

  bool gates_first() const { return in.z.present() && !in.norm_before_gate; }
  bool gates_last() const { return in.z.present() && in.norm_before_gate; }
  float scale(const TwoLevelSum& squares) const {
    return 1 / std::sqrt(squares.mean(shape.size) + in.eps);
  }
};

template <typename Body>
void for_each_group(const Shape& s, const Inputs& in, const Plan& plan, const Buffers& buffers,
                    Body body) {
  parallel_tasks(plan.tasks, plan.threads, [&](int64_t task, int thread) {
    float* memory = buffers.threads + thread * Buffers::kArrays * buffers.group_floats;
    const int64_t end = std::min(s.rows(), (task + 1) * plan.task_rows);
    for (int64_t row = task * plan.task_rows; row < end; ++row) {
      for (int64_t group = 0; group < s.groups; ++group) {
        body(Group{.shape = s,
                   .in = in,
                   .outer = row / s.inner,
                   .inner = row % s.inner,
                   .index = group,
                   .memory = memory,
                   .group_floats = buffers.group_floats},
             task);
      }
    }
  });
}

void normalize(const rms_norm::ForwardParams& p, const Group& g) {
  const Row x = g.row(p.in.x), z = g.row(p.in.z), residual = g.row(p.in.residual);
  const Row weight = g.parameter(p.in.weight), bias = g.parameter(p.in.bias);
  const Row y = g.row(p.y), sum = g.row(p.sum);
  const bool gates_first = g.gates_first(), gates_last = g.gates_last();
  Vec* inputs = g.array(Buffers::kInput);
  TwoLevelSum squares;
  for_vectors(p.shape.size, [&](int64_t i, int64_t at, int lanes) SSM_ALWAYS {
    Vec v = x.load(at, lanes) + residual.load(at, lanes);
    sum.store(v, at, lanes);
    if (gates_first) v *= silu(z.load(at, lanes));
    squares.add(i, v * v);
    inputs[i] = v;
  });
  const float r = g.scale(squares);
  for_vectors(p.shape.size, [&](int64_t i, int64_t at, int lanes) SSM_ALWAYS {
    const Vec norm = inputs[i] * r * weight.load(at, lanes, 1) + bias.load(at, lanes);
    y.store(gates_last ? norm * silu(z.load(at, lanes)) : norm, at, lanes);
  });
}

void differentiate(const rms_norm::BackwardParams& p, const Group& g, Vec* weight_sums,
                   Vec* bias_sums) {
  const Row x = g.row(p.in.x), z = g.row(p.in.z), residual = g.row(p.in.residual);
  const Row weight = g.parameter(p.in.weight), bias = g.parameter(p.in.bias);
  const Row grad_y = g.row(p.grad_y), grad_sum = g.row(p.grad_sum);
  const Row grad_x = g.row(p.grad.x), grad_z = g.row(p.grad.z);
  const Row grad_residual = g.row(p.grad.residual), y = g.row(p.y);
  const bool gates_first = g.gates_first(), gates_last = g.gates_last();
  Vec *u = g.array(Buffers::kInput), *dy = g.array(Buffers::kGradY);
  Vec *gate = g.array(Buffers::kGate), *gate_derivative = g.array(Buffers::kGateDerivative);
  const auto v_at = [&](int64_t i) SSM_ALWAYS { return gates_first ? u[i] * gate[i] : u[i]; };
  const auto e_at = [&](int64_t i) SSM_ALWAYS { return gates_last ? dy[i] * gate[i] : dy[i]; };

  TwoLevelSum squares, correlation;
  for_vectors(p.shape.size, [&](int64_t i, int64_t at, int lanes) SSM_ALWAYS {
    u[i] = x.load(at, lanes) + residual.load(at, lanes);
    dy[i] = grad_y.load(at, lanes);
    if (z.present()) {
      const Vec raw = z.load(at, lanes);
      gate[i] = silu(raw);
      gate_derivative[i] = silu_derivative(raw);
    }
    const Vec v = v_at(i);
    squares.add(i, v * v);
    correlation.add(i, e_at(i) * weight.load(at, lanes, 1) * v);
  });
  const float r = g.scale(squares), shared = correlation.mean(p.shape.size) * r;
  for_vectors(p.shape.size, [&](int64_t i, int64_t at, int lanes) SSM_ALWAYS {
    const Vec unit = v_at(i) * r, e = e_at(i), w = weight.load(at, lanes, 1);
    weight_sums[i] += e * unit;
    bias_sums[i] += e;
    Vec du = (e * w - unit * shared) * r;
    if (gates_first) {
      grad_z.store(du * u[i] * gate_derivative[i], at, lanes);
      du *= gate[i];
    } else if (gates_last) {
      grad_z.store(dy[i] * (unit * w + bias.load(at, lanes)) * gate_derivative[i], at, lanes);
    }
    y.store(gates_last ? unit * w * gate[i] : unit * w, at, lanes);
    du += grad_sum.load(at, lanes);
    grad_x.store(du, at, lanes);
    grad_residual.store(du, at, lanes);
  });
}

}  // namespace

void rms_norm_kernel(const rms_norm::ForwardParams& p, const Plan& plan, const Buffers& buffers) {
  for_each_group(p.shape, p.in, plan, buffers, [&](const Group& g, int64_t) { normalize(p, g); });
}

void rms_norm_kernel(const rms_norm::BackwardParams& p, const Plan& plan, const Buffers& buffers) {
  const Shape& s = p.shape;
  const int64_t floats = s.groups * buffers.group_floats;
  const auto sums = [&](int64_t task, int which, int64_t group) {
    return reinterpret_cast<Vec*>(buffers.parameter_partials + (2 * task + which) * floats +
                                  group * buffers.group_floats);
  };
  std::fill_n(buffers.parameter_partials, plan.tasks * 2 * floats, 0.0f);
  for_each_group(s, p.in, plan, buffers, [&](const Group& g, int64_t task) {
    differentiate(p, g, sums(task, 0, g.index), sums(task, 1, g.index));
  });
  for (int which = 0; which < 2; ++which) {
    const TensorView& result = which == 0 ? p.grad.weight : p.grad.bias;
    for (int64_t group = 0; group < s.groups && result.present(); ++group) {
      for_vectors(s.size, [&](int64_t i, int64_t at, int lanes) {
        Vec total{};
        for (int64_t task = 0; task < plan.tasks; ++task) total += sums(task, which, group)[i];
        Row(result, group * result.stride[0]).store(total, at, lanes);
      });
    }
  }
}

}  // namespace ssm::cpu::SSM_CPU_ISA

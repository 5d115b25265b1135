#include "cuda/chunk_scan/mamba3/gradients.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

int64_t elements(const TensorView& contiguous) { return contiguous.size[0] * contiguous.stride[0]; }

bool has_any(const States& states) {
  return states.phase.present() || states.S.present() || states.B.present() || states.x.present();
}

int64_t head_blocks(const Plan& plan) {
  return ceil_div(plan.round_head_tiles, plan.backward_head_tiles);
}

}  // namespace

Gradients::Gradients(const ssm::mamba3::BackwardParams& params, const Plan& plan,
                     Operands& operands, Workspace& workspace)
    : steps{}, params_(params) {
  take_edges(operands, workspace);
  operands.context.args.grad.from_final = edges.from_final;
  take_heads(workspace);
  partials_begin_ = workspace.take<char>(0);
  take_projections(plan, operands, workspace);
  take_speeds(plan, operands.context, workspace);
  if (params.in.is_mimo()) take_weights(plan, operands, workspace);
  partials_end_ = workspace.take<char>(0);
}

void Gradients::clear(StreamHandle stream) const {
  if (partials_end_ == partials_begin_) return;
  check(cudaMemsetAsync(partials_begin_, 0, partials_end_ - partials_begin_,
                        static_cast<cudaStream_t>(stream)));
}

float* Gradients::take_parts(const TensorView& result, TensorView shape, int64_t parts,
                             Workspace& workspace, GivenOrder order) {
  float* const memory = workspace.take<float>(parts * elements(shape));
  shape.data = memory;
  sums_.add_sum(result, shape, parts, elements(shape), order);
  return memory;
}

// The gradient of the phases needs the last state only if that has a gradient.
void Gradients::take_edges(const Operands& operands, Workspace& workspace) {
  const Shape& s = params_.shape;
  const States& incoming = params_.grad_final;
  const States& initial = params_.in.initial;
  if (incoming.S.present()) grad_last_state = operands.take_states(workspace);
  if (incoming.S.present() && s.pairs > 0) last_state = operands.take_states(workspace);
  const bool has_previous_token = initial.B.present() && initial.x.present();
  if (has_previous_token || has_any(params_.grad.initial)) {
    grad_first_state = operands.take_states(workspace);
  }
  edges.first = operands.first_state;
  edges.grad_first = grad_first_state;
  edges.last = last_state;
  edges.grad_last = grad_last_state;
  edges.final = incoming;
  edges.initial = params_.grad.initial;
  edges.x = params_.grad.x;
  if (has_any(incoming) && s.pairs > 0) {
    edges.from_final =
        workspace.take<float>(s.state_rows * s.heads * operands.context.args.phases.width);
  }
  if (has_previous_token) edges.first_late = workspace.take<float>(s.state_rows * s.heads);
  steps.of_first_late = edges.first_late;
}

void Gradients::take_heads(Workspace& workspace) {
  const Shape& s = params_.shape;
  const ssm::mamba3::Tensors& grad = params_.grad;
  const int64_t parts = s.batch * step_blocks(problem_of(s, params_.in));
  const TensorView heads = contiguous({nullptr, DType::kFloat32, 5, {1, 1, 1, 1, s.heads}});
  steps.D = take_parts(with_leading_axes(grad.D, 5), heads, parts, workspace);
  steps.dt_bias = take_parts(with_leading_axes(grad.dt_bias, 5), heads, parts, workspace);
  steps.dt = grad.dt;
  steps.A = grad.A;
  steps.trap = grad.trap;
}

void Gradients::take_projections(const Plan& plan, Operands& operands, Workspace& workspace) {
  const Shape& s = params_.shape;
  const ssm::mamba3::Tensors& grad = params_.grad;
  Context& context = operands.context;
  const TensorView projections[] = {grad.B, grad.C}, biases[] = {grad.B_bias, grad.C_bias};
  const int64_t block_parts = s.batch * plan.backward_grid_chunks * context.tiles_per_head();
  for (const int side : {0, 1}) {
    if (projections[side].present()) {
      context.args.grad.bc[side] = take_parts(projections[side], operands.projection_shape(),
                                              head_blocks(plan), workspace, context.order());
    }
    if (!biases[side].present()) continue;
    const bool has_edge_parts = side == 0 && params_.grad_final.B.present();
    float* const parts =
        take_parts(as_packed_parameter(biases[side]), operands.bias_shape(),
                   block_parts + has_edge_parts * s.state_rows, workspace, context.order());
    context.args.grad.bias[side] = parts;
    if (has_edge_parts) edges.B_bias = parts + block_parts * elements(operands.bias_shape());
  }
}

void Gradients::take_speeds(const Plan& plan, Context& context, Workspace& workspace) {
  const Shape& s = params_.shape;
  const TensorView& result = params_.grad.rate;
  if (!result.present()) return;
  PartialGradients& grad = context.args.grad;
  grad.shares_speeds = result.size[2] == 1;
  const int64_t parts =
      grad.shares_speeds ? plan.round_groups * head_blocks(plan) : context.tiles_per_head();
  TensorView first = contiguous(
      {nullptr, DType::kFloat32, 5, {s.batch, s.length, 1, 1, context.args.phases.width}});
  const int64_t part_size = elements(first);
  first.data = grad.speeds = workspace.take<float>(result.size[2] * parts * part_size);
  first.stride[3] = parts * part_size;
  sums_.add_sum(unsqueeze(result, 2), first, parts, part_size, {}, unsqueeze(params_.in.rate, 2));
}

// A kernel computes all of its group of gradients if any of them is wanted.
void Gradients::take_weights(const Plan& plan, Operands& operands, Workspace& workspace) {
  const Shape& s = params_.shape;
  const ssm::mamba3::Tensors& grad = params_.grad;
  Mixing& mixing = operands.context.args.mixing;
  const auto take = [&](const TensorView& result, int64_t parts) {
    return take_parts(as_packed_parameter(result), operands.weight_shape(), parts, workspace);
  };
  if (grad.x.present() || grad.x_weight.present()) {
    const int64_t block_parts = s.batch * plan.backward_grid_chunks;
    const bool has_edge_parts = edges.first_late;
    mixing.grad_x_weight = take(grad.x_weight, block_parts + has_edge_parts * s.state_rows);
    if (has_edge_parts)
      edges.x_weight = mixing.grad_x_weight + block_parts * elements(operands.weight_shape());
  }
  if (!differentiates_mixing(params_)) return;
  const int64_t builder_parts = s.batch * plan.forward.splits;
  mixing.grad_z_weight = take(grad.z_weight, builder_parts);
  mixing.grad_y_weight = take(grad.y_weight, builder_parts);
}

}  // namespace ssm::cuda::chunk_scan::mamba3

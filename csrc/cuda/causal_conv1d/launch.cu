#include "cuda/causal_conv1d/args.cuh"
#include "cuda/causal_conv1d/launch.h"
#include "cuda/common/copy.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

using ssm::causal_conv1d::Inputs;

constexpr int kChannelAxis = 1;
constexpr int kStepAxis = 2;

// Returns the axis along which the elements of x are closer together. Its steps may be flipped.
int inner_axis(const TensorView& x) {
  if (x.size[kChannelAxis] == 1 || x.size[kStepAxis] == 1) {
    return x.size[kChannelAxis] == 1 ? kStepAxis : kChannelAxis;
  }
  return x.stride[kChannelAxis] < std::abs(x.stride[kStepAxis]) ? kChannelAxis : kStepAxis;
}

// Returns the view with its steps in the order in which the convolution takes them.
TensorView in_order(TensorView view, const Inputs& in) {
  if (!in.reverse || !view.present() || view.size[kStepAxis] == 0) return view;
  view = narrow(view, kStepAxis, view.size[kStepAxis] - 1, view.size[kStepAxis]);
  view.stride[kStepAxis] *= -1;
  return view;
}

Activations forward_tensors(const Inputs& in, const TensorView& y) {
  return {in_order(in.x, in), {}, in_order(y, in)};
}

// A dy in the other memory order than x is copied first, since its vectors would use one element of
// each sector that they touch.
bool copies_dy(const BackwardParams& p) {
  const int axis = inner_axis(p.in.x);
  return p.shape.width <= kTaps && p.grad_y.stride[axis] > 1 && inner_axis(p.grad_y) != axis;
}

// Returns what the main backward kernel reads as dy. That may be a buffer in x's memory order: for
// the copy, or for the gradient before the activation, which the any-width kernels keep in float32.
TensorView take_dy(const BackwardParams& p, Workspace& workspace) {
  const bool keeps_preactivation = p.shape.width > kTaps && p.in.silu;
  TensorView dy = p.grad_y;
  if (!keeps_preactivation && !copies_dy(p)) return dy;
  if (keeps_preactivation) dy.dtype = DType::kFloat32;
  const int axis = inner_axis(p.in.x);
  return transpose(workspace.take_contiguous(transpose(dy, axis, kStepAxis)), axis, kStepAxis);
}

Activations backward_tensors(const BackwardParams& p, const TensorView& dy) {
  return {in_order(p.in.x, p.in), in_order(dy, p.in), in_order(p.grad.x, p.in)};
}

Plan plan_for(const Shape& s, const Activations& tensors, const Device& device,
              const Overrides& overrides) {
  Plan plan{};
  plan.multiprocessors = device.multiprocessors;
  plan.any_width = s.width > kTaps;
  plan.channel_last = inner_axis(tensors.x) == kChannelAxis;
  if (plan.any_width || !fits_thread_tiles(s, tensors, plan.channel_last)) return plan;
  plan.thread_tiles = overrides.thread_tiles != 0
                          ? overrides.thread_tiles > 0
                          : prefers_thread_tiles(s, tensors.x.dtype, plan,
                                                 /*is_backward=*/tensors.grad_y.present());
  return plan;
}

KernelFamily kernel_family(const Shape& s, const Inputs& in, const Plan& plan) {
  if (plan.any_width) return any_width_kernels();
  if (plan.thread_tiles) return thread_tile_kernels(s, in.x.dtype, plan.channel_last);
  return plan.channel_last ? channel_last_kernels() : channel_first_kernels();
}

ConvArgs conv_args(const Shape& s, const Inputs& in, Workspace& workspace) {
  ConvArgs args{s};
  args.x = DeviceView<3>(in_order(in.x, in));
  args.state = DeviceView<3>(in.state);
  args.weight = DeviceView<2>(in.weight);
  args.bias = DeviceView<1>(in.bias);
  args.silu = in.silu;
  args.reverse = in.reverse;
  args.boundaries = Boundaries(in.sequences, s.batch, s.length, workspace);
  args.first_position = in.reverse ? static_cast<int>(-s.length & (kWarpSize - 1)) : 0;
  args.sequences = in.sequences;
  return args;
}

void find_starts(const ConvArgs& args, StreamHandle stream) {
  find_boundaries(args.boundaries, args.sequences, args.shape.batch, args.shape.length,
                  args.reverse, stream);
}

template <typename Params>
ForwardArgs forward_args(const Params& p, const TensorView& final_state, Workspace& workspace) {
  const Shape& s = p.shape;
  ForwardArgs args{conv_args(s, p.in, workspace)};
  args.y = DeviceView<3>(in_order(p.y, p.in));
  args.final_state = DeviceView<3>(final_state);
  args.state_blocks =
      final_state.present() && s.kept > 0 ? ceil_div(s.state_rows * s.dim, kThreads) : 0;
  return args;
}

template <typename Params>
void run_main_kernel(const Params& p, const ForwardArgs& args, const Plan& plan,
                     StreamHandle stream) {
  find_starts(args, stream);
  kernel_family(p.shape, p.in, plan).forward(args, forward_tensors(p.in, p.y), plan, stream);
}

// The constructor only cuts buffers from the workspace.
struct BackwardPass {
  BackwardArgs args;
  TensorView dy;
  KernelFamily family;
  Splits splits;

  BackwardPass(const BackwardParams& p, const Plan& plan, Workspace& workspace)
      : args{conv_args(p.shape, p.in, workspace)},
        dy(take_dy(p, workspace)),
        family(kernel_family(p.shape, p.in, plan)),
        splits(family.backward_splits(p.shape, plan)) {
    const Shape& s = p.shape;
    args.grad_y = DeviceView<3>(in_order(p.grad_y, p.in));
    args.grad_final_state = DeviceView<3>(p.grad_final_state);
    args.grad_x = DeviceView<3>(in_order(p.grad.x, p.in));
    args.grad_state = DeviceView<3>(p.grad.state);
    const bool wanted = p.grad.weight.present() || p.grad.bias.present();
    const int64_t parts = s.batch * splits.count + (args.state.data ? s.state_rows : 0);
    args.sums = ParameterSums(wanted, parts, s.width, 1, s.dim, workspace);
  }
};

}  // namespace

Plan plan(const ForwardParams& p, const Device& device, const Overrides& overrides) {
  return plan_for(p.shape, forward_tensors(p.in, p.y), device, overrides);
}

Plan plan(const UpdateParams& p, const Device& device, const Overrides& overrides) {
  Plan plan = plan_for(p.shape, forward_tensors(p.in, p.y), device, overrides);
  plan.vector_channels = fits_vector_channels(p);
  plan.most_checked_rows = most_checked_rows(p);
  return plan;
}

Plan plan(const BackwardParams& p, const Device& device, const Overrides& overrides) {
  Workspace without_memory;  // A buffer has the same alignment wherever it is cut.
  return plan_for(p.shape, backward_tensors(p, take_dy(p, without_memory)), device, overrides);
}

int64_t workspace_bytes(const ForwardParams& p, const Plan&) {
  return Workspace::measure([&](Workspace& w) { conv_args(p.shape, p.in, w); });
}

int64_t workspace_bytes(const UpdateParams& p, const Plan&) {
  if (p.is_step()) return 0;  // Only the main kernels need the boundaries.
  return Workspace::measure([&](Workspace& w) { conv_args(p.shape, p.in, w); });
}

int64_t workspace_bytes(const BackwardParams& p, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { BackwardPass(p, plan, w); });
}

void run(const ForwardParams& p, const Plan& plan, void* memory, StreamHandle stream) {
  Workspace workspace(memory);
  const ForwardArgs args = forward_args(p, p.final_state, workspace);
  run_main_kernel(p, args, plan, stream);
  redo_first_outputs(args, stream);
}

void run(const UpdateParams& p, const Plan& plan, void* memory, StreamHandle stream) {
  Workspace workspace(memory);
  const ForwardArgs args = forward_args(p, {}, workspace);
  if (!p.is_step()) run_main_kernel(p, args, plan, stream);
  update_pool(args, p, plan, stream);
}

void run(const BackwardParams& p, const Plan& plan, void* memory, StreamHandle stream) {
  Workspace workspace(memory);
  const BackwardPass pass(p, plan, workspace);
  if (p.grad.x.present() || pass.args.sums.partials) {
    find_starts(pass.args, stream);
    if (copies_dy(p)) copy(pass.dy, p.grad_y, stream);
    pass.family.backward(pass.args, backward_tensors(p, pass.dy), pass.splits, stream);
  }
  redo_end_gradients(pass.args, stream);
  pass.args.sums.finish(transpose(p.grad.weight, 0, 1), unsqueeze(p.grad.bias, 0), stream);
}

}  // namespace ssm::cuda::causal_conv1d

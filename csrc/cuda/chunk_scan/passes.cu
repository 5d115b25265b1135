#include <algorithm>

#include "cuda/chunk_scan/bc_gradients.cuh"
#include "cuda/chunk_scan/carry.cuh"
#include "cuda/chunk_scan/gate.cuh"
#include "cuda/chunk_scan/passes.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

// The gradients of z and of the initial state are the only ones that do without it.
bool needs_backward_kernel(const Problem& p) {
  const ScanGradients& grad = p.grad;
  for (const TensorView* view :
       {&grad.x, &grad.dt, &grad.A, &grad.B, &grad.C, &grad.D, &grad.dt_bias}) {
    if (view->present()) return true;
  }
  return p.mamba3 || (p.readout() && p.grad_dA_cumsum.present());
}

// Counts the backward kernel's head blocks over all the rounds of a group.
int64_t head_blocks_per_group(const Shape& s, const Plan& plan) {
  const int64_t whole_rounds = tiles_per_group(s) / plan.round_head_tiles;
  const int64_t rest = tiles_per_group(s) % plan.round_head_tiles;
  return whole_rounds * ceil_div(plan.round_head_tiles, plan.backward_head_tiles) +
         ceil_div(rest, plan.backward_head_tiles);
}

// Returns `count` partial sums of a result from `first` on, laid out as sum_bc_gradients reads
// them.
TensorView partials_of(const TensorView& result, float* partials, int64_t first, int64_t count) {
  if (!result.present()) return {};
  const int64_t* size = result.size;
  const TensorView all =
      contiguous({partials,
                  DType::kFloat32,
                  5,
                  {first + count, size[0], size[1], size[2], partial_width(size[3])}});
  return narrow(all, 0, first, count);
}

// dB and dC are written a few neighbouring states at a time. If those lie apart in memory, a staged
// copy is faster, unless the tensor is small.
Staged stage_bc_gradient(const TensorView& result, Workspace& workspace) {
  constexpr int64_t kSmall = 1 << 16;
  const int64_t* size = result.size;
  if (result.stride[3] == 1 || size[3] == 1 || size[0] * size[1] * size[2] * size[3] <= kSmall) {
    return Staged(result);
  }
  return {result, result.dtype, workspace};
}

}  // namespace

ForwardPass::ForwardPass(const Problem& p, const Plan& plan, Workspace& workspace)
    : problem_(p),
      plan_(plan),
      scan_(p, plan, workspace),
      z_(scan_.stage(p.in.z, workspace)),
      y_(scan_.stage(p.y, workspace)),
      final_state_(p.final_state, DType::kFloat32, workspace),
      sums_(scan_.take_sums(y_.view(), plan.forward_launches(), /*vacant=*/true, workspace)),
      splits_(scan_.take_splits(p.has_output() ? plan.forward : plan.state_passing,
                                scan_.everything(), workspace)) {}

void ForwardPass::run(StreamHandle stream) const {
  const Problem& p = problem_;
  if (scan_.router()) {
    scan_.route(stream);
  } else {
    copy_empty_sequences(final_state_.view(), p.in.initial_state, p.in.sequences, p.shape.length,
                         stream);
  }
  if (!scan_.empty()) {
    scan_.prepare({&z_}, stream);
    p.has_output() ? compute_y(stream) : compute_final_states(stream);
  }
  copy_out({&y_, &final_state_}, stream);
  if (scan_.router()) scan_.router()->finish(p.y, stream);
}

void ForwardPass::compute_y(StreamHandle stream) const {
  Output out;
  out.y = y_.view();
  out.final_state = final_state_.view();
  out.sums = sums_;
  out.gate = z_.view();
  scan_.forward(out, splits_, stream);
}

void ForwardPass::compute_final_states(StreamHandle stream) const {
  for (int state_tile = 0; state_tile < plan_.state_tiles; ++state_tile) {
    Direction direction = scan_.forward_direction(state_tile);
    direction.exit = scan_.states(final_state_.view(), state_tile);
    scan_.pass_states(state_tile, scan_.everything(), &direction, 1, &splits_, stream);
  }
}

BackwardPass::BackwardPass(const Problem& p, const Plan& plan, Workspace& workspace)
    : problem_(p),
      plan_(plan),
      needs_backward_kernel_(needs_backward_kernel(p)),
      scan_(p, plan, workspace),
      z_(scan_.stage(p.in.z, plan.type, workspace)),
      grad_y_(p.in.z.present() ? scan_.stage(p.grad_y, plan.type, workspace)
                               : scan_.stage(p.grad_y, workspace)),
      grad_final_state_(p.grad_final_state, DType::kFloat32, workspace),
      grad_x_(scan_.stage(p.grad.x, workspace)),
      grad_z_(scan_.stage(p.grad.z, plan.type, workspace)),
      grad_B_(stage_bc_gradient(p.grad.B, workspace)),
      grad_C_(stage_bc_gradient(p.grad.C, workspace)),
      grad_initial_state_(p.grad.initial_state, DType::kFloat32, workspace),
      grad_steps_(p, workspace),
      gated_(take_padded(p.in.z, plan.type, workspace, plan.time_major)),
      grad_x_sums_(scan_.take_sums(grad_x_.view(), plan.state_tiles, /*vacant=*/true, workspace)),
      writes_bc_directly_(head_blocks_per_group(p.shape, plan) == 1 &&
                          !Staged::copies(grad_B_.unpadded(), plan.type) &&
                          !Staged::copies(grad_C_.unpadded(), plan.type)) {
  const Shape& s = p.shape;
  if (repeats_forward()) {
    // dz is complete before dx begins, so their partial sums can share memory.
    const bool shares = grad_x_sums_.present() && plan.forward_launches() > 1;
    grad_z_sums_ = shares ? grad_x_sums_
                          : scan_.take_sums(grad_z_.view(), plan.forward_launches(),
                                            /*vacant=*/false, workspace);
    forward_splits_ = scan_.take_splits(plan.forward, scan_.everything(), workspace);
  }
  Round largest;
  largest.groups = plan.round_groups;
  largest.head_tiles = plan.round_head_tiles;
  for (SplitBuffers& buffers : splits_) {
    buffers = scan_.take_splits(plan.state_passing, largest, workspace);
  }
  if (!needs_backward_kernel_) return;
  checkpoints_[kForward] = take_checkpoints(p.in.initial_state, workspace);
  checkpoints_[kReverse] = take_checkpoints(p.grad_final_state, workspace);
  if (writes_bc_directly_) return;
  const int64_t count = head_blocks_per_group(s, plan) * s.batch * s.length * plan.round_groups *
                        partial_width(std::min<int64_t>(s.states, plan.state_tile_size()));
  if (p.grad.B.present()) bc_partials_[kForward] = workspace.take<float>(count);
  if (p.grad.C.present()) bc_partials_[kReverse] = workspace.take<float>(count);
}

Checkpoints BackwardPass::take_checkpoints(const TensorView& edge_states,
                                           Workspace& workspace) const {
  const Shape& s = problem_.shape;
  Checkpoints out;
  out.interval_shift = __builtin_ctz(plan_.checkpoint_chunks * kChunkSteps);
  out.inner_slots = std::max<int64_t>(s.length - 1, 0) >> out.interval_shift;
  out.edge_slots = edge_states.present() ? edge_states.size[1] : 0;
  out.head_tiles = plan_.round_groups * plan_.round_head_tiles;
  out.width = plan_.checkpoint_states;
  out.bytes = plan_.checkpoint_bytes();
  const int64_t count = s.batch * out.slots() * out.head_tiles;
  out.data = workspace.take<char>(count * out.bytes);
  if (plan_.type == DType::kFloat16) {
    const int64_t slots = s.length / kChunkSteps + out.edge_slots;
    out.scales = workspace.take<float>(s.batch * slots * out.head_tiles);
  }
  return out;
}

bool BackwardPass::repeats_forward() const {
  const Problem& p = problem_;
  return p.grad.z.present() || p.final_state.present() || p.differentiates_mixing;
}

// Mamba-3's blocks have one head tile, which leaves their stages room for both z and dy.
bool BackwardPass::forward_takes_gate() const {
  return problem_.mamba3 && problem_.grad.z.present();
}

void BackwardPass::start(StreamHandle stream) const {
  const Problem& p = problem_;
  copy_empty_sequences(grad_initial_state_.view(), p.grad_final_state, p.in.sequences,
                       p.shape.length, stream);
  if (scan_.empty()) return;
  scan_.prepare({&z_, &grad_y_, &grad_final_state_}, stream);
  grad_steps_.start(scan_.chunks(), stream);
  if (gated_.present() && !forward_takes_gate()) run_gate(stream);
  if (repeats_forward()) repeat_forward(stream);
}

void BackwardPass::finish(StreamHandle stream) const {
  const Problem& p = problem_;
  if (needs_backward_kernel_ || p.grad.initial_state.present()) {
    for (int state_tile = 0; state_tile < plan_.state_tiles; ++state_tile) {
      for (int64_t group = 0; group < p.shape.groups; group += plan_.round_groups) {
        run_groups(state_tile, group, stream);
      }
    }
  }
  if (needs_backward_kernel_ && !p.mamba3) grad_steps_.finish(stream);
  copy_out({&grad_x_, &grad_z_, &grad_B_, &grad_C_, &grad_initial_state_}, stream);
}

// dz is the ungated y times dy silu'(z). That factor is written into dz, and the forward kernel
// then takes it as its gate and overwrites it.
void BackwardPass::run_gate(StreamHandle stream) const {
  Gate gate;
  gate.grad_y = grad_y_.view();
  gate.z = z_.view();
  gate.inner = gated_;
  gate.factor = grad_z_.view();
  gate.time_major = plan_.time_major;
  gate.scales = scan_.gate_scales();
  gate_backward(gate, scan_.chunks(), expected_chunks(problem_), stream);
}

void BackwardPass::repeat_forward(StreamHandle stream) const {
  Output out;
  out.y = out.gate = grad_z_.view();
  if (forward_takes_gate()) {
    out.gate = z_.view();
    out.grad_y = grad_y_.view();
    out.grad_o = gated_;
  }
  out.final_state = problem_.final_state;
  out.sums = grad_z_sums_;
  out.silu = false;
  scan_.forward(out, forward_splits_, stream);
}

void BackwardPass::run_groups(int state_tile, int64_t first_group, StreamHandle stream) const {
  const Shape& s = problem_.shape;
  Round round;
  round.first_group = first_group;
  round.groups = std::min(plan_.round_groups, s.groups - first_group);
  const int64_t first_state = int64_t{state_tile} * plan_.state_tile_size();
  const int64_t states = std::min<int64_t>(s.states - first_state, plan_.state_tile_size());
  const auto part_of = [&](const Staged& result) {
    return narrow(narrow(result.view(), 2, first_group, round.groups), 3, first_state, states);
  };
  const TensorView results[] = {part_of(grad_B_), part_of(grad_C_)};
  int64_t head_blocks = 0;
  for (; round.first_head_tile < tiles_per_group(s) && !scan_.empty();
       round.first_head_tile += plan_.round_head_tiles) {
    round.head_tiles = std::min(plan_.round_head_tiles, tiles_per_group(s) - round.first_head_tile);
    const int64_t count = ceil_div(round.head_tiles, plan_.backward_head_tiles);
    const auto target = [&](int side) {
      if (writes_bc_directly_) return unsqueeze(results[side], 0);
      return partials_of(results[side], bc_partials_[side], head_blocks, count);
    };
    run_round(state_tile, round, {target(kForward), target(kReverse)}, stream);
    head_blocks += count;
  }
  if (!writes_bc_directly_) sum_bc_gradients(results, bc_partials_, head_blocks, stream);
}

void BackwardPass::run_round(int state_tile, const Round& round, const TensorView (&grad_bc)[2],
                             StreamHandle stream) const {
  const Problem& p = problem_;
  Direction both[2] = {scan_.forward_direction(state_tile)};
  Direction& reverse = both[kReverse];
  reverse.activation = scan_.tiled(grad_y());
  reverse.bc = scan_.tiled(scan_.C());
  reverse.reverse = true;
  reverse.entry = scan_.states(grad_final_state_.view(), state_tile);
  reverse.exit = scan_.states(grad_initial_state_.view(), state_tile);
  if (!needs_backward_kernel_) {
    return scan_.pass_states(state_tile, round, &reverse, 1, splits_, stream);
  }
  for (const int d : {kForward, kReverse}) both[d].checkpoints = checkpoints_[d];
  // Rows of one interval have no states to pass, unless some are given or wanted at their edges. In
  // float16 the state between its two chunks still needs a scale.
  const bool needs_scales = plan_.type == DType::kFloat16 && p.shape.length > kChunkSteps;
  if (checkpoints_[kForward].slots() + checkpoints_[kReverse].slots() > 0 || needs_scales ||
      p.grad.initial_state.present()) {
    scan_.pass_states(state_tile, round, both, 2, splits_, stream);
  }

  BackwardArgs args{};
  scan_.fill(args, state_tile, round, plan_.backward_head_tiles, plan_.backward);
  for (const int d : {kForward, kReverse}) {
    args.operands[d] = both[d];
    args.checkpoints[d] = checkpoints_[d];
    args.grad_bc[d] = BcGradient(grad_bc[d]);
  }
  // The readout's x does not enter its state, but the gradient of D needs it.
  if (p.readout()) args.operands[kForward].activation = scan_.tiled(scan_.x());
  args.mamba3 = scan_.mamba3_args();
  if (state_tile == plan_.state_tiles - 1) {
    args.grad_x = scan_.tiled(grad_x_.view());
  } else {
    args.mamba3.mixing.drop_results();
  }
  args.D = scan_.D(state_tile);
  args.channels = p.shape.head_dim;
  args.all_head_tiles = p.shape.groups * tiles_per_group(p.shape);
  args.grid_chunks = plan_.backward_grid_chunks;
  args.grad_steps = grad_steps_.data();
  args.grad_D = state_tile == 0 ? grad_steps_.channel_terms() : nullptr;
  args.sums = scan_.partial_sums(grad_x_sums_, state_tile);

  LaunchShape shape;
  shape.blocks = p.shape.batch * round.groups * args.head_tiles.head_blocks * args.grid_chunks;
  shape.threads = backward_warpgroups(plan_.tiles_n) * tiles::kWarpgroupThreads;
  shape.shared_bytes = plan_.backward.shared_bytes;
  launch(scan_.kernels().backward, shape, stream, args);
}

}  // namespace ssm::cuda::chunk_scan

#include <algorithm>

#include "cuda/chunk_scan/carry.cuh"
#include "cuda/chunk_scan/mamba3/steps.cuh"
#include "cuda/chunk_scan/recurrences.cuh"
#include "cuda/chunk_scan/scan.cuh"
#include "cuda/common/tiles/mma_policies.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

template <typename Recurrence, typename T>
Kernels kernels_of_16_bits(const Plan& plan) {
  if (!plan.wgmma) return kernels_of<Recurrence, tiles::MmaSyncPolicy<T>>(plan.tiles_n);
  // The others have no time-major kernels, and prefers_time_major never asks for them.
  if constexpr (std::is_same_v<Recurrence, Mamba2>) {
    if (plan.time_major) return kernels_of<Recurrence, tiles::WgmmaPolicy<T, true>>(plan.tiles_n);
  }
  return kernels_of<Recurrence, tiles::WgmmaPolicy<T, false>>(plan.tiles_n);
}

template <typename Recurrence>
Kernels kernels_of_float32(const Plan& plan) {
  if constexpr (std::is_same_v<Recurrence, Mamba2>) {
    if (plan.wgmma) return kernels_of<Recurrence, tiles::SplitWgmmaPolicy>(plan.tiles_n);
  }
  return kernels_of<Recurrence, tiles::SplitMmaSyncPolicy>(plan.tiles_n);
}

template <typename Recurrence>
Kernels kernels_for(const Plan& plan) {
  switch (plan.type) {
    case DType::kFloat32: return kernels_of_float32<Recurrence>(plan);
    case DType::kBFloat16: return kernels_of_16_bits<Recurrence, __nv_bfloat16>(plan);
    default: break;
  }
  if constexpr (!Recurrence::kBuildsTiles) {
    if (plan.type == DType::kFloat16) return kernels_of_16_bits<Recurrence, __half>(plan);
  }
  throw std::logic_error("ssm_cuda: chunk_scan has no kernels for this type");
}

}  // namespace

Scan::Scan(const Problem& p, const Plan& plan, Workspace& workspace)
    : problem_(p),
      plan_(plan),
      x_(stage(p.in.x, workspace)),
      B_(p.in.B, plan.type, workspace, plan.time_major),
      C_(p.in.C, plan.type, workspace, plan.time_major),
      initial_state_(p.in.initial_state, DType::kFloat32, workspace),
      chunking_(p, workspace),
      steps_(workspace.take<Step>(p.shape.batch * p.shape.heads * p.shape.length)) {
  if (plan.type == DType::kFloat16 && p.in.z.present() && p.grad_y.present()) {
    gate_scales_ = workspace.take<float>(p.shape.batch * p.shape.heads * p.shape.length);
  }
  if (p.pool.present()) {
    const PoolRows rows{p.shape.state_rows, p.shape.length, p.in.sequences.cu_seqlens};
    router_.emplace(p.pool, p.mapping, rows, plan.forward.splits, p.stages_states, workspace);
  }
}

bool Scan::empty() const {
  const Shape& s = problem_.shape;
  return s.batch == 0 || s.length == 0 || tiles_per_group(s) == 0;
}

Round Scan::everything() const {
  Round round;
  round.groups = problem_.shape.groups;
  round.head_tiles = tiles_per_group(problem_.shape);
  return round;
}

Kernels Scan::kernels() const {
  if (problem_.mamba3) return kernels_for<Mamba3>(plan_);
  if (problem_.has_narrow_states()) return kernels_for<Mamba2OnNarrowPool>(plan_);
  return problem_.readout() ? kernels_for<Readout>(plan_) : kernels_for<Mamba2>(plan_);
}

void Scan::route(StreamHandle stream) const {
  chunking_.fill_and_route(router_->routes(), plan_.forward.splits, stream);
  router_->stage(stream);
}

void Scan::prepare(Staged::List others, StreamHandle stream) const {
  Staged::copy_all({{&x_, &B_.staged(), &C_.staged(), &initial_state_}, others}, /*inward=*/true,
                   stream);
  OperandTensor::split(B_, C_, stream);
  if (!router_) chunking_.fill(stream);
  if (problem_.mamba3)
    return mamba3::prepare_steps(steps_, *problem_.mamba3, problem_, chunks(), stream);
  prepare_steps(steps_, problem_, chunks(), plan_.type, stream);
}

// Chunking's constructor has checked that these sizes fit an int.
void Scan::fill(CommonArgs& args, int state_tile, const Round& round, int64_t head_tiles_per_block,
                const Pipeline& pipeline) const {
  const Shape& s = problem_.shape;
  args.chunks = chunking_.table();
  args.steps = steps_;
  args.batch = s.batch;
  args.heads = s.heads;
  args.head_tiles.first_group = round.first_group;
  args.head_tiles.groups = round.groups;
  args.head_tiles.first = round.first_head_tile;
  args.head_tiles.count = round.head_tiles;
  args.head_tiles.per_block = head_tiles_per_block;
  args.head_tiles.head_blocks = ceil_div(round.head_tiles, head_tiles_per_block);
  args.head_tiles.per_head = tiles_per_head(s);
  args.head_tiles.per_group = tiles_per_group(s);
  args.first_state = state_tile * plan_.state_tile_size();
  args.pipeline = pipeline;
  args.gate_scales = gate_scales_;
}

const TensorView& Scan::B() const { return problem_.mamba3 ? problem_.mamba3->B : B_.view(); }
const TensorView& Scan::C() const { return problem_.mamba3 ? problem_.mamba3->C : C_.view(); }

mamba3::Args Scan::mamba3_args() const {
  return problem_.mamba3 ? problem_.mamba3->args : mamba3::Args{};
}

States Scan::states(const TensorView& staged, int state_tile) const {
  States out;
  if (!staged.present()) return out;
  const int first = state_tile * plan_.state_tile_size();
  out.channels = staged.size[3];
  out.width = staged.size[4] - first;
  out.view = DeviceView<4>(narrow(staged, 4, first, out.width));
  return out;
}

// The spares give the width, because staged states are padded.
States Scan::pool_states(Locations locations, int state_tile) const {
  States out = states(unsqueeze(router_->spares(), 0), state_tile);
  out.spares = out.view;
  out.view = states(unsqueeze(problem_.pool, 0), state_tile).view;
  out.locations = locations;
  return out;
}

States Scan::initial_states(int state_tile) const {
  return router_ ? pool_states(router_->routes().entries, state_tile)
                 : states(initial_state_.view(), state_tile);
}

// Only the first state tile adds the term of D.
DeviceView<2> Scan::D(int state_tile) const {
  const TensorView& D = problem_.in.D;
  return state_tile > 0 ? DeviceView<2>() : DeviceView<2>(D.rank == 1 ? unsqueeze(D, 1) : D);
}

PartialSums Scan::partial_sums(const TensorView& sums, int state_tile) const {
  PartialSums out;
  if (!sums.present()) return out;
  out.data = static_cast<float*>(sums.data);
  std::copy_n(sums.stride, 3, out.stride);
  out.width = sums.size[3];
  out.reads = state_tile > 0;
  out.writes = state_tile < plan_.state_tiles - 1;
  return out;
}

Direction Scan::forward_direction(int state_tile) const {
  Direction direction{};
  if (!problem_.readout()) direction.activation = tiled(x_.view());
  direction.bc = tiled(B());
  direction.entry = initial_states(state_tile);
  return direction;
}

SplitStates Scan::split_states(const SplitBuffers& buffers, int state_tile) const {
  return {states(buffers.states, state_tile), buffers.decays};
}

TensorView Scan::take_sums(const TensorView& result, int launches, bool vacant,
                           Workspace& workspace) const {
  if (launches == 1) return {};
  if (problem_.mixes_ranks) {
    const Shape& s = problem_.shape;
    const TensorView rows{nullptr, DType::kFloat32, 4, {s.batch, s.length, s.heads, s.head_dim}};
    return take_padded(rows, DType::kFloat32, workspace);
  }
  return vacant && result.dtype == DType::kFloat32
             ? result
             : take_padded(result, DType::kFloat32, workspace);
}

SplitBuffers Scan::take_splits(const ScanPlan& scan, const Round& round,
                               Workspace& workspace) const {
  SplitBuffers buffers;
  if (!scan.summarizes) return buffers;
  const int64_t batch = problem_.shape.batch;
  const int64_t head_tiles = round.groups * round.head_tiles;
  const int64_t width = scan.state_tiles * plan_.state_tile_size();
  const int64_t rows = (scan.splits - 1) * scan.summary_parts + 1;
  buffers.states = workspace.take_contiguous(
      {nullptr, DType::kFloat32, 5, {batch, rows, head_tiles, kHeadTileChannels, width}});
  buffers.decays = workspace.take<float>(batch * rows * head_tiles);
  return buffers;
}

LaunchShape Scan::scan_shape(const CommonArgs& args, int64_t scans) const {
  // Without wgmma a block has no registers for a second builder.
  const int builders = problem_.mamba3 ? 1 + (problem_.mixes_ranks && plan_.wgmma) : 0;
  LaunchShape shape;
  shape.blocks = scans * args.batch * args.head_tiles.groups * args.head_tiles.head_blocks;
  shape.threads = (1 + args.head_tiles.per_block + builders) * tiles::kWarpgroupThreads;
  shape.shared_bytes = args.pipeline.shared_bytes;
  return shape;
}

void Scan::summarize(StatePassingArgs args, const ScanPlan& scan, StreamHandle stream) const {
  args.summary = true;
  args.pipeline = scan.summary;
  const int64_t scans = args.directions * (scan.splits - 1) * scan.summary_parts;
  launch(kernels().state_passing, scan_shape(args, scans), stream, args);
}

void Scan::find_starts(const SplitBuffers& buffers, const Round& round, StreamHandle stream) const {
  if (!buffers.states.present()) return;
  Carry carry;
  carry.entering = narrow(buffers.states, 2, 0, round.groups * round.head_tiles);
  carry.terms = narrow(carry.entering, 1, 0, carry.entering.size[1] - 1);
  carry.decays = buffers.decays;
  carry_states(carry, stream);
}

void Scan::pass_states(int state_tile, const Round& round, const Direction* directions, int count,
                       const SplitBuffers* buffers, StreamHandle stream) const {
  const ScanPlan& scan = plan_.state_passing;
  StatePassingArgs args{};
  fill(args, state_tile, round, scan.head_tiles_per_block, scan.pipeline);
  args.mamba3 = mamba3_args();
  args.directions = count;
  args.splits = scan.splits;
  args.parts = scan.summary_parts;
  for (int d = 0; d < count; ++d) {
    args.direction[d] = directions[d];
    args.direction[d].splits = split_states(buffers[d], 0);
  }
  summarize(args, scan, stream);
  for (int d = 0; d < count; ++d) find_starts(buffers[d], round, stream);
  launch(kernels().state_passing, scan_shape(args, count * scan.splits), stream, args);
}

void Scan::forward(const Output& out, const SplitBuffers& buffers, StreamHandle stream) const {
  const ScanPlan& scan = plan_.forward;
  const Kernels all = kernels();
  const ForwardKernels& both = scan.state_tiles == 1 ? all.forward : all.forward_of_two_state_tiles;
  const auto kernel = scan.recomputes_prefix ? both.with_prefix : both.plain;
  for (int state_tile = 0; state_tile < plan_.state_tiles; state_tile += scan.state_tiles) {
    for (int i = 0; i < scan.state_tiles && scan.summarizes; ++i) {
      StatePassingArgs summary{};
      fill(summary, state_tile + i, everything(), scan.head_tiles_per_block, scan.summary);
      summary.direction[0] = forward_direction(state_tile + i);
      summary.direction[0].splits = split_states(buffers, i);
      summary.mamba3 = mamba3_args();
      summary.directions = 1;
      summary.splits = scan.splits;
      summary.parts = scan.summary_parts;
      summarize(summary, scan, stream);
    }
    find_starts(buffers, everything(), stream);

    ForwardArgs args{};
    fill(args, state_tile, everything(), scan.head_tiles_per_block, scan.pipeline);
    args.x = tiled(x_.view());
    args.B = tiled(B());
    args.C = tiled(C());
    args.mamba3 = mamba3_args();
    args.gate_tiles = plan_.gates * scan.head_tiles_per_block;
    if (state_tile + scan.state_tiles == plan_.state_tiles) {
      args.z = tiled(out.gate);
      args.y = tiled(out.y);
      args.grad_y = tiled(out.grad_y);
      args.grad_o = tiled(out.grad_o);
    } else {
      args.mamba3.mixing.drop_results();
    }
    args.D = D(state_tile);
    args.channels = problem_.shape.head_dim;
    args.silu = out.silu;
    args.splits = scan.splits;
    args.initial = initial_states(state_tile);
    args.final = router_ ? pool_states(router_->routes().exits, state_tile)
                         : states(out.final_state, state_tile);
    args.starts.states = states(buffers.states, 0);
    args.starts.states.view.stride[1] *= scan.summary_parts;
    args.sums = partial_sums(out.sums, state_tile);
    LaunchShape shape = scan_shape(args, scan.splits);
    if (has_forward_copier(plan_.wgmma, plan_.type == DType::kFloat32, scan.head_tiles_per_block)) {
      shape.threads += tiles::kWarpgroupThreads;
    }
    launch(kernel, shape, stream, args);
  }
}

}  // namespace ssm::cuda::chunk_scan

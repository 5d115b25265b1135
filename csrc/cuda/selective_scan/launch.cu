#include <climits>

#include "cuda/selective_scan/few_states/layout.cuh"
#include "cuda/selective_scan/launch.h"
#include "cuda/selective_scan/layout.cuh"

namespace ssm::cuda::selective_scan {
namespace {

using ssm::selective_scan::grouped;
using ssm::selective_scan::Inputs;

// A StateTile is the states that one launch serves.
struct StateTile {
  int64_t first_state;
  int states;
  bool first, last;

  StateTile(const Shape& shape, const Plan& plan, int index)
      : first_state(int64_t{index} * kStateTileSize),
        states(static_cast<int>(std::min<int64_t>(shape.states - first_state, kStateTileSize))),
        first(index == 0),
        last(index == plan.state_tiles - 1) {}

  TensorView of(const TensorView& view, int axis) const {
    return narrow(view, axis, first_state, states);
  }
};

// Takes the memory for a result's running sums.
float* take_sums(bool is_wanted, const Shape& s, const Plan& plan, int block_channels,
                 Workspace& workspace) {
  if (!is_wanted || plan.state_tiles == 1) return nullptr;
  return workspace.take<float>(channel_blocks(s, block_channels) * s.tiles() * block_channels *
                               kTileSteps);
}

struct ScanBuffers {
  Boundaries boundaries;
  float4* bc = nullptr;
  Summaries summaries{};
  StreamKArgs stream_k{};

  template <typename Params>
  ScanBuffers(const Params& p, const Plan& plan, Workspace& workspace)
      : boundaries(p.in.sequences, p.shape.batch, p.shape.length, workspace) {
    if (plan.few_states_channels) return;
    const Shape& s = p.shape;
    bc = workspace.take<float4>(s.batch * s.groups * s.tiles() * kTileQuads *
                                bc_rows(plan.lane_states));
    const int64_t rows = plan.splits > 1 || p.only_summary() ? plan.splits * s.batch : 0;
    summaries.states = workspace.take<float>(rows * s.dim * kStateTileSize);
    summaries.dt_sums = workspace.take<float>(rows * s.dim);
    summaries.restarts = workspace.take<bool>(rows);
  }

  void share_tiles(const Shape& s, const Plan& plan, int block_channels, int passed_quads,
                   Workspace& workspace) {
    const int64_t tiles = channel_blocks(s, block_channels) * s.tiles();
    if (plan.stream_k_blocks == 0 || tiles == 0 || tiles > INT_MAX / 2) return;
    stream_k.tiles = static_cast<int>(tiles);
    stream_k.share = static_cast<int>(ceil_div(tiles, plan.stream_k_blocks));
    stream_k.blocks = static_cast<int>(ceil_div(tiles, stream_k.share));
    stream_k.states = workspace.take<float4>(int64_t{stream_k.blocks} * passed_quads * kThreads);
    stream_k.ready = workspace.take<int>(stream_k.blocks);
    stream_k.tickets = workspace.take<unsigned>(1);
  }
};

struct ForwardBuffers : ScanBuffers {
  float* y_sums;

  ForwardBuffers(const ForwardParams& p, const Plan& plan, Workspace& workspace)
      : ScanBuffers(p, plan, workspace),
        y_sums(take_sums(p.y.present(), p.shape, plan, kForwardChannels, workspace)) {
    share_tiles(p.shape, plan, kForwardChannels, /*passed_quads=*/1, workspace);
  }
};

// The router sees all the channels as one head.
struct UpdateBuffers : ForwardBuffers {
  PoolRouter router;

  UpdateBuffers(const SelectiveScanUpdate& update, const Plan& plan, Workspace& workspace)
      : ForwardBuffers(update.scan, plan, workspace),
        router(unsqueeze(update.pool, 1), update.mapping, update.rows(), plan.splits,
               /*stages=*/false, workspace) {
    if (!update.mapping.has_checkpoints() || update.scan.in.sequences.packed()) return;
    const int64_t tiles = update.scan.shape.batch * boundaries.tiles;
    boundaries.edges = workspace.take<Edges>(tiles);
    boundaries.rows = workspace.take<int32_t>(tiles * kTileSteps);
  }
};

struct BackwardBuffers : ScanBuffers {
  RunningSums sums;
  PartialSums partial{};

  BackwardBuffers(const BackwardParams& p, const Plan& plan, Workspace& workspace)
      : ScanBuffers(p, plan, workspace) {
    const Shape& s = p.shape;
    const auto take = [&](bool is_wanted) {
      return take_sums(is_wanted, s, plan, kBackwardChannels, workspace);
    };
    sums.grad_x = take(p.grad.x.present());
    sums.grad_dt = take(p.grad.dt.present());
    sums.y = take(p.grad.z.present() || p.y.present());
    const int few_channels = plan.few_states_channels;
    if (p.grad.B.present() || p.grad.C.present()) {
      const int64_t blocks = channel_blocks(s, few_channels ? few_channels : kBackwardChannels);
      const int64_t rows = few_channels ? 2 * s.states : bc_rows(plan.lane_states);
      partial.bc = workspace.take<float4>(blocks * s.tiles() * kTileQuads * rows);
    }
    const int64_t channels = plan.splits * s.batch * s.dim;
    partial.A = workspace.take<float>(channels * (few_channels ? s.states : kStateTileSize));
    partial.D = workspace.take<float>(channels);
    partial.dt_bias = workspace.take<float>(channels);
    share_tiles(s, plan, kBackwardChannels, kPassedQuads, workspace);
  }
};

DeviceView<4> bc_values(const TensorView& view, const StateTile& state_tile) {
  return DeviceView<4>(state_tile.of(grouped(view), 2));
}

ScanArgs scan_args(const Shape& s, const Inputs& in, const float* checkpoints, const Plan& plan,
                   const ScanBuffers& buffers, const StateTile& state_tile, Layout& layout) {
  ScanArgs args{};
  args.batch = s.batch;
  args.dim = s.dim;
  args.groups = s.groups;
  args.group_channels = s.group_channels();
  args.tiles = static_cast<int>(s.tiles());
  args.short_tile = in.reverse ? 0 : args.tiles - 1;
  args.last_tile_steps = static_cast<int>(s.length - (s.tiles() - 1) * kTileSteps);
  args.splits = plan.splits;
  args.split_tiles = plan.split_tiles;
  args.states = state_tile.states;
  args.first_state_tile = state_tile.first;
  args.last_state_tile = state_tile.last;
  args.lane_states = plan.lane_states;
  args.reverse = in.reverse;

  args.order = layout.order();
  args.dt_order = layout.dt_order();
  args.x = layout.add(in.x, args.order);
  args.dt = layout.add(in.dt, args.dt_order);
  args.z = layout.add(in.z, args.order);
  args.bc = buffers.bc;
  args.A = DeviceView<2>(state_tile.of(in.A, 1));
  if (state_tile.first) args.D = DeviceView<1>(in.D);
  args.dt_bias = DeviceView<1>(in.dt_bias);
  args.initial_state = DeviceView<3>(state_tile.of(in.initial_state, 2));
  args.dt_transform = in.dt_transform;
  args.boundaries = buffers.boundaries;
  args.summaries = buffers.summaries;
  args.checkpoints =
      checkpoints ? const_cast<float*>(checkpoints) + state_tile.first_state : nullptr;
  args.all_states = s.states;
  args.checkpoint_stride = s.dim * s.states;
  return args;
}

SummedGradients summed_gradients(const BackwardParams& p, const StateTile& state_tile) {
  SummedGradients grad;
  grad.bc[0] = bc_values(p.grad.B, state_tile);
  grad.bc[1] = bc_values(p.grad.C, state_tile);
  grad.A = DeviceView<2>(state_tile.of(p.grad.A, 1));
  if (state_tile.last) {
    grad.D = DeviceView<1>(p.grad.D);
    grad.dt_bias = DeviceView<1>(p.grad.dt_bias);
  }
  return grad;
}

// These two return body(activations).
template <typename Body>
auto with_activations(const ForwardParams& p, Body body) {
  return body(Views{&p.in.x, &p.in.dt, &p.in.z, &p.y});
}

template <typename Body>
auto with_activations(const BackwardParams& p, Body body) {
  return body(Views{&p.in.x, &p.in.dt, &p.in.z, &p.grad_y, &p.grad.x, &p.grad.dt, &p.grad.z, &p.y});
}

// Adds what decides on the scans for few states.
template <typename Params>
Workload with_rows(Workload work, const Params& p) {
  if (p.shape.states > few_states::kMaxStates) return work;
  return with_activations(p, [&](Views views) {
    work.plain_rows = few_states::have_plain_rows(p.shape, p.in.sequences, views);
    if (!work.plain_rows) return work;
    Layout layout(p.shape, p.in.x, p.in.dt, p.in.reverse);
    // In plain rows, dt has the order of the other activations.
    for (const TensorView* view : views) layout.add(*view, layout.order());
    work.packed_io = layout.packed();
    return work;
  });
}

template <typename Params>
few_states::Extras few_states_extras(const Params& p, const Plan& plan) {
  return with_activations(
      p, [&](Views views) { return few_states::extras_of(p.shape, p.in, plan, views); });
}

Layout layout_of(const ForwardParams& p) {
  Layout layout(p.shape, p.in.x, p.in.dt, p.in.reverse);
  for (const TensorView* view : {&p.in.x, &p.in.z, &p.y}) layout.add(*view, layout.order());
  layout.add(p.in.dt, layout.dt_order());
  return layout;
}

bool fits_pipelined_scan(const ForwardParams& p) {
  const Layout layout = layout_of(p);
  const bool fits_states =
      p.shape.states > kLanesPerChannel && (p.shape.states <= kStateTileSize || !p.in.reverse);
  return (layout.packed() || layout.flipped()) && fits_states && !p.in.dt_transform.clamp &&
         p.shape.length <= INT_MAX / 2;
}

// The routes and the spares are empty unless the states are a pool.
void scan_state_tiles(const ForwardParams& p, const Plan& plan, const ForwardBuffers& buffers,
                      const Routes& routes, const TensorView& spares, StreamHandle stream) {
  const Shape& s = p.shape;
  for (int index = 0; index < plan.state_tiles; ++index) {
    const StateTile state_tile(s, plan, index);
    Layout layout(s, p.in.x, p.in.dt, p.in.reverse);
    ForwardArgs args{scan_args(s, p.in, p.checkpoints, plan, buffers, state_tile, layout)};
    if (!state_tile.last) args.z = {};  // The gate applies to the whole sum.
    args.stream_k = buffers.stream_k;
    args.y = layout.add(p.y, args.order);
    args.y_sums = buffers.y_sums;
    args.final_state = DeviceView<3>(state_tile.of(p.final_state, 2));
    args.spares = DeviceView<3>(state_tile.of(spares, 2));
    args.entries = routes.entries;
    args.exits = routes.exits;
    args.packed = layout.packed();
    args.flipped = layout.flipped();
    if (plan.few_states_channels) {
      return few_states::scan_forward(args, few_states_extras(p, plan), stream);
    }
    pack_bc(args, bc_values(p.in.B, state_tile), bc_values(p.in.C, state_tile), /*by_state=*/false,
            args.stream_k, stream);
    if (p.only_summary()) {
      summarize_whole(args, DeviceView<2>(p.dt_sums), stream);
    } else if (fits_pipelined_scan(p)) {
      scan_forward_pipelined(args, stream);
    } else {
      summarize_splits(args, stream);
      scan_forward(args, stream);
    }
  }
}

Workload workload(const ForwardParams& p) {
  Workload work{p.shape};
  work.result_type = p.y.present() ? p.y.dtype : p.in.x.dtype;
  work.only_summary = p.only_summary();
  work.pipelined = fits_pipelined_scan(p);
  return work;
}

}  // namespace

Plan plan(const ForwardParams& p, const Device& device, const Overrides& overrides) {
  return plan_workload(with_rows(workload(p), p), device, overrides);
}

// The scans for few states know nothing of pools.
Plan plan(const SelectiveScanUpdate& update, const Device& device, const Overrides& overrides) {
  return plan_workload(workload(update.scan), device, overrides);
}

Plan plan(const BackwardParams& p, const Device& device, const Overrides& overrides) {
  Workload work{p.shape};
  work.result_type = p.in.x.dtype;
  work.backward = true;
  work.only_summary = p.only_summary();
  return plan_workload(with_rows(work, p), device, overrides);
}

int64_t workspace_bytes(const ForwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { ForwardBuffers{params, plan, w}; });
}

int64_t workspace_bytes(const SelectiveScanUpdate& update, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { UpdateBuffers{update, plan, w}; });
}

int64_t workspace_bytes(const BackwardParams& params, const Plan& plan) {
  return Workspace::measure([&](Workspace& w) { BackwardBuffers{params, plan, w}; });
}

void run(const ForwardParams& p, const Plan& plan, void* memory, StreamHandle stream) {
  const Shape& s = p.shape;
  Workspace workspace(memory);
  const ForwardBuffers buffers(p, plan, workspace);
  find_boundaries(buffers.boundaries, p.in.sequences, s.batch, s.length, p.in.reverse, stream);
  if (p.in.sequences.cu_seqlens.present()) copy_states(p.final_state, p.in.initial_state, stream);
  scan_state_tiles(p, plan, buffers, {}, {}, stream);
}

void run(const SelectiveScanUpdate& update, const Plan& plan, void* memory, StreamHandle stream) {
  const ForwardParams p = update.scan_on_pool();
  Workspace workspace(memory);
  const UpdateBuffers buffers(update, plan, workspace);
  const Routes& routes = buffers.router.routes();
  find_boundaries(buffers.boundaries, p.in.sequences, p.shape.batch, p.shape.length,
                  /*reverse=*/false, stream);
  route_rows(routes, buffers.boundaries, plan.split_tiles, stream);
  if (p.shape.length > 0) {
    scan_state_tiles(p, plan, buffers, routes, squeeze(buffers.router.spares(), 1), stream);
  }
  buffers.router.finish(unsqueeze(transpose(p.y, 1, 2), 2), stream);
}

void run(const BackwardParams& p, const Plan& plan, void* memory, StreamHandle stream) {
  const Shape& s = p.shape;
  Workspace workspace(memory);
  const BackwardBuffers buffers(p, plan, workspace);
  find_boundaries(buffers.boundaries, p.in.sequences, s.batch, s.length, p.in.reverse, stream);
  if (p.in.sequences.cu_seqlens.present()) {
    copy_states(p.grad.initial_state, p.grad_final_state, stream);
  }

  for (int index = 0; index < plan.state_tiles; ++index) {
    const StateTile state_tile(s, plan, index);
    Layout layout(s, p.in.x, p.in.dt, p.in.reverse);
    BackwardArgs args{scan_args(s, p.in, p.checkpoints, plan, buffers, state_tile, layout)};
    args.grad_y = layout.add(p.grad_y, args.order);
    args.grad_final_state = DeviceView<3>(state_tile.of(p.grad_final_state, 2));
    args.grad_x = layout.add(p.grad.x, args.order);
    args.grad_dt = layout.add(p.grad.dt, args.dt_order);
    args.grad_z = layout.add(p.grad.z, args.order);
    args.y = layout.add(p.y, args.order);
    args.grad_initial_state = DeviceView<3>(state_tile.of(p.grad.initial_state, 2));
    args.sums = buffers.sums;
    args.partial = buffers.partial;
    args.stages = plan.backward_stages;
    args.stream_k = buffers.stream_k;
    args.packed = layout.packed();
    args.flipped = layout.flipped();
    if (plan.few_states_channels) {
      const few_states::Extras extras = few_states_extras(p, plan);
      few_states::scan_backward(args, extras, stream);
      return few_states::reduce_gradients(args, extras, summed_gradients(p, state_tile), stream);
    }
    pack_bc(args, bc_values(p.in.B, state_tile), bc_values(p.in.C, state_tile), /*by_state=*/true,
            args.stream_k, stream);
    if (p.only_summary()) {
      summarize_whole(args, stream);
    } else {
      summarize_splits(args, stream);
      scan_backward(args, stream);
      reduce_gradients(args, summed_gradients(p, state_tile), stream);
    }
  }
}

}  // namespace ssm::cuda::selective_scan

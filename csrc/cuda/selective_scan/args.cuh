// The kernels' arguments, and the functions that launch them. Each launch serves one state tile.
#pragma once

#include "cuda/common/pool_routes.cuh"
#include "cuda/selective_scan/tile.cuh"

namespace ssm::cuda::selective_scan {

// A summary says what one split of time does to a state. With them, the splits can run side by
// side.
struct Summaries {
  // This is the end state from a start of zero, as (splits, batch, dim, kStateTileSize).
  float* states;
  float* dt_sums;  // The start state decays by exp(A * sum). The shape is (splits, batch, dim).
  // If a sequence starts in the split, the start state is dropped. The shape is (splits, batch).
  bool* restarts;
};

struct ScanArgs {
  int64_t batch, dim, groups, group_channels;
  int tiles;
  // The last tile in memory has this number in scan order, and this many steps.
  int short_tile, last_tile_steps;
  int splits, split_tiles;
  int states;  // This state tile has so many states.
  bool first_state_tile, last_state_tile;
  int lane_states;
  bool reverse;

  TiledView x, dt, z;
  VectorOrder order;     // Every activation but dt and its gradient has this order.
  VectorOrder dt_order;  // It can differ from `order` only if that is not along time.
  bool packed;   // It is set if all the kernel's activations are whole vectors of x's 16-bit type.
  bool flipped;  // It is set in place of `packed` if those vectors all run against the scan.
  float4* bc;    // Its shape is (batch, groups, tiles, kTileQuads, bc_rows). See bc_tiles.cuh.
  DeviceView<2> A;
  DeviceView<1> D, dt_bias;
  DeviceView<3> initial_state;
  DtTransform dt_transform;
  Boundaries boundaries;
  Summaries summaries;

  // The checkpoints are (batch, tiles, dim, all_states), advanced to this state tile, or null if
  // they are not kept.
  float* checkpoints;
  int64_t all_states, checkpoint_stride;

  Locations entries;  // They lie in initial_state.

  __device__ __forceinline__ int steps_of(int tile) const {
    return tile == short_tile ? last_tile_steps : kTileSteps;
  }
  __host__ __device__ bool has_state_tiles() const { return !first_state_tile || !last_state_tile; }
  __host__ __device__ int64_t group_blocks(int channels) const {
    return (group_channels + channels - 1) / channels;
  }
  int64_t blocks(int channels, int split_count) const {
    return split_count * batch * groups * group_blocks(channels);
  }
};

// See stream_k.cuh. All fields are zero without stream-K.
struct StreamKArgs {
  int blocks;
  int share, tiles;  // One block takes `share` tiles, out of `tiles` in all.
  float4* states;    // Its shape is (blocks, a lane's quads, kThreads).
  int* ready;        // It has a flag for each block.
  unsigned* tickets;
};

struct ForwardArgs : ScanArgs {
  StreamKArgs stream_k;
  TiledView y;
  float* y_sums;  // See running_sum.cuh. It is null if there is one state tile.
  DeviceView<3> final_state, spares;
  Locations exits;
};

// Blocks leave these partial sums, and reduce_gradients finishes them in a fixed order.
struct PartialSums {
  // Its shape is (batch, groups, tiles, a group's blocks, kTileQuads, bc_rows). It may be null.
  float4* bc;
  float* A;        // Its shape is (splits * batch, dim, kStateTileSize).
  float* D;        // Its shape is (splits * batch, dim).
  float* dt_bias;  // It has D's shape, and is summed over the state tiles so far.
};

// See running_sum.cuh. Each is null if there is one state tile, or if no result needs it.
struct RunningSums {
  float *grad_x, *grad_dt, *y;
};

struct BackwardArgs : ScanArgs {
  TiledView grad_y;
  DeviceView<3> grad_final_state;
  TiledView grad_x, grad_dt, grad_z, y;
  RunningSums sums;
  DeviceView<3> grad_initial_state;
  PartialSums partial;
  int stages;  // See Plan::backward_stages.
  StreamKArgs stream_k;
};

// These gradients are sums over blocks. Those that are absent are skipped.
struct SummedGradients {
  DeviceView<4> bc[2];
  DeviceView<2> A;
  DeviceView<1> D, dt_bias;
};

// It adds the pool's checkpoints to `boundaries`, which must already have those of cu_seqlens.
void route_rows(const Routes& routes, const Boundaries& boundaries, int split_tiles,
                StreamHandle stream);

// pack_bc runs before every scan, so it also resets stream-K's flags and tickets.
void pack_bc(const ScanArgs& args, const DeviceView<4>& B, const DeviceView<4>& C, bool by_state,
             const StreamKArgs& stream_k, StreamHandle stream);
void summarize_splits(const ForwardArgs& args, StreamHandle stream);
void summarize_splits(const BackwardArgs& args, StreamHandle stream);
void summarize_whole(const ForwardArgs& args, const DeviceView<2>& dt_sums, StreamHandle stream);
void summarize_whole(const BackwardArgs& args, StreamHandle stream);
void scan_forward(const ForwardArgs& args, StreamHandle stream);
void scan_forward_pipelined(const ForwardArgs& args, StreamHandle stream);  // It also summarizes.
void scan_backward(const BackwardArgs& args, StreamHandle stream);
void reduce_gradients(const BackwardArgs& args, const SummedGradients& grad, StreamHandle stream);

// A Variant is what the scan kernels are compiled for.
template <int kLaneStates, typename IoPolicy, bool kVectorsAlongTime>
struct Variant {
  static constexpr int kStates = kLaneStates;
  static constexpr bool kAlongTime = kVectorsAlongTime;
  using Io = IoPolicy;

  // If set, a thread holds the same elements of dt as of x.
  static constexpr bool kOneOrder = kAlongTime;
  // If set, and the block has one panel, a warp moves just the channels that it scans.
  static constexpr bool kWarpsMoveOwnRows = kAlongTime && Io::kPacked;
};

// Calls body(variant) with the Variant that fits the arguments.
template <typename Body>
void with_variant(const ScanArgs& args, Body body) {
  const auto with_io = [&](auto io) {
    using Io = decltype(io);
    if (args.lane_states == 1) {
      args.order.along_time ? body(Variant<1, Io, true>{}) : body(Variant<1, Io, false>{});
    } else {
      args.order.along_time ? body(Variant<4, Io, true>{}) : body(Variant<4, Io, false>{});
    }
  };
  args.packed ? with_packed_io(args.x.dtype, with_io) : with_io(GenericIo{});
}

}  // namespace ssm::cuda::selective_scan

// A problem's inputs as the tile kernels need them, and the launches along time that the forward
// and the backward pass share. Here and in the passes, a constructor only takes buffers from the
// workspace.
#pragma once

#include <optional>

#include "cuda/chunk_scan/args.cuh"
#include "cuda/chunk_scan/problem.h"
#include "cuda/common/tiles/operand_tensor.cuh"

namespace ssm::cuda::chunk_scan {

// A range of groups, and the same range of head tiles in each.
struct Round {
  int64_t first_group = 0, groups = 0;
  int64_t first_head_tile = 0, head_tiles = 0;
};

// The memory behind SplitStates. It is absent if there is no summary pass.
struct SplitBuffers {
  TensorView states;
  float* decays = nullptr;
};

// What the forward kernel writes, and the gate that it applies.
struct Output {
  TensorView y, final_state;
  TensorView sums;  // The memory behind PartialSums.
  TensorView gate;
  bool silu = true;           // Whether y is multiplied by silu(gate), or by the gate as it is.
  TensorView grad_y, grad_o;  // These are as in ForwardArgs.
};

class Scan {
 public:
  Scan(const Problem& problem, const Plan& plan, Workspace& workspace);

  // Returns whether the tile kernels have nothing to do.
  bool empty() const;
  Round everything() const;
  Kernels kernels() const;
  const TensorView& x() const { return x_.view(); }
  const TensorView& B() const;
  const TensorView& C() const;
  const ChunkTable& chunks() const { return chunking_.table(); }
  float* gate_scales() const { return gate_scales_; }  // The memory for Gate::scales, or null.

  // Returns an activation or its gradient in the layout that the tile kernels need. Those of
  // float32 take every type, and the others are only chosen for their own.
  Staged stage(const TensorView& given, Workspace& workspace) const {
    return stage(given, plan_.type == DType::kFloat32 ? given.dtype : plan_.type, workspace);
  }
  Staged stage(const TensorView& given, DType dtype, Workspace& workspace) const {
    return {given, dtype, workspace, plan_.time_major};
  }

  // Only a prefill has a router. It calls `route` first, even if the scan is empty.
  const std::optional<PoolRouter>& router() const { return router_; }
  void route(StreamHandle stream) const;

  // Copies in the scan's inputs and `others` where needed, lists the chunks and fills the steps.
  void prepare(Staged::List others, StreamHandle stream) const;

  // These make the parts of a kernel's arguments.
  void fill(CommonArgs& args, int state_tile, const Round& round, int64_t head_tiles_per_block,
            const Pipeline& pipeline) const;
  tiles::TiledTensor tiled(const TensorView& staged) const {
    return {staged, plan_.wgmma, plan_.time_major};
  }
  mamba3::Args mamba3_args() const;
  States states(const TensorView& staged, int state_tile) const;
  DeviceView<2> D(int state_tile) const;
  PartialSums partial_sums(const TensorView& sums, int state_tile) const;
  Direction forward_direction(int state_tile) const;

  // Takes the memory for the PartialSums of a result that several launches add to. A float32 result
  // holds its own sums if it is `vacant`, which means that no launch reads an input from it.
  TensorView take_sums(const TensorView& result, int launches, bool vacant,
                       Workspace& workspace) const;
  SplitBuffers take_splits(const ScanPlan& scan, const Round& round, Workspace& workspace) const;

  // Runs the state passing kernel in `count` directions, each of which has one of `buffers`.
  void pass_states(int state_tile, const Round& round, const Direction* directions, int count,
                   const SplitBuffers* buffers, StreamHandle stream) const;

  // Runs the forward kernel over all the state tiles.
  void forward(const Output& out, const SplitBuffers& buffers, StreamHandle stream) const;

 private:
  // `scans` counts the splits and directions that each head block has.
  LaunchShape scan_shape(const CommonArgs& args, int64_t scans) const;

  // These two in turn leave in the buffers the state at which each split starts.
  void summarize(StatePassingArgs args, const ScanPlan& scan, StreamHandle stream) const;
  void find_starts(const SplitBuffers& buffers, const Round& round, StreamHandle stream) const;

  SplitStates split_states(const SplitBuffers& buffers, int state_tile) const;
  States initial_states(int state_tile) const;
  States pool_states(Locations locations, int state_tile) const;

  const Problem& problem_;
  const Plan& plan_;
  Staged x_;
  OperandTensor B_, C_;
  Staged initial_state_;
  Chunking chunking_;
  std::optional<PoolRouter> router_;
  Step* steps_;
  float* gate_scales_ = nullptr;
};

}  // namespace ssm::cuda::chunk_scan

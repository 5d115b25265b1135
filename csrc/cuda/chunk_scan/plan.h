// How a chunk scan is divided on a GPU. This header needs no CUDA toolkit.
//
//   chunk       64 steps of one sequence
//   split       a range of a batch row's chunks, which one block scans
//   head tile   64 channels of one head, which one warpgroup has at a time
//   head block  the head tiles of one group that one block has
//   state tile  the 64 or 128 states that one launch has, as one or two tiles along N
//   round       the groups and head tiles whose checkpoints the backward pass holds at one time
#pragma once

#include "cuda/chunk_scan/shared_memory.h"
#include "cuda/common/plan.h"
#include "params/chunk_scan.h"

namespace ssm::cuda::chunk_scan {

using ssm::chunk_scan::Shape;

inline constexpr int kTileStates = 64;

// A block that scans along time has registers for this many consumer warpgroups.
inline constexpr int kMaxConsumers = 3;

// The forward kernel's consumers need more registers without wgmma, in float32, or with two state
// tiles at once.
constexpr int max_forward_consumers(bool wgmma, bool floats, int tiles_n) {
  return wgmma && !floats && tiles_n <= 2 ? kMaxConsumers : 2;
}

// Returns whether a warpgroup of its own makes the forward kernel's copies.
SSM_ANY_DEVICE constexpr bool has_forward_copier(bool wgmma, bool floats, int head_tiles) {
  return wgmma && floats && head_tiles == 1;
}

constexpr int max_state_passing_consumers(bool floats, int tiles_n) {
  return floats && tiles_n > 1 ? 2 : kMaxConsumers;
}

// A backward block has a producer, a dx warpgroup, and a dB/dC warpgroup for each tile along N.
constexpr int backward_warpgroups(int tiles_n) { return 2 + tiles_n; }

// The choices that tests and tuning can make in the planner's place. Zero leaves one to the
// planner.
struct Overrides : virtual Guarantees {
  bool mma_sync = false;         // Avoids wgmma on a device that has it.
  int shared_bytes = 0;          // Replaces the shared memory of a multiprocessor.
  int head_tiles_per_block = 0;  // The backward kernel takes this as its number of head blocks.
  int splits = 0;
  int rounds = 0;
  bool recomputes_prefix = false;  // It applies only where `splits` is set too.
  bool joins_rows = false;         // So does this.
  int summary_parts = 0;

  static constexpr const char* kName = "chunk_scan";

  template <typename Visit>
  void fields(Visit visit) {
    visit("mma_sync", mma_sync);
    visit("shared_bytes", shared_bytes);
    visit("head_tiles_per_block", head_tiles_per_block);
    visit("splits", splits);
    visit("rounds", rounds);
    visit("recomputes_prefix", recomputes_prefix);
    visit("joins_rows", joins_rows);
    visit("summary_parts", summary_parts);
  }
};

// What the planner knows of a call.
struct Workload {
  Shape shape;
  DType type;         // The type of the products' operands.
  int64_t chunks;     // The chunks of one batch row. For packed sequences this is an estimate.
  int64_t edge_rows;  // The initial states and gradients of final states that a batch row is given.
  bool gated;
  bool updates_state = true;        // It is false for chunk_readout.
  bool prefers_time_major = false;  // Whether only the time-major kernels can read x in place.
  int64_t sequences = 1;            // Those of a batch row. Only a prefill counts them.
  bool keeps_checkpoints = false;   // A prefix may then have short chunks, so none is recomputed.
  bool batch_invariant = false;     // Time is then not split, since the batch would decide where.
  bool builds_tiles = false;        // It is true for Mamba-3.
  bool may_join_rows = false;       // Whether the batch's rows can be viewed as one.
  bool narrow_states = false;       // Whether a prefill's kernels move 16-bit states.
  bool is_backward = false;         // Only Mamba-3 says so.
};

// The launch of a kernel that scans along time, which is the forward or the state passing kernel.
struct ScanPlan {
  int head_tiles_per_block = 1;
  int splits = 1;
  int state_tiles = 1;  // The forward kernel with wgmma takes both at once if there are two.
  Pipeline pipeline;
  Pipeline summary;  // That of the summary pass, which finds the state at which each split starts.

  // In place of the summary pass and its two launches, each block of the forward kernel can
  // recompute the state from the start of its sequence. That suits short sequences on a GPU that
  // has multiprocessors to spare.
  bool recomputes_prefix = false;

  // A block that has only a short row spends its time filling and draining its pipeline. So the
  // forward kernel can take the whole batch as the sequences of one row. Every split then has whole
  // sequences, and needs no state from another.
  bool joins_rows = false;

  // Whether there is a summary pass. A forward kernel that never updates its state needs neither
  // that nor a prefix.
  bool summarizes = false;
  // The summary pass cuts each split into so many parts, if its blocks would not fill the GPU.
  int summary_parts = 1;

  double cycles = 0;  // This is the planner's estimate.
};

struct Plan {
  DType type;
  bool wgmma;
  bool time_major;  // Whether the tile kernels get their tensors with time contiguous.
  int tiles_n;      // The tiles along N that make one state tile.
  int state_tiles;
  int gates;  // The forward kernel has room for so many tiles of z and dy for each head tile.
  ScanPlan forward, state_passing;

  // The backward pass keeps a state and its gradient for each interval of one or two chunks. To
  // bound their memory it works in rounds.
  int checkpoint_chunks;
  int checkpoint_states;
  int64_t round_groups;
  int64_t round_head_tiles;     // Those of each group.
  int64_t backward_head_tiles;  // Those that one block of the backward kernel loops over.
  int64_t
      backward_grid_chunks;  // A batch row has so many blocks along time. They loop over the rest.
  Pipeline backward;

  int forward_launches() const { return state_tiles / forward.state_tiles; }
  int state_tile_size() const { return tiles_n * kTileStates; }
  int head_tile_bytes(int states) const {
    return kHeadTileChannels * states * static_cast<int>(element_bytes(type));
  }
  int tile_bytes() const { return head_tile_bytes(kTileStates); }
  int checkpoint_bytes() const { return head_tile_bytes(checkpoint_states); }

  static constexpr const char* kName = "chunk_scan";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("wgmma", wgmma);
    visit("time_major", time_major);
    visit("state_tiles", state_tiles);
    visit("checkpoint_chunks", checkpoint_chunks);
    visit("checkpoint_states", checkpoint_states);
    visit("round_groups", round_groups);
    visit("round_head_tiles", round_head_tiles);
    visit("backward_head_tiles", backward_head_tiles);
    visit("state_tile_size", state_tile_size());
    visit("head_tiles_per_block", forward.head_tiles_per_block);
    visit("splits", forward.splits);
    visit("recomputes_prefix", forward.recomputes_prefix);
    visit("joins_rows", forward.joins_rows);
    visit("summary_parts", forward.summary_parts);
    visit("forward_stages", forward.pipeline.stages);
    visit("forward_shared_bytes", forward.pipeline.shared_bytes);
    visit("summary_stages", forward.summary.stages);
    visit("summary_shared_bytes", forward.summary.shared_bytes);
    visit("state_passing_stages", state_passing.pipeline.stages);
    visit("state_passing_shared_bytes", state_passing.pipeline.shared_bytes);
    visit("backward_stages", backward.stages);
    visit("backward_shared_bytes", backward.shared_bytes);
  }
};

inline int64_t tiles_per_head(const Shape& s) { return ceil_div(s.head_dim, kHeadTileChannels); }
inline int64_t tiles_per_group(const Shape& s) { return s.group_heads() * tiles_per_head(s); }

}  // namespace ssm::cuda::chunk_scan

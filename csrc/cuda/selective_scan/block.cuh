// The division of the work. A block has some channels of one group, one batch row and one split of
// time. Four lanes share the states of a channel.
#pragma once

#include "cuda/common/math.cuh"
#include "cuda/selective_scan/args.cuh"

namespace ssm::cuda::selective_scan {

// These are the two directions through the tiles, in scan order.
inline constexpr int kNextTile = 1;
inline constexpr int kPreviousTile = -1;

// `index` counts the blocks of all the splits, starting with those of the first split.
__device__ __forceinline__ Block::Block(const ScanArgs& args, int block_channels, unsigned index) {
  const auto group_blocks = static_cast<unsigned>(args.group_blocks(block_channels));
  const auto groups = static_cast<unsigned>(args.groups);
  const auto batches = static_cast<unsigned>(args.batch);
  index_in_group = index % group_blocks;
  group = index / group_blocks % groups;
  batch = index / group_blocks / groups % batches;
  split = index / group_blocks / groups / batches;
  const int64_t skipped = static_cast<int64_t>(index_in_group) * block_channels;
  first_channel = group * args.group_channels + skipped;
  channels = static_cast<int>(min(args.group_channels - skipped, int64_t{block_channels}));
  first_tile = split * args.split_tiles;
  end_tile = min(first_tile + args.split_tiles, args.tiles);
}

// Returns a tile's number of steps, which is zero outside the block's split.
__device__ __forceinline__ int Block::steps(const ScanArgs& args, int tile) const {
  if (tile < first_tile || tile >= end_tile) return 0;
  return args.steps_of(tile);
}

// Returns the row in a buffer whose leading axes are (batch, groups, tiles).
__device__ __forceinline__ int64_t Block::tile_row(const ScanArgs& args, int tile) const {
  return (batch * args.groups + group) * args.tiles + tile;
}

// Returns the row in a buffer whose leading axes are (splits, batch).
__device__ __forceinline__ int64_t Block::split_row(const ScanArgs& args, int of_split) const {
  return of_split * args.batch + batch;
}

// TileRow is the inverse of Block::tile_row.
struct TileRow {
  int batch, group, tile;

  __device__ __forceinline__ TileRow(int batch, int group, int tile)
      : batch(batch), group(group), tile(tile) {}

  __device__ __forceinline__ TileRow(const ScanArgs& args, unsigned row) {
    const unsigned groups = args.groups, tiles = args.tiles;
    batch = row / tiles / groups;
    group = row / tiles % groups;
    tile = row % tiles;
  }

  // Says whether one of the tile's positions is a step, and not padding.
  __device__ __forceinline__ bool has(const ScanArgs& args, int position) const {
    return tile != args.short_tile || within(args, position) < args.last_tile_steps;
  }

  // Returns a position's step in memory.
  __device__ __forceinline__ int64_t step(const ScanArgs& args, int position) const {
    return int64_t{args.reverse ? args.tiles - 1 - tile : tile} * kTileSteps +
           within(args, position);
  }

 private:
  static __device__ __forceinline__ int within(const ScanArgs& args, int position) {
    return args.reverse ? kTileSteps - 1 - position : position;
  }
};

// A QuadRange is the quads of a shared tile that hold real steps. Padding steps have dt = 0 and
// change nothing.
struct QuadRange {
  int begin, end;

  __device__ __forceinline__ QuadRange(int steps, bool flip) {
    const int quads = (steps + kQuad - 1) / kQuad;
    begin = flip ? kTileQuads - quads : 0;
    end = begin + quads;
  }
};

// Returns one quad's bits of a mask of positions.
__device__ __forceinline__ uint32_t quad_bits(uint32_t mask, int quad) {
  return mask >> quad * kQuad & ((1 << kQuad) - 1);
}

// Shared memory serves a 16-byte load in half the time if lanes 1 apart or lanes 2 apart ask for
// the same address. So lanes 1 apart share a channel (and dt), and lanes 2 apart share their states
// (and B and C).
struct Lane {
  static constexpr int kLowPartBit = 1;
  static constexpr int kHighPartBit = 4;
  static constexpr int kLowRowBit = 2;
  static constexpr int kMiddleRowBit = 8;
  static constexpr int kHighRowBit = 16;

  int part;  // The lane has this quarter of the states.
  int row;   // The lane is in this one of the block's 32 sets of four lanes.

  __device__ __forceinline__ explicit Lane(unsigned thread = threadIdx.x)
      : part((thread & 1) | (thread >> 1 & 2)), row((thread >> 1 & 1) | (thread >> 2 & ~1u)) {}
};

// Returns the state row for the two outer edges of the scan. If the boundaries have rows, they
// give it instead.
__device__ __forceinline__ int outer_row(const ScanArgs& args, const Block& block) {
  return args.boundaries.rows ? Boundaries::kNoRow : block.batch;
}

// Carries `h` across many steps, which make `from_zero` of a zero state and decay a state by
// exp2(2 * half_exponent). With a positive A, that decay can overflow where the state does not. It
// is therefore applied in two halves, and not at all to a zero.
__device__ __forceinline__ float cross_steps(float h, float half_exponent, float from_zero,
                                             bool restarts) {
  const float root = ptx::exp2(half_exponent);
  return restarts || h == 0.0f ? from_zero : fmaf(h * root, root, from_zero);
}

// StateSlots locates the states of one channel that one lane keeps in registers. Slots past the end
// of the channels or of the states are zero throughout.
template <int kStates>
struct StateSlots {
  using Values = float[kStates];

  int64_t channel;
  int first_state;
  int order;  // Slot s holds state first_state + (s ^ order).
  int limit;  // States below this exist.

  StateSlots() = default;
  __device__ __forceinline__ StateSlots(const ScanArgs& args, const Block& block, int row, int part,
                                        int order = 0)
      : channel(block.first_channel + row),
        first_state(part * kStates),
        order(order),
        limit(row < block.channels ? args.states : 0) {}

  // Returns the slots of a forward scan's lane. They are made anew at each use, so they take no
  // registers from the scan. Whole warps call this.
  static __device__ __forceinline__ StateSlots of_lane(const ScanArgs& args, const Block& block) {
    const Lane lane(ptx::pinned(threadIdx.x));
    return StateSlots(args, block, lane.row, lane.part);
  }

  __device__ __forceinline__ int state(int slot) const { return first_state + (slot ^ order); }
  __device__ __forceinline__ bool exists(int slot) const { return state(slot) < limit; }

  __device__ __forceinline__ StateSlots opaque() const {
    StateSlots copy = *this;
    copy.channel = ptx::opaque(channel);
    copy.first_state = ptx::opaque(first_state);
    return copy;
  }

  __device__ __forceinline__ void load_scaled_A(Values& scaled_A, const ScanArgs& args) const {
    args.A.gather(scaled_A,
                  [&](int s) { return exists(s) ? args.A.offset(channel, state(s)) : kAbsent; });
#pragma unroll
    for (int s = 0; s < kStates; ++s) scaled_A[s] = scale_for_exp2(scaled_A[s]);
  }

  template <typename Row>
  __device__ __forceinline__ void load(Values& h, const DeviceView<3>& from, Row row) const {
    const StateSlots here = opaque();
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      h[s] = row != Boundaries::kNoRow && here.exists(s)
                 ? from.load(row, here.channel, here.state(s))
                 : 0.0f;
    }
  }

  template <typename Row>
  __device__ __forceinline__ void store(const Values& h, const DeviceView<3>& to, Row row) const {
    const StateSlots here = opaque();
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      if (row != Boundaries::kNoRow && here.exists(s))
        to.store(h[s], row, here.channel, here.state(s));
    }
  }

  // These two serve a forward scan's edges, whose rows are segments if it works on a pool.
  __device__ __forceinline__ void enter(Values& h, const ScanArgs& args, int row) const {
    load(h, args.initial_state, args.entries.of(row));
  }

  __device__ __forceinline__ void leave(const Values& h, const ForwardArgs& args, int row) const {
    const int64_t location = args.exits.of(row);
    store(h, is_spare(location) ? args.spares : args.final_state,
          is_spare(location) ? spare(location) : location);
  }

  // Returns this channel's states in a buffer (rows, dim, kStateTileSize).
  __device__ __forceinline__ float* in_workspace(float* workspace, const ScanArgs& args,
                                                 int64_t row) const {
    return workspace + (row * args.dim + channel) * kStateTileSize;
  }

  __device__ __forceinline__ float* checkpoint(const ScanArgs& args, const Block& block,
                                               int tile) const {
    const int64_t row = static_cast<int64_t>(block.batch) * args.tiles + tile;
    return args.checkpoints + (row * args.dim + channel) * args.all_states;
  }

  __device__ __forceinline__ void load(Values& h, const float* from) const {
#pragma unroll
    for (int s = 0; s < kStates; ++s) h[s] = exists(s) ? __ldcg(from + state(s)) : 0.0f;
  }

  __device__ __forceinline__ void store(const Values& h, float* to) const {
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      if (exists(s)) to[state(s)] = h[s];
    }
  }

  // Carries `h` across another split of the block's channels, from its summary.
  __device__ __forceinline__ void cross_split(Values& h, const Values& scaled_A,
                                              const ScanArgs& args, const Block& block,
                                              int split) const {
    const int64_t row = block.split_row(args, split);
    Values from_zero;
    load(from_zero, in_workspace(args.summaries.states, args, row));
    const float dt_sum = limit > 0 ? args.summaries.dt_sums[row * args.dim + channel] : 0.0f;
    const bool restarts = args.summaries.restarts[row];
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      h[s] = cross_steps(h[s], 0.5f * dt_sum * scaled_A[s], from_zero[s], restarts);
    }
  }

  __device__ __forceinline__ void store_summary(const Values& h, float dt_sum, bool restarted,
                                                const ScanArgs& args, const Block& block) const {
    const int64_t row = block.split_row(args, block.split);
    store(h, in_workspace(args.summaries.states, args, row));
    if (first_state == 0 && limit > 0) args.summaries.dt_sums[row * args.dim + channel] = dt_sum;
    if (threadIdx.x == 0 && block.first_channel == 0) args.summaries.restarts[row] = restarted;
  }

  __device__ __forceinline__ void load_split_start(Values& h, const Values& scaled_A,
                                                   const ScanArgs& args, const Block& block) const {
    enter(h, args, outer_row(args, block));
#pragma unroll 4
    for (int split = 0; split < block.split; ++split) {
      cross_split(h, scaled_A, args, block, split);
    }
  }

  __device__ __forceinline__ void store_final_state(const Values& h, const ForwardArgs& args,
                                                    const Block& block) const {
    if (block.split == args.splits - 1) leave(h, args, outer_row(args, block));
  }
};

// Saves a lane's states at the start of each tile, if the backward pass will need them.
template <int kStates>
struct CheckpointWriter {
  const ScanArgs& args;
  float* at;
  int count;
  bool vector;

  __device__ __forceinline__ CheckpointWriter(const ScanArgs& args, const Block& block,
                                              const StateSlots<kStates>& slots)
      : args(args),
        at(ptx::opaque(slots.checkpoint(args, block, block.first_tile) + slots.first_state)),
        count(slots.limit - slots.first_state),
        vector(ptx::pinned(count > 0 && args.checkpoints && !needs_scalars())) {}

  __device__ __forceinline__ bool needs_scalars() const {
    return args.checkpoints && (kStates != 4 || args.all_states % 4 != 0);
  }

  // Each tile needs both of these, in this order. The second has no branch.
  __device__ __forceinline__ void save_scalars(const float (&h)[kStates]) const {
    if (!needs_scalars()) return;
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      if (s < count) __stcs(at + s, h[s]);
    }
  }

  __device__ __forceinline__ void save_vector(const float (&h)[kStates]) {
    if constexpr (kStates == 4) {
      ptx::stream_if(reinterpret_cast<float4*>(at), pack(h), vector);
    }
    at += args.checkpoint_stride;
  }
};

}  // namespace ssm::cuda::selective_scan

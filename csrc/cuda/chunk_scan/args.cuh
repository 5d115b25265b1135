// The arguments of the three tile kernels: forward, state passing and backward.
#pragma once

#include "cuda/chunk_scan/mamba3/args.cuh"
#include "cuda/chunk_scan/steps.cuh"
#include "cuda/common/tiles/amax.cuh"
#include "cuda/common/tiles/global_matrix.cuh"
#include "cuda/common/tiles/tiled_tensor.cuh"

namespace ssm::cuda::chunk_scan {

// Up to 64 channels of one head.
struct HeadTile {
  int head;
  int channel;  // Its first channel within the head.
  int number;   // Its index among all head tiles.
  int local;    // Its index among those of the launch.
};

// The head tiles of one launch, which are the same range in each of some groups. Each range is cut
// into head blocks, and a thread block works on one of those.
struct HeadTiles {
  int first_group, groups;
  int first, count;  // The range within a group.
  int per_block, head_blocks;
  int per_head, per_group;

  __device__ __forceinline__ int count_in(int head_block) const {
    return min(per_block, count - head_block * per_block);
  }

  // `group` counts from first_group, and `index` from the start of the head block.
  __device__ __forceinline__ HeadTile at(int group, int head_block, int index) const {
    const int in_range = head_block * per_block + index;
    const int number = (first_group + group) * per_group + first + in_range;
    const int local = group * count + in_range;
    if (per_head == 1) return {number, 0, number, local};
    return {number / per_head, number % per_head * kHeadTileChannels, number, local};
  }

  // Returns the next tile of a head block, without a division.
  __device__ __forceinline__ HeadTile after(const HeadTile& tile) const {
    const bool last = tile.channel == (per_head - 1) * kHeadTileChannels;
    return {tile.head + last, last ? 0 : tile.channel + kHeadTileChannels, tile.number + 1,
            tile.local + 1};
  }
};

// Tileable states of shape (batch, rows, H, P, N), from the launch's state tile on. They may be
// absent. A pool and its spares have one batch row, and only they can have a 16-bit type.
struct States {
  DeviceView<4> view, spares;
  int channels = 0, width = 0;
  Locations locations;

  __device__ __forceinline__ bool exists() const { return channels > 0; }

  // Returns an empty matrix if there is no such state.
  template <typename T = float>
  __device__ __forceinline__ tiles::GlobalMatrix<T> at(int batch, int row,
                                                       const HeadTile& tile) const {
    if (!locations.table || row == Boundaries::kNoRow) return in<T>(view, batch, row, tile);
    const int64_t location = locations.table[batch + row];
    return in<T>(is_spare(location) ? spares : view, 0,
                 is_spare(location) ? spare(location) : location, tile);
  }

  // Returns the same in the form that the kernels of this recurrence move.
  template <typename Recurrence>
  __device__ __forceinline__ auto of(int batch, int row, const HeadTile& tile) const {
    if constexpr (Recurrence::kNarrowStates) {
      return tiles::NarrowMatrix{at<uint16_t>(batch, row, tile), spares.dtype == DType::kFloat16};
    } else {
      return at(batch, row, tile);
    }
  }

  // Brings a state into L2, if it is contiguous.
  template <typename T>
  __device__ __forceinline__ void prefetch(int batch, int row, const HeadTile& tile) const {
    const tiles::GlobalMatrix<T> state = at<T>(batch, row, tile);
    if (threadIdx.x % tiles::kWarpgroupThreads == 0 && state.rows > 0 && state.stride == width) {
      ptx::prefetch_l2(state.data, min(state.rows, kHeadTileChannels) * width * sizeof(T));
    }
  }

  template <typename T>
  __device__ __forceinline__ tiles::GlobalMatrix<T> in(const DeviceView<4>& states, int batch,
                                                       int64_t row, const HeadTile& tile) const {
    return {static_cast<T*>(states.data) + states.offset(batch, row, tile.head, tile.channel),
            states.stride[3], states.data && row != kNowhere ? channels - tile.channel : 0, width};
  }
};

// The states with which a scan enters each interval of one or two chunks, stored as tiles of the
// operands' type.
//
// Intervals count from the start of their sequence. An inner boundary between two of them at step t
// has slot t / (steps of an interval) - 1. No two share a slot, however the sequences lie, because
// each comes at least a whole interval after the one before. The states at the edges of sequences
// have the slots after those, and have none if they are zero.
struct Checkpoints {
  static constexpr int64_t kZero = -1;

  char* data = nullptr;  // (batch, slots, head_tiles, bytes)
  // The inverse scales in float16. They are laid out as if each interval had one chunk, since the
  // backward kernel also needs those of the states that it computes itself.
  float* scales = nullptr;
  int inner_slots = 0, edge_slots = 0;
  int interval_shift = 0;  // The log2 of an interval's steps.
  int head_tiles = 0;
  int width = 0;  // The states that a checkpoint keeps of each channel.
  int bytes = 0;  // The size of one checkpoint.

  int64_t slots() const { return int64_t{inner_slots} + edge_slots; }

  __device__ __forceinline__ int interval_start(const Chunk& chunk) const {
    return chunk.sequence_start +
           ((chunk.start - chunk.sequence_start) >> interval_shift << interval_shift);
  }

  // Returns whether a scan in this direction meets the chunk first of those in its interval.
  __device__ __forceinline__ bool opens_interval(const Chunk& chunk, bool reverse) const {
    const int edge = chunk.start - chunk.sequence_start + (reverse ? kChunkSteps : 0);
    return edge >> interval_shift << interval_shift == edge || chunk.opens(reverse);
  }

  // Returns the index of the chunk's checkpoint for the launch's first head tile, or kZero.
  __device__ __forceinline__ int64_t find(const ChunkTable& table, int batch, const Chunk& chunk,
                                          bool reverse) const {
    const int edge = interval_start(chunk) + (reverse ? 1 << interval_shift : 0);
    int slot = (edge >> interval_shift) - 1;
    if (edge == chunk.sequence_start || edge >= chunk.sequence_end) {
      const int row = table.entry_row(chunk, reverse);
      if (edge_slots == 0 || row == Boundaries::kNoRow) return kZero;
      slot = inner_slots + row;
    }
    return (int64_t{batch} * (inner_slots + edge_slots) + slot) * head_tiles;
  }

  // Returns where the scale of the state that enters a chunk lies, or null if that state is zero.
  __device__ __forceinline__ float* find_scale(const ChunkTable& table, int batch,
                                               const Chunk& chunk, bool reverse,
                                               const HeadTile& tile) const {
    Checkpoints of_chunks = *this;
    static_assert(kChunkSteps == 1 << 6);
    of_chunks.interval_shift = 6;
    of_chunks.inner_slots = (table.length - 1) / kChunkSteps;
    const int64_t first = of_chunks.find(table, batch, chunk, reverse);
    return first == kZero ? nullptr : scales + first + tile.local;
  }
};

// Where N has several state tiles, y or dx is added up over their launches in this float32 tensor
// of shape (batch, length, H, P). Only the last launch rounds the sum.
struct PartialSums {
  float* data = nullptr;
  int64_t stride[3] = {};
  int width = 0;
  bool reads = false;   // Every launch but the first reads the sums.
  bool writes = false;  // Every launch but the last writes them.

  __device__ __forceinline__ tiles::FloatMatrix at(int batch, const Chunk& chunk,
                                                   const HeadTile& tile) const {
    return {
        data + batch * stride[0] + chunk.start * stride[1] + tile.head * stride[2] + tile.channel,
        stride[1], chunk.steps(), width - tile.channel};
  }

  template <bool kTransposed>
  __device__ __forceinline__ void accumulate(tiles::Accumulator& values,
                                             const tiles::FloatMatrix& sums) const {
    if (reads) sums.add_to<kTransposed>(values);
    if (writes) sums.store<kTransposed>(values);
  }
};

// The tensors that advance a state: x and B forward in time, or dy and C in reverse.
struct Operands {
  tiles::TiledTensor activation, bc;
};

struct CommonArgs {
  ChunkTable chunks;
  const Step* steps;  // (batch, H, length)
  int batch, heads;
  HeadTiles head_tiles;
  int first_state;  // Where the launch's state tile starts along N.
  Pipeline pipeline;
  const float* gate_scales;  // Gate::scales in a gated backward pass in float16, or else null.

  template <typename T>
  __device__ __forceinline__ bool has_gate_scales() const {
    return tiles::kNeedsScale<T> && gate_scales;
  }

  // Returns the factor that gives a chunk of dy, or of the gate in the pass for dz, its true size.
  template <typename T>
  __device__ __forceinline__ float gate_scale(int batch_row, int head, const Chunk& chunk) const {
    if (!has_gate_scales<T>()) return 1.0f;
    return gate_scales[(int64_t{batch_row} * heads + head) * chunks.length + chunk.start];
  }

  __device__ __forceinline__ const Step* steps_of(int batch_row, int head, int start) const {
    const Step* row = steps + int64_t{batch_row} * heads * chunks.length;
    return row + (int64_t{head} * chunks.length + start);
  }

  __device__ __forceinline__ tiles::Box activation_box(int batch_row, const Chunk& chunk,
                                                       const HeadTile& tile) const {
    return {batch_row, chunk.start, chunk.steps(), tile.head, tile.channel};
  }

  __device__ __forceinline__ tiles::Box bc_box(int batch_row, const Chunk& chunk, int group,
                                               int tile_n) const {
    return {batch_row, chunk.start, chunk.steps(), head_tiles.first_group + group,
            first_state + tile_n * kTileStates};
  }
};

// Where time is split, each split has a state here, with the launch's head tiles in place of heads.
// A summary pass writes the state that a split, or a part of one, leaves if it starts from zero.
// carry_states then replaces those with the states that they start from.
struct SplitStates {
  States states;
  float* decays = nullptr;  // (batch, splits, head tiles)

  __device__ __forceinline__ tiles::FloatMatrix at(int batch, int split,
                                                   const HeadTile& tile) const {
    return states.in<float>(states.view, batch, split, {tile.local, 0});
  }
};

struct ForwardArgs : CommonArgs {
  tiles::TiledTensor x, B, C, z, y;
  DeviceView<2> D;
  int channels;
  bool silu;  // Whether the gate is silu(z), or z as it is.
  int splits;
  States initial, final;
  SplitStates starts;
  PartialSums sums;
  int gate_tiles;  // A stage has room for so many tiles of z and dy.
  mamba3::Args mamba3;
  // With these, Mamba-3 differentiates its gate: y gets dz, and grad_o gets dy silu(z).
  tiles::TiledTensor grad_y, grad_o;
};

// One direction of state passing: the state forward in time, or its gradient in reverse.
struct Direction : Operands {
  bool reverse;
  States entry, exit;  // The states with which it enters and leaves each sequence.
  SplitStates splits;
  Checkpoints checkpoints;
};

struct StatePassingArgs : CommonArgs {
  Direction direction[2];
  int directions, splits;
  int parts;     // SplitStates has so many rows for each split but the last.
  bool summary;  // Whether this is the summary pass, which writes only SplitStates.
  mamba3::Args mamba3;
};

// Where the head blocks of a launch write dB or dC, as (head blocks, batch, length, groups, N).
// These are float32 partial sums, or the result itself if one block has all the heads of a group.
// It may be absent.
struct BcGradient {
  void* data = nullptr;
  int64_t stride[4] = {};
  int width = 0;
  bool rounded = false;  // Whether it has the operands' type, and not float32.

  BcGradient() = default;
  explicit BcGradient(const TensorView& view)
      : data(view.data),
        stride{view.stride[0], view.stride[1], view.stride[2], view.stride[3]},
        width(static_cast<int>(view.size[4])),
        rounded(view.dtype != DType::kFloat32) {}

  template <typename T>
  __device__ __forceinline__ tiles::GlobalMatrix<T> at(int head_block, int batch,
                                                       const Chunk& chunk, int group,
                                                       int tile_n) const {
    const int column = tile_n * kTileStates;
    return {static_cast<T*>(data) + head_block * stride[0] + batch * stride[1] +
                chunk.start * stride[2] + group * stride[3] + column,
            stride[2], data ? chunk.steps() : 0, width - column};
  }
};

// These index the things that come in pairs: x and dy, B and C, S and dS, dB and dC.
inline constexpr int kForward = 0, kReverse = 1;

struct BackwardArgs : CommonArgs {
  Operands operands[2];
  Checkpoints checkpoints[2];
  tiles::TiledTensor grad_x;
  DeviceView<2> D;
  int channels, all_head_tiles;
  int grid_chunks;    // The grid's size along time, and the stride of a block's loop over chunks.
  float* grad_steps;  // (batch, all_head_tiles, kStepGradients, length)
  float* grad_D;      // (H, P, batch, grid_chunks): the terms of dD, if each channel has a D.
  BcGradient grad_bc[2];
  PartialSums sums;
  mamba3::Args mamba3;
};

struct ForwardKernels {
  void (*plain)(ForwardArgs) = nullptr;
  void (*with_prefix)(ForwardArgs) = nullptr;
};

struct Kernels {
  ForwardKernels forward, forward_of_two_state_tiles;
  void (*state_passing)(StatePassingArgs) = nullptr;
  void (*backward)(BackwardArgs) = nullptr;
};

// kernels.cuh defines this, and the files under instances/ compile it.
template <typename Recurrence, typename Mma>
Kernels kernels_of(int tiles_n);

}  // namespace ssm::cuda::chunk_scan

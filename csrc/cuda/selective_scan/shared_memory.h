// The tile sizes, and the shared memory of the backward and the pipelined kernel. The kernels
// declare these structs, and the planner takes their sizes. This header needs no CUDA toolkit.
#pragma once

#include "cuda/common/alignment.h"
#include "cuda/common/device.h"
#include "cuda/common/edges.h"
#include "params/inline.h"
#include "params/selective_scan.h"

namespace ssm::cuda::selective_scan {

#ifndef __CUDACC__
// A host compiler needs only the sizes of CUDA's vector types.
struct alignas(16) float4 {
  float x, y, z, w;
};
using uint4 = float4;
#endif

using ssm::selective_scan::kTileSteps;

inline constexpr int kThreads = 128;
inline constexpr int kLanesPerChannel = 4;
inline constexpr int kForwardChannels = 32;  // A block has this many channels.
inline constexpr int kBackwardChannels = 64;
inline constexpr int kStateTileSize = 16;

// A lane of the backward scan has this many channels.
inline constexpr int kLaneChannels = kBackwardChannels / kForwardChannels;

// A panel is the channels that a block's threads move with one vector each.
inline constexpr int kPanelRows = kThreads * kVectorSize / kTileSteps;

// A block of the backward scan starts with this many producer threads. The consumer's follow.
inline constexpr int kProducerThreads = kBackwardChannels / kPanelRows * kThreads;

// The backward scan's roles each have a named barrier.
enum NamedBarrier { kProducerBarrier = 1, kConsumerBarrier };

// The scans take a quad at a time: four steps, which are 16 bytes of a row.
inline constexpr int kQuad = 4;
inline constexpr int kTileQuads = kTileSteps / kQuad;

// Returns where a row starts in a shared tile. The first term spreads neighbouring rows over the
// banks, and the second spreads rows that are 8 apart. Neither direction of vectors nor the scans
// then meet a bank conflict.
SSM_ANY_DEVICE constexpr int row_offset(int row) {
  return row * (kTileSteps + kQuad) + row / kVectorSize * kVectorSize;
}

// B and C of one quad take this many float4s, and so do their gradients.
SSM_ANY_DEVICE constexpr int bc_rows(int lane_states) { return 2 * kLanesPerChannel * lane_states; }

template <int kRows>
struct alignas(16) SharedTile {
  float value[row_offset(kRows)];

  template <int kCount>
  SSM_IN_KERNEL void read(float (&out)[kCount], int offset) const;
  template <int kCount>
  SSM_IN_KERNEL void write(int offset, const float (&in)[kCount]);
};

// One buffer has the tile that is being scanned, and the other the tile that is being copied.
template <int kStates>
struct BcTiles {
  float4 tiles[2][kTileQuads * bc_rows(kStates)];
};

struct ScanArgs;

// A Block is a thread block's share of the work. block.cuh defines its functions.
struct Block {
  int split, batch, group;
  int index_in_group;
  int64_t first_channel;
  int channels;              // This many of the block's channels exist.
  int first_tile, end_tile;  // Tiles are numbered in scan order.

  Block() = default;
  SSM_IN_KERNEL Block(const ScanArgs& args, int block_channels, unsigned index);
  SSM_IN_KERNEL int steps(const ScanArgs& args, int tile) const;
  SSM_IN_KERNEL int64_t tile_row(const ScanArgs& args, int tile) const;
  SSM_IN_KERNEL int64_t split_row(const ScanArgs& args, int of_split) const;
};

template <int kChannels>
struct alignas(16) ChannelParams {
  float D[kChannels], dt_bias[kChannels];

  SSM_IN_KERNEL void load(const ScanArgs& args, const Block& block);
};

// A BackwardStage holds one tile of the backward scan.
struct BackwardStage {
  using Tile = SharedTile<kBackwardChannels>;

  Tile dt;  // The gradient of the raw dt replaces it.
  Tile x;   // dx replaces it.
  Tile dy;  // y before the gate replaces it.
  Tile dt_slope;

  // Only the thread that moves a vector reads these, so they are in the order of the threads.
  struct Factors {
    float4 quads[kVectorSize / kQuad][kProducerThreads];
  };
  Factors gate_slope;  // It holds the incoming gradient times silu'(z).
  Factors gate;        // It holds silu(z), if y is wanted.

  // These are a lane's states at the start of each quad. Once it has read them, it leaves its
  // warp's sum of dB or dC for that quad in the first vector.
  float4 quad_slots[kTileQuads][kLaneChannels * kThreads];

  Edges edges;
};

// Under stream-K a consumer's lane passes on this many quads: its states' gradients, and its sums
// for dA, dD and the bias.
inline constexpr int kPassedQuads = 2 * kLaneChannels + 1;

template <int kStates>
struct BackwardShared {
  static constexpr int kMaxStages = 2;

  // Only the stages that the plan uses take memory.
  static SSM_ANY_DEVICE constexpr int bytes(int stage_count) {
    return sizeof(BackwardShared) - (kMaxStages - stage_count) * sizeof(BackwardStage);
  }

  BcTiles<kStates> bc;
  ChannelParams<kBackwardChannels> params;
  BackwardStage stages[kMaxStages];
};

namespace pipelined {

// One lane holds this many states.
inline constexpr int kStates = kStateTileSize / kLanesPerChannel;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kWarpChannels = kForwardChannels / kWarps;

// A warp works in spans of eight steps. Each of a channel's lanes has a pair of them as its own.
inline constexpr int kSpan = 8;
inline constexpr int kSpanPairs = kSpan / 2;
inline constexpr int kTileSpans = kTileSteps / kSpan;

// A RawTile holds an activation as it is in global memory. A row is a channel or a step, whichever
// is contiguous.
struct RawTile {
  // The extra vector spreads the rows over the banks.
  static constexpr int kRowVectors = kTileSteps / kVectorSize + 1;

  uint4 vectors[kPanelRows * kRowVectors];
};

// A Stage holds what the block reads while it scans one tile.
struct Stage {
  static constexpr int kQuadVectors = bc_rows(kStates);

  float4 bc[kTileQuads * kQuadVectors];
  RawTile z;  // y takes its place.
  RawTile next_dt, next_x;
  Edges edges;
};

// A WarpBuffer holds what a warp's lanes pass to each other. A channel's vector for a pair of steps
// is at pair * kPairStride + channel. The strides avoid bank conflicts in both directions.
struct WarpBuffer {
  static constexpr int kPairStride = kWarpChannels + 2;
  static constexpr int kSpanStride = kSpanPairs * kPairStride;
  static constexpr int kHalfStride = kSpanStride + 4;

  // The tile's pairs come first, each as the two dt and then the two dt * x. From kTerms on follow
  // the terms of C . h for one span, with those of two lanes in each half.
  static constexpr int kTerms = kTileSpans * kSpanStride;

  float4 vectors[kTerms + kHalfStride + kSpanStride];
};

struct Shared {
  Stage stages[2];
  WarpBuffer warp_buffers[kWarps];

  // The rare paths read these. As spilled registers, they would queue behind the copies.
  Block block;
  const Edges* edges;
  int channel_block;
  unsigned ticket;
};

}  // namespace pipelined
}  // namespace ssm::cuda::selective_scan

// The shared memory of the three tile kernels. The planner sizes it, and the kernels address it,
// with the same functions. This header needs no CUDA toolkit.
//
//   | resident tiles | stage 0 | stage 1 | ... | Barriers | side data of each stage |
//
// Each function of a layout finds a region from an earlier one. It takes a tiles::Tile in a kernel,
// and a TileOffset in the planner. `tiles_n` counts the tiles along N, and `head_tiles` is the most
// that a block has. Tiles and steps have multiples of 1024 bytes, which keeps every tile aligned
// for the swizzle.
#pragma once

#include "params/inline.h"

namespace ssm::cuda::chunk_scan {

inline constexpr int kChunkSteps = 64;
inline constexpr int kHeadTileChannels = 64;
inline constexpr int kMaxStages = 6;

// These are the sizes of types that need CUDA's headers. Each is asserted where its type is used.
inline constexpr int kStepsBytes = 1024;      // A chunk's Steps.
inline constexpr int kBarriersBytes = 384;    // Room for Barriers.
inline constexpr int kRowScalingBytes = 128;  // A SharedRowScaling.

// The planner's stand-in for a tile, which has an offset in bytes where a tile has a pointer.
struct TileOffset {
  int tile_bytes;
  int data = 0;

  SSM_ANY_DEVICE TileOffset operator[](int index) const {
    return {tile_bytes, data + index * tile_bytes};
  }
};

// What a layout needs, in bytes. The stage and its side data are needed once for each stage.
struct Footprint {
  int resident = 0;
  int stage = 0;
  int side = 0;
};

// A ring of stages, which a producer fills while consumers work. Offsets and sizes are in bytes.
struct Pipeline {
  int stages = 0;
  int stage_bytes = 0;
  int first_stage = 0;
  int barriers = 0;
  int shared_bytes = 0;

  Pipeline() = default;
  Pipeline(const Footprint& bytes, int stage_count)
      : stages(stage_count),
        stage_bytes(bytes.stage),
        first_stage(bytes.resident),
        barriers(first_stage + stages * stage_bytes),
        shared_bytes(side_data(0) + stages * bytes.side) {}

  template <typename Address>
  SSM_ANY_DEVICE Address side_data(Address block) const {
    return block + barriers + kBarriersBytes;
  }
};

// Stage:  | B or C | x or dy of each head tile | steps of each head tile |
struct StatePassingLayout {
  template <typename Tile>
  static SSM_ANY_DEVICE Tile activations(Tile bc, int tiles_n) {
    return bc[tiles_n];
  }

  template <typename Tile>
  static SSM_ANY_DEVICE auto steps(Tile activations, int head_tiles) {
    return activations[head_tiles].data;
  }

  static Footprint footprint(TileOffset first, int tiles_n, int head_tiles) {
    Footprint bytes;
    bytes.stage = steps(activations(first, tiles_n), head_tiles) + head_tiles * kStepsBytes;
    return bytes;
  }
};

// Resident:   | the masked scores M, in one or two slots for each head tile |
// Stage:      | B | C | x of each head tile | z of each, if gated | (dy) | steps of each |
// Side data:  | in float16, the scaling of the rows of each slot's M |
//
// `gates` counts a head tile's tiles of z and dy. Only Mamba-3's pass for dz has the second.
struct ForwardLayout {
  template <typename Tile>
  static SSM_ANY_DEVICE Tile C(Tile B, int tiles_n) {
    return B[tiles_n];
  }

  template <typename Tile>
  static SSM_ANY_DEVICE Tile x(Tile B, int tiles_n) {
    return B[2 * tiles_n];
  }

  template <typename Tile>
  static SSM_ANY_DEVICE Tile z(Tile x, int head_tiles) {
    return x[head_tiles];
  }

  template <typename Tile>
  static SSM_ANY_DEVICE auto steps(Tile z, int gate_tiles) {
    return z[gate_tiles].data;
  }

  // With a second stage the producer works one chunk ahead, and each head tile has two slots.
  static SSM_ANY_DEVICE int lookahead(int stages) { return stages > 1; }

  static SSM_ANY_DEVICE int scores_slot(int lookahead, int position, int head_tile) {
    return (head_tile << lookahead) + (position & lookahead);
  }

  // The side data has a slot for each stage and head tile, which is enough for either lookahead.
  static Footprint footprint(TileOffset first, int tiles_n, int head_tiles, int gates,
                             int lookahead, bool scaled) {
    Footprint bytes;
    bytes.resident = first[scores_slot(lookahead, 0, head_tiles)].data;
    bytes.stage =
        steps(z(x(first, tiles_n), head_tiles), gates * head_tiles) + head_tiles * kStepsBytes;
    bytes.side = scaled ? head_tiles * kRowScalingBytes : 0;
    return bytes;
  }
};

// The small values that the roles of the backward kernel leave one another for one stage.
struct alignas(16) BackwardScalars {
  float dots[4][kChunkSteps];  // (x dS) . B of each step for each tile along N, then (dy S) . C.
  float D[kHeadTileChannels];  // It is multiplied by gate_scale.
  float state_dot[8];          // Each warp of the dB/dC warpgroups has a term of S . dS.
  float checkpoint_scale[2];   // In float16, these factors give S and dS their true size.
  float gate_scale;            // In float16, this one does so for dy.
};

// Resident:   | B | C | (the partner's B or C) |
// Stage:      | S | dS | x | dy | (the partner's x or dy) | (the partner's steps) | steps |
// Side data:  | BackwardScalars |
//
// The parts in brackets exist only if chunks are paired. Under Mamba-3, B and C take the place of
// the partner's tile in each stage, and only the sums of dC may be resident.
struct BackwardLayout {
  static constexpr int kPartner = 2;  // The partner's place among B and C, and among x and dy.

  // Each of B, C, S and dS has tiles_n tiles. This finds one of them from the first in its region.
  template <typename Tile>
  static SSM_ANY_DEVICE Tile matrix(Tile first, int which, int tiles_n) {
    return first[which * tiles_n];
  }

  // x is followed by dy, and by the partner's tile.
  template <typename Tile>
  static SSM_ANY_DEVICE Tile x(Tile S, int tiles_n) {
    return S[2 * tiles_n];
  }

  // The chunk's steps, and its partner's, start so many Steps before the stage's end. Counting back
  // spares a kernel knowing whether chunks are paired.
  static constexpr int kOwnSteps = kChunkSteps;
  static constexpr int kPartnerSteps = 2 * kChunkSteps;

  // With two tiles along N, Mamba-3 has no registers for the sums of dC.
  static constexpr SSM_ANY_DEVICE bool keeps_grad_C(int tiles_n) { return tiles_n > 1; }
  static constexpr int kSumsBytes = kChunkSteps * kHeadTileChannels * sizeof(float);

  static Footprint with_own_bc(TileOffset first, int tiles_n) {
    Footprint bytes = footprint(first, tiles_n, /*paired=*/false);
    bytes.stage += bytes.resident;
    bytes.resident = keeps_grad_C(tiles_n) ? tiles_n * kSumsBytes : 0;
    return bytes;
  }

  static Footprint footprint(TileOffset first, int tiles_n, bool paired) {
    Footprint bytes;
    bytes.resident = matrix(first, kPartner + paired, tiles_n).data;
    bytes.stage = x(first, tiles_n)[kPartner + paired].data +
                  (paired ? kPartnerSteps : kOwnSteps) / kChunkSteps * kStepsBytes;
    bytes.side = sizeof(BackwardScalars);
    return bytes;
  }
};

}  // namespace ssm::cuda::chunk_scan

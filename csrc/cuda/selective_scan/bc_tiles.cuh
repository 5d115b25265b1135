// B and C on chip. Every block of a group reads the same values, so pack_bc.cu first puts them in
// the form that the lanes want: float32, in scan order and padded with zeros. A scan then only
// copies them, whatever their type and layout.
//
// A lane's values for a quad, its states by four steps, are lane_states float4s. For the forward
// pass a float4 is one step, so that few are in registers at a time. For the backward pass it is
// one state, so that each lane can take the states in an order of its own.
#pragma once

#include "cuda/selective_scan/block.cuh"

namespace ssm::cuda::selective_scan {

enum BOrC { kB, kC };

// The four parts are neighbours, which puts them in different banks.
__device__ __forceinline__ int bc_row(int lane_states, int which, int part, int vector) {
  return (which * lane_states + vector) * kLanesPerChannel + part;
}

// Returns the index of a value among the floats of a lane's quad.
__device__ __forceinline__ int bc_element(int lane_states, bool by_state, int state, int step) {
  return by_state ? state * kQuad + step : step * lane_states + state;
}

// A BcReader is one lane's view of the two buffers. `order` is that of StateSlots.
template <int kStates, bool kByState>
struct BcReader {
  static constexpr int kRows = bc_rows(kStates);
  static constexpr int kTileVectors = kTileQuads * kRows;

  const float4* vectors[kByState ? kStates : 1];

  __device__ __forceinline__ BcReader(const BcTiles<kStates>& from, int part, int order = 0) {
#pragma unroll
    for (int s = 0; s < (kByState ? kStates : 1); ++s) {
      vectors[s] = ptx::pinned_shared(from.tiles[0] + bc_row(kStates, kB, part, s ^ order));
    }
  }

  __device__ __forceinline__ const float4* vector(BOrC which, int tile, int quad, int index) const {
    const float4* first = vectors[kByState ? index : 0] + (tile & 1) * kTileVectors + quad * kRows;
    return first + bc_row(kStates, which, 0, kByState ? 0 : index);
  }

  __device__ __forceinline__ void read(float (&out)[kStates][kQuad], BOrC which, int tile,
                                       int quad) const {
    float flat[kStates * kQuad];
#pragma unroll
    for (int v = 0; v < kStates; ++v) unpack(flat + v * kQuad, *vector(which, tile, quad, v));
#pragma unroll
    for (int i = 0; i < kStates * kQuad; ++i) {
      out[i / kQuad][i % kQuad] = flat[bc_element(kStates, kByState, i / kQuad, i % kQuad)];
    }
  }

  __device__ __forceinline__ float at(BOrC which, int tile, int position, int state) const {
    static_assert(!kByState);
    const int element = bc_element(kStates, kByState, state, position % kQuad);
    const float4* four = vector(which, tile, position / kQuad, element / kQuad);
    return reinterpret_cast<const float*>(four)[element % kQuad];
  }
};

template <int kStates>
struct BcLoader {
  static constexpr int kVectors = kTileQuads * bc_rows(kStates);

  const float4* at;
  float4* to;

  __device__ __forceinline__ BcLoader(const ScanArgs& args, const Block& block, int tile,
                                      BcTiles<kStates>& shared)
      : to(ptx::pinned_shared(shared.tiles[0] + threadIdx.x)) {
    seek(args, block, tile);
  }

  __device__ __forceinline__ void seek(const ScanArgs& args, const Block& block, int tile) {
    at = ptx::opaque(args.bc + block.tile_row(args, tile) * kVectors + threadIdx.x);
  }

  // Starts the copy of the next tile, into the buffer that the parity of `tile` names.
  // ptx::wait_for_copies waits for it.
  __device__ __forceinline__ void fetch(int tile, int direction) {
#pragma unroll
    for (int first = 0; first < kVectors; first += kThreads) {
      if (kVectors < kThreads && threadIdx.x >= kVectors) break;
      ptx::copy_async(to + (tile & 1) * kVectors + first, at + first);
    }
    at += direction * kVectors;
  }
};

}  // namespace ssm::cuda::selective_scan

// A tile is 32 steps of some channels. This file moves tiles between a tensor of any layout and
// shared memory, where they are float32 and in the order that the kernel walks them.
#pragma once

#include "cuda/common/vector_io.cuh"
#include "cuda/selective_scan/plan.h"

namespace ssm::cuda::selective_scan {

__device__ __forceinline__ void unpack(float* out, float4 v) {
  out[0] = v.x;
  out[1] = v.y;
  out[2] = v.z;
  out[3] = v.w;
}

__device__ __forceinline__ float4 pack(const float* v) {
  return make_float4(v[0], v[1], v[2], v[3]);
}

template <int kRows>
template <int kCount>
__device__ __forceinline__ void SharedTile<kRows>::read(float (&out)[kCount], int offset) const {
  if constexpr (kCount == 2) {
    const float2 v = *reinterpret_cast<const float2*>(value + offset);
    out[0] = v.x;
    out[1] = v.y;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      unpack(out + i, *reinterpret_cast<const float4*>(value + offset + i));
    }
  }
}

template <int kRows>
template <int kCount>
__device__ __forceinline__ void SharedTile<kRows>::write(int offset, const float (&in)[kCount]) {
  if constexpr (kCount == 2) {
    *reinterpret_cast<float2*>(value + offset) = make_float2(in[0], in[1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(value + offset + i) = pack(in + i);
    }
  }
}

// A VectorOrder says how threads divide a panel into vectors.
struct VectorOrder {
  bool along_time;    // A vector is 8 steps of one channel, or else one step of 8 channels.
  bool lanes_follow;  // Neighbouring lanes continue a vector, or else lie beside it.
};

// An activation has the axes (batch, channel, step). Its view has two further strides: to the next
// tile in scan order, and to the next element of a vector.
enum TiledAxis { kBatchAxis, kChannelAxis, kStepAxis, kTileAxis, kVectorAxis };
using TiledView = VectorView<5>;

// A VectorCoord locates one thread's vector in a tile.
struct VectorCoord {
  int row, step;  // These two are in global memory.
  int offset;     // This is its offset in a shared tile.
  bool along_time;
  bool flip;  // If set, the vector's own elements are reversed.

  // `backwards` reverses time between memory and the shared tile. Each warpgroup has a panel.
  __device__ __forceinline__ VectorCoord(VectorOrder order, bool backwards, int panel)
      : along_time(order.along_time), flip(backwards && order.along_time) {
    static_assert(kPanelRows == kTileSteps, "a panel is square");
    constexpr int kVectors = kTileSteps / kVectorSize;
    const int thread = threadIdx.x - panel * kThreads;
    const int along = kVectorSize * (order.lanes_follow ? thread % kVectors : thread / kTileSteps);
    const int across = order.lanes_follow ? thread / kVectors : thread % kTileSteps;
    row = panel * kPanelRows + (along_time ? across : along);
    step = along_time ? along : across;
    const int walked = backwards ? kTileSteps - step - (along_time ? kVectorSize : 1) : step;
    offset = ptx::pinned(row_offset(row) + walked);
    row = ptx::pinned(row);
    step = ptx::pinned(step);
  }

  // Counts the vector's elements that lie in a tile of only `rows` by `steps`.
  template <typename Io>
  __device__ __forceinline__ int count(int rows, int steps) const {
    if (row >= rows || step >= steps) return 0;
    return Io::kPacked ? kVectorSize : min(along_time ? steps - step : rows - row, kVectorSize);
  }

  template <int kRows>
  __device__ __forceinline__ void put(SharedTile<kRows>& tile, const FloatVector& v) const {
    if (along_time) return tile.write(offset, v);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) tile.value[offset + row_offset(i)] = v[i];
  }

  template <int kRows>
  __device__ __forceinline__ void get(FloatVector& v, const SharedTile<kRows>& tile) const {
    if (along_time) return tile.read(v, offset);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) v[i] = tile.value[offset + row_offset(i)];
  }

  // Zeroes the elements that do not exist. That is rare, so it is a loop and not eight selects.
  template <int kRows>
  __device__ __forceinline__ void clear_from(int count, SharedTile<kRows>& tile) const {
#pragma unroll 1
    for (int i = count; i < kVectorSize; ++i) {
      const int element = along_time ? (flip ? kVectorSize - 1 - i : i) : row_offset(i);
      tile.value[offset + element] = 0.0f;
    }
  }

  // Gives each element its channel's entry in a 16-byte aligned array.
  __device__ __forceinline__ void per_row(FloatVector& v, const float* values) const {
    const float* at = values + row;
    if (along_time) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) v[i] = *at;
    } else {
      unpack(v, *reinterpret_cast<const float4*>(at));
      unpack(v + 4, *reinterpret_cast<const float4*>(at + 4));
    }
  }
};

}  // namespace ssm::cuda::selective_scan

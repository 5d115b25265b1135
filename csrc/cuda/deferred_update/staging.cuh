// Rows of a tensor in shared memory, where they keep their type.
#pragma once

#include "cuda/common/vector.cuh"

namespace ssm::cuda::deferred_update {

inline constexpr int kThreads = 256;

// So many neighbouring lanes share a row, both when they copy it and when they multiply it.
inline constexpr int kRowLanes = 8;
inline constexpr int kRowGroups = kThreads / kRowLanes;

// A thread reads four elements of a row at a time.
inline constexpr int kQuad = 4;

// The rows along the last axis of a tensor with four.
struct Rows : DeviceView<4, Strides::kBytes> {
  int element_bytes = 0;
  bool is_aligned = false;  // Whether they are whole, aligned accesses of 16 bytes.

  Rows() = default;
  explicit Rows(const TensorView& view)
      : DeviceView(view),
        element_bytes(static_cast<int>(ssm::element_bytes(view.dtype))),
        is_aligned(cuda::is_aligned(view, RowLength::kWholeAccesses)) {}

  // The lanes of a row group call this together. It starts to copy `count` elements, and zeros that
  // fill their last quad. They are in place after ptx::wait_for_copies and a barrier.
  __device__ __forceinline__ void stage(char* to, const char* from, int count) const {
    const int lane = threadIdx.x % kRowLanes;
    if (is_aligned) {
#pragma unroll 1
      for (int i = lane * kAccessBytes; i < count * element_bytes; i += kRowLanes * kAccessBytes) {
        ptx::copy_async(to + i, from + i);
      }
      return;
    }
#pragma unroll 1
    for (int i = lane; i < (count + kQuad - 1) / kQuad * kQuad; i += kRowLanes) {
      store_float(to, dtype, i, i < count ? load_float(from + i * stride[3], dtype, 0) : 0.0f);
    }
  }
};

template <DType kType>
__device__ __forceinline__ float4 load_quad(const char* row, int quad) {
  if constexpr (kType == DType::kFloat32) {
    return reinterpret_cast<const float4*>(row)[quad];
  } else {
    const uint2 pairs = reinterpret_cast<const uint2*>(row)[quad];
    const float2 low = widen_pair<kType>(pairs.x), high = widen_pair<kType>(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }
}

__device__ __forceinline__ float4 load_quad(const char* row, int quad, DType dtype) {
  if (dtype == DType::kBFloat16) return load_quad<DType::kBFloat16>(row, quad);
  if (dtype == DType::kFloat16) return load_quad<DType::kFloat16>(row, quad);
  return load_quad<DType::kFloat32>(row, quad);
}

template <DType kType>
__device__ __forceinline__ void store_quad(char* row, int quad, float4 v) {
  if constexpr (kType == DType::kFloat32) {
    reinterpret_cast<float4*>(row)[quad] = v;
  } else {
    reinterpret_cast<uint2*>(row)[quad] = {narrow_pair<kType>(v.x, v.y),
                                           narrow_pair<kType>(v.z, v.w)};
  }
}

}  // namespace ssm::cuda::deferred_update

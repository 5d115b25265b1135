// The rows along the last axis of a tensor, of any type and stride, four elements at a time.
#pragma once

#include "cuda/common/vector_io.cuh"

namespace ssm::cuda::deferred_update {

inline constexpr int kQuad = 4;

// So many neighbouring lanes, a row group, copy one row to shared memory together.
inline constexpr int kRowLanes = 8;

// Calls body(type) with a floating-point type as a constant.
template <typename Body>
__device__ __forceinline__ void with_constant_type(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return body(std::integral_constant<DType, DType::kFloat16>{});
  body(std::integral_constant<DType, DType::kFloat32>{});
}

// It reads four contiguous, aligned elements, in any memory.
template <DType kType>
__device__ __forceinline__ float4 read_quad(const char* row, int first) {
  if constexpr (kType == DType::kFloat32) {
    return *reinterpret_cast<const float4*>(row + 4 * first);
  } else {
    const uint2 pairs = *reinterpret_cast<const uint2*>(row + 2 * first);
    const float2 low = widen_pair<kType>(pairs.x), high = widen_pair<kType>(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }
}

template <DType kType>
__device__ __forceinline__ void write_quad(char* row, int first, float4 v) {
  if constexpr (kType == DType::kFloat32) {
    *reinterpret_cast<float4*>(row + 4 * first) = v;
  } else {
    *reinterpret_cast<uint2*>(row + 2 * first) = {narrow_pair<kType>(v.x, v.y),
                                                  narrow_pair<kType>(v.z, v.w)};
  }
}

// These two take `count` elements, or four if there are more, at any stride in bytes.
__device__ __forceinline__ float4 gather_quad(const char* first, int64_t stride, DType dtype,
                                              int count) {
  const auto at = [&](int i) {
    return i < count ? load_float(first + i * stride, dtype, 0) : 0.0f;
  };
  return {at(0), at(1), at(2), at(3)};
}

__device__ __forceinline__ void scatter_quad(char* first, int64_t stride, DType dtype, int count,
                                             float4 v) {
  const float values[] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) store_float(first + i * stride, dtype, 0, values[i]);
  }
}

// Each function takes the address of a row, and the `count` of its elements.
struct Rows : VectorView<4> {
  Rows() = default;
  // It counts as aligned only if its rows are whole accesses.
  explicit Rows(const TensorView& view) : VectorView(view) {
    aligned = is_aligned(view, RowLength::kWholeAccesses);
  }

  __device__ __forceinline__ int element_bytes() const { return dtype == DType::kFloat32 ? 4 : 2; }

  // Elements from `count` on are zero.
  __device__ __forceinline__ float4 load_quad(const char* row, int first, int count) const {
    if (!aligned) return gather_quad(row + first * stride[3], stride[3], dtype, count - first);
    float4 quad{};
    if (first < count)
      with_constant_type(dtype,
                         [&](auto type) { quad = read_quad<decltype(type)::value>(row, first); });
    return quad;
  }

  __device__ __forceinline__ void store_quad(char* row, int first, int count, float4 v) const {
    if (!aligned) return scatter_quad(row + first * stride[3], stride[3], dtype, count - first, v);
    if (first < count)
      with_constant_type(dtype,
                         [&](auto type) { write_quad<decltype(type)::value>(row, first, v); });
  }

  // A row group calls this to copy a row as floats, followed by zeros up to `padded`.
  __device__ __forceinline__ void widen_to(float* to, const char* row, int count,
                                           int padded) const {
    constexpr int kInFlight = 4, kStep = kRowLanes * kQuad;
    const int lane_first = threadIdx.x % kRowLanes * kQuad;
    if (!aligned) {
#pragma unroll 1
      for (int n = lane_first; n < padded; n += kStep) {
        *reinterpret_cast<float4*>(to + n) = load_quad(row, n, count);
      }
      return;
    }
    with_constant_type(dtype, [&](auto type) {
#pragma unroll 1
      for (int first = lane_first; first < padded; first += kInFlight * kStep) {
        Vector<decltype(type)::value, kQuad> quads[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int n = first + i * kStep;
          quads[i].load_ahead(row + n * quads[i].kElementBytes, n < count);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int n = first + i * kStep;
          const auto& v = quads[i];
          if (n < padded) *reinterpret_cast<float4*>(to + n) = {v[0], v[1], v[2], v[3]};
        }
      }
    });
  }

  // A row group calls this to start a copy that keeps the type. It is complete after
  // ptx::wait_for_copies and a barrier.
  __device__ __forceinline__ void copy_to(char* to, const char* row, int count) const {
    const int lane = threadIdx.x % kRowLanes;
    if (aligned) {
#pragma unroll 1
      for (int i = lane * kAccessBytes; i < count * element_bytes();
           i += kRowLanes * kAccessBytes) {
        ptx::copy_async(to + i, row + i);
      }
      return;
    }
#pragma unroll 1
    for (int i = lane; i < count; i += kRowLanes) {
      store_float(to, dtype, i, load_float(row + i * stride[3], dtype, 0));
    }
  }
};

}  // namespace ssm::cuda::deferred_update

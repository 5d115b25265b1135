// The I/O policies with which a thread moves its eight states of a channel, and their A.
#pragma once

#include "cuda/common/vector_io.cuh"

namespace ssm::cuda::state_update {

// A channel's lanes take the accesses of a state tile in rotation, so that together they are
// contiguous.
template <int kAccessSize>
struct Columns {
  int lane, lanes;
  int count;  // The state tile has this many states.

  __device__ __forceinline__ int at(int i) const {
    return (lane + i / kAccessSize * lanes) * kAccessSize + i % kAccessSize;
  }
};

// In each policy, `offset` is that of the state tile's first state, or kAbsent. As in
// common/vector_io.cuh, loading and widening are separate steps.
struct FloatStates {
  static constexpr int kAccessSize = 4;
  static constexpr int kMaxChannels = 2;
  using Raw = FloatVector;

  static __device__ __forceinline__ void load(Raw& raw, const DeviceView<4>& state, int64_t offset,
                                              const Columns<kAccessSize>& columns) {
#pragma unroll
    for (int i = 0; i < kVectorSize; i += kAccessSize) {
      Vector<DType::kFloat32, kAccessSize> quad;
      quad.load(state.bytes() + (offset + columns.at(i)) * quad.kElementBytes,
                offset != kAbsent && columns.at(i) < columns.count);
#pragma unroll
      for (int n = 0; n < kAccessSize; ++n) raw[i + n] = quad[n];
    }
  }

  static __device__ __forceinline__ void widen(FloatVector& out, const Raw& raw) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) out[i] = raw[i];
  }

  static __device__ __forceinline__ void store(const FloatVector& v, const DeviceView<4>& state,
                                               int64_t offset,
                                               const Columns<kAccessSize>& columns) {
#pragma unroll
    for (int i = 0; i < kVectorSize; i += kAccessSize) {
      if (columns.at(i) >= columns.count) continue;
      __stwb(reinterpret_cast<float4*>(static_cast<float*>(state.data) + offset + columns.at(i)),
             make_float4(v[i], v[i + 1], v[i + 2], v[i + 3]));
    }
  }
};

template <typename Packed>
struct NarrowStates {
  static constexpr int kAccessSize = kVectorSize;
  static constexpr int kMaxChannels = 4;
  using Raw = typename Packed::Raw;

  static __device__ __forceinline__ void load(Raw& raw, const DeviceView<4>& state, int64_t offset,
                                              const Columns<kAccessSize>& columns) {
    Packed::load(raw, place(state, offset, columns), state,
                 offset != kAbsent && columns.at(0) < columns.count);
  }

  static __device__ __forceinline__ void widen(FloatVector& out, const Raw& raw) {
    Packed::widen(out, raw, VectorFormat{}, kVectorSize, false);
  }

  static __device__ __forceinline__ void store(const FloatVector& v, const DeviceView<4>& state,
                                               int64_t offset,
                                               const Columns<kAccessSize>& columns) {
    Packed::store(place(state, offset, columns), v, state, columns.at(0) < columns.count, false);
  }

 private:
  static __device__ __forceinline__ char* place(const DeviceView<4>& state, int64_t offset,
                                                const Columns<kAccessSize>& columns) {
    return reinterpret_cast<char*>(static_cast<uint16_t*>(state.data) + offset + columns.at(0));
  }
};

// This policy serves any type and strides. It also loads A, in any other policy's columns.
struct AnyStates : FloatStates {
  static constexpr int kAccessSize = 1;

  template <int kRank, int kAnyAccessSize>
  static __device__ __forceinline__ void load(Raw& raw, const DeviceView<kRank>& tensor,
                                              int64_t offset,
                                              const Columns<kAnyAccessSize>& columns) {
    tensor.gather(raw, [&](int i) {
      const bool exists = offset != kAbsent && columns.at(i) < columns.count;
      return exists ? offset + columns.at(i) * tensor.stride[kRank - 1] : kAbsent;
    });
  }

  static __device__ __forceinline__ void store(const FloatVector& v, const DeviceView<4>& state,
                                               int64_t offset,
                                               const Columns<kAccessSize>& columns) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (columns.at(i) >= columns.count) continue;
      store_float(state.data, state.dtype, offset + columns.at(i) * state.stride[3], v[i]);
    }
  }
};

}  // namespace ssm::cuda::state_update

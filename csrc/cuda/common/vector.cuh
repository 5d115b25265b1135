// Adjacent elements, of a type known at compile time, that a thread keeps in registers as they are
// in memory. It moves them with the widest accesses that their size allows, so they must be aligned
// to that width.
#pragma once

#include "cuda/common/alignment.h"
#include "cuda/common/view.cuh"

namespace ssm::cuda {

// These two convert between two floats and a word of two 16-bit elements.
template <DType kType>
__device__ __forceinline__ float2 widen_pair(uint32_t pair) {
  if constexpr (kType == DType::kFloat16) {
    return {widen_float16(pair), widen_float16(pair >> 16)};
  } else {
    static_assert(kType == DType::kBFloat16);
    return {widen_bfloat16(pair), __uint_as_float(pair & 0xffff0000u)};
  }
}

template <DType kType>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  if constexpr (kType == DType::kFloat16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    static_assert(kType == DType::kBFloat16);
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <DType kType, int kCount>
struct Vector {
  static constexpr bool kWide = kType == DType::kFloat32;
  static constexpr int kElementBytes = kWide ? 4 : 2;
  static constexpr int kBytes = kCount * kElementBytes;
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32_t words[kWords];

  // Loads the elements, or zeros unless they exist. Nothing waits until an element is read.
  __device__ __forceinline__ void load(const char* at, bool exists) {
    if constexpr (kBytes == 2) {
      words[0] = exists ? ptx::load(reinterpret_cast<const uint16_t*>(at)) : 0;
    } else if constexpr (kBytes == 4) {
      words[0] = exists ? ptx::load(reinterpret_cast<const uint32_t*>(at)) : 0;
    } else if constexpr (kBytes == 8) {
      const uint2 v = exists ? ptx::load(reinterpret_cast<const uint2*>(at)) : uint2{};
      words[0] = v.x;
      words[1] = v.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        set_words(i, exists ? ptx::load(reinterpret_cast<const uint4*>(at + 4 * i)) : uint4{});
      }
    }
  }

  // The same, but the compiler cannot move the elements' first use into the branch that loads them.
  __device__ __forceinline__ void load_ahead(const char* at, bool exists) {
    load(at, exists);
    hide_from_compiler();
  }

  // After this the compiler cannot reuse anything that it has derived from the words.
  __device__ __forceinline__ void hide_from_compiler() {
#pragma unroll
    for (uint32_t& word : words) word = ptx::opaque(word);
  }

  __device__ __forceinline__ void set_words(int first, uint4 v) {
    words[first] = v.x;
    words[first + 1] = v.y;
    words[first + 2] = v.z;
    words[first + 3] = v.w;
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kWide) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = widen_pair<kType>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  // Rounds eight floats to the 16-bit type.
  static __device__ __forceinline__ uint4 narrow(const float (&v)[kVectorSize]) {
    return {narrow_pair<kType>(v[0], v[1]), narrow_pair<kType>(v[2], v[3]),
            narrow_pair<kType>(v[4], v[5]), narrow_pair<kType>(v[6], v[7])};
  }

  // Stores one element, two, four, or whole 16 bytes.
  static __device__ __forceinline__ void store(char* at, const float (&v)[kCount],
                                               bool wanted = true) {
    if constexpr (kCount == 1) {
      if (wanted) store_float(at, kType, 0, v[0]);
    } else if constexpr (kCount == 2 && kWide) {
      if (wanted) *reinterpret_cast<float2*>(at) = {v[0], v[1]};
    } else if constexpr (kCount == 2) {
      if (wanted) *reinterpret_cast<uint32_t*>(at) = narrow_pair<kType>(v[0], v[1]);
    } else if constexpr (kWide) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const auto bits = [&](int k) { return __float_as_uint(v[i + k]); };
        ptx::store_if(reinterpret_cast<uint4*>(at + 4 * i), {bits(0), bits(1), bits(2), bits(3)},
                      wanted);
      }
    } else if constexpr (kCount == 4) {
      const uint2 pairs{narrow_pair<kType>(v[0], v[1]), narrow_pair<kType>(v[2], v[3])};
      if (wanted) __stwb(reinterpret_cast<uint2*>(at), pairs);
    } else {
      ptx::store_if(reinterpret_cast<uint4*>(at), narrow(v), wanted);
    }
  }
};

}  // namespace ssm::cuda

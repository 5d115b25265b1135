// A warp's block of 16 channels by 32 states in registers, and its two products on tensor cores.
//
// Lane 4 g + q has the channels g and g + 8, and two quads of the states of each. Element i of both
// quads belongs to the block's i-th matrix of 16 by 8, where it has the columns 2 q and 2 q + 1 of
// an accumulator, or q and q + 4 of a left operand. A product sums over any order of the states, so
// no value moves between lanes.
//
// The products are in TF32, which holds both 16-bit types exactly. A float32 operand is split into
// its leading bits and the rest, which keeps 21 bits of it.
#pragma once

#include "cuda/deferred_update/rows.cuh"
#include "cuda/ptx/mma.cuh"

namespace ssm::cuda::deferred_update {

inline constexpr int kBlockChannels = 16;
inline constexpr int kBlockStates = 32;
inline constexpr int kProductTokens = 8;   // A readout has this many columns.
inline constexpr int kProductEntries = 8;  // A fold adds this many entries at a time.

// The states of any type and strides have this in place of their type.
inline constexpr DType kAnyStates = DType::kOther;

// These are the indices of a lane within the fragments of mma.sync.
__device__ __forceinline__ int fragment_row() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int fragment_column() { return threadIdx.x % 4; }

// Returns what the tensor cores drop of a float.
__device__ __forceinline__ float rest_of(float value) {
  return value - __uint_as_float(__float_as_uint(value) & 0xffffe000u);
}

__device__ __forceinline__ float4 rest_of(float4 v) {
  return {rest_of(v.x), rest_of(v.y), rest_of(v.z), rest_of(v.w)};
}

__device__ __forceinline__ float element(const float4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

__device__ __forceinline__ void multiply_add(float (&sum)[4], float4 left, float top,
                                             float bottom) {
  const uint32_t a[] = {__float_as_uint(left.x), __float_as_uint(left.y), __float_as_uint(left.z),
                        __float_as_uint(left.w)};
  ptx::mma<float>(sum, a, __float_as_uint(top), __float_as_uint(bottom));
}

template <DType kState>
class StateBlock {
 public:
  static constexpr bool kIsNarrow = kState == DType::kFloat16 || kState == DType::kBFloat16;

  // Returns where a lane's quad starts within the block. Each access then has 16 bytes.
  static __device__ __forceinline__ int first_state(int column, int quad) {
    return kIsNarrow ? 8 * column + 4 * quad : 4 * column + 16 * quad;
  }

  // A lane's two channels, and the first state of the block. An absent channel has no states.
  struct Place {
    char* row[2];
    int states[2];
    int first;
  };

  // Nothing waits for the states until they are used.
  __device__ __forceinline__ void load(const Rows& pool, const Place& at) {
#pragma unroll
    for (int i = 0; i < 2 * kAccesses; ++i) {
      const int half = i / kAccesses, k = i % kAccesses;
      const int n = at.first + first_state(fragment_column(), k);
      if constexpr (kState == kAnyStates) {
        const float4 v = pool.load_quad(at.row[half], n, at.states[half]);
        raw_[half][k].set_words(0, reinterpret_cast<const uint4&>(v));
      } else {
        raw_[half][k].load_ahead(at.row[half] + n * Raw::kElementBytes, n < at.states[half]);
      }
    }
  }

  // Adds state . C to two sums, whose columns are tokens. `C` is the block's part of the row of
  // this lane's token, fragment_row.
  __device__ __forceinline__ void read_out(float (&sums)[2][4], const float* C,
                                           bool splits_C) const {
    const float4 first = quad_of(C, first_state(fragment_column(), 0));
    const float4 second = quad_of(C, first_state(fragment_column(), 1));
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      multiply_add(sums[kIsNarrow ? i % 2 : 0], as_left(i), element(first, i), element(second, i));
      if (!kIsNarrow)
        multiply_add(sums[1], rest_of(as_left(i)), element(first, i), element(second, i));
    }
    if (!splits_C) return;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      multiply_add(sums[1], as_left(i), rest_of(element(first, i)), rest_of(element(second, i)));
    }
  }

  // Stores decay * state + the sum over entries of weighted x times B. `x_of(step)` gives the left
  // operand of so many entries, and `B_of(entry)` the block's part of that entry's row.
  template <typename X, typename B>
  __device__ __forceinline__ void fold(const Rows& pool, const Place& at, int64_t to_target,
                                       float decay, int steps, X x_of, B B_of,
                                       bool splits_B) const {
    const int first = first_state(fragment_row() / 2, fragment_row() % 2);
    float sums[kQuad][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int entry = step * kProductEntries + fragment_column();
      const float4 x = x_of(step), x_rest = rest_of(x);
      const float4 top = quad_of(B_of(entry), first), bottom = quad_of(B_of(entry + 4), first);
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) {
        const int k = i % kQuad;
        multiply_add(sums[k], i < kQuad ? x_rest : x, element(top, k), element(bottom, k));
      }
      if (!splits_B) continue;
#pragma unroll
      for (int k = 0; k < kQuad; ++k) {
        multiply_add(sums[k], x, rest_of(element(top, k)), rest_of(element(bottom, k)));
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kAccesses; ++i) {
      const int half = i / kAccesses, k = i % kAccesses;
      float after[kAccessSize];
#pragma unroll
      for (int j = 0; j < kAccessSize; ++j) {
        const int quad = kIsNarrow ? j / kQuad : k;
        after[j] = fmaf(decay, raw_[half][k][j], sums[j % kQuad][2 * half + quad]);
      }
      const int n = at.first + first_state(fragment_column(), k);
      char* const row = at.row[half] + to_target;
      if constexpr (kState == kAnyStates) {
        pool.store_quad(row, n, at.states[half], {after[0], after[1], after[2], after[3]});
      } else {
        Raw::store(row + n * Raw::kElementBytes, after, n < at.states[half]);
      }
    }
  }

 private:
  static constexpr int kAccessSize = kIsNarrow ? 8 : 4;
  static constexpr int kAccesses = kVectorSize / kAccessSize;
  using Raw = Vector<kIsNarrow ? kState : DType::kFloat32, kAccessSize>;

  static __device__ __forceinline__ float4 quad_of(const float* row, int first) {
    return *reinterpret_cast<const float4*>(row + first);
  }

  __device__ __forceinline__ float value(int half, int quad, int i) const {
    return kIsNarrow ? raw_[half][0][(quad * kQuad + i) % kAccessSize]
                     : raw_[half][quad % kAccesses][i];
  }

  __device__ __forceinline__ float4 as_left(int i) const {
    return {value(0, 0, i), value(1, 0, i), value(0, 1, i), value(1, 1, i)};
  }

  Raw raw_[2][kAccesses];
};

}  // namespace ssm::cuda::deferred_update

// Loads and stores of accumulators in global memory.
#pragma once

#include "cuda/common/tiles/tile.cuh"
#include "cuda/ptx/memory.cuh"

namespace ssm::cuda::tiles {

// A row-major matrix in global memory, of which the calls below move the first 64 rows. Each row
// starts on an aligned pair of elements, and `columns` is even. Whatever lies outside the matrix
// reads as zero and is not written. A matrix of a 16-bit type can only be stored.
template <typename T>
struct GlobalMatrix {
  using Pair = std::conditional_t<kIsFloat<T>, float2, uint32_t>;

  T* data;
  int64_t stride;
  int rows, columns;

  template <int kTiles>
  __device__ __forceinline__ void load(Accumulator (&out)[kTiles]) const {
    if (rows <= 0) return unrolled<kTiles>([&](int tile) { out[tile].clear(); });
    each_pair<kTiles>([&](int tile, int i, const float2* pair, bool exists) {
      const float2 values = exists ? *pair : float2{};
      out[tile][i] = values.x;
      out[tile][i + 1] = values.y;
    });
  }

  template <int kTiles>
  __device__ __forceinline__ void store(const Accumulator (&in)[kTiles]) const {
    each_pair<kTiles>([&](int tile, int i, Pair* pair, bool exists) {
      if (!exists) return;
      if constexpr (kIsFloat<T>) {
        *pair = make_float2(in[tile][i], in[tile][i + 1]);
      } else {
        *pair = pack_pair<T>(in[tile][i], in[tile][i + 1]);
      }
    });
  }

  // Brings the first tile of a float matrix into L2, ahead of a load.
  __device__ __forceinline__ void prefetch() const {
    const int row = threadIdx.x % kWarpgroupThreads / 2, column = threadIdx.x % 2 * kTileSize / 2;
    if (row < rows && column < columns) ptx::prefetch_l2(data + row * stride + column);
  }

  // Adds the matrix, or its transpose, to `values`.
  template <bool kTransposed>
  __device__ __forceinline__ void add_to(Accumulator& values) const {
    Accumulator terms[1];
    if constexpr (kTransposed) {
      each_transposed(
          [&](int i, const float* value, bool exists) { terms[0][i] = exists ? *value : 0.0f; });
    } else {
      load(terms);
    }
    unrolled<kThreadValues>([&](int i) { values[i] += terms[0][i]; });
  }

  template <bool kTransposed>
  __device__ __forceinline__ void store(const Accumulator& values) const {
    if constexpr (kTransposed) {
      each_transposed([&](int i, float* value, bool exists) {
        if (exists) *value = values[i];
      });
    } else {
      const Accumulator one[] = {values};
      store(one);
    }
  }

  // Calls body(tile, index of the pair's first value, address, whether it exists).
  template <int kTiles, typename Body>
  __device__ __forceinline__ void each_pair(Body body) const {
    unrolled<2>([&](int half) {
      T* row = data + own_row(half) * stride + first_column();
      const int limit = own_row(half) < rows ? columns - first_column() : 0;
      unrolled<kTiles * 8>([&](int j) {
        body(j / 8, j % 8 * 4 + 2 * half, reinterpret_cast<Pair*>(row + 8 * j), 8 * j < limit);
      });
    });
  }

 private:
  template <typename Body>
  __device__ __forceinline__ void each_transposed(Body body) const {
    float* first = data + first_column() * stride + own_row(0);
    unrolled<kThreadValues>([&](int i) {
      body(i, first + column_step(i) * stride + 8 * half_of(i),
           column_of(i) < rows && own_row(half_of(i)) < columns);
    });
  }
};

using FloatMatrix = GlobalMatrix<float>;

// A GlobalMatrix of either 16-bit type, which is known only at run time.
struct NarrowMatrix {
  GlobalMatrix<uint16_t> bits;
  bool is_float16;

  template <int kTiles>
  __device__ __forceinline__ void load(Accumulator (&out)[kTiles]) const {
    if (bits.rows <= 0) return unrolled<kTiles>([&](int tile) { out[tile].clear(); });
    bits.each_pair<kTiles>([&](int tile, int i, const uint32_t* pair, bool exists) {
      const uint32_t word = exists ? *pair : 0;
      const float2 values =
          is_float16 ? widen_pair<DType::kFloat16>(word) : widen_pair<DType::kBFloat16>(word);
      out[tile][i] = values.x;
      out[tile][i + 1] = values.y;
    });
  }

  template <int kTiles>
  __device__ __forceinline__ void store(const Accumulator (&in)[kTiles]) const {
    if (bits.rows <= 0) return;
    is_float16 ? as<__half>().store(in) : as<__nv_bfloat16>().store(in);
  }

 private:
  template <typename T>
  __device__ __forceinline__ GlobalMatrix<T> as() const {
    return {reinterpret_cast<T*>(bits.data), bits.stride, bits.rows, bits.columns};
  }
};

}  // namespace ssm::cuda::tiles

// Matrices of 64 x 64 values, each handled by one warpgroup. A Tile lies in shared memory, an
// Accumulator holds float32 sums in registers, and a Fragment holds a product's left operand in
// registers.
//
// In registers, warp w has rows 16w to 16w + 15, and a thread has 16 columns of two of those rows.
// wgmma and mma.sync both use this layout.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/math.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/matrix.cuh"
#include "params/inline.h"

namespace ssm::cuda::tiles {

inline constexpr int kTileSize = 64;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
inline constexpr int kThreadValues = kTileSize * kTileSize / kWarpgroupThreads;

template <typename T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_in_warpgroup() {
  return threadIdx.x / kWarpSize % kWarpgroupWarps;
}

// Shows the compiler that a value is the same for the whole warp.
__device__ __forceinline__ int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int warpgroup() { return warp_uniform(threadIdx.x / kWarpgroupThreads); }

// Each warpgroup has a named barrier of its own.
__device__ __forceinline__ void sync_warpgroup() {
  ptx::sync_named_barrier(1 + threadIdx.x / kWarpgroupThreads, kWarpgroupThreads);
}

// These say where a thread's value i lies. Its half is 0 for the thread's first row, and 1 for the
// second.
__device__ __forceinline__ int half_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int own_row(int half) {
  return 16 * warp_in_warpgroup() + lane() / 4 + 8 * half;
}
__device__ __forceinline__ int first_column() { return 2 * (lane() % 4); }
__device__ __forceinline__ int column_step(int i) { return 8 * (i / 4) + i % 2; }
__device__ __forceinline__ int column_of(int i) { return first_column() + column_step(i); }

// Returns which of the 16 columns of a thread's row holds its value i.
__device__ __forceinline__ int place_in_row(int i) { return i / 4 * 2 + i % 2; }

// Returns the column of value i minus its row, as a constant for each i plus one number per thread.
__device__ __forceinline__ int above_diagonal(int i) {
  return column_step(i) - 8 * half_of(i) + (first_column() - own_row(0));
}

template <int kCount, typename Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// Calls body with `value`, which is below kLimit, as a std::integral_constant.
template <int kLimit, typename Body>
__device__ __forceinline__ void with_constant(int value, Body body) {
  if constexpr (kLimit > 1) {
    if (value != kLimit - 1) return with_constant<kLimit - 1>(value, body);
  }
  body(std::integral_constant<int, kLimit - 1>{});
}

// Calls body(i) for the thread's four values that lie in diagonal blocks of 8 x 8.
template <typename Body>
__device__ __forceinline__ void each_near_diagonal(int warp, Body body) {
  with_constant<kWarpgroupWarps>(warp, [&](auto own) {
    unrolled<4>([&](int j) { body(8 * decltype(own)::value + j / 2 * 6 + j % 2); });
  });
}

// Sums over the four lanes that share two rows. An even lane gets the total of the first row, and
// an odd lane that of the second.
__device__ __forceinline__ float sum_rows(const float (&of_half)[2]) {
  return sum_pair(fold_pair(of_half[0], of_half[1], 1), 2);
}

// Sums each term over the eight lanes that share its column. A lane gets an eighth of the totals,
// the one numbered lane / 4, in its first terms.
template <int kCount>
__device__ __forceinline__ void sum_columns(float (&terms)[kCount]) {
  static_assert(kCount % 8 == 0);
  unrolled<kCount / 2>([&](int i) { terms[i] = fold_pair(terms[i], terms[i + kCount / 2], 16); });
  unrolled<kCount / 4>([&](int i) { terms[i] = fold_pair(terms[i], terms[i + kCount / 4], 8); });
  unrolled<kCount / 8>([&](int i) { terms[i] = fold_pair(terms[i], terms[i + kCount / 8], 4); });
}

// A factor for each of the thread's two rows.
struct RowFactors {
  float of_half[2] = {1.0f, 1.0f};

  __device__ __forceinline__ RowFactors operator*(const RowFactors& other) const {
    return {{of_half[0] * other.of_half[0], of_half[1] * other.of_half[1]}};
  }

  __device__ __forceinline__ RowFactors operator*(float factor) const {
    return *this * RowFactors{{factor, factor}};
  }
};

struct Accumulator {
  float v[kThreadValues];

  __device__ __forceinline__ float& operator[](int i) { return v[i]; }
  __device__ __forceinline__ float operator[](int i) const { return v[i]; }

  __device__ __forceinline__ void clear() {
    unrolled<kThreadValues>([&](int i) { v[i] = 0.0f; });
  }

  __device__ __forceinline__ void operator*=(float factor) {
    unrolled<kThreadValues>([&](int i) { v[i] *= factor; });
  }

  __device__ __forceinline__ void operator*=(const RowFactors& factors) {
    unrolled<kThreadValues>([&](int i) { v[i] *= factors.of_half[half_of(i)]; });
  }
};

// Returns the diagonal's element in the thread's first row to an even lane, and that in the second
// row to an odd lane, as sum_rows does.
__device__ __forceinline__ float diagonal_of(const Accumulator& values) {
  float own[2];
  unrolled<2>([&](int half) {
    float pair[2];
    unrolled<2>([&](int i) {
      pair[i] = values[6 * half + i];
      unrolled<kWarpgroupWarps - 1>([&](int w) {
        pair[i] = warp_in_warpgroup() > w ? values[8 * (w + 1) + 6 * half + i] : pair[i];
      });
    });
    const int row = lane() / 4;
    own[half] = __shfl_sync(kAllLanes, row % 2 ? pair[1] : pair[0], 4 * row + row / 2);
  });
  return lane() % 2 ? own[1] : own[0];
}

template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
  constexpr DType kType = std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16;
  return narrow_pair<kType>(low, high);
}

template <typename T>
__device__ __forceinline__ float unpack_pair(uint32_t pair, int which) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 halves = reinterpret_cast<const __half2&>(pair);
    return which ? __high2float(halves) : __low2float(halves);
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
  }
}

template <typename T>
struct Fragment {
  uint32_t words[kThreadValues * sizeof(T) / 4];

  Fragment() = default;

  // Rounds each value times the factor of its row.
  __device__ __forceinline__ explicit Fragment(const Accumulator& values,
                                               const RowFactors& factors = {}) {
    const auto scaled = [&](int i) { return values[i] * factors.of_half[half_of(i)]; };
    if constexpr (kIsFloat<T>) {
      unrolled<kThreadValues>([&](int i) { words[i] = __float_as_uint(scaled(i)); });
    } else {
      unrolled<kThreadValues / 2>(
          [&](int i) { words[i] = pack_pair<T>(scaled(2 * i), scaled(2 * i + 1)); });
    }
  }

  __device__ __forceinline__ Fragment(const Accumulator& values, float factor)
      : Fragment(values, RowFactors{{factor, factor}}) {}

  __device__ __forceinline__ Accumulator widen() const {
    Accumulator values;
    unrolled<kThreadValues>([&](int i) { values[i] = (*this)[i]; });
    return values;
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kIsFloat<T>) {
      return __uint_as_float(words[i]);
    } else {
      return unpack_pair<T>(words[i / 2], i % 2);
    }
  }
};

// With 16-bit types neither layout has bank conflicts, whether it is read by rows or by columns.
// Tiles of float are always swizzled, as two halves of 32 columns that lie one after the other.
enum class Layout {
  // TMA's 128-byte swizzle: a row has 128 bytes, and its 16-byte vectors are permuted.
  kSwizzled,
  // Core matrices of 8 x 8, without a swizzle. Each is one register of a warp, so it can go
  // straight to global memory. They follow one another downwards, so that the first columns are the
  // first bytes.
  kCoreMatrices,
};

// A tile starts on a multiple of 1024 bytes. Its transpose is a view of the same memory.
template <typename T, Layout kLayout = Layout::kSwizzled, bool kTransposed = false>
struct Tile {
  using Element = T;
  static constexpr int kBytes = kTileSize * kTileSize * sizeof(T);

  char* data;

  // Returns the tile that lies `index` tiles after this one.
  SSM_ANY_DEVICE Tile operator[](int index) const { return {data + index * kBytes}; }

  __device__ __forceinline__ Tile<T, kLayout, !kTransposed> t() const { return {data}; }

  // Returns the address of the element (row + rows, column + columns) as stored. `rows` is a
  // multiple of 8, and `columns` is a multiple of 8 that shares no bit with `column`. If those two
  // are constants, they cost next to nothing.
  template <typename Word>
  __device__ __forceinline__ Word* at(int row, int column, int rows = 0, int columns = 0) const {
    int offset;
    if constexpr (kIsFloat<T>) {
      offset = ((row * 128 + (column % 32 * 4 ^ row % 8 * 16)) ^ columns % 32 * 4) + rows * 128 +
               (column / 32 + columns / 32) * (kBytes / 2);
    } else if constexpr (kLayout == Layout::kSwizzled) {
      offset = ((row * 128 + (column * 2 ^ row % 8 * 16)) ^ columns * 2) + rows * 128;
    } else {
      offset = (row + rows) * 16 + column / 8 * 1024 + column % 8 * 2 + columns * 128;
    }
    return reinterpret_cast<Word*>(data + offset);
  }

  __device__ __forceinline__ T& element(int row, int column) const {
    return kTransposed ? *at<T>(column, row) : *at<T>(row, column);
  }

  // Returns this lane's address for an ldmatrix or stmatrix of the warp's rows and 16 columns.
  __device__ __forceinline__ uint4* matrix_row(int columns) const {
    const int row = 16 * warp_in_warpgroup() + (lane() & 8);
    const int column = lane() / 16 * 8;
    return kTransposed ? at<uint4>(column + lane() % 8, row, columns, 0)
                       : at<uint4>(row + lane() % 8, column, 0, columns);
  }

  // Returns where the thread's value i lies in a tile of float.
  __device__ __forceinline__ float* value(int i) const {
    return kTransposed ? at<float>(first_column() + i % 2, own_row(half_of(i)), i / 4 * 8, 0)
                       : at<float>(own_row(0), first_column(), 8 * half_of(i), i / 4 * 8) + i % 2;
  }

  // A 16-bit tile can give only kColumns columns from `first` on, as a Fragment's first ones.
  template <int kColumns = kTileSize>
  __device__ __forceinline__ Fragment<T> load(int first = 0) const {
    Fragment<T> out;
    if constexpr (!kIsFloat<T>) {
      unrolled<kColumns / 16>([&](int k) {
        uint32_t words[4];
        ptx::load_matrices<kTransposed>(words, matrix_row(first + 16 * k));
        unrolled<4>([&](int i) { out.words[4 * k + i] = words[i]; });
      });
    } else if constexpr (kTransposed) {
      unrolled<kThreadValues>([&](int i) { out.words[i] = __float_as_uint(*value(i)); });
    } else {
      unrolled<kThreadValues / 2>([&](int i) {
        const uint2 pair = *reinterpret_cast<const uint2*>(value(2 * i));
        out.words[2 * i] = pair.x;
        out.words[2 * i + 1] = pair.y;
      });
    }
    return out;
  }

  // This uses plain stores, so the tile may lie in global memory. A 16-bit tile of core matrices
  // ends after the one that has column `width - 1`.
  __device__ __forceinline__ void store(const Fragment<T>& in, int width = kTileSize) const {
    if constexpr (kIsFloat<T> && kTransposed) {
      unrolled<kThreadValues>([&](int i) { *value(i) = in[i]; });
    } else if constexpr (kIsFloat<T>) {
      unrolled<kThreadValues / 2>([&](int i) {
        *reinterpret_cast<float2*>(value(2 * i)) = make_float2(in[2 * i], in[2 * i + 1]);
      });
    } else if constexpr (kTransposed) {
      const int column = 16 * warp_in_warpgroup() + first_column();
      unrolled<kThreadValues / 2>([&](int i) {
        *at<uint32_t>(lane() / 4, column, i / 2 * 8, i % 2 * 8) =
            ptx::transpose_matrix(in.words[i]);
      });
    } else {
      unrolled<kThreadValues / 2>([&](int i) {
        if (i / 2 * 8 >= width) return;
        *at<uint32_t>(own_row(0), first_column(), i % 2 * 8, i / 2 * 8) = in.words[i];
      });
    }
  }
};

}  // namespace ssm::cuda::tiles

// Products of matrices with a batch of vectors, for single steps:
//
//   sum[vector, row] = the sum over terms of scale * (matrix @ vector)[row]
//
// A tile is 4 rows by 8 vectors. Lanes lie along the matrix's columns, and in the end each has one
// of the tile's sums. With few tiles all the warps of a block share one, so that a step at batch 1
// waits for memory about once.
#pragma once

#include <algorithm>

#include "cuda/common/math.cuh"
#include "cuda/common/view.cuh"

namespace ssm::cuda::row_dots {

// An Operand is a matrix of real numbers. If its tensor is complex, either the rows or the columns
// alternate between real and imaginary parts.
struct Operand : DeviceView<2, Strides::kBytes> {
  enum Pairs { kRows, kColumns };

  alignas(8) int row_pairs = 0;  // One load fetches this and the next.
  int column_pairs = 0;

  Operand() = default;
  Operand(const TensorView& tensor, Pairs pairs = kColumns)
      : DeviceView(tensor, DType::kComplex64),
        row_pairs(tensor.is_complex() && pairs == kRows),
        column_pairs(tensor.is_complex() && pairs == kColumns) {
    if (tensor.is_complex()) dtype = DType::kFloat32;
  }

  __device__ __forceinline__ const char* row(int64_t i) const {
    return bytes() + (i >> row_pairs) * stride[0] + (i & row_pairs) * sizeof(float);
  }

  __device__ __forceinline__ int64_t column(int64_t i) const {
    return (i >> column_pairs) * stride[1] + (i & column_pairs) * sizeof(float);
  }
};

struct Term {
  Operand matrix, vectors;
  int64_t columns = 0;
  float even_scale = 1.0f, odd_scale = 1.0f;  // These scale the even and the odd columns.
};

inline constexpr int kRows = 4;
inline constexpr int kVectors = 8;
inline constexpr int kWarps = 8;

struct Problem {
  Term terms[2];
  int64_t rows, vectors;
};

// Every lane of a warp calls finish(sum, vector, row, exists). Rows 2i and 2i + 1 are neighbours.
template <typename Finish>
struct Args {
  Problem problem;
  Finish finish;
  int64_t row_tiles;
  int tile_warps;
};

template <bool kFloats>
__device__ __forceinline__ void add_term(float (&sums)[kWarpSize], const Problem& p,
                                         const Term& term, int64_t first_row, int64_t first_vector,
                                         int first, int stride) {
  const char* lines[kRows + kVectors];
#pragma unroll
  for (int i = 0; i < kRows; ++i) lines[i] = term.matrix.row(min(first_row + i, p.rows - 1));
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    lines[kRows + i] = term.vectors.row(min(first_vector + i, p.vectors - 1));
  const float scale = first % 2 ? term.odd_scale : term.even_scale;
#pragma unroll 2
  for (int64_t column = first; column < term.columns; column += stride) {
    float values[kRows + kVectors];
#pragma unroll
    for (int i = 0; i < kRows + kVectors; ++i) {
      const Operand& operand = i < kRows ? term.matrix : term.vectors;
      const char* at = lines[i] + operand.column(column);
      values[i] = kFloats ? *reinterpret_cast<const float*>(at)
                          : Fetched::from(at, operand.dtype, true).widen(operand.dtype);
    }
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i)
      sums[i] += scale * values[i % kRows] * values[kRows + i / kRows];
  }
}

// Leaves in sums[0] of lane i the total over the warp of sums[i].
template <int kHalf = kWarpSize / 2>
__device__ __forceinline__ void fold(float (&sums)[kWarpSize]) {
#pragma unroll
  for (int i = 0; i < kHalf; ++i) sums[i] = fold_pair(sums[i], sums[i + kHalf], kHalf);
  if constexpr (kHalf > 1) fold<kHalf / 2>(sums);
}

template <typename Finish>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    kernel(const __grid_constant__ Args<Finish> args) {
  __shared__ float parts[kWarps][kWarpSize];
  const Problem& p = args.problem;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const bool shared = args.tile_warps > 1;
  const int64_t tile = shared ? blockIdx.x : int64_t{blockIdx.x} * kWarps + warp;
  const int64_t first_vector = tile / args.row_tiles * kVectors;
  const int64_t first_row = tile % args.row_tiles * kRows;

  float sums[kWarpSize] = {};
#pragma unroll 1
  for (const Term& term : p.terms) {
    const int first = shared ? threadIdx.x : lane, stride = args.tile_warps * kWarpSize;
    if (term.matrix.dtype == DType::kFloat32 && term.vectors.dtype == DType::kFloat32) {
      add_term<true>(sums, p, term, first_row, first_vector, first, stride);
    } else {
      add_term<false>(sums, p, term, first_row, first_vector, first, stride);
    }
  }
  fold(sums);
  if (shared) {
    parts[warp][lane] = sums[0];
    __syncthreads();
    if (warp > 0) return;
#pragma unroll
    for (int i = 1; i < kWarps; ++i) sums[0] += parts[i][lane];
  }
  const int64_t vector = first_vector + lane / kRows, row = first_row + lane % kRows;
  args.finish(sums[0], vector, row, vector < p.vectors && row < p.rows);
}

template <typename Finish>
void run(const Problem& problem, const Finish& finish, StreamHandle stream) {
  // A call counts as having few tiles up to a limit, which rises with the length of the rows.
  const int64_t few_tiles =
      std::max<int64_t>(384, 2 * (problem.terms[0].columns + problem.terms[1].columns));
  const int64_t row_tiles = ceil_div(problem.rows, kRows);
  const int64_t tiles = row_tiles * ceil_div(problem.vectors, kVectors);
  const int tile_warps = tiles <= few_tiles ? kWarps : 1;
  launch(kernel<Finish>, {ceil_div(tiles * tile_warps, kWarps), kWarps * kWarpSize}, stream,
         Args<Finish>{problem, finish, row_tiles, tile_warps});
}

// This epilogue stores y = sum + D * x, where D is one number for each row, or absent.
struct Readout {
  DeviceView<2> x, y;
  DeviceView<1> D;

  Readout(const TensorView& x, const TensorView& D, const TensorView& y) : x(x), y(y), D(D) {}

  __device__ __forceinline__ void operator()(float sum, int64_t vector, int64_t row,
                                             bool exists) const {
    if (exists) y.store(D.data ? fmaf(D.load(row), x.load(vector, row), sum) : sum, vector, row);
  }
};

}  // namespace ssm::cuda::row_dots

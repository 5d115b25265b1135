// Products of small matrices, in blocks that stay in registers.
#pragma once

#include "cpu/simd/vec.h"

namespace ssm::cpu::SSM_CPU_ISA {

// A matrix whose rows are whole vectors. A column is one vector wide.
template <typename V>
struct VectorMatrixOf {
  V* data;
  int64_t columns;

  V* operator[](int64_t row) const { return data + row * columns; }
};

// A matrix that is read an element at a time, so that any strides will do.
template <typename T>
struct ScalarMatrixOf {
  const T* data;
  int64_t row_stride, column_stride;

  ScalarMatrixOf(const T* data, int64_t row_stride, int64_t column_stride)
      : data(data), row_stride(row_stride), column_stride(column_stride) {}
  ScalarMatrixOf(VectorMatrixOf<Vec> m)
      : ScalarMatrixOf(reinterpret_cast<const float*>(m.data), m.columns * kLanes, 1) {}

  ScalarMatrixOf transposed() const { return {data, column_stride, row_stride}; }
};

// The part of the left factor that is not zero. The zeros must be there: only some are skipped.
enum class Part { kAll, kLower, kUpper };

struct NoTick {
  void operator()() const {}
};

// V is a vector of T.
template <typename T, typename V>
struct ProductOf {
  ScalarMatrixOf<T> left;
  VectorMatrixOf<V> right;
  int64_t rows, depth, columns;
  Part part = Part::kAll;

  // Calls take(row, column, vector) for each vector of the result, and tick() every few dozen
  // cycles. A bound on the columns spares the code for wider blocks.
  template <int kMostColumns = 4, typename Take, typename Tick = NoTick>
  void for_each(Take take, Tick tick = {}) const {
    constexpr int kSums = kLanes == 16 ? 16 : 8;  // Half of the registers.
    int64_t column = 0;
    if constexpr (kSums == 16 && kMostColumns >= 4) column = panels<4, 4>(*this, 0, take, tick);
    column = panels<kSums / 2, 2>(*this, column, take, tick);
    panels<kSums / 2, 1>(*this, column, take, tick);
  }

 private:
  // Out of line and by value, so that the strides stay in registers.
  template <int kRows, int kColumns, typename Take, typename Tick>
  __attribute__((noinline)) static int64_t panels(ProductOf p, int64_t column, Take take,
                                                  Tick tick) {
    for (; column + kColumns <= p.columns; column += kColumns) {
      int64_t row = 0;
      for (; row + kRows <= p.rows; row += kRows)
        p.template block<kRows, kColumns>(row, column, take, tick);
      for (; row < p.rows; ++row) p.template block<1, kColumns>(row, column, take, tick);
    }
    return column;
  }

  template <int kRows, int kColumns, typename Take, typename Tick>
  SSM_INLINE void block(int64_t row, int64_t column, Take& take, Tick& tick) const {
    const int64_t begin = part == Part::kUpper ? row : 0;
    const T* a = left.data + row * left.row_stride + begin * left.column_stride;
    const V* b = right[begin] + column;
    V sums[kRows][kColumns] = {};
    const auto add_term = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) sums[r][c] += a[r * left.row_stride] * b[c];
      }
      a += left.column_stride, b += right.columns;
    };
    int64_t terms = (part == Part::kLower ? row + kRows : depth) - begin;
    for (; terms >= 2; terms -= 2) tick(), add_term(), add_term();
    if (terms > 0) add_term();
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) take(row + r, column + c, sums[r][c]);
    }
  }
};

using VectorMatrix = VectorMatrixOf<Vec>;
using ScalarMatrix = ScalarMatrixOf<float>;
using Product = ProductOf<float, Vec>;

}  // namespace ssm::cpu::SSM_CPU_ISA

// The tokens of one row of an update, for offsets that the host can read and has checked.
#pragma once

#include "params/pool.h"

namespace ssm {

struct RowRange {
  int64_t batch, begin, length;
};

inline int64_t value_in_row(const TensorView& values, int64_t row) {
  return read_index(values, row * values.stride[0]);
}

// With cu_seqlens, the row after the last one has the padding that follows the offsets.
inline RowRange range_on_host(const PoolRows& rows, int64_t row) {
  const TensorView& offsets = rows.cu_seqlens;
  if (!offsets.present()) return {row, 0, rows.length};
  const auto offset = [&](int64_t i) {
    return i > rows.count ? rows.length : value_in_row(offsets, i);
  };
  return {0, offset(row), offset(row + 1) - offset(row)};
}

}  // namespace ssm

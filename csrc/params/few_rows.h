// y = x @ weight.T + bias
#pragma once

#include "params/tensor.h"

namespace ssm::few_rows {

// Beyond so many rows, torch's blocked products are faster.
inline constexpr int kMaxRows = 16;
inline constexpr int kMaxGpuRows = 4;

constexpr int max_rows(bool on_gpu) { return on_gpu ? kMaxGpuRows : kMaxRows; }

// x       (batch, length, inputs), with few rows in batch * length
// weight  (outputs, inputs), with contiguous rows
// bias    (outputs,). It may be absent.
// y       (batch, length, outputs), with contiguous rows
struct Params {
  TensorView x, weight, bias, y;

  int64_t rows() const { return x.size[0] * x.size[1]; }
  int64_t inputs() const { return x.size[2]; }
  int64_t outputs() const { return weight.size[0]; }
  // Such a weight stays in a GPU's L2 beside those of the kernels before and after it.
  bool has_small_weight() const {
    return outputs() * inputs() * element_bytes(weight.dtype) <= 16 << 20;
  }
  bool has_contiguous_weight_rows() const { return inputs() <= 1 || weight.stride[1] == 1; }
};

}  // namespace ssm::few_rows

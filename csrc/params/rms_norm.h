// The gated RMS norm. With u = x + residual, for each group of the last axis:
//
//   norm(v) = v / sqrt(mean(v^2) + eps) * weight + bias
//   y = norm(u * silu(z)), or norm(u) * silu(z)
#pragma once

#include "params/checker.h"

namespace ssm::rms_norm {

inline constexpr const char* kName = "rms_norm";

// Activations have the axes (outer, inner, groups, size), and parameters (groups, size).
struct Shape {
  int64_t outer, inner, groups, size;

  int64_t rows() const { return outer * inner; }
  int64_t width() const { return groups * size; }
};

// All but x may be absent.
struct Inputs {
  TensorView x, weight, bias, z, residual;
  float eps = 0;
  bool norm_before_gate = false;
};

struct ForwardParams {
  Shape shape;
  Inputs in;
  TensorView y;
  TensorView sum;  // u, if there is a residual.
};

// A gradient that is absent is not computed.
struct Gradients {
  TensorView x, weight, bias, z, residual;
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  TensorView grad_y;
  TensorView grad_sum;  // Absent means zero.
  Gradients grad;
};

// Checks all but the shapes of the activations, whose last axis has `width` elements. Returns the
// number of groups.
int64_t check(const Inputs& in, int64_t width, const int64_t* group_size);

}  // namespace ssm::rms_norm

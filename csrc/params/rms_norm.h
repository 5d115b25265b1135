// The gated RMS norm. With u = x + residual, for each group of the last axis:
//
//   norm(v) = v / sqrt(mean(v^2) + eps) * weight + bias
//   y = norm(u * silu(z)), or norm(u) * silu(z)
#pragma once

#include "params/tensor.h"

namespace ssm::rms_norm {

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
  // If present, the forward pass's y is written again. It may be grad_y, and needs a norm without a
  // bias.
  TensorView y;
};

// It sets the shape's groups and size. It leaves the results absent, and the tensors in the
// caller's shapes.
ForwardParams read(const Arguments& args);
float read_eps(const Arguments& args);

// These cut the last axis of each tensor into the groups, and complete the shape. The activations
// must have at most three axes.
ForwardParams in_groups(ForwardParams params);
BackwardParams in_groups(BackwardParams params);

}  // namespace ssm::rms_norm

// Copies between tensors of any type and strides.
#pragma once

#include "cuda/common/device.h"
#include "params/tensor.h"

namespace ssm::cuda {

// The shapes are equal but for the last axis. What `from` lacks, or all if it is absent, is zero.
void copy(const TensorView& to, const TensorView& from, StreamHandle stream);

struct Copy {
  TensorView to, from;
};

// These must not depend on each other, as they share their launches.
void copy(const Copy* copies, int count, StreamHandle stream);

}  // namespace ssm::cuda

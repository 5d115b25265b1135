// The gate's backward pass. All tensors have one shape and type, and whole pieces.
#pragma once

#include "cuda/common/device.h"
#include "params/tensor.h"

namespace ssm::cuda::chunk_scan {

// inner = grad_y silu(z) is the gradient of y before the gate. factor = grad_y silu'(z), which may
// be absent, times that y is the gradient of z.
void split_gate(const TensorView& inner, const TensorView& factor, const TensorView& grad_y,
                const TensorView& z, StreamHandle stream);

}  // namespace ssm::cuda::chunk_scan

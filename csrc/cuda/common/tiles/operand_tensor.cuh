// Tensors whose tiles go from memory straight into products.
#pragma once

#include "cuda/common/tiles/staged.cuh"

namespace ssm::cuda {

// For 16-bit products this is a Staged tensor. For float32 it is a copy in the workspace with twice
// the heads, in which the low parts of each head follow its high parts (split.cuh).
class OperandTensor {
 public:
  // `given` is (batch, length, heads, width).
  OperandTensor(const TensorView& given, DType type, Workspace& workspace, bool time_major);

  const TensorView& view() const { return parts_.present() ? parts_ : staged_.view(); }

  // The caller copies this in, and calls `split`. One of the two has nothing to do.
  const Staged& staged() const { return staged_; }
  static void split(const OperandTensor& first, const OperandTensor& second, StreamHandle stream);

 private:
  Staged staged_;
  TensorView parts_;
};

}  // namespace ssm::cuda

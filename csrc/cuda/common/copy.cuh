// Copies between tensors of any type and strides.
#pragma once

#include <initializer_list>

#include "cuda/common/device.h"
#include "params/tensor.h"
#include "params/workspace.h"

namespace ssm::cuda {

// The shapes are equal but for the last axis. What `from` lacks, or all if it is absent, is zero.
void copy(const TensorView& to, const TensorView& from, StreamHandle stream);

// A contiguous tensor shaped like `like`, with its last axis rounded up to whole 16-byte pieces.
TensorView take_padded(const TensorView& like, DType dtype, Workspace& workspace);

// A tensor as tile kernels need it: itself if it has this type and whole pieces, or else a copy.
class Staged {
 public:
  Staged(const TensorView& given, DType dtype, Workspace& workspace);

  static bool copies(const TensorView& given, DType dtype);

  const TensorView& view() const { return view_; }
  void copy_in(StreamHandle stream) const;
  static void copy_in(std::initializer_list<const Staged*> all, StreamHandle stream);
  void copy_out(StreamHandle stream) const;

 private:
  TensorView given_, view_;
  bool copied_;
};

}  // namespace ssm::cuda

// Copies between tensors of any type and strides.
#pragma once

#include <vector>

#include "cuda/common/device.h"
#include "params/tensor.h"
#include "params/workspace.h"

namespace ssm::cuda {

// The shapes are equal but for the last axis. What `from` lacks, or all if it is absent, is zero.
void copy(const TensorView& to, const TensorView& from, StreamHandle stream);

// A contiguous tensor shaped like `like`, with its last axis rounded up to whole 16-byte pieces.
// Here and below, `turned` says that this holds for tiles::as_stored of it.
TensorView take_padded(const TensorView& like, DType dtype, Workspace& workspace,
                       bool turned = false);

// A tensor as tile kernels need it: itself if it has this type and whole pieces, or else a copy.
class Staged {
 public:
  Staged(const TensorView& given, DType dtype, Workspace& workspace, bool turned = false);
  // One that is left as it is.
  explicit Staged(const TensorView& given) : given_(given), view_(given) {}

  static bool copies(const TensorView& given, DType dtype);

  const TensorView& view() const { return view_; }
  TensorView unpadded() const;

  friend void copy_in(const std::vector<const Staged*>& all, StreamHandle stream);
  friend void copy_out(const std::vector<const Staged*>& all, StreamHandle stream);

 private:
  TensorView given_, view_;
  bool turned_ = false, copied_ = false;
};

// The copies of one call share their launches.
void copy_in(const std::vector<const Staged*>& all, StreamHandle stream);
void copy_out(const std::vector<const Staged*>& all, StreamHandle stream);

}  // namespace ssm::cuda

// Decides, from a tensor's strides and alignment, how the kernels read or write it.
#pragma once

#include "cuda/selective_scan/args.cuh"

namespace ssm::cuda::selective_scan {

// A block starts at the first channel of a group, so every group must be aligned too.
inline bool has_aligned_vectors(const TensorView& view, const Shape& shape, bool along_time) {
  const TensorView by_group = unflatten(view, kChannelAxis, shape.groups);
  return is_aligned(along_time ? by_group : transpose(by_group, kChannelAxis + 1, kStepAxis + 1));
}

// Vectors run along the axis that is contiguous if they can be loaded whole. Otherwise they run
// across it, so that neighbouring lanes read neighbouring elements.
inline VectorOrder best_order(const TensorView& view, const Shape& shape) {
  const bool time_inside =
      shape.dim == 1 || (shape.length > 1 && view.stride[kStepAxis] <= view.stride[kChannelAxis]);
  const bool packed = has_aligned_vectors(view, shape, time_inside);
  return {time_inside == packed, packed};
}

// A Layout describes the activations of one launch, and notes whether PackedIo can serve them all.
class Layout {
 public:
  Layout(const Shape& shape, const TensorView& x, const TensorView& dt, bool reverse)
      : shape_(shape),
        dtype_(x.dtype),
        reverse_(reverse),
        order_(best_order(x, shape)),
        dt_order_(order_.along_time ? order_ : best_order(dt, shape)),
        packed_(x.dtype != DType::kFloat32) {}

  VectorOrder order() const { return order_; }
  VectorOrder dt_order() const { return dt_order_; }
  bool packed() const { return packed_ && !(reverse_ && dt_order_.along_time); }
  bool flipped() const { return packed_ && reverse_ && order_.along_time; }

  TiledView add(const TensorView& view, VectorOrder order) {
    if (!view.present()) return {};
    TiledView tiled(view);
    // An only step or channel may have any stride, and even a copy of no bytes must be aligned.
    if (shape_.length <= 1) tiled.stride[kStepAxis] = 0;
    if (shape_.dim <= 1) tiled.stride[kChannelAxis] = 0;
    tiled.stride[kTileAxis] = tiled.stride[kStepAxis] * (reverse_ ? -kTileSteps : kTileSteps);
    tiled.stride[kVectorAxis] = tiled.stride[order.along_time ? kStepAxis : kChannelAxis];
    tiled.aligned = has_aligned_vectors(view, shape_, order.along_time);
    const bool whole =
        (order.along_time ? shape_.length : shape_.group_channels()) % kVectorSize == 0;
    packed_ &= tiled.aligned && whole && view.dtype == dtype_;
    return tiled;
  }

 private:
  Shape shape_;
  DType dtype_;
  bool reverse_;
  VectorOrder order_, dt_order_;
  bool packed_;
};

}  // namespace ssm::cuda::selective_scan

// A tensor of shape (batch, length, heads, width), described for the copiers that cut tiles from
// it.
#pragma once

#include "cuda/common/alignment.h"
#include "cuda/ptx/tma.cuh"
#include "params/tensor.h"

namespace ssm::cuda::tiles {

// Returns whether the copiers can move this tensor: its last axis is contiguous, every row consists
// of whole and aligned 16-byte vectors, and TMA can express its strides.
bool is_tileable(const TensorView& view);

// Returns the tensor with its contiguous axis last. For a time-major one, time and width change
// places.
inline TensorView as_stored(const TensorView& view, bool time_major) {
  return time_major ? transpose(view, 1, 3) : view;
}

inline constexpr int kSwizzleBytes = 128;  // The size of a row of the boxes that TMA moves.

struct TiledTensor {
  ptx::TensorMap map{};  // Only TMA uses it.
  char* data = nullptr;
  int64_t batch_bytes = 0, step_bytes = 0, head_bytes = 0;
  int width = 0;  // It is zero for an absent tensor, which then reads as zero.
  DType dtype = DType::kFloat32;

  TiledTensor() = default;
  // `view` must be tileable as stored. Only TMA takes a time-major tensor. Its boxes must then
  // start on 16 bytes, and only the tensor's end may cut them short.
  TiledTensor(const TensorView& view, bool with_map, bool time_major = false);
};

// A box has up to 64 steps of one head, and 64 columns. The rest of a tile, and whatever lies
// beyond the tensor's width, is zero after a load and is left out of a store.
struct Box {
  int batch, start, steps, head, column;
};

}  // namespace ssm::cuda::tiles

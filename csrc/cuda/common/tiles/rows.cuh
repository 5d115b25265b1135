// A tensor (batch, length, heads, width) as tiles are cut from it.
#pragma once

#include "cuda/ptx/bulk.cuh"
#include "params/tensor.h"

namespace ssm::cuda::tiles {

inline constexpr int kPieceBytes = 16;

// Whether the last axis is contiguous, and every row consists of whole, aligned pieces.
bool has_whole_pieces(const TensorView& view);

// Such a tensor with time and width exchanged, if `turned`.
inline TensorView as_stored(const TensorView& view, bool turned) {
  return turned ? transpose(view, 1, 3) : view;
}

struct Rows {
  ptx::TensorMap map{};  // Only for the bulk copy engine.
  char* data = nullptr;
  int64_t batch_bytes = 0, step_bytes = 0, head_bytes = 0;
  int width = 0;  // It is zero for one that is absent.

  Rows() = default;
  // `view` has whole pieces as stored. One that is absent reads as zero. Only the bulk copy engine
  // takes a turned one, in boxes that start on a piece and are cut short by the tensor's end alone.
  Rows(const TensorView& view, bool with_map, bool turned = false);
};

// Up to 64 steps of one head, and 64 columns. The rest of a tile, and whatever lies beyond the
// width, is zero after a load and left out of a store.
struct Box {
  int batch, start, steps, head, column;
};

}  // namespace ssm::cuda::tiles

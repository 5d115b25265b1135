#include <algorithm>

#include "cuda/common/copy.cuh"
#include "cuda/common/tiles/rows.cuh"
#include "cuda/common/tiles/staged.cuh"

namespace ssm::cuda {

TensorView take_padded(const TensorView& like, DType dtype, Workspace& workspace, bool turned) {
  if (!like.present()) return like;
  const int64_t piece = tiles::kPieceBytes / element_bytes(dtype);
  TensorView view = tiles::as_stored(like, turned);
  int64_t& width = view.size[view.rank - 1];
  width = std::max<int64_t>(ceil_div(width, piece), 1) * piece;
  view.dtype = dtype;
  return tiles::as_stored(workspace.take_contiguous(view), turned);
}

Staged::Staged(const TensorView& given, DType dtype, Workspace& workspace, bool turned)
    : given_(given), turned_(turned), copied_(copies(tiles::as_stored(given, turned), dtype)) {
  view_ = copied_ ? take_padded(given, dtype, workspace, turned) : given;
}

bool Staged::copies(const TensorView& given, DType dtype) {
  return given.present() && !(given.dtype == dtype && tiles::has_whole_pieces(given));
}

TensorView Staged::unpadded() const {
  TensorView view = view_;
  std::copy_n(given_.size, given_.rank, view.size);
  return view;
}

void Staged::copy_all(std::initializer_list<List> lists, bool inward, StreamHandle stream) {
  CopyBatch batch(stream);
  for (const List list : lists) {
    for (const Staged* each : list) {
      if (!each->copied_) continue;
      const TensorView given = tiles::as_stored(each->given_, each->turned_);
      const TensorView view = tiles::as_stored(each->view_, each->turned_);
      inward ? batch.add(view, given) : batch.add(given, view);
    }
  }
  batch.finish();
}

}  // namespace ssm::cuda

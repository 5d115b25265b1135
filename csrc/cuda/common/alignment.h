// The test of whether a tensor can move in 16-byte accesses. This header needs no CUDA toolkit.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "params/tensor.h"

namespace ssm::cuda {

// The widest access that a thread can make has this many bytes.
inline constexpr int kAccessBytes = 16;

// The kernels that take any type move this many elements at a time, as one vector.
inline constexpr int kVectorSize = 8;

// What the length of a row must be a multiple of.
enum class RowLength { kAny, kWholeAccesses, kWholeVectors };

// Says whether the last axis is contiguous, and each of its rows starts on 16 bytes and has such a
// length. An absent tensor passes.
inline bool is_aligned(const TensorView& view, RowLength length = RowLength::kAny) {
  if (!view.present()) return true;
  const int last = view.rank - 1;
  const int64_t bytes = element_bytes(view.dtype);
  bool aligned =
      view.stride[last] == 1 && reinterpret_cast<uintptr_t>(view.data) % kAccessBytes == 0;
  for (int axis = 0; axis < last; ++axis) {
    aligned &= view.size[axis] <= 1 || view.stride[axis] * bytes % kAccessBytes == 0;
  }
  if (length == RowLength::kWholeAccesses) aligned &= view.size[last] * bytes % kAccessBytes == 0;
  if (length == RowLength::kWholeVectors) aligned &= view.size[last] % kVectorSize == 0;
  return aligned;
}

// The same for the longer rows that the axes from `first` on must form together.
inline bool is_aligned_from(TensorView view, int first) {
  const int last = view.rank - 1;
  for (int axis = last - 1; axis >= first; --axis) {
    if (view.size[axis] != 1 && view.stride[axis] != view.size[last]) return false;
    view.size[last] *= view.size[axis];
    view.size[axis] = 1;
  }
  return is_aligned(view);
}

// Says whether two tensors of one shape have one type, and contiguous rows that start at the same
// place within 16 bytes. That is so if the difference of their addresses is aligned.
inline bool are_aligned_alike(const TensorView& a, const TensorView& b) {
  const int last = a.rank - 1;
  TensorView difference = a;
  difference.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(a.data) -
                                            reinterpret_cast<uintptr_t>(b.data));
  for (int axis = 0; axis < last; ++axis) difference.stride[axis] -= b.stride[axis];
  return a.dtype == b.dtype && b.stride[last] == 1 && is_aligned(difference);
}

// In such a list the first tensor must be present, and the others may be absent.
using Views = std::initializer_list<const TensorView*>;

inline bool have_whole_vectors(Views views) {
  return std::all_of(views.begin(), views.end(), [](const TensorView* view) {
    return is_aligned(*view, RowLength::kWholeVectors);
  });
}

inline bool have_one_type(Views views) {
  return std::all_of(views.begin(), views.end(), [&](const TensorView* view) {
    return !view->present() || view->dtype == (*views.begin())->dtype;
  });
}

}  // namespace ssm::cuda

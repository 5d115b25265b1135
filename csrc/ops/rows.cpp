#include "ops/rows.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace ssm::ops {
namespace {

std::string shape_text(const Tensor& tensor) {
  return ssm::shape_text(tensor.sizes().data(), tensor.dim());
}

}  // namespace

Rows::Rows(const Call& call, const Tensor& x) : call_(call), x_(x) {
  if (x.dim() == 0) call.check().fail("x must have shape (..., width), got ()");
}

void Rows::add_input(const char* name, const OptionalTensor& tensor, TensorView& view) {
  view = call_.view(name, tensor);
  if (!view.present()) return;
  call_.check().floating(name, view);
  if (!tensor->sizes().equals(x_.sizes())) {
    call_.check().fail(std::string(name) + " must have the shape of x, " + shape_text(x_) +
                       ", got " + shape_text(*tensor));
  }
  entries_.push_back({*tensor, &view, false, {}});
}

void Rows::add_result(const Tensor& tensor, TensorView& view) {
  if (view.present()) entries_.push_back({tensor, &view, true, {}});
}

bool Rows::merges(int64_t outer, int64_t inner) const {
  return std::all_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    const auto strides = entry.tensor.strides();
    return strides[outer] == strides[inner] * x_.sizes()[inner];
  });
}

void Rows::stage(Entry& entry) const {
  const Tensor flat = call_.empty({x_.numel() / width(), width()}, entry.tensor.scalar_type());
  entry.copy = torch::stable::view(flat, x_.sizes());
  if (!entry.is_result) torch::stable::copy_(*entry.copy, entry.tensor);
  *entry.view = unsqueeze(call_.view("a copy", flat), 0);
}

void Rows::arrange(int64_t groups) {
  // Of the inner run of axes and the outer one: its rows, and the axis that has their stride.
  const int64_t last = x_.dim() - 1;
  int64_t rows[] = {1, 1}, axes[] = {last, last}, runs = 0;
  for (int64_t axis = last - 1, previous = last; axis >= 0 && runs <= 2; --axis) {
    if (x_.sizes()[axis] == 1) continue;
    if (runs == 0 || (x_.numel() > 0 && !merges(axis, previous))) {
      if (++runs > 2) break;
      axes[runs - 1] = axis;
    }
    rows[runs - 1] *= x_.sizes()[axis], previous = axis;
  }
  for (Entry& entry : entries_) {
    TensorView& view = *entry.view;
    const auto strides = entry.tensor.strides();
    view = {view.data,
            view.dtype,
            3,
            {rows[1], rows[0], width()},
            {strides[axes[1]], strides[axes[0]], strides[last]}};
    if (runs > 2) stage(entry);
    view = unflatten(view, 2, groups);
  }
}

void Rows::finish() {
  for (Entry& entry : entries_) {
    if (entry.copy && entry.is_result) torch::stable::copy_(entry.tensor, *entry.copy);
  }
}

}  // namespace ssm::ops

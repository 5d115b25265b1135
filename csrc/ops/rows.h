// Tensors of one shape and any rank, seen as rows of their last axis.
#pragma once

#include "ops/tensors.h"

namespace ssm::ops {

// Merges their leading axes into two. Where the strides forbid that, it works on copies.
class Rows {
 public:
  // Throws if x has no axis.
  Rows(const Call& call, const Tensor& x);

  int64_t width() const { return x_.sizes().back(); }

  // These note where a tensor's view belongs, and accept one that is absent. An input must be
  // floating, and have the shape of x.
  void add_input(const char* name, const OptionalTensor& tensor, TensorView& view);
  void add_result(const Tensor& tensor, TensorView& view);

  // Gives each view the axes (outer, inner, groups, size).
  void arrange(int64_t groups);

  // Call it when the results have been computed.
  void finish();

 private:
  struct Entry {
    Tensor tensor;
    TensorView* view;
    bool is_result;
    OptionalTensor copy;
  };

  bool merges(int64_t outer, int64_t inner) const;
  void stage(Entry& entry) const;

  const Call& call_;
  const Tensor& x_;
  std::vector<Entry> entries_;
};

}  // namespace ssm::ops

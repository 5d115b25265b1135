// What the bindings of the in-place operators share.
#pragma once

#include "ops/tensors.h"
#include "params/pool.h"

namespace ssm::ops {

struct SlotArguments {
  OptionalTensor state_indices, dst_indices;
  int64_t pad_index;

  explicit SlotArguments(Stack& stack)
      : state_indices(stack.next<OptionalTensor>()),
        dst_indices(stack.next<OptionalTensor>()),
        pad_index(stack.next<int64_t>()) {}

  Slots view(const Call& call, const OptionalTensor& has_initial_state = {}) const {
    return {call.view("state_indices", state_indices), call.view("dst_indices", dst_indices),
            call.view("has_initial_state", has_initial_state), pad_index};
  }
};

// The caller's `out`, which an overload takes as its last argument, or else a new result.
template <bool kGiven>
class Output {
 public:
  explicit Output(Stack& stack) : stack_(stack) {
    if (kGiven) tensor_ = stack.next<OptionalTensor>();
  }

  TensorView view(const Call& call, const Tensor& x) {
    if (!kGiven) return call.view("y", tensor_.emplace(call.empty_like(x)));
    if (!tensor_) call.check().fail("out must be a tensor, got None");
    const TensorView out = call.view_to_write("out", *tensor_);
    call.check().out("out", out, call.view("x", x));
    return out;
  }

  void give() const {
    if (!kGiven) stack_.give(*tensor_);
  }

 private:
  Stack& stack_;
  OptionalTensor tensor_;
};

}  // namespace ssm::ops

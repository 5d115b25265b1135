// One call of a torch operator: its arguments by name, its device and its results. Only the stable
// ABI is used.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "ops/schema.h"
#include "params/arguments.h"

namespace ssm::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::initializer_list<int64_t>;

DType dtype_of(ScalarType type);
TensorView view_of(const OptionalTensor& tensor);

// Calls one of torch's operators that returns one tensor. Every argument must be given.
template <typename... Args>
Tensor aten(const char* name, const char* overload, const Args&... args) {
  StableIValue stack[] = {torch::stable::detail::from(args)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

class Call : public Arguments {
 public:
  // Unboxes the arguments, calls the kernel and boxes its results. It throws std::logic_error if
  // the kernel has left an argument unread, or has made more or fewer results than the schema has.
  static void run(const Schema& schema, void (*kernel)(Call&), StableIValue* stack,
                  uint64_t arguments, uint64_t results);

  int32_t device_index() const { return device_index_; }
  const OptionalTensor& tensor(const char* name) const;
  std::optional<ScalarType> scalar_type(const char* name) const;

  // The stable ABI reports a failed allocation as "API call failed". These say "out of memory",
  // which is what batch-size finders and ssm_cuda's Python functions look for.
  Tensor empty(Sizes sizes, ScalarType dtype) const;
  Tensor empty_like(const Tensor& tensor, std::optional<ScalarType> dtype = std::nullopt) const;
  Tensor sum(const Tensor& a, const Tensor& b) const;

  // Calls body(memory) with so many bytes.
  template <typename Body>
  void with_workspace(int64_t bytes, Body body) const {
    if (bytes == 0) return body(nullptr);
    const Tensor workspace = empty({bytes}, ScalarType::Byte);
    body(workspace.data_ptr());
  }

  // Each of these adds the next result.
  const Tensor& add_result(Tensor tensor);
  TensorView new_result(Sizes sizes, ScalarType dtype = ScalarType::Float);
  TensorView new_result_like(const char* name, std::optional<ScalarType> dtype = std::nullopt);
  bool has_result(const char* name) const;

  // The argument `out` if the overload has one, and otherwise the next result. If `out` shares
  // memory with an input, this is a buffer that is copied there when the kernel returns.
  Tensor output_like(const Tensor& like, bool allow_same_view = false);
  void copy_afterwards(const Tensor& to, const Tensor& from) { copies_.emplace_back(to, from); }

  // A backward operator's result for the argument of this name. It is absent unless it is wanted.
  const OptionalTensor& gradient_tensor(const char* name);
  TensorView gradient(const char* name) { return view_of(gradient_tensor(name)); }

  // This is for a gradient that has been allocated in another way. It is null unless that is
  // wanted.
  OptionalTensor* gradient_result(const char* name);

 private:
  static constexpr int kMaxResults = 20;

  explicit Call(const Schema& schema) : Arguments(schema.label.c_str()), schema_(schema) {}

  void unbox(const StableIValue* stack);
  void describe_tensor(int index, Argument& argument);
  Tensor contiguous(const int64_t* sizes, int64_t rank, ScalarType dtype) const;
  Tensor allocate(const int64_t* sizes, const int64_t* strides, int64_t rank, ScalarType dtype,
                  int64_t elements) const;
  [[noreturn]] void out_of_memory(int64_t elements) const;

  const Schema& schema_;
  const char* device_owner_ = nullptr;  // The argument that decides the call's device.
  int32_t device_type_ = 0, device_index_ = 0;
  OptionalTensor tensors_[kCapacity], results_[kMaxResults];
  size_t result_count_ = 0;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

// The params of a backward pass begin like those of the forward pass.
template <typename Backward, typename Forward>
Backward backward_params(const Forward& forward) {
  Backward params{};
  params.shape = forward.shape;
  params.in = forward.in;
  return params;
}

// Those that the operator has.
ScanGradients scan_gradients(Call& call);

}  // namespace ssm::ops

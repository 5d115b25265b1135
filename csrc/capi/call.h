// Between a C caller's structs and the kernels' views. It trusts no number in them.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "capi/ssm_cuda.h"
#include "params/arguments.h"

namespace ssm::capi {

// Any other failure is std::invalid_argument, or else counts as SSM_CUDA_FAILED.
struct Failure : std::runtime_error {
  ssm_cuda_status status;

  Failure(ssm_cuda_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
};

// The size that a struct had when it was first released.
template <typename Struct>
inline constexpr size_t kFirstBytes = sizeof(Struct);
template <>
inline constexpr size_t kFirstBytes<ssm_cuda_context> = offsetof(ssm_cuda_context, batch_invariant);
template <>
inline constexpr size_t kFirstBytes<ssm_cuda_scan_args> =
    offsetof(ssm_cuda_scan_args, checkpoint_offsets);
template <>
inline constexpr size_t kFirstBytes<ssm_cuda_conv_args> =
    offsetof(ssm_cuda_conv_args, checkpoint_offsets);

class Call : public Arguments {
 public:
  using Tensors = std::initializer_list<std::pair<const char*, const ssm_cuda_tensor*>>;

  // A dry call only finds the size of its workspace, so its tensors may have no memory yet.
  Call(const char* op, bool is_dry, bool is_on_host);

  using Arguments::fail;
  [[noreturn]] void fail(ssm_cuda_status status, const std::string& message) const;

  // A program that was built with a later header may pass a longer struct, if it leaves the rest
  // zero. One that was built with an earlier header has a shorter struct, whose rest counts as
  // zero.
  template <typename Struct>
  Struct read(const char* name, const Struct* given) const {
    check_struct(name, given, kFirstBytes<Struct>, sizeof(Struct));
    Struct copy{};
    std::memcpy(&copy, given, std::min(given->struct_size, sizeof(Struct)));
    return copy;
  }

  void add_required(Tensors tensors);
  void add_optional(Tensors tensors);
  void add_integer(const char* name, int64_t value);
  void add_numbers(const char* name, std::initializer_list<double> values);

  // A tensor that is written, with the shape and type of the one named `like`.
  TensorView output(const char* name, const char* like) const;

 private:
  void check_struct(const char* name, const void* given, size_t first_bytes,
                    size_t known_bytes) const;
  void read_axes(const std::string& name, const ssm_cuda_tensor& tensor, TensorView& view) const;
  void add_tensor(const char* name, const ssm_cuda_tensor* given);

  bool is_dry_, is_on_host_;
  int tensor_count_ = 0;
  TensorView views_[kCapacity];  // These hold the arguments' sizes and strides.
};

// Stands in a dry run for memory that does not exist. Launchers take a null pointer for an absent
// tensor, and choose their kernels by alignment.
inline void* aligned_stand_in() { return reinterpret_cast<void*>(uintptr_t{1} << 20); }

}  // namespace ssm::capi

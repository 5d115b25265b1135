#include "capi/call.h"

#include <algorithm>

namespace ssm::capi {
namespace {

static_assert(SSM_CUDA_FLOAT32 == int(DType::kFloat32) &&
              SSM_CUDA_FLOAT16 == int(DType::kFloat16) &&
              SSM_CUDA_BFLOAT16 == int(DType::kBFloat16) && SSM_CUDA_INT32 == int(DType::kInt32) &&
              SSM_CUDA_INT64 == int(DType::kInt64) && SSM_CUDA_BOOL == int(DType::kBool) &&
              SSM_CUDA_COMPLEX64 == int(DType::kComplex64));

// More is a struct_size that was never set, and reading so far might crash.
constexpr size_t kMaxStructBytes = 1024;

// No address space is so large, and offsets in bytes then fit in 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 48;

bool fits(int64_t count, int64_t each) { return each == 0 || count <= kMaxElements / each; }

}  // namespace

Call::Call(const char* op, bool is_dry, bool is_on_host)
    : Arguments(op), is_dry_(is_dry), is_on_host_(is_on_host) {
  if (is_dry) ignore_addresses();
}

void Call::fail(ssm_cuda_status status, const std::string& message) const {
  throw Failure(status, std::string(op()) + ": " + message);
}

void Call::check_struct(const char* name, const void* given, size_t first_bytes,
                        size_t known_bytes) const {
  if (!given) fail(std::string(name) + " must not be NULL");
  const size_t size = *static_cast<const size_t*>(given);
  if ((size < known_bytes && size != first_bytes) || size > kMaxStructBytes) {
    fail(std::string("struct_size of ") + name + " must be its sizeof, " +
         std::to_string(known_bytes) + ", got " + std::to_string(size));
  }
  const auto* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + std::min(known_bytes, size), bytes + size,
                  [](char byte) { return byte != 0; })) {
    fail(SSM_CUDA_UNSUPPORTED, std::string(name) + " sets a field that version " +
                                   ssm_cuda_version() + " of the library does not have");
  }
}

void Call::read_axes(const std::string& name, const ssm_cuda_tensor& tensor,
                     TensorView& view) const {
  if (tensor.rank < 0 || tensor.rank > kMaxRank) {
    fail(name + " must have 0 to " + std::to_string(kMaxRank) + " axes, got " +
         std::to_string(tensor.rank));
  }
  if (tensor.rank > 0 && !tensor.sizes) fail("sizes of " + name + " must not be NULL");
  view.rank = tensor.rank;
  int64_t elements = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    const int64_t size = view.size[axis] = tensor.sizes[axis];
    const int64_t stride = view.stride[axis] = tensor.strides ? tensor.strides[axis] : elements;
    if (size < 0 || stride < 0 || !fits(size, elements) || !fits(size - 1, stride)) {
      fail(name + " must have sizes and strides that are neither negative nor beyond any " +
           "memory, got size " + std::to_string(size) + " and stride " + std::to_string(stride) +
           " on axis " + std::to_string(axis));
    }
    elements *= std::max<int64_t>(size, 1);
    if (stride > kMaxElements) view.stride[axis] = 0;  // No second element is reached by it.
  }
}

void Call::add_tensor(const char* name, const ssm_cuda_tensor* given) {
  const ssm_cuda_tensor tensor = read(name, given);
  if (tensor.dtype < 0 || tensor.dtype > SSM_CUDA_COMPLEX64) {
    fail(std::string(name) + " has the unknown dtype " + std::to_string(tensor.dtype));
  }
  Argument& argument = add(name);
  TensorView& view = views_[tensor_count_++];
  view.data = tensor.data;
  view.dtype = static_cast<DType>(tensor.dtype);
  read_axes(name, tensor, view);
  if (!view.data && std::count(view.size, view.size + view.rank, 0) == 0) {
    if (!is_dry_) fail(std::string("data of ") + name + " must not be NULL");
    view.data = aligned_stand_in();
  }
  const int64_t bytes = element_bytes(view.dtype);
  if (reinterpret_cast<uintptr_t>(view.data) % bytes != 0) {
    fail(std::string("data of ") + name + " must be aligned to its elements' " +
         std::to_string(bytes) + " bytes");
  }
  argument.present = true;
  argument.dtype = view.dtype;
  argument.data = view.data;
  argument.element_bytes = bytes;
  argument.rank = view.rank;
  argument.sizes = view.size;
  argument.strides = view.stride;
  argument.is_readable = is_on_host_ && !is_dry_;
}

void Call::add_required(Tensors tensors) {
  for (const auto& [name, tensor] : tensors) add_tensor(name, tensor);
}

void Call::add_optional(Tensors tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor) add_tensor(name, tensor);
  }
}

void Call::add_integer(const char* name, int64_t value) {
  Argument& option = add(name);
  option.present = true;
  option.integer = value;
}

void Call::add_numbers(const char* name, std::initializer_list<double> values) {
  Argument& option = add(name);
  option.present = true;
  option.integer = values.size();
  std::copy(values.begin(), values.end(), option.numbers);
}

TensorView Call::output(const char* name, const char* like) const {
  return result(name, floating(like)).is_exclusive();
}

}  // namespace ssm::capi

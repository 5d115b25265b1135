#include "ops/call.h"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>

namespace ssm::ops {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

int32_t device_type_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

std::string device_text(int32_t type, int32_t index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? "cuda:" + std::to_string(index) : "another device";
}

bool has_falling_strides(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return !strides.empty() && strides.back() > 0 &&
         std::adjacent_find(strides.begin(), strides.end(), std::less_equal<>()) == strides.end();
}

// The C library maps large blocks anew each time, and faulting in their small pages would take
// longer than a kernel that is bound by memory.
Tensor in_huge_pages(Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kLarge = 32 << 20;
  const uintptr_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= kLarge && tensor.is_cpu()) {
    const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const uintptr_t first = (begin + kHugePage - 1) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), (begin + bytes - first) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

template <typename T>
std::optional<T> unbox_as(StableIValue value, bool is_optional) {
  return is_optional ? to<std::optional<T>>(value) : to<T>(value);
}

// Fills in an argument that is not a tensor.
void unbox_option(StableIValue value, const Schema::Parameter& parameter, Argument& option) {
  const auto assign = [&](const auto& unboxed, auto& field) {
    option.present = unboxed.has_value();
    if (unboxed) field = *unboxed;
  };
  const bool is_optional = parameter.is_optional;
  switch (parameter.type) {
    case Schema::Type::kInt: return assign(unbox_as<int64_t>(value, is_optional), option.integer);
    case Schema::Type::kBool: return assign(unbox_as<bool>(value, is_optional), option.integer);
    case Schema::Type::kFloat:
      return assign(unbox_as<double>(value, is_optional), option.numbers[0]);
    case Schema::Type::kFloatList: {
      std::vector<double> list;
      assign(unbox_as<std::vector<double>>(value, is_optional), list);
      option.integer = list.size();
      std::copy_n(list.begin(), std::min(list.size(), std::size(option.numbers)), option.numbers);
      return;
    }
    case Schema::Type::kScalarType: {
      ScalarType type = ScalarType::Undefined;
      assign(unbox_as<ScalarType>(value, is_optional), type);
      option.dtype = dtype_of(type);
      option.integer = static_cast<int64_t>(type);
      return;
    }
    case Schema::Type::kTensor: return;
  }
}

}  // namespace

DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Float: return DType::kFloat32;
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Int: return DType::kInt32;
    case ScalarType::Long: return DType::kInt64;
    case ScalarType::Bool: return DType::kBool;
    case ScalarType::ComplexFloat: return DType::kComplex64;
    case ScalarType::Double: return DType::kFloat64;
    default: return DType::kOther;
  }
}

TensorView view_of(const OptionalTensor& tensor) {
  TensorView view;
  if (!tensor) return view;
  // New results are written through this pointer too. They share memory with nothing.
  view.data = const_cast<void*>(tensor->const_data_ptr());
  view.dtype = dtype_of(tensor->scalar_type());
  view.rank = static_cast<int32_t>(tensor->dim());
  std::copy_n(tensor->sizes().data(), std::min(view.rank, kMaxRank), view.size);
  std::copy_n(tensor->strides().data(), std::min(view.rank, kMaxRank), view.stride);
  return view;
}

void Call::run(const Schema& schema, void (*kernel)(Call&), StableIValue* stack, uint64_t arguments,
               uint64_t results) {
  const auto require = [&](bool condition, const char* fault) {
    if (!condition) throw std::logic_error("The binding of " + schema.name + " " + fault);
  };
  require(arguments == schema.parameters.size() && results == schema.results.size(),
          "has misread its schema");
  Call call(schema);
  call.unbox(stack);
  kernel(call);
  // A later copy may fill the source of an earlier one.
  for (auto copy = call.copies_.rbegin(); copy != call.copies_.rend(); ++copy) {
    torch::stable::copy_(copy->first, copy->second);
  }
  require(!call.first_unread(), "has left an argument unread");
  const bool is_backward = call.find("output_mask").present;
  require(is_backward || call.result_count_ == results, "has made the wrong number of results");
  // Python sees an undefined tensor as None.
  for (size_t i = 0; i < results; ++i) {
    stack[i] = call.results_[i] ? from(*call.results_[i]) : from(Tensor());
  }
}

// The stack owns its values, so all are taken before any is refused.
void Call::unbox(const StableIValue* stack) {
  const int count = static_cast<int>(schema_.parameters.size());
  Argument* arguments[kCapacity];
  for (int i = 0; i < count; ++i) {
    const Schema::Parameter& parameter = schema_.parameters[i];
    arguments[i] = &add(parameter.name.c_str());
    unbox_option(stack[i], parameter, *arguments[i]);
    if (parameter.type != Schema::Type::kTensor) continue;
    tensors_[i] = unbox_as<Tensor>(stack[i], parameter.is_optional);
    if (tensors_[i] && !tensors_[i]->defined()) tensors_[i].reset();
  }
  for (int i = 0; i < count; ++i) {
    const Schema::Parameter& parameter = schema_.parameters[i];
    if (parameter.type != Schema::Type::kTensor) continue;
    if (!tensors_[i] && (!parameter.is_optional || parameter.is_written)) {
      fail(parameter.name + " must be a tensor, got None");
    }
    if (!tensors_[i]) continue;
    // Sharding and offloading free a parameter's storage between its uses, and keep its shape.
    int64_t bytes;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensors_[i]->get(), &bytes));
    if (bytes == 0 && tensors_[i]->numel() > 0) {
      fail(parameter.name + " must have memory, got a tensor whose storage is empty");
    }
    if (parameter.is_written) {
      tensors_[i]->mutable_data_ptr();  // A lazy clone now gets memory of its own.
    } else if (!device_owner_) {
      device_owner_ = arguments[i]->name;
      device_type_ = device_type_of(*tensors_[i]);
      device_index_ = tensors_[i]->get_device_index();
    }
  }
  for (int i = 0; i < count; ++i) {
    if (tensors_[i]) describe_tensor(i, *arguments[i]);
  }
}

void Call::describe_tensor(int index, Argument& argument) {
  const Tensor& tensor = *tensors_[index];
  const int32_t type = device_type_of(tensor);
  if (type != device_type_ || tensor.get_device_index() != device_index_) {
    fail(argument.name + (" must be on " + device_text(device_type_, device_index_)) + " like " +
         device_owner_ + ", got " + device_text(type, tensor.get_device_index()));
  }
  argument.present = true;
  argument.data = const_cast<void*>(tensor.const_data_ptr());
  argument.dtype = dtype_of(tensor.scalar_type());
  argument.element_bytes = element_bytes(argument.dtype);
  const auto sizes = tensor.sizes();
  argument.rank = sizes.size();
  argument.sizes = sizes.data();
  argument.strides = tensor.strides().data();
  argument.is_readable = type == aoti_torch_device_type_cpu();
}

const OptionalTensor& Call::tensor(const char* name) const {
  static const OptionalTensor absent;
  const int index = index_of(name);
  return index < 0 ? absent : tensors_[index];
}

std::optional<ScalarType> Call::scalar_type(const char* name) const {
  const std::optional<int64_t> number = integer(name);
  return number ? std::optional(static_cast<ScalarType>(*number)) : std::nullopt;
}

Tensor Call::empty(Sizes sizes, ScalarType dtype) const {
  return contiguous(sizes.begin(), sizes.size(), dtype);
}

Tensor Call::contiguous(const int64_t* sizes, int64_t rank, ScalarType dtype) const {
  int64_t strides[kMaxRank];
  int64_t elements = 1;
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = elements;
    elements *= std::max<int64_t>(sizes[axis], 1);
  }
  return allocate(sizes, strides, rank, dtype, elements);
}

Tensor Call::allocate(const int64_t* sizes, const int64_t* strides, int64_t rank, ScalarType dtype,
                      int64_t elements) const {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(rank, sizes, strides, to<int32_t>(from(dtype)), device_type_,
                               device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    out_of_memory(elements);
  }
  return in_huge_pages(Tensor(handle));
}

Tensor Call::empty_like(const Tensor& tensor, std::optional<ScalarType> dtype) const {
  // The dispatcher would be a large part of the cost of a single step. These two cases get the
  // strides that it would give, on axes of size 1 too.
  const int64_t* sizes = tensor.sizes().data();
  const int64_t rank = tensor.dim();
  const int64_t elements = tensor.numel();
  const ScalarType type = dtype.value_or(tensor.scalar_type());
  if (elements > 0 && tensor.is_contiguous()) {
    return allocate(sizes, tensor.strides().data(), rank, type, elements);
  }
  const bool sliced = elements > 0 && rank <= kMaxRank && has_falling_strides(tensor);
  if (sliced) return contiguous(sizes, rank, type);
  StableIValue stack[] = {from(tensor),       from(dtype),        from(std::nullopt),
                          from(std::nullopt), from(std::nullopt), from(std::nullopt)};
  if (torch_call_dispatcher("aten::empty_like", "", stack, TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS) {
    out_of_memory(tensor.numel());
  }
  return in_huge_pages(to<Tensor>(stack[0]));
}

// The stable ABI has a subtraction with a factor, and no addition.
Tensor Call::sum(const Tensor& a, const Tensor& b) const {
  AtenTensorHandle handle;
  const AOTITorchError status = aoti_torch_aten_subtract_Tensor(a.get(), b.get(), -1.0, &handle);
  if (status != AOTI_TORCH_SUCCESS) empty_like(a);  // It throws if memory is the cause.
  TORCH_ERROR_CODE_CHECK(status);
  return Tensor(handle);
}

const Tensor& Call::add_result(Tensor tensor) {
  if (result_count_ == kMaxResults) throw std::logic_error("ssm_cuda: a call has too many results");
  return results_[result_count_++].emplace(std::move(tensor));
}

TensorView Call::new_result(Sizes sizes, ScalarType dtype) {
  return view_of(add_result(empty(sizes, dtype)));
}

TensorView Call::new_result_like(const char* name, std::optional<ScalarType> dtype) {
  return view_of(add_result(empty_like(*tensor(name), dtype)));
}

bool Call::has_result(const char* name) const {
  return std::count(schema_.results.begin(), schema_.results.end(), name) > 0;
}

Tensor Call::output_like(const Tensor& like, bool allow_same_view) {
  const OptionalTensor& out = tensor("out");
  if (!out) return add_result(empty_like(like));
  if (!sharing_memory(find("out"), allow_same_view)) return *out;
  const Tensor buffer = empty_like(like);
  copy_afterwards(*out, buffer);
  return buffer;
}

OptionalTensor* Call::gradient_result(const char* name) {
  const int64_t mask = *integer("output_mask");
  if (!tensor(name)) return nullptr;
  for (size_t i = 0; i < schema_.results.size(); ++i) {
    const char* of = schema_.results[i].c_str() + std::strlen("grad_");
    if ((mask >> i & 1) && std::strcmp(of, name) == 0) return &results_[i];
  }
  return nullptr;
}

const OptionalTensor& Call::gradient_tensor(const char* name) {
  static const OptionalTensor absent;
  OptionalTensor* result = gradient_result(name);
  return result ? *result = empty_like(*tensor(name)) : absent;
}

ScanGradients scan_gradients(Call& call) {
  ScanGradients grad;
  grad.x = call.gradient("x");
  grad.dt = call.gradient("dt");
  grad.A = call.gradient("A");
  grad.B = call.gradient("B");
  grad.C = call.gradient("C");
  grad.D = call.gradient("D");
  grad.z = call.gradient("z");
  grad.dt_bias = call.gradient("dt_bias");
  grad.initial_state = call.gradient("initial_state");
  return grad;
}

void Call::out_of_memory(int64_t elements) const {
  const bool cuda = device_type_ == aoti_torch_device_type_cuda();
  throw std::runtime_error(std::string(cuda ? "CUDA" : "CPU") + " out of memory. " + op() +
                           " tried to allocate " + std::to_string(elements) + " elements on " +
                           device_text(device_type_, device_index_) + ".");
}

}  // namespace ssm::ops

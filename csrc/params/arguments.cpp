#include "params/arguments.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>

namespace ssm {
namespace {

// In the order of DType.
constexpr const char* kTypeNames[] = {"float32", "float16",   "bfloat16", "int32",       "int64",
                                      "bool",    "complex64", "float64",  "another type"};

std::string tuple_text(const int64_t* values, int64_t count) {
  std::string text = "(";
  for (int64_t i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(values[i]);
  return text + (count == 1 ? ",)" : ")");
}

// Turns "a, b, c" into "a, b or c".
std::string with_or(std::string list) {
  const size_t last = list.rfind(", ");
  return last == std::string::npos ? list : list.replace(last, 2, " or ");
}

std::string_view type_text(const Argument& tensor) {
  return tensor.dtype_name ? tensor.dtype_name : name_of(tensor.dtype);
}

[[noreturn]] void fail_type(const char* op, const Argument& tensor, std::string_view expected) {
  throw WrongType(std::string(op) + ": " + tensor.name + " must be " + std::string(expected) +
                  ", got " + std::string(type_text(tensor)));
}

}  // namespace

const char* name_of(DType dtype) { return kTypeNames[static_cast<int>(dtype)]; }

DType dtype_named(std::string_view name) {
  const auto* found = std::find(std::begin(kTypeNames), std::end(kTypeNames) - 1, name);
  return static_cast<DType>(found - kTypeNames);
}

std::string number_text(double number) {
  char text[32];
  std::snprintf(text, sizeof(text), "%g", number);
  return text;
}

Operand::operator TensorView() const {
  TensorView view;
  if (!present()) return view;
  view.data = tensor_.data;
  view.dtype = tensor_.dtype;
  view.rank = static_cast<int32_t>(rank());
  std::copy_n(tensor_.sizes, std::clamp(view.rank, 0, kMaxRank), view.size);
  std::copy_n(tensor_.strides, std::clamp(view.rank, 0, kMaxRank), view.stride);
  return view;
}

void Operand::fail_shape(const std::string& requirement) const {
  call_.fail(tensor_.name + (" must " + requirement) + ", got " +
             tuple_text(tensor_.sizes, rank()));
}

int64_t Operand::width() const {
  if (rank() == 0) fail_shape("have shape (..., width)");
  return size(rank() - 1);
}

Operand Operand::has_rank(std::string_view axes, int64_t expected) const {
  if (present() && rank() != expected) fail_shape("have shape " + std::string(axes));
  return *this;
}

Operand Operand::has_shape(std::string_view axes, std::initializer_list<int64_t> sizes) const {
  if (present() && !std::equal(sizes.begin(), sizes.end(), tensor_.sizes, tensor_.sizes + rank())) {
    fail_shape("have shape " + std::string(axes) + " = " + tuple_text(sizes.begin(), sizes.size()));
  }
  return *this;
}

Operand Operand::has_shape_of(std::string_view other, const int64_t* sizes, int64_t count) const {
  if (present() && !std::equal(sizes, sizes + count, tensor_.sizes, tensor_.sizes + rank())) {
    fail_shape("have the shape of " + std::string(other) + ", " + tuple_text(sizes, count));
  }
  return *this;
}

Operand Operand::has_shape_of(const Operand& other) const {
  return has_shape_of(other.tensor_.name, other.tensor_.sizes, other.rank());
}

Operand Operand::has_type_of(const Operand& other) const {
  const std::string_view expected = type_text(other.tensor_);
  if (present() && type_text(tensor_) != expected) fail_type(call_.op(), tensor_, expected);
  return *this;
}

Operand Operand::is_writable() const {
  if (!present() || std::count(tensor_.sizes, tensor_.sizes + rank(), 0) > 0) return *this;
  const auto fail = [&](const std::string& reason) {
    call_.fail(tensor_.name + (" is written, so " + reason));
  };
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (size(axis) == 1 || tensor_.strides[axis] != 0) continue;
    fail("it must not be expanded, got stride 0 on axis " + std::to_string(axis));
  }
  if (tensor_.footprint().overlaps_itself()) {
    fail("its elements must not overlap, got shape " + tuple_text(tensor_.sizes, rank()) +
         " with strides " + tuple_text(tensor_.strides, rank()));
  }
  return *this;
}

Operand Operand::is_exclusive() const {
  is_writable();
  if (const char* other = call_.sharing_memory(tensor_)) {
    call_.fail(std::string(tensor_.name) + " is written, so it must not share memory with " +
               other);
  }
  return *this;
}

Argument& Arguments::add(const char* name) {
  if (count_ == kCapacity) throw std::logic_error("ssm_cuda: a call has too many arguments");
  arguments_[count_].name = name;
  return arguments_[count_++];
}

void Arguments::fail(const std::string& message) const {
  throw std::invalid_argument(std::string(op_) + ": " + message);
}

int Arguments::index_of(const char* name) const {
  for (int i = 0; i < count_; ++i) {
    const char* other = arguments_[i].name;
    if (other[0] != name[0] || std::strcmp(other, name) != 0) continue;
    read_ |= 1u << i;
    return i;
  }
  return -1;
}

const Argument& Arguments::find(const char* name) const {
  static const Argument absent;
  const int index = index_of(name);
  return index < 0 ? absent : arguments_[index];
}

const char* Arguments::first_unread() const {
  for (int i = 0; i < count_; ++i) {
    if (!(read_ >> i & 1)) return arguments_[i].name;
  }
  return nullptr;
}

unsigned Arguments::type_of(const Argument& tensor) {
  switch (tensor.dtype) {
    case DType::kFloat32: return kFloat32;
    case DType::kFloat16:
    case DType::kBFloat16: return kHalves;
    case DType::kInt32:
    case DType::kInt64: return kInteger;
    case DType::kBool: return kBool;
    case DType::kComplex64: return kComplex;
    case DType::kFloat64: return kFloat64;
    case DType::kOther: break;
  }
  return type_text(tensor) == "complex128" ? unsigned{kComplex128} : 0;
}

Operand Arguments::typed(const char* name, unsigned allowed) const {
  const Argument& tensor = find(name);
  if (allows_double_ && (allowed & kHalves)) allowed |= kFloat64;
  if (allows_double_ && (allowed & kComplex)) allowed |= kComplex128;
  if (!tensor.present || (type_of(tensor) & allowed)) return {*this, tensor};

  // In the order of the bits of Types.
  constexpr const char* kNames[] = {"float32",    "float16, bfloat16", "float64", "complex64",
                                    "complex128", "int32, int64",      "bool"};
  std::string expected;
  for (size_t bit = 0; bit < std::size(kNames); ++bit) {
    if (allowed >> bit & 1) expected += (expected.empty() ? "" : ", ") + std::string(kNames[bit]);
  }
  fail_type(op_, tensor, with_or(expected));
}

Operand Arguments::per_head_or_channel(const char* name, int64_t heads, int64_t head_dim) const {
  const Operand parameter = floating(name);
  if (parameter.rank() == 2) return parameter.has_shape("(H, P)", {heads, head_dim});
  return parameter.has_rank("(H,) or (H, P)", 1).has_shape("(H,)", {heads});
}

Operand Arguments::result(const char* name, const Operand& like) const {
  return Operand(*this, find(name)).has_type_of(like).has_shape_of(like).is_writable();
}

std::optional<int64_t> Arguments::integer(const char* name) const {
  const Argument& option = find(name);
  return option.present ? std::optional(option.integer) : std::nullopt;
}

std::optional<double> Arguments::number(const char* name) const {
  const Argument& option = find(name);
  return option.present ? std::optional(option.numbers[0]) : std::nullopt;
}

int Arguments::mode(const char* name, std::initializer_list<const char*> modes) const {
  const int64_t number = find(name).integer;
  if (number >= 0 && number < static_cast<int64_t>(modes.size())) return static_cast<int>(number);
  std::string expected;
  for (size_t i = 0; i < modes.size(); ++i) {
    expected += (i ? ", " : "") + std::to_string(i) + " (" + modes.begin()[i] + ")";
  }
  fail(name + (" must be " + with_or(expected)) + ", got " + std::to_string(number));
}

DtTransform Arguments::dt_transform(bool softplus) const {
  const Argument& limit = find("dt_limit");
  if (!limit.present) return {softplus};
  if (limit.integer != 2) {
    fail("dt_limit must be (min, max), got " + std::to_string(limit.integer) + " values");
  }
  const auto [min, max] = limit.numbers;
  if (!(min <= max)) {
    fail("dt_limit must be (min, max) with min <= max, got (" + number_text(min) + ", " +
         number_text(max) + ")");
  }
  return limited_dt(softplus, static_cast<float>(min), static_cast<float>(max));
}

Sequences Arguments::sequences(int64_t batch, int64_t length) const {
  if (find("seq_idx").present && find("cu_seqlens").present) {
    fail("pass seq_idx or cu_seqlens, not both");
  }
  const Operand offsets = integers("cu_seqlens");
  Sequences sequences;
  sequences.seq_idx = integers("seq_idx").has_shape("(batch, length)", {batch, length});
  sequences.cu_seqlens = offsets;
  if (!offsets.present()) return sequences;

  const int64_t count = offsets.size(0);
  if (offsets.rank() != 1 || count < 1) offsets.fail_shape("have shape (sequences + 1,)");
  if (batch != 1) fail("cu_seqlens needs batch 1, got batch " + std::to_string(batch));
  if (!find("cu_seqlens").is_readable) return sequences;
  for (int64_t i = 0, previous = 0; i < count; ++i) {
    const int64_t offset = read_index(sequences.cu_seqlens, i * sequences.cu_seqlens.stride[0]);
    if (offset < previous || (i == 0 && offset != 0) || (i == count - 1 && offset > length)) {
      fail("cu_seqlens must rise from 0 to the length " + std::to_string(length) + ", got " +
           std::to_string(offset) + " at index " + std::to_string(i));
    }
    previous = offset;
  }
  return sequences;
}

bool Arguments::are_readable(std::initializer_list<const char*> names) const {
  return std::all_of(names.begin(), names.end(), [&](const char* name) {
    return !find(name).present || find(name).is_readable;
  });
}

void Arguments::check_groups(const char* name, int64_t groups, int64_t count,
                             const char* what) const {
  if (groups >= 1 && count % groups == 0) return;
  fail(std::string(name) + " has " + std::to_string(groups) +
       " groups, which does not divide the " + std::to_string(count) + " " + what + " of x");
}

const char* Arguments::sharing_memory(const Argument& tensor, bool allow_same_view) const {
  if (ignores_addresses_) return nullptr;
  const Footprint own = tensor.footprint();
  for (const Argument* other = arguments_; other < arguments_ + count_; ++other) {
    if (other == &tensor) continue;
    const Footprint theirs = other->footprint();
    if (own.overlaps(theirs) && !(allow_same_view && own == theirs)) return other->name;
  }
  return nullptr;
}

}  // namespace ssm

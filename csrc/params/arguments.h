// The arguments of one call, by name, and the checks that operators apply to them.
//
// Each operator has a function `read` that takes its arguments from here, checks them and returns
// its params. Those functions are the only checks. The torch bindings and the C API call them, and
// so does Python for the tensors that never reach a kernel (ops/check_only.cpp).
#pragma once

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "params/overlap.h"
#include "params/recurrence.h"
#include "params/tensor.h"

namespace ssm {

// Python raises this one as a TypeError, and any other std::invalid_argument as a ValueError.
struct WrongType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// A tensor or an option. ssm_cuda/_core/check_only.py has the same fields.
struct Argument {
  const char* name = "";
  bool present = false;  // False for None.

  // A tensor of any rank. An option that names a type has the first two fields.
  DType dtype = DType::kOther;
  const char* dtype_name = nullptr;  // It tells apart the types that are all kOther.
  void* data = nullptr;
  int64_t element_bytes = 0;
  int64_t rank = -1;
  const int64_t* sizes = nullptr;
  const int64_t* strides = nullptr;
  bool is_readable = false;  // Whether the host can read its values.

  int64_t integer = 0;     // An int, a bool, or the length of a list.
  double numbers[2] = {};  // A float, or the start of a list.

  Footprint footprint() const { return {data, element_bytes, sizes, strides, rank}; }
};

// A tensor argument. Each check accepts one that is absent, and returns it so that checks chain.
class Operand {
 public:
  Operand(const Arguments& call, const Argument& argument) : call_(call), tensor_(argument) {}

  // The view has only the first kMaxRank axes.
  operator TensorView() const;

  bool present() const { return tensor_.present; }
  int64_t rank() const { return tensor_.rank; }
  int64_t size(int64_t axis) const { return axis >= 0 && axis < rank() ? tensor_.sizes[axis] : 0; }

  // The size of the last axis, which the tensor must have.
  int64_t width() const;

  // `axes` names the expected axes in the message, as in "(batch, dim)".
  Operand has_rank(std::string_view axes, int64_t rank) const;
  Operand has_shape(std::string_view axes, std::initializer_list<int64_t> sizes) const;
  Operand has_shape_of(const Operand& other) const;
  Operand has_shape_of(std::string_view other, const int64_t* sizes, int64_t rank) const;
  Operand has_type_of(const Operand& other) const;

  // No two of its elements share memory.
  Operand is_writable() const;

  // It is writable, and shares no memory with another argument.
  Operand is_exclusive() const;

  // Throws "NAME must <requirement>, got <shape>".
  [[noreturn]] void fail_shape(const std::string& requirement) const;

 private:
  const Arguments& call_;
  const Argument& tensor_;
};

class Arguments {
 public:
  static constexpr int kCapacity = 32;

  // Messages begin with `op`. The text, and the names of the arguments, must outlive this object.
  explicit Arguments(const char* op) : op_(op) {}

  // Backends other than the kernels take float64 and complex128 too.
  void allow_double_precision() { allows_double_ = true; }
  // A caller that only asks for a workspace's size may have no memory for its tensors yet.
  void ignore_addresses() { ignores_addresses_ = true; }

  Argument& add(const char* name);

  const char* op() const { return op_; }
  [[noreturn]] void fail(const std::string& message) const;

  // Tensors, by the types that they may have. One that the operator does not take is absent.
  Operand floating(const char* name) const { return typed(name, kFloating); }
  Operand complex(const char* name) const { return typed(name, kComplex); }
  Operand floating_or_complex(const char* name) const { return typed(name, kFloating | kComplex); }
  Operand integers(const char* name) const { return typed(name, kInteger); }
  Operand booleans(const char* name) const { return typed(name, kBool); }
  Operand float32(const char* name) const { return typed(name, kFloat32); }
  Operand float64(const char* name) const { return typed(name, kFloat64); }
  Operand any_floating(const char* name) const { return typed(name, kFloating | kFloat64); }

  // A floating parameter that has a value for each head, or for each channel of each head.
  Operand per_head_or_channel(const char* name, int64_t heads, int64_t head_dim) const;

  // A tensor of the caller's that takes a result with the type and shape of `like`.
  Operand result(const char* name, const Operand& like) const;

  // Options.
  bool flag(const char* name) const { return find(name).integer != 0; }
  std::optional<int64_t> integer(const char* name) const;
  std::optional<double> number(const char* name) const;
  int mode(const char* name, std::initializer_list<const char*> modes) const;

  // These read dt_limit.
  DtTransform dt_transform(bool softplus) const;
  DtTransform dt_transform() const { return dt_transform(flag("dt_softplus")); }

  // Reads seq_idx and cu_seqlens, and checks the offsets' values if the host can read them.
  Sequences sequences(int64_t batch, int64_t length) const;

  // Says whether the host can read the values of all those of these tensors that are present.
  bool are_readable(std::initializer_list<const char*> names) const;

  // Throws unless `groups`, which is an axis of the tensor `name`, divides `count`.
  void check_groups(const char* name, int64_t groups, int64_t count, const char* what) const;

  // The name of another argument that shares memory with this one, or null. An operator that reads
  // each element only to write the same element may allow the same view.
  const char* sharing_memory(const Argument& tensor, bool allow_same_view = false) const;

  // This counts as reading the argument. It returns an absent one if there is none of that name.
  const Argument& find(const char* name) const;
  Operand first() const { return {*this, arguments_[0]}; }

 protected:
  int index_of(const char* name) const;
  const char* first_unread() const;

 private:
  enum Types : unsigned {
    kFloat32 = 1,
    kHalves = 2,
    kFloat64 = 4,
    kComplex = 8,
    kComplex128 = 16,
    kInteger = 32,
    kBool = 64,
    kFloating = kFloat32 | kHalves,
  };

  static unsigned type_of(const Argument& tensor);
  Operand typed(const char* name, unsigned allowed) const;

  const char* op_;
  bool allows_double_ = false;
  bool ignores_addresses_ = false;
  int count_ = 0;
  mutable uint32_t read_ = 0;  // It has a bit for each argument.
  Argument arguments_[kCapacity];
};

const char* name_of(DType dtype);
DType dtype_named(std::string_view name);
std::string number_text(double number);

}  // namespace ssm

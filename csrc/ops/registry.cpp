#include "ops/registry.h"

#include <array>

namespace ssm::ops {

Registry& Registry::get() {
  static Registry registry;
  return registry;
}

void Registry::add(const std::string& schema, Kernel kernel, Check check) {
  operators_.push_back({Schema(schema), kernel});
  if (check) add_check(operators_.back().schema.name, check);
}

void Registry::add_update(const std::string& name, const std::string& arguments, Kernel kernel,
                          Check check, const std::string& later) {
  const std::string first = "(Tensor(a!) state, " + arguments;
  const std::string last = later.empty() ? ")" : ", " + later + ")";
  add(name + first + last + " -> Tensor", kernel, check);
  // `out` is required, but an argument that follows those with defaults must have one.
  add(name + ".out" + first + ", Tensor(b!)? out=None" + last + " -> ()", kernel, check);
}

void Registry::define(Library& library) const {
  for (const Operator& op : operators_) library.def(op.schema.text.c_str());
}

template <size_t kIndex>
void Registry::boxed(StableIValue* stack, uint64_t arguments, uint64_t results) {
  const Operator& op = get().operators_[kIndex];
  Call::run(op.schema, op.kernel, stack, arguments, results);
}

// The stable ABI takes a plain function for a kernel, so each operator needs its own.
template <size_t... kIndices>
auto Registry::boxed_kernel(size_t index, std::index_sequence<kIndices...>) {
  return std::array{&boxed<kIndices>...}.at(index);
}

void Registry::implement(Library& library) const {
  constexpr size_t kMaxOperators = 128;
  for (size_t i = 0; i < operators_.size(); ++i) {
    if (!operators_[i].kernel) continue;
    library.impl(operators_[i].schema.name.c_str(),
                 boxed_kernel(i, std::make_index_sequence<kMaxOperators>()));
  }
}

}  // namespace ssm::ops

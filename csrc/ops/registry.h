// The operators of one library: each one's schema, its kernel on this device, and its checks.
#pragma once

#include <functional>
#include <map>

#include "ops/call.h"

namespace ssm::ops {

class Registry {
 public:
  using Kernel = void (*)(Call&);
  using Check = std::function<void(const Arguments&)>;
  using Library = torch::stable::detail::StableLibrary;

  static Registry& get();

  // Without a kernel, Python or another device implements it. `check` is the `read` that the kernel
  // begins with. An operator that Python code may stand in for needs one.
  void add(const std::string& schema, Kernel kernel, Check check = {});

  // Adds an operator that writes a state and returns y, and its overload that takes `out`. The
  // `later` arguments were added after that overload's release, so there they follow `out`.
  void add_update(const std::string& name, const std::string& arguments, Kernel kernel, Check check,
                  const std::string& later = "");

  void add_check(const std::string& name, Check check) { checks_[name] = check; }
  const Check& check(const std::string& name) const { return checks_.at(name); }

  void define(Library& library) const;
  void implement(Library& library) const;

 private:
  struct Operator {
    Schema schema;
    Kernel kernel;
  };

  template <size_t kIndex>
  static void boxed(StableIValue* stack, uint64_t arguments, uint64_t results);
  template <size_t... kIndices>
  static auto boxed_kernel(size_t index, std::index_sequence<kIndices...>);

  std::vector<Operator> operators_;
  std::map<std::string, Check> checks_;
};

}  // namespace ssm::ops

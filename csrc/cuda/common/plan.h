// The form that every operator's launch.h has. This header needs no CUDA toolkit.
//
//   Plan plan(params, device, overrides)      chooses the kernels and divides the work
//   int64_t workspace_bytes(params, plan)     gives the scratch memory that the plan needs
//   void run(params, plan, workspace, stream) enqueues the kernels on the current GPU
//
// None of the three allocates or synchronises. A Plan has a kName, and a member fields(visit) that
// calls visit(name, value) for each of its choices, so that it can be printed and read by name. An
// Overrides struct has the same two members, and holds the choices that tests and tuning may force.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/common/device.h"

namespace ssm::cuda {

// What the caller requires of every plan. It comes before anything that is forced.
struct Guarantees {
  // A sequence's results in a forward pass must not depend on the rest of the batch, in any bit.
  bool batch_invariant = false;
};

// An operator takes this if nothing in its plan can be forced.
struct NoOverrides : virtual Guarantees {};

// An operator returns this if its launches follow directly from its arguments.
struct NoPlan {};

template <typename Params, typename... Bases>
inline constexpr bool kIsOneOf = (std::is_base_of_v<Bases, Params> || ...);

// Limits a function template to an operator's own params.
template <typename Params, typename... Bases>
using IfOneOf = std::enable_if_t<kIsOneOf<Params, Bases...>>;

}  // namespace ssm::cuda

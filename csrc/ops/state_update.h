// The step of both selective recurrences, in place on a pool.
#pragma once

#include "ops/registry.h"
#include "params/state_update.h"

namespace ssm::state_update {

template <typename Device>
void step(ops::Call& call) {
  Params params = read(call);
  params.y = ops::view_of(call.output_like(*call.tensor("x")));
  Device::run(call, in_widest_form(params));
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  registry.add_update("state_update", ops::kRecurrenceArguments + ", " + ops::kSlotArguments,
                      step<Device>, read, "Tensor? cu_seqlens=None, Tensor? num_accepted=None");
}

}  // namespace ssm::state_update

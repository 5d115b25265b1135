// The step of a selective recurrence, in place on a pool.
#pragma once

#include "ops/registry.h"
#include "params/state_update.h"

namespace ssm::updates {

using ops::Call;

template <typename Device>
void step(Call& call) {
  state_update::Params params = state_update::read(call);
  params.y = ops::view_of(call.output_like(*call.tensor("x")));
  Device::run(call, in_widest_form(params));
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  registry.add_update("state_update", ops::kRecurrenceArguments + ", " + ops::kSlotArguments,
                      step<Device>, state_update::read);
}

}  // namespace ssm::updates

// The operators that scan whole sequences in place on a pool.
#pragma once

#include "ops/registry.h"
#include "params/scan_update.h"

namespace ssm::prefills {

using ops::Call;

template <typename Device, auto kRead>
void prefill(Call& call) {
  auto update = kRead(call);
  update.scan.y = ops::view_of(call.output_like(*call.tensor("x")));
  Device::run(call, update);
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  const std::string arguments = ops::kRecurrenceArguments + ", " + ops::kPrefillArguments;
  registry.add_update("selective_scan_update", arguments,
                      prefill<Device, read_selective_scan_update>, read_selective_scan_update,
                      ops::kCheckpointArguments);
  registry.add_update("chunk_scan_update", arguments, prefill<Device, read_chunk_scan_update>,
                      read_chunk_scan_update, ops::kCheckpointArguments);
}

}  // namespace ssm::prefills

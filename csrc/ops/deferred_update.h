// Mamba-2's steps with deferred writes, and the fold of a ring into its state.
#pragma once

#include "ops/registry.h"
#include "params/deferred_update.h"

namespace ssm::deferred_update {

using ops::Call;

template <typename Device>
void step(Call& call) {
  Params params = read(call);
  const TensorView y = ops::view_of(call.output_like(*call.tensor("x")));
  params.y = with_batch_and_tokens(y, 4, params.rows);
  Device::run(call, params);
}

template <typename Device>
void fold(Call& call) {
  Device::run(call, read_fold(call));
}

template <typename Device>
void add_operators(ops::Registry& registry) {
  registry.add_update("deferred_update",
                      "Tensor(c!) ring_x, Tensor(d!) ring_B, Tensor(e!) ring_dt, " +
                          ops::kRecurrenceArguments +
                          ", Tensor? positions=None, Tensor? flush=None, Tensor? ring_start=None, "
                          "Tensor? ring_count=None, Tensor? state_indices=None, int pad_index=-1, "
                          "Tensor? cu_seqlens=None, int? max_tokens=None",
                      step<Device>, read);
  registry.add(
      "fold_ring(Tensor(a!) state, Tensor ring_x, Tensor ring_B, Tensor ring_dt, Tensor A, "
      "Tensor count, Tensor? start=None, " +
          ops::kSlotArguments + ") -> ()",
      fold<Device>, read_fold);
}

}  // namespace ssm::deferred_update

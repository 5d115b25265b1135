// Every operator. Each binding reads and checks its arguments, allocates its results and hands its
// params to the device. Names that start with an underscore are private.
//
// A `Device` has a static function run(call, params), and the constant kIsCuda.
#pragma once

#include "ops/causal_conv1d.h"
#include "ops/chunk_scan.h"
#include "ops/deferred_update.h"
#include "ops/few_rows.h"
#include "ops/gamma.h"
#include "ops/hybrid_attention.h"
#include "ops/hybrid_rows.h"
#include "ops/linear_scan.h"
#include "ops/mamba2_step.h"
#include "ops/mamba3.h"
#include "ops/mixer.h"
#include "ops/prefills.h"
#include "ops/rms_norm.h"
#include "ops/s5.h"
#include "ops/selective_scan.h"
#include "ops/shards.h"
#include "ops/state_update.h"

namespace ssm::ops {

// These checks are for Python code that packs sequences or addresses a pool itself.
inline void check_rows(const Arguments& args) {
  const int64_t batch = *args.integer("batch");
  const int64_t length = *args.integer("length");
  const Sequences sequences = args.sequences(batch, length);
  args.dt_transform();
  const Operand state = args.floating("state");
  if (!state.present()) return;
  const bool is_prefill = sequences.packed() || args.find("has_initial_state").present ||
                          args.find("checkpoint_offsets").present;
  read_slots(args, state, {sequences.state_rows(batch), length, sequences.cu_seqlens},
             is_prefill ? Targets::kLast : Targets::kEachToken);
}

template <typename Device>
Registry& add_operators() {
  Registry& registry = Registry::get();
  selective_scan::add_operators<Device>(registry);
  chunk_scan::add_operators<Device>(registry);
  state_update::add_operators<Device>(registry);
  prefills::add_operators<Device>(registry);
  causal_conv1d::add_operators<Device>(registry);
  rms_norm::add_operators<Device>(registry);
  deferred_update::add_operators<Device>(registry);
  mamba2_step::add_operators<Device>(registry);
  mamba3::add_operators<Device>(registry);
  mixer::add_operators<Device>(registry);
  linear_scan::add_operators<Device>(registry);
  s5::add_operators<Device>(registry);
  gamma::add_operators<Device>(registry);
  shards::add_operators<Device>(registry);
  few_rows::add_operators<Device>(registry);
  hybrid::add_row_operators<Device>(registry);
  hybrid::add_attention_operators<Device>(registry);
  registry.add_check("rows", check_rows);
  registry.add_check("written", [](const Arguments& args) { args.first().is_writable(); });
  return registry;
}

}  // namespace ssm::ops

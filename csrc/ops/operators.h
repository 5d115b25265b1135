// The operators that both devices have. Each checks, allocates, fills its params and runs them.
//
// A `Device` has three static functions, which lead to those of its runner: run(call, params),
// check_indices(call, sequences, length) and check_routes(call, slots, state, rows).
#pragma once

#include "ops/causal_conv1d.h"
#include "ops/chunk_scan.h"
#include "ops/chunk_stages.h"
#include "ops/gamma.h"
#include "ops/hybrid_attention.h"
#include "ops/hybrid_rows.h"
#include "ops/linear_scan.h"
#include "ops/rms_norm.h"
#include "ops/s5.h"
#include "ops/scan_updates.h"
#include "ops/selective_scan.h"
#include "ops/state_update.h"

namespace ssm::ops {

template <typename Device>
void implement_operators(torch::stable::detail::StableLibrary& library) {
  SelectiveScan<Device>::implement(library);
  ChunkScan<Device>::implement(library);
  ChunkStages<Device>::implement(library);
  StateUpdate<Device>::implement(library);
  ScanUpdates<Device>::implement(library);
  CausalConv1d<Device>::implement(library);
  RmsNorm<Device>::implement(library);
  LinearScan<Device>::implement(library);
  S5<Device>::implement(library);
  Gamma<Device>::implement(library);
  HybridRows<Device>::implement(library);
  HybridAttention<Device>::implement(library);
}

}  // namespace ssm::ops

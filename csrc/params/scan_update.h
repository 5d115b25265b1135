// The scans of whole sequences on a pool of states.
#pragma once

#include "params/chunk_scan.h"
#include "params/pool.h"
#include "params/selective_scan.h"

namespace ssm {

// The scan has neither an initial nor a final state.
template <typename ForwardParams>
struct ScanUpdate {
  ForwardParams scan;
  TensorView pool;
  SlotMapping mapping;

  PoolRows rows() const {
    return {scan.shape.state_rows, scan.shape.length, scan.in.sequences.cu_seqlens};
  }

  // The scan with the pool as both of its states, for a kernel that looks up each row's slots.
  ForwardParams scan_on_pool() const {
    ForwardParams params = scan;
    params.in.initial_state = params.final_state = pool;
    return params;
  }
};

using SelectiveScanUpdate = ScanUpdate<selective_scan::ForwardParams>;
using ChunkScanUpdate = ScanUpdate<chunk_scan::ForwardParams>;

// These leave y absent.
SelectiveScanUpdate read_selective_scan_update(const Arguments& args);
ChunkScanUpdate read_chunk_scan_update(const Arguments& args);

}  // namespace ssm

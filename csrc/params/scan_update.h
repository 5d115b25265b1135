// The scans of whole sequences on a pool of states.
#pragma once

#include "params/chunk_scan.h"
#include "params/selective_scan.h"

namespace ssm {

// The scan has neither an initial nor a final state.
template <typename ForwardParams>
struct ScanUpdate {
  ForwardParams scan;
  TensorView pool;
  Slots slots;

  PoolRows rows() const {
    return {scan.shape.state_rows, scan.shape.length, scan.in.sequences.cu_seqlens};
  }
};

struct SelectiveScanUpdate : ScanUpdate<selective_scan::ForwardParams> {
  // A pool's transfers see all the channels as one head.
  static TensorView states_by_head(const TensorView& states) { return unsqueeze(states, 1); }
  TensorView y_by_head() const { return unsqueeze(transpose(scan.y, 1, 2), 2); }
};

struct ChunkScanUpdate : ScanUpdate<chunk_scan::ForwardParams> {
  static TensorView states_by_head(const TensorView& states) { return states; }
  TensorView y_by_head() const { return scan.y; }
};

// These leave y absent.
SelectiveScanUpdate read_selective_scan_update(const Arguments& args);
ChunkScanUpdate read_chunk_scan_update(const Arguments& args);

}  // namespace ssm

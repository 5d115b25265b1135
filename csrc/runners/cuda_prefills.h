// The part of the GPU's runner that scans whole sequences on a pool.
#pragma once

#include "runners/cuda_launcher.h"

namespace ssm::runners {

template <typename Memory>
class CudaPrefills : public CudaLauncher<Memory> {
 public:
  using CudaLauncher<Memory>::CudaLauncher;
  using CudaLauncher<Memory>::run;

  void run(SelectiveScanUpdate update) const {
    with_checked_scan(update, [&] { this->update_through_copies(*this, update); });
  }

  void run(ChunkScanUpdate update) const {
    with_checked_scan(update, [&] { run_chunk_update(update); });
  }

 private:
  // Records the refused rows in `update`, and then calls body().
  template <typename Update, typename Body>
  void with_checked_scan(Update& update, Body body) const {
    const SlotMapping mapping(update.slots, update.pool);
    this->with_checked_rows(mapping, update.rows(), [&](const bool* refused) {
      update.slots.refused = refused;
      body();
    });
  }

  // The chunk scan reads and writes the pool in place where its plan allows that.
  void run_chunk_update(const ChunkScanUpdate& update) const {
    TensorView rows = this->used_slots(update);
    chunk_scan::UpdateParams params{update.scan, SlotMapping(update.slots, update.pool)};
    params.in.initial_state = rows;
    params.final_state = rows;
    const cuda::chunk_scan::Plan plan = this->plan_for(params);
    if (!cuda::chunk_scan::can_update(update.pool, params.shape, plan)) {
      return this->update_through_copies(*this, update);
    }
    this->run_plan(params, plan);
    rows.data = nullptr;  // The pool's kernel then only fills the output of rows without a slot.
    run(this->writing(update, rows));
    this->fill_if_offsets_are_bad(params, params.y);
  }
};

}  // namespace ssm::runners

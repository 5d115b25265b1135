// The part of the GPU's runner that scans whole sequences on a pool.
#pragma once

#include "runners/cuda_launcher.h"

namespace ssm::runners {

template <typename Memory>
class CudaPrefills : public CudaLauncher<Memory> {
 public:
  using CudaLauncher<Memory>::CudaLauncher;
  using CudaLauncher<Memory>::run;

  void run(const SelectiveScanUpdate& update) const { prefill(update); }
  void run(const ChunkScanUpdate& update) const { prefill(update); }

 private:
  // The scan gets all its memory before it writes the pool, so a call that throws changes nothing.
  template <typename Update>
  void prefill(Update update) const {
    this->with_checked_rows(update.mapping, update.rows(), [&](const bool* refused) {
      update.mapping.refuse(refused);
      this->run_plan(update, this->plan_for(update));
      this->fill_if_offsets_are_bad(update.scan, update.scan.y);
    });
  }
};

}  // namespace ssm::runners

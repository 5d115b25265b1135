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

 protected:
  // Mamba-3's scan runs on copies of the rows' states. It has its memory before it writes y, and
  // the pools are written last.
  void prefill_on_copies(mamba3::UpdateParams update) const {
    using namespace cuda::mamba3_update;
    mamba3::ForwardParams& scan = update.scan;
    const auto cut = [&](Workspace& workspace) {
      scan.in.initial = take_states(update, workspace);
      scan.final = take_states(update, workspace);
    };
    this->memory().with_workspace(Workspace::measure(cut), [&](void* memory) {
      Workspace workspace(memory);
      cut(workspace);
      this->with_checked_rows(update.mapping, update.rows(), [&](const bool* refused) {
        update.mapping.refuse(refused);
        run(Gather{update});
        this->run_plan(scan, this->plan_for(scan));
        run(Scatter{update});
        this->fill_if_offsets_are_bad(scan, scan.y);
      });
    });
  }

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

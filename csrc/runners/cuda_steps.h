// The part of the GPU's runner that advances a pool by a few tokens.
#pragma once

#include "runners/cuda_prefills.h"

namespace ssm::runners {

template <typename Memory>
class CudaSteps : public CudaPrefills<Memory> {
 public:
  using CudaPrefills<Memory>::CudaPrefills;
  using CudaPrefills<Memory>::run;

  void run(causal_conv1d::UpdateParams params) const {
    with_checked_step(params.mapping, params.rows(), [&] {
      this->run_plan(params, this->plan_for(params));
      this->fill_if_offsets_are_bad(params, params.y);
    });
  }

  void run(state_update::Params params) const {
    with_checked_step(params.mapping, {params.shape.batch, params.shape.tokens, {}},
                      [&] { this->run_plan(params, this->plan_for(params)); });
  }

 protected:
  // Records in `mapping` how the kernel learns of refused rows, and then calls body().
  template <typename Body>
  void with_checked_step(SlotMapping& mapping, const PoolRows& rows, Body body) const {
    const bool has_only_sources =
        !mapping.has_targets() && !mapping.has_counts() && !rows.cu_seqlens.present();
    if (rows.count <= kMaxComparedRows && has_only_sources) {
      if (rows.count > 1 && mapping.has_sources())
        mapping.compare_rows(static_cast<int>(rows.count));
      return body();
    }
    this->with_checked_rows(mapping, rows, [&](const bool* refused) {
      mapping.refuse(refused);
      body();
    });
  }

 private:
  // A step's own kernel compares up to this many state_indices, which saves a launch.
  static constexpr int kMaxComparedRows = 64;
};

}  // namespace ssm::runners

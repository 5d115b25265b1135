// The part of the GPU's runner that advances a pool by a few tokens.
#pragma once

#include "runners/cuda_prefills.h"

namespace ssm::runners {

template <typename Memory>
class CudaSteps : public CudaPrefills<Memory> {
 public:
  using CudaPrefills<Memory>::CudaPrefills;
  using CudaPrefills<Memory>::run;

  void run(causal_conv1d::UpdateParams params) const { run_step(params, params.slots, params.y); }
  void run(state_update::Params params) const { run_step(params, params.in.slots, params.y); }

  void run(mamba3::UpdateParams params) const {
    if (!cuda::mamba3_update::is_step(params, this->guarantees())) {
      return this->prefill_on_copies(params);
    }
    run_step(params, params.slots, params.scan.y);
  }

 protected:
  // Records in `mapping` how a kernel that calls unique_source learns of refused rows, and then
  // calls body().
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

  // Runs an operator whose plan says how many rows its kernel can check itself.
  template <typename Params>
  void run_step(Params& params, Slots& slots, const TensorView& y) const {
    SlotMapping& mapping = params.mapping;
    const PoolRows rows = params.rows();
    const bool is_packed = rows.cu_seqlens.present();
    const auto plan = this->plan_for(params);
    if (rows.count > 0 && rows.count <= plan.most_checked_rows) {
      const bool may_collide = rows.count > 1 && (mapping.has_sources() || mapping.has_targets());
      if (may_collide || is_packed) mapping.compare_rows(static_cast<int>(rows.count));
      return this->run_plan(params, plan);
    }
    this->with_checked_rows(mapping, rows, [&](const bool* refused) {
      slots.refused = refused;
      mapping.refuse(refused);
      this->run_plan(params, plan);
      if (is_packed) run(cuda::offsets::Params{rows.cu_seqlens, rows.length, {y}});
    });
  }
};

}  // namespace ssm::runners

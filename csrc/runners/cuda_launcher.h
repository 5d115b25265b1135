// The part of the GPU's runner that every operator uses.
#pragma once

#include "cuda/causal_conv1d/launch.h"
#include "cuda/chunk_scan/launch.h"
#include "cuda/deferred_update/launch.h"
#include "cuda/few_rows/launch.h"
#include "cuda/gamma/launch.h"
#include "cuda/hybrid/launch.h"
#include "cuda/linear_scan/launch.h"
#include "cuda/mamba2_step/launch.h"
#include "cuda/mamba3_update/launch.h"
#include "cuda/offsets/launch.h"
#include "cuda/pool/launch.h"
#include "cuda/rms_norm/launch.h"
#include "cuda/s5/launch.h"
#include "cuda/selective_scan/launch.h"
#include "cuda/shards/launch.h"
#include "cuda/state_update/launch.h"
#include "runners/cuda_plans.h"
#include "runners/runner.h"

namespace ssm::runners {

// The operators' functions are told apart by the type of the params.
namespace cuda_kernels {
using namespace cuda::causal_conv1d;
using namespace cuda::chunk_scan;
using namespace cuda::deferred_update;
using namespace cuda::few_rows;
using namespace cuda::gamma;
using namespace cuda::hybrid;
using namespace cuda::linear_scan;
using namespace cuda::mamba2_step;
using namespace cuda::mamba3_update;
using namespace cuda::offsets;
using namespace cuda::shards;
using namespace cuda::pool;
using namespace cuda::rms_norm;
using namespace cuda::s5;
using namespace cuda::selective_scan;
using namespace cuda::state_update;
}  // namespace cuda_kernels

template <typename Memory>
class CudaLauncher : protected Runner<Memory> {
 public:
  CudaLauncher(const Memory& memory, cuda::StreamHandle stream, const Overrides& overrides,
               bool dry = false)
      : Runner<Memory>(memory, dry),
        stream_(stream),
        device_(cuda::current_device()),
        overrides_(overrides) {}

  template <typename Params>
  void run(const Params& params) const {
    run_plan(params, plan_for(params));
    flag_bad_offsets(params);
  }

 protected:
  cuda::StreamHandle stream() const { return stream_; }
  const cuda::Guarantees& guarantees() const { return overrides_; }

  template <typename Params>
  auto plan_for(const Params& params) const {
    return cuda_kernels::plan(params, device_, overrides_);
  }

  template <typename Params, typename Plan>
  void run_plan(const Params& params, const Plan& plan) const {
    this->launch(cuda_kernels::workspace_bytes(params, plan), [&](void* workspace) {
      print_if_asked(plan);
      cuda_kernels::run(params, plan, workspace, stream_);
    });
  }

  // An update must know which rows it refuses before it writes a slot. This calls body(refused),
  // with a flag for each row in the GPU's memory, or with null if no row can be refused.
  template <typename Body>
  void with_checked_rows(const SlotMapping& mapping, const PoolRows& rows, Body body) const {
    const bool may_collide = rows.count > 1 && (mapping.has_sources() || mapping.has_targets());
    const bool may_misfit = rows.count > 0 && (rows.cu_seqlens.present() || mapping.has_counts());
    if (!may_collide && !may_misfit) return body(nullptr);
    this->memory().with_workspace(rows.count * sizeof(bool), [&](void* memory) {
      bool* const refused = static_cast<bool*>(memory);
      run(pool::CheckRowsParams{mapping, rows, refused});
      body(refused);
    });
  }

  template <typename Params, typename... Views>
  void fill_if_offsets_are_bad(const Params& params, const Views&... results) const {
    const TensorView& cu_seqlens = params.in.sequences.cu_seqlens;
    if (!cu_seqlens.present()) return;
    run(cuda::offsets::Params{cu_seqlens, params.shape.length, {results...}});
  }

 private:
  // Turns all the results of a pass to NaN if it takes cu_seqlens and they are bad.
  template <typename Params>
  void flag_bad_offsets([[maybe_unused]] const Params& p) const {
    using cuda::kIsOneOf;
    if constexpr (kIsOneOf<Params, causal_conv1d::ForwardParams, chunk_scan::ForwardParams,
                           selective_scan::ForwardParams>) {
      fill_if_offsets_are_bad(p, p.y, p.final_state);
    } else if constexpr (kIsOneOf<Params, causal_conv1d::BackwardParams>) {
      fill_if_offsets_are_bad(p, p.grad.x, p.grad.weight, p.grad.bias, p.grad.state);
    } else if constexpr (kIsOneOf<Params, chunk_scan::BackwardParams,
                                  selective_scan::BackwardParams>) {
      const ScanGradients& g = p.grad;
      fill_if_offsets_are_bad(p, g.x, g.dt, g.A, g.B, g.C, g.D, g.z, g.dt_bias, g.initial_state);
      if constexpr (kIsOneOf<Params, selective_scan::BackwardParams>) {
        if (p.y.present()) fill_if_offsets_are_bad(p, p.y);
      }
    } else if constexpr (kIsOneOf<Params, mamba3::ForwardParams>) {
      fill_if_offsets_are_bad(p, p.y, p.final.phase, p.final.S, p.final.B, p.final.x);
    } else if constexpr (kIsOneOf<Params, mamba3::BackwardParams>) {
      const mamba3::Tensors& g = p.grad;
      fill_if_offsets_are_bad(p, g.x, g.dt, g.A, g.B, g.C, g.trap, g.rate, g.D, g.z);
      fill_if_offsets_are_bad(p, g.dt_bias, g.B_bias, g.C_bias, g.x_weight, g.z_weight, g.y_weight);
      fill_if_offsets_are_bad(p, g.initial.phase, g.initial.S, g.initial.B, g.initial.x);
    }
  }

  cuda::StreamHandle stream_;
  cuda::Device device_;
  Overrides overrides_;
};

}  // namespace ssm::runners

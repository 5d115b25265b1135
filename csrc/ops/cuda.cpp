// The operators on CUDA.
#include <torch/csrc/stable/accelerator.h>

#include <atomic>
#include <mutex>
#include <type_traits>

#include "cuda/causal_conv1d/launch.h"
#include "cuda/chunk_scan/launch.h"
#include "cuda/gamma/launch.h"
#include "cuda/linear_scan/launch.h"
#include "cuda/pool/launch.h"
#include "cuda/rms_norm/launch.h"
#include "cuda/s5/launch.h"
#include "cuda/selective_scan/launch.h"
#include "cuda/state_update/launch.h"
#include "ops/causal_conv1d.h"
#include "ops/chunk_scan.h"
#include "ops/chunk_stages.h"
#include "ops/gamma.h"
#include "ops/linear_scan.h"
#include "ops/rms_norm.h"
#include "ops/s5.h"
#include "ops/scan_updates.h"
#include "ops/selective_scan.h"
#include "ops/state_update.h"

namespace ssm::ops {
namespace {

// Zero leaves the choice to the plan. It is not per thread, as autograd has threads of its own.
std::atomic<int64_t> forced_segments{0}, forced_relay_blocks{0}, forced_group_tiles{0};

void force_segments(int64_t segments, int64_t relay_blocks) {
  forced_segments = segments, forced_relay_blocks = relay_blocks;
}

void force_group_tiles(int64_t tiles) { forced_group_tiles = tiles; }

std::mutex forced_chunk_mutex;
cuda::chunk_scan::Forced forced_chunk_plan;

void force_chunk_plan(bool portable, int64_t shared_bytes, int64_t block_strips, int64_t segments,
                      int64_t rounds) {
  const std::lock_guard lock(forced_chunk_mutex);
  forced_chunk_plan = {portable, static_cast<int>(shared_bytes), static_cast<int>(block_strips),
                       static_cast<int>(segments), static_cast<int>(rounds)};
}

cuda::chunk_scan::Forced chunk_plan_choices() {
  const std::lock_guard lock(forced_chunk_mutex);
  return forced_chunk_plan;
}

cuda::StreamHandle current_stream(int32_t device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return stream;
}

// The operators whose plan cannot be forced. Their functions are told apart by the params.
namespace plain_kernels {
using namespace cuda::causal_conv1d;
using namespace cuda::gamma;
using namespace cuda::pool;
using namespace cuda::rms_norm;
using namespace cuda::s5;
using namespace cuda::state_update;
}  // namespace plain_kernels

struct CudaDevice {
  // Reading them would synchronise. The kernels stay in bounds for any values instead.
  static void check_indices(const Call&, const Sequences&, int64_t) {}
  static void check_routes(const Call&, const Slots&, const TensorView&, int64_t) {}

  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params) {
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    call.with_workspace(plain_kernels::workspace_bytes(params), [&](void* memory) {
      plain_kernels::run(params, memory, current_stream(x.get_device_index()));
    });
  }
};

struct SelectiveScanDevice : CudaDevice, CopiesStates {
  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params) {
    namespace kernels = cuda::selective_scan;
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    constexpr bool kForward = std::is_same_v<Params, kernels::ForwardParams>;
    const int64_t segments = kForward && forced_relay_blocks > 0 ? 1 : forced_segments.load();
    kernels::Plan plan = segments > 0 ? kernels::plan_with_segments(params.shape, segments)
                                      : kernels::plan(params, cuda::current_device());
    if (segments > 0) plan.relay_blocks = forced_relay_blocks;
    call.with_workspace(kernels::workspace_bytes(params, plan), [&](void* memory) {
      kernels::run(params, plan, memory, current_stream(x.get_device_index()));
    });
  }
};

struct AffineScanDevice {
  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params) {
    using namespace cuda::linear_scan;
    using namespace cuda::s5;
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    cuda::affine::Plan plan = cuda::affine::plan(params.shape, cuda::current_device());
    if (const int64_t tiles = forced_group_tiles; tiles > 0) plan.group_tiles = tiles;
    call.with_workspace(workspace_bytes(params, plan), [&](void* memory) {
      scan(params, plan, memory, current_stream(x.get_device_index()));
    });
  }
};

struct ChunkScanDevice : CudaDevice {
  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params) {
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    run(call, x, params, plan_for(params));
  }

  static bool run_in_pool(const Call& call, const Tensor& x, const chunk_scan::ForwardParams& scan,
                          const TensorView& pool, const Routes& routes) {
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    chunk_scan::UpdateParams params{scan, routes};
    params.in.initial_state = params.final_state = narrow(pool, 0, 0, scan.shape.state_rows);
    const cuda::chunk_scan::Plan plan = plan_for(params);
    if (!cuda::chunk_scan::can_update(pool, scan.shape, plan)) return false;
    run(call, x, params, plan);
    return true;
  }

 private:
  template <typename Params>
  static cuda::chunk_scan::Plan plan_for(const Params& params) {
    return cuda::chunk_scan::Launcher<Params>::plan(params, cuda::current_device(),
                                                    chunk_plan_choices());
  }

  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params,
                  const cuda::chunk_scan::Plan& plan) {
    using Launcher = cuda::chunk_scan::Launcher<Params>;
    call.with_workspace(Launcher::workspace_bytes(params, plan), [&](void* memory) {
      Launcher::run(params, plan, memory, current_stream(x.get_device_index()));
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CUDA, m) {
  SelectiveScan<SelectiveScanDevice>::implement(m);
  ChunkScan<ChunkScanDevice>::implement(m);
  ChunkStages<ChunkScanDevice>::implement(m);
  StateUpdate<CudaDevice>::implement(m);
  ScanUpdate<SelectiveScanUpdate, CudaDevice, SelectiveScanDevice>::implement(m);
  ScanUpdate<ChunkScanUpdate, CudaDevice, ChunkScanDevice>::implement(m);
  CausalConv1d<CudaDevice>::implement(m);
  RmsNorm<CudaDevice>::implement(m);
  LinearScan<AffineScanDevice>::implement(m);
  S5<CudaDevice, AffineScanDevice>::implement(m);
  Gamma<CudaDevice>::implement(m);
  Gamma<CudaDevice>::implement_exponential(m);
}

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CompositeExplicitAutograd, m) {
  m.impl("_force_segments", TORCH_BOX(&force_segments));
  m.impl("_force_group_tiles", TORCH_BOX(&force_group_tiles));
  m.impl("_force_chunk_plan", TORCH_BOX(&force_chunk_plan));
}

}  // namespace ssm::ops

// The operators on CUDA.
#include <torch/csrc/stable/accelerator.h>

#include <atomic>
#include <mutex>
#include <type_traits>

#include "cuda/chunk_scan/launch.h"
#include "cuda/selective_scan/launch.h"
#include "ops/chunk_scan.h"
#include "ops/chunk_stages.h"
#include "ops/selective_scan.h"

namespace ssm::ops {
namespace {

// Zero leaves the choice to the plan. It is not per thread, as autograd has threads of its own.
std::atomic<int64_t> forced_segments{0}, forced_relay_blocks{0};

void force_segments(int64_t segments, int64_t relay_blocks) {
  forced_segments = segments, forced_relay_blocks = relay_blocks;
}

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

struct CudaDevice {
  // Reading them would synchronise. The kernels stay in bounds for any values instead.
  static void check_indices(const Call&, const Sequences&, int64_t) {}
};

struct SelectiveScanDevice : CudaDevice {
  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params) {
    namespace kernels = cuda::selective_scan;
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    constexpr bool kForward = std::is_same_v<Params, kernels::ForwardParams>;
    const int64_t segments = kForward && forced_relay_blocks > 0 ? 1 : forced_segments.load();
    kernels::Plan plan = segments > 0 ? kernels::plan_with_segments(params.shape, segments)
                                      : kernels::plan(params, cuda::current_device());
    if (segments > 0) plan.relay_blocks = forced_relay_blocks;
    const Tensor workspace = call.workspace(kernels::workspace_bytes(params, plan));
    kernels::run(params, plan, workspace.data_ptr(), current_stream(x.get_device_index()));
  }
};

struct ChunkScanDevice : CudaDevice {
  template <typename Params>
  static void run(const Call& call, const Tensor& x, const Params& params) {
    using Launcher = cuda::chunk_scan::Launcher<Params>;
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    const auto plan = Launcher::plan(params, cuda::current_device(), chunk_plan_choices());
    const Tensor workspace = call.workspace(Launcher::workspace_bytes(params, plan));
    Launcher::run(params, plan, workspace.data_ptr(), current_stream(x.get_device_index()));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CUDA, m) {
  SelectiveScan<SelectiveScanDevice>::implement(m);
  ChunkScan<ChunkScanDevice>::implement(m);
  ChunkStages<ChunkScanDevice>::implement(m);
}

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CompositeExplicitAutograd, m) {
  m.impl("_force_segments", TORCH_BOX(&force_segments));
  m.impl("_force_chunk_plan", TORCH_BOX(&force_chunk_plan));
}

}  // namespace ssm::ops

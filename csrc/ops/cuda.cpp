// The operators on CUDA.
#include "runners/cuda.h"

#include <torch/csrc/stable/accelerator.h>

#include <mutex>

#include "ops/operators.h"
#include "ops/plans.h"

namespace ssm::ops {
namespace {

// The overrides hold for all threads, since autograd has threads of its own.
std::mutex overrides_mutex;
runners::Overrides overrides;

void force_plans(std::string text) {
  const std::lock_guard lock(overrides_mutex);
  const cuda::Guarantees guarantees = overrides;
  overrides = parse_overrides(text);
  static_cast<cuda::Guarantees&>(overrides) = guarantees;
}

void set_batch_invariant(bool enabled) {
  const std::lock_guard lock(overrides_mutex);
  overrides.batch_invariant = enabled;
}

runners::Overrides current_overrides() {
  const std::lock_guard lock(overrides_mutex);
  return overrides;
}

struct CudaDevice {
  static constexpr bool kIsCuda = true;

  template <typename Params>
  static void run(const Call& call, const Params& params) {
    const torch::stable::accelerator::DeviceGuard guard(call.device_index());
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(call.device_index(), &stream));
    runners::Cuda(call, stream, current_overrides()).run(params);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CUDA, m) { add_operators<CudaDevice>().implement(m); }

STABLE_TORCH_LIBRARY_IMPL(ssm_cuda, CompositeExplicitAutograd, m) {
  m.impl("_force_plans", TORCH_BOX(&force_plans));
  m.impl("_set_batch_invariant", TORCH_BOX(&set_batch_invariant));
}

}  // namespace ssm::ops

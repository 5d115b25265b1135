// The exported functions: they choose the runner, give it the caller's workspace, and turn
// exceptions into statuses.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "capi/operators.h"
#include "runners/cpu.h"
#include "runners/cuda.h"

namespace ssm::capi {
namespace {

constexpr bool kHasCuda = SSM_HAS_CUDA;

thread_local char last_error[512];

struct OutOfWorkspace {};

// Hands out the workspace as a stack, and notes how far that reaches.
class Arena {
 public:
  Arena(void* memory, size_t bytes) : base_(reinterpret_cast<uintptr_t>(memory)), bytes_(bytes) {}

  size_t peak() const { return peak_; }

  template <typename Body>
  void with_workspace(int64_t bytes, Body body) const {
    if (bytes == 0) return body(nullptr);
    constexpr size_t kAlignment = Workspace::kAlignment;
    const size_t before = used_, room = bytes + kAlignment;
    if (bytes < 0 || room > bytes_ - before) throw OutOfWorkspace{};
    peak_ = std::max(peak_, used_ += room);
    body(reinterpret_cast<void*>((base_ + before + kAlignment - 1) / kAlignment * kAlignment));
    used_ = before;
  }

 private:
  uintptr_t base_;
  size_t bytes_;
  mutable size_t used_ = 0, peak_ = 0;
};

template <typename Params>
void run_on_device(const Params& params, const Arena& arena, bool dry,
                   const ssm_cuda_context& context) {
  if (context.device == SSM_CUDA_DEVICE_CPU) {
    static const int processors = std::thread::hardware_concurrency();
    const int threads = std::max(std::min(context.threads, processors), 1);
    runners::Cpu(arena, threads, dry).run(params);
  } else if constexpr (kHasCuda) {
    runners::Overrides overrides;
    overrides.batch_invariant = context.batch_invariant != 0;
    runners::Cuda(arena, context.stream, overrides, dry).run(params);
  }
}

template <auto kOperator, typename Args>
void run_in(const char* op, const Arena& arena, bool dry, const ssm_cuda_context& context,
            const Args* given) {
  Call call(op, dry, context.device == SSM_CUDA_DEVICE_CPU);
  const Args args = call.read("args", given);
  if (context.threads < 0) {
    call.fail("threads must not be negative, got " + std::to_string(context.threads));
  }
  if (context.device != SSM_CUDA_DEVICE_CPU && context.device != SSM_CUDA_DEVICE_CUDA) {
    call.fail("device must be 0 (CPU) or 1 (CUDA), got " + std::to_string(context.device));
  }
  if (context.device == SSM_CUDA_DEVICE_CUDA && !kHasCuda) {
    call.fail(SSM_CUDA_UNSUPPORTED, "this build has no CUDA kernels. Build it again with nvcc");
  }
  const auto params = kOperator(call, args);
  // This step may ask for memory after it has written one of its pools, so it first asks for all.
  if (std::is_same_v<Args, ssm_cuda_mamba2_step_args> && !dry) {
    run_on_device(params, arena, /*dry=*/true, context);
  }
  run_on_device(params, arena, dry, context);
}

template <auto kOperator, typename Args>
size_t needed_bytes(const char* op, const ssm_cuda_context& context, const Args* args) {
  const Arena arena(aligned_stand_in(), SIZE_MAX);
  run_in<kOperator>(op, arena, /*dry=*/true, context, args);
  return arena.peak();
}

ssm_cuda_status report(ssm_cuda_status status, const char* message) {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

// Calls body(call, context).
template <typename Body>
ssm_cuda_status guarded(const char* op, const ssm_cuda_context* context, Body body) noexcept {
  try {
    const Call call(op, /*is_dry=*/false, /*is_on_host=*/false);
    body(call, call.read("context", context));
    last_error[0] = '\0';
    return SSM_CUDA_OK;
  } catch (const Failure& failure) {
    return report(failure.status, failure.what());
  } catch (const std::invalid_argument& error) {
    return report(SSM_CUDA_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return report(SSM_CUDA_FAILED, error.what());
  } catch (...) {
    return report(SSM_CUDA_FAILED, "ssm_cuda: an unknown exception");
  }
}

template <auto kOperator, typename Args>
ssm_cuda_status measure(const char* op, const ssm_cuda_context* given, const Args* args,
                        size_t* bytes) {
  return guarded(op, given, [&](const Call& call, const ssm_cuda_context& context) {
    if (!bytes) call.fail("bytes must not be NULL");
    *bytes = needed_bytes<kOperator>(op, context, args);
  });
}

template <auto kOperator, typename Args>
ssm_cuda_status run(const char* op, const ssm_cuda_context* given, const Args* args) {
  return guarded(op, given, [&](const Call& call, const ssm_cuda_context& context) {
    const size_t bytes = context.workspace ? context.workspace_bytes : 0;
    try {
      run_in<kOperator>(op, Arena(context.workspace, bytes), /*dry=*/false, context, args);
    } catch (const OutOfWorkspace&) {
      call.fail(SSM_CUDA_WORKSPACE_TOO_SMALL,
                "the workspace must have " +
                    std::to_string(needed_bytes<kOperator>(op, context, args)) + " bytes, got " +
                    std::to_string(bytes));
    }
  });
}

}  // namespace
}  // namespace ssm::capi

#define SSM_EXPORT(name, Args)                                                                   \
  ssm_cuda_status ssm_cuda_##name##_workspace(const ssm_cuda_context* context, const Args* args, \
                                              size_t* bytes) {                                   \
    return ssm::capi::measure<ssm::capi::operators::name>(#name, context, args, bytes);          \
  }                                                                                              \
  ssm_cuda_status ssm_cuda_##name(const ssm_cuda_context* context, const Args* args) {           \
    return ssm::capi::run<ssm::capi::operators::name>(#name, context, args);                     \
  }

SSM_EXPORT(state_update, ssm_cuda_scan_args)
SSM_EXPORT(selective_scan_update, ssm_cuda_scan_args)
SSM_EXPORT(chunk_scan_update, ssm_cuda_scan_args)
SSM_EXPORT(causal_conv1d_update, ssm_cuda_conv_args)
SSM_EXPORT(deferred_update, ssm_cuda_deferred_args)
SSM_EXPORT(fold_ring, ssm_cuda_fold_args)
SSM_EXPORT(mamba2_step, ssm_cuda_mamba2_step_args)
SSM_EXPORT(mamba3_update, ssm_cuda_mamba3_args)
SSM_EXPORT(s5_update, ssm_cuda_s5_args)
SSM_EXPORT(chunk_readout, ssm_cuda_readout_args)
SSM_EXPORT(rms_norm, ssm_cuda_norm_args)

const char* ssm_cuda_last_error() { return ssm::capi::last_error; }
const char* ssm_cuda_version() { return SSM_VERSION; }
int32_t ssm_cuda_has_cuda() { return ssm::capi::kHasCuda; }

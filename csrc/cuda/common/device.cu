#include <map>
#include <mutex>

#include "cuda/common/device.h"
#include "cuda/common/launch.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ssm::cuda {
namespace {

// A Hopper GPU may also run code that was built for an older one. This kernel's launch bound tells
// the host which code was loaded.
constexpr int kWgmmaBound = 2 * kWarpSize;
__global__ void __launch_bounds__(ptx::kHasWgmma ? kWgmmaBound : kWarpSize) probe_kernel() {}

}  // namespace

void allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> limits;
  int device;
  check(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  int& limit = limits[{device, kernel}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

static int current(cudaDeviceAttr attribute) {
  int index, value;
  check(cudaGetDevice(&index));
  check(cudaDeviceGetAttribute(&value, attribute, index));
  return value;
}

int current_multiprocessors() { return current(cudaDevAttrMultiProcessorCount); }

Device current_device() {
  Device device;
  device.multiprocessors = current_multiprocessors();
  device.shared_bytes = current(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  cudaFuncAttributes probe;
  check(cudaFuncGetAttributes(&probe, probe_kernel));
  device.hopper = probe.maxThreadsPerBlock == kWgmmaBound;
  return device;
}

}  // namespace ssm::cuda

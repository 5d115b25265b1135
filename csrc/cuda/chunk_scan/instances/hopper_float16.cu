#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

Kernels hopper_float16_kernels(int tiles) {
  return kernels_of<HopperEngine<__half, /*kTurned=*/false>>(tiles);
}

}  // namespace ssm::cuda::chunk_scan

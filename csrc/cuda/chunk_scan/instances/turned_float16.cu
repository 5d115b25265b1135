#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

Kernels turned_float16_kernels(int tiles) {
  return kernels_of<HopperEngine<__half, /*kTurned=*/true>>(tiles);
}

}  // namespace ssm::cuda::chunk_scan

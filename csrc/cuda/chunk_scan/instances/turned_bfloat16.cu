#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

Kernels turned_bfloat16_kernels(int tiles) {
  return kernels_of<HopperEngine<__nv_bfloat16, /*kTurned=*/true>>(tiles);
}

}  // namespace ssm::cuda::chunk_scan

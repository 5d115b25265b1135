#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

Kernels portable_bfloat16_kernels(int tiles) {
  return kernels_of<PortableEngine<__nv_bfloat16>>(tiles);
}

}  // namespace ssm::cuda::chunk_scan

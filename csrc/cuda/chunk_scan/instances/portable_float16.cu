#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

Kernels portable_float16_kernels(int tiles) { return kernels_of<PortableEngine<__half>>(tiles); }

}  // namespace ssm::cuda::chunk_scan

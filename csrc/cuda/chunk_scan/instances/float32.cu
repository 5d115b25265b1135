#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

Kernels float32_kernels() { return kernels_of<PortableEngine<float>, 1>(); }

}  // namespace ssm::cuda::chunk_scan

#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba3, MmaSyncPolicy<__nv_bfloat16>>(int);

}  // namespace ssm::cuda::chunk_scan

#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba3, WgmmaPolicy<__nv_bfloat16, /*kTimeMajor=*/false>>(int);

}  // namespace ssm::cuda::chunk_scan

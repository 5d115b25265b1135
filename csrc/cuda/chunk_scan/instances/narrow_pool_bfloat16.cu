#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba2OnNarrowPool, WgmmaPolicy<__nv_bfloat16, /*kTimeMajor=*/false>>(
    int);
template Kernels kernels_of<Mamba2OnNarrowPool, MmaSyncPolicy<__nv_bfloat16>>(int);

}  // namespace ssm::cuda::chunk_scan

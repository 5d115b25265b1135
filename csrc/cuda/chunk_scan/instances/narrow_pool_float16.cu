#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba2OnNarrowPool, WgmmaPolicy<__half, /*kTimeMajor=*/false>>(int);
template Kernels kernels_of<Mamba2OnNarrowPool, MmaSyncPolicy<__half>>(int);

}  // namespace ssm::cuda::chunk_scan

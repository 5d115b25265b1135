#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba2OnNarrowPool, MmaSyncPolicy<float>>(int);

}  // namespace ssm::cuda::chunk_scan

#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba3, SplitMmaSyncPolicy>(int);

}  // namespace ssm::cuda::chunk_scan

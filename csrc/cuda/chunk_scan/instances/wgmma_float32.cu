#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba2, SplitWgmmaPolicy>(int);

}  // namespace ssm::cuda::chunk_scan

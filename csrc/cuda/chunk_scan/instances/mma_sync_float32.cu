#include "cuda/chunk_scan/kernels.cuh"

namespace ssm::cuda::chunk_scan {

template Kernels kernels_of<Mamba2, SplitMmaSyncPolicy>(int);
template Kernels kernels_of<Readout, SplitMmaSyncPolicy>(int);

}  // namespace ssm::cuda::chunk_scan

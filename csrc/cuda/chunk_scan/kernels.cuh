#pragma once

#include "cuda/chunk_scan/adjoint/kernel.cuh"
#include "cuda/chunk_scan/forward/kernel.cuh"
#include "cuda/chunk_scan/sweep.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Engine, int kTiles>
Kernels kernels_of() {
  return {{forward_kernel<Engine, kTiles, false>, forward_kernel<Engine, kTiles, true>},
          sweep_kernel<Engine, kTiles>,
          adjoint_kernel<Engine, kTiles>};
}

template <typename Engine>
Kernels kernels_of(int tiles) {
  Kernels kernels = tiles == 1 ? kernels_of<Engine, 1>() : kernels_of<Engine, 2>();
  if constexpr (Engine::kHopper) {
    kernels.forward_of_two_slices[0] = forward_kernel<Engine, 4, false>;
    kernels.forward_of_two_slices[1] = forward_kernel<Engine, 4, true>;
  }
  return kernels;
}

}  // namespace ssm::cuda::chunk_scan

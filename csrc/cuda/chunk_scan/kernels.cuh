// The table of tile kernels, which each file under instances/ compiles for one MMA policy.
#pragma once

#include "cuda/chunk_scan/backward/kernel.cuh"
#include "cuda/chunk_scan/forward/kernel.cuh"
#include "cuda/chunk_scan/state_passing.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN>
ForwardKernels forward_kernels() {
  ForwardKernels kernels;
  kernels.plain = forward_kernel<Recurrence, Mma, kTilesN, /*kRecomputesPrefix=*/false>;
  if constexpr (Recurrence::kUpdatesState && !Recurrence::kBuildsTiles) {
    kernels.with_prefix = forward_kernel<Recurrence, Mma, kTilesN, /*kRecomputesPrefix=*/true>;
  }
  return kernels;
}

template <typename Recurrence, typename Mma, int kTilesN>
Kernels kernels_of_width() {
  Kernels kernels;
  kernels.forward = forward_kernels<Recurrence, Mma, kTilesN>();
  if constexpr (Mma::kWgmma && kTilesN == 2 && !kIsFloat<typename Mma::Element> &&
                !Recurrence::kBuildsTiles) {
    kernels.forward_of_two_state_tiles = forward_kernels<Recurrence, Mma, 2 * kTilesN>();
  }
  kernels.state_passing = state_passing_kernel<Recurrence, Mma, kTilesN>;
  constexpr bool kLacksRegisters = Recurrence::kBuildsTiles && !Mma::kWgmma && kTilesN == 2;
  if constexpr (!Recurrence::kNarrowStates && !kLacksRegisters) {
    kernels.backward = backward_kernel<Recurrence, Mma, kTilesN>;
  }
  return kernels;
}

template <typename Recurrence, typename Mma>
Kernels kernels_of(int tiles_n) {
  // Without wgmma, a state tile of float32 is always one tile wide.
  if constexpr (Mma::kWgmma || !kIsFloat<typename Mma::Element>) {
    if (tiles_n == 2) return kernels_of_width<Recurrence, Mma, 2>();
  }
  return kernels_of_width<Recurrence, Mma, 1>();
}

}  // namespace ssm::cuda::chunk_scan

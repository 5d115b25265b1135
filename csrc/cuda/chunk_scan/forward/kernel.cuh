// The forward pass. With t and s steps of one chunk, and S the state that enters it:
//
//   M[t, s] = (C_t . B_s) decay(s to t) dt_s      for s <= t
//   y^T     = (S C^T) from_start + x^T M^T + D x^T
//   S'      = decay S + (x^T weight) B
//
// A scanner, which is one warpgroup, owns a strip and walks its chunks. In this transposed form S
// is the left operand, so it never leaves the registers. A block has up to three scanners of one
// group, and a builder that does whatever does not depend on S: it moves the tiles, computes C B^T
// once for all of them, and leaves each its M a chunk ahead.
#pragma once

#include "cuda/chunk_scan/forward/builder.cuh"
#include "cuda/chunk_scan/forward/scanner.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Engine, int kTiles, bool kLeadsIn>
__global__ void __launch_bounds__(
    (1 + (Engine::kHopper && kTiles <= 2 ? kMostStrips : kMostLargeStrips)) * kGroupThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  if constexpr (Engine::kCompiles) {
    const ForwardBlock<Engine, kTiles, kLeadsIn> block(args);
    init_barriers<Engine>(args, {kGroupWarps, 1, block.strips * kGroupWarps,
                                 Builder<Engine, kTiles, kLeadsIn>::kIdleCrews});

    const int role = warpgroup();
    if (role == 0) {
      if constexpr (Engine::kHopper) ptx::release_registers<kTiles <= 2 ? 80 : 72>();
      Builder<Engine, kTiles, kLeadsIn>(block).run();
    } else {
      if constexpr (Engine::kHopper) ptx::claim_registers<kTiles <= 2 ? 144 : 216>();
      if (role <= block.strips) Scanner<Engine, kTiles, kLeadsIn>(block, role - 1).run();
    }
  }
}

}  // namespace ssm::cuda::chunk_scan

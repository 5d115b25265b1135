// All the gradients of one chunk, from the state S that enters it and the gradient dS of the one
// that leaves. With M as in forward/kernel.cuh, and W[t, s] = (dy_t . x_s) decay(s to t) dt_s for s
// <= t:
//
//   dx = weight (B dS^T) + M^T dy + D dy
//   dB = weight (x dS) + W^T C
//   dC = from_start (dy S) + W B
//
// dB and dC are sums over the heads of a group. A walk along time would have to send a term of each
// through memory for every head, which is more than the checkpoints are. So a block owns one chunk,
// and takes the strips in turn: both sums stay in its registers, C B^T is computed once, and W is
// added up before its two products. Its warpgroups have three roles, each in a file of its own.
#pragma once

#include "cuda/chunk_scan/adjoint/mixer.cuh"
#include "cuda/chunk_scan/adjoint/projector.cuh"
#include "cuda/chunk_scan/adjoint/steward.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Engine, int kTiles>
__global__ void __launch_bounds__(AdjointBlock<Engine, kTiles>::kThreads, 1)
    adjoint_kernel(const __grid_constant__ AdjointArgs args) {
  if constexpr (Engine::kCompiles) {
    using Block = AdjointBlock<Engine, kTiles>;
    constexpr bool kTradesRegisters = Engine::kHopper && kTiles == 2;
    const Block block(args);
    constexpr int kProjectorWarps = Block::kProjectors * kGroupWarps;
    if (threadIdx.x == 0) {
      control(args).weights_ready.init(kGroupThreads);
      control(args).weights_read.init(kProjectorWarps * kWarpSize);
    }
    init_barriers<Engine>(
        args, {kProjectorWarps + kGroupWarps, kProjectorWarps + kGroupWarps, kGroupWarps});

    const int role = warpgroup();
    if (role == 0) {
      if constexpr (kTradesRegisters) ptx::release_registers<56>();
      Steward<Engine, kTiles>::run(block);
    } else if (role == 1) {
      if constexpr (kTradesRegisters) ptx::claim_registers<152>();
      Mixer<Engine, kTiles>::run(block);
    } else {
      if constexpr (kTradesRegisters) ptx::claim_registers<152>();
      Projector<Engine, kTiles>::run(block, role - 2);
    }
  }
}

}  // namespace ssm::cuda::chunk_scan

// The backward kernel computes all the gradients of one chunk, from the state S that enters it and
// the gradient dS of the state that leaves it. State passing has left both as checkpoints. In the
// notation of forward/kernel.cuh:
//
//   dCB[t, s] = (dy_t . x_s) decay(s to t) dt_s      for s <= t, and otherwise 0
//   dx        = weight (B dS^T) + M^T dy + D dy
//   dB        = weight (x dS) + dCB^T C
//   dC        = from_start (dy S) + dCB B
//
// dB and dC are sums over the heads of a group. A scan along time would have to send a term of each
// through memory for every head, which is more traffic than the checkpoints are. So a block owns
// one chunk and loops over head tiles. Both sums then stay in registers, CB is computed once, and
// dCB is summed over the head tiles before its two products.
//
// Roles, and the registers of a thread where wgmma has two tiles along N:
//
//   warpgroup 0     producer  56   loads; as the epilogue, stores dx and each step's gradients
//   warpgroup 1     dx        152  keeps CB and dCB; computes M, dx and the sums of the scores
//   warpgroups 2-3  dB/dC     152  each keeps two tiles of dB and dC; they complete S and dS
//
// With one tile along N there is one dB/dC warpgroup, and every thread has up to 168 registers.
// With mma.sync and two tiles, every thread has 128.
//
// Shared memory (BackwardLayout). B and C stay for the chunk, and a stage holds one head tile.
//
//   | B | C | stage: S, dS, x, dy, steps | ... | barriers | BackwardScalars of each stage |
//
// dx overwrites x, ScoreSums overwrite S, and at the end dCB overwrites the first stage's dS.
// Paired chunks (see Partner) add the partner's B or C, and in each stage its x or dy and its
// steps.
//
//   barrier        arrives                 waits      guards
//   full           the producer's issuers  dx, dB/dC  the stage's loads have landed, and with the
//                                                     chunk's first stage so have B and C
//   ready          producer, dB/dC         dx, dB/dC  D and the scales are written, and S and dS
//                                                     are those of this chunk; in float32, x and
//                                                     dy are split
//   read           dx, dB/dC               dx         x and S may be overwritten, and dB/dC has
//                                                     written its dot products
//   empty          dx                      producer   dx and all the sums are written
//   grad_cb_ready  dx                      dB/dC      dCB is written
//   grad_cb_read   dB/dC                   producer   B, C and the stages are free for a new chunk
//
// Timeline of one head tile. `->` arrives at a barrier, and `:` waits for one.
//
//   producer  load, fetch D -> ready                                          empty: store dx, sums
//   dx        full: x dy^T, M, dCB          ready: dx -> read   read: write dx -> empty
//   dB/dC     full: carry S or dS -> ready  ready: x dS, dy S -> read
//
// After the last head tile:
//
//   dx        write dCB -> grad_cb_ready
//   dB/dC     grad_cb_ready: dCB^T C, dCB B -> grad_cb_read, store dB and dC
//   producer  grad_cb_read: go on to the block's next chunk, if there is one
//
// Under Mamba-3 the two computing roles take these steps in another order: see mamba3/backward.cuh.
#pragma once

#include "cuda/chunk_scan/backward/db_dc.cuh"
#include "cuda/chunk_scan/backward/dx.cuh"
#include "cuda/chunk_scan/backward/producer.cuh"
#include "cuda/chunk_scan/mamba3/backward.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Recurrence, typename Mma, int kTilesN>
__global__ void __launch_bounds__(backward_warpgroups(kTilesN) * kWarpgroupThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  if constexpr (Mma::kIsSupported) {
    constexpr bool kReallocates = Mma::kWgmma && kTilesN == 2;
    constexpr bool kBuilds = Recurrence::kBuildsTiles;
    using Dx = std::conditional_t<kBuilds, mamba3::DxRole<Mma, kTilesN>,
                                  DxWarpgroup<Recurrence, Mma, kTilesN>>;
    using DbDc = std::conditional_t<kBuilds, mamba3::DbDcRole<Mma, kTilesN>,
                                    DbDcWarpgroup<Recurrence, Mma, kTilesN>>;
    constexpr int kDbDcWarps = kTilesN * kWarpgroupWarps;
    const BackwardBlock<Recurrence, Mma, kTilesN> block(args);
    if (threadIdx.x == 0) {
      block_barriers(args).grad_cb_ready.init(kWarpgroupThreads);
      block_barriers(args).grad_cb_read.init(kDbDcWarps * kWarpSize);
      if (kBuilds) block_barriers(args).grad_cb_free.init(kDbDcWarps * kWarpSize);
    }
    Arrivals warps;
    warps.ready = (kBuilds ? kWarpgroupWarps : kDbDcWarps) + kWarpgroupWarps;
    warps.read = kDbDcWarps + kWarpgroupWarps;
    warps.empty = (kBuilds ? kDbDcWarps : 0) + kWarpgroupWarps;
    init_barriers<Mma>(args, warps);

    const int role = warpgroup();
    if (role == 0) {
      if constexpr (kReallocates) ptx::dealloc_registers<kBuilds ? 88 : 56>();
      BackwardProducer<Recurrence, Mma, kTilesN>::run(block);
    } else if (role == 1) {
      if constexpr (kReallocates && kBuilds) ptx::dealloc_registers<120>();
      if constexpr (kReallocates && !kBuilds) ptx::alloc_registers<152>();
      Dx::run(block);
    } else {
      if constexpr (kReallocates) ptx::alloc_registers<152>();
      DbDc::run(block, role - 2);
    }
  }
}

}  // namespace ssm::cuda::chunk_scan

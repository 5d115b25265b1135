// The forward kernel. Let t and s be steps of one chunk, and S the state that enters the chunk:
//
//   M[t, s] = (C_t . B_s) decay(s to t) dt_s      for s <= t, and otherwise 0
//   y^T     = (S C^T) from_start + x^T M^T + D x^T
//   S'      = decay S + (x^T weight) B
//
// M is the matrix of masked scores. `from_start` is each step's decay since the chunk's start,
// `weight` is its dt times its decay to the chunk's end, and `decay` is that of the whole chunk. In
// this transposed form S is a left operand and an accumulator, so it never leaves the registers.
//
// Roles. A block has one split of a batch row, and up to three head tiles that share B and C.
//
//   warpgroup 0      producer   does all that is independent of S: it loads the chunks, computes
//                               CB = C B^T once and M for each consumer, and stores y
//   warpgroups 1-3   consumers  each keeps one head tile's S, and computes its y
//
// Registers of a thread. S takes 32 for each tile along N, y takes 32, and an operand 16, or 32 in
// float32.
//
//   policy          N at once   consumers  at launch  producer  consumer
//   wgmma           64 or 128   up to 3    128        80        144
//   wgmma           256         up to 2    168        72        216
//   wgmma, float32  64 or 128   up to 2    168        104       200
//   wgmma, Mamba-3  64 or 128   1          128        80        176
//   mma.sync        64 or 128   up to 2    168        168       168
//
// Shared memory (ForwardLayout). A stage holds one chunk, and y overwrites x in it. M lies outside
// the stages, in two slots for each consumer that alternate, or in one if there is only one stage.
//
//   | M | stage: B, C, each x, each z, each consumer's steps | ... | barriers | M's scaling |
//
//   barrier  arrives                 waits      guards
//   full     the producer's issuers  all        the stage's loads have landed
//   ready    every producer thread   consumers  M is written, and no producer warp lags behind
//   empty    every consumer thread   producer   y is written; the stage and M's slot are free
//
// Timeline of chunk i, with n >= 2 stages. The producer is one chunk ahead of the consumers. `:`
// waits for a barrier, and `->` arrives at one.
//
//   producer  full(i+1): CB, M -> ready(i+1) | empty(i): store y(i), load chunk i+n
//   consumer  full(i): S C^T, decay S | ready(i): x^T M^T, update S, gate, write y -> empty(i)
//
// With one stage the two take turns. A block that recomputes its prefix first passes the earlier
// chunks of its sequence through the same pipeline, without C, M or y. Under Mamba-3 a block has
// one consumer, and the other warpgroups are builders, whose barrier takes the place of `full`
// (mamba3/builder.cuh). In float32 there may be room for only two stages, and a load must not wait
// for an M. So if a block has one consumer, warpgroup 2 makes the producer's copies.
//
// The loops of all the roles together should stay within 32 KB of code, or 2,000 instructions.
// Beyond that they push one another out of an H100's instruction cache, and a chunk takes about
// two cycles for each instruction of that code.
#pragma once

#include "cuda/chunk_scan/forward/consumer.cuh"
#include "cuda/chunk_scan/forward/producer.cuh"
#include "cuda/chunk_scan/mamba3/builder.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Mma, int kTilesN>
inline constexpr int kForwardThreads =
    (1 + max_forward_consumers(Mma::kWgmma, kIsFloat<typename Mma::Element>, kTilesN)) *
    kWarpgroupThreads;

// Prefix recomputation has kernels of its own, because a few more instructions in the producer's
// loop slow a long scan by several percent.
template <typename Recurrence, typename Mma, int kTilesN, bool kRecomputesPrefix>
__global__ void __launch_bounds__(kForwardThreads<Mma, kTilesN>, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  if constexpr (Mma::kIsSupported) {
    constexpr bool kFloats = kIsFloat<typename Mma::Element>;
    constexpr int kProducerRegisters = kFloats ? 104 : kTilesN <= 2 ? 80 : 72;
    constexpr int kConsumerRegisters = kFloats                    ? 200
                                       : kTilesN > 2              ? 216
                                       : Recurrence::kBuildsTiles ? 176
                                                                  : 144;
    using Producer = ForwardProducer<Recurrence, Mma, kTilesN, kRecomputesPrefix>;
    using Consumer = ForwardConsumer<Recurrence, Mma, kTilesN, kRecomputesPrefix>;
    const ForwardBlock<Mma, kTilesN, kRecomputesPrefix> block(args);
    Arrivals warps;
    warps.ready = kWarpgroupWarps;
    warps.empty = block.head_tiles * kWarpgroupWarps;
    warps.idle_issuers = Producer::kIdleIssuers;
    if (Recurrence::kBuildsTiles) warps.read = mamba3::builders() * kWarpgroupWarps;
    init_barriers<Mma>(args, warps);

    const int role = warpgroup();
    const bool has_copier = has_forward_copier(Mma::kWgmma, kFloats, args.head_tiles.per_block);
    if (role == 0 || (has_copier && role == 2)) {
      if constexpr (Mma::kWgmma) ptx::dealloc_registers<kProducerRegisters>();
      Producer(block, /*computes=*/!has_copier || role == 0, /*copies=*/!has_copier || role > 0)
          .run();
    } else if (!Recurrence::kBuildsTiles || role == 1) {
      if constexpr (Mma::kWgmma) ptx::alloc_registers<kConsumerRegisters>();
      if (role <= block.head_tiles) Consumer(block, role - 1).run();
    } else if constexpr (Recurrence::kBuildsTiles) {
      mamba3::with_builder_jobs<Mma>([&](auto jobs) { mamba3::build_forward(jobs, block); });
    }
  }
}

}  // namespace ssm::cuda::chunk_scan

// Stream-K for the pipelined forward scan and the backward scan. A channel block is a thread
// block's channels of one batch row, with all their tiles in the order that the pass walks them. If
// the channel blocks do not divide evenly among the multiprocessors, their tiles are laid end to
// end and cut into equal shares, one for each thread block:
//
//   channel blocks  |------ 0 ------|------ 1 ------|------ 2 ------|
//   thread blocks   |---------- ticket 0 ---|----- ticket 1 --------|
//                                           ^ the states of channel block 1 are passed on here
//
// The recurrence is sequential, so in place of a GEMM's partial sums the states are passed on. The
// sender stores them in `states`, and after a barrier one thread sets its `ready` flag with release
// order. The receiver's threads spin on that flag with acquire order.
//
// A block takes its channel blocks from last to first, so it sends its states long before they are
// needed. It only ever waits for the block with the ticket before its own, which is already
// running.
#pragma once

#include "cuda/common/ticket.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/selective_scan/block.cuh"

namespace ssm::cuda::selective_scan {

// The scheduler gives a block its ranges of tiles. Without stream-K there is one: a split of one
// channel block.
template <typename Args>
struct StreamKScheduler {
  static constexpr bool kBackward = std::is_same_v<Args, BackwardArgs>;

  const Args& args;
  unsigned& ticket;  // It is in shared memory.

  // The whole block calls it first.
  __device__ __forceinline__ void take_ticket_number() const {
    if (!share()) return;
    if (threadIdx.x == 0) ticket = take_ticket(args.stream_k.tickets);
    __syncthreads();
  }

  __device__ __forceinline__ int last_channel_block() const {
    return share() ? (end() - 1) / args.tiles : blockIdx.x;
  }

  __device__ __forceinline__ bool has_block_before(int channel_block) const {
    return share() && begin() < channel_block * args.tiles;
  }

  __device__ __forceinline__ Block tile_range(int channel_block) const {
    Block block(args, kBackward ? kBackwardChannels : kForwardChannels, channel_block);
    if (share()) {
      const int first = max(begin() - channel_block * args.tiles, 0);
      const int last = min(end() - channel_block * args.tiles, args.tiles);
      block.first_tile = kBackward ? args.tiles - last : first;
      block.end_tile = kBackward ? args.tiles - first : last;
    }
    return block;
  }

  __device__ __forceinline__ bool receives_state(const Block& block) const {
    return share() && (kBackward ? block.end_tile < args.tiles : block.first_tile > 0);
  }

  __device__ __forceinline__ bool sends_state(const Block& block) const {
    return share() && (kBackward ? block.first_tile > 0 : block.end_tile < args.tiles);
  }

  // The warpgroup that holds the states calls these two.
  template <int kCount>
  __device__ __forceinline__ void receive_state(float (&values)[kCount]) const {
    constexpr unsigned kPauseNanoseconds = 200;
    const unsigned from = ticket - 1;
    while (__any_sync(kAllLanes, ptx::load_acquire(args.stream_k.ready + from) == 0)) {
      __nanosleep(kPauseNanoseconds);
    }
#pragma unroll
    for (int i = 0; i < kCount / kQuad; ++i) {
      unpack(values + i * kQuad, __ldcg(passed<kCount>(from, i)));
    }
  }

  template <int kCount>
  __device__ __forceinline__ void send_state(const float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount / kQuad; ++i) *passed<kCount>(ticket, i) = pack(values + i * kQuad);
    kBackward ? ptx::sync_named_barrier(kConsumerBarrier, kThreads) : __syncthreads();
    if (thread() == 0) ptx::store_release(args.stream_k.ready + ticket, 1);
  }

 private:
  static __device__ __forceinline__ unsigned thread() {
    return threadIdx.x - kBackward * kProducerThreads;
  }

  template <int kCount>
  __device__ __forceinline__ float4* passed(unsigned sender, int quad) const {
    return args.stream_k.states + (sender * (kCount / kQuad) + quad) * kThreads + thread();
  }

  __device__ __forceinline__ int share() const { return args.stream_k.share; }
  __device__ __forceinline__ int begin() const { return ticket * share(); }
  __device__ __forceinline__ int end() const { return min(begin() + share(), args.stream_k.tiles); }
};

}  // namespace ssm::cuda::selective_scan

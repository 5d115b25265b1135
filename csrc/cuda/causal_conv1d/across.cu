// The bulk where the channels are contiguous. A lane has an octet of channels, a warp 256, and the
// warps of a block have the same channels at different times.
//
// Forward, the warps take turns at a few steps, so the inputs before a turn are still in the cache.
// Backward, each walks a long segment, and an input's gradient is complete three steps later.
#include <algorithm>

#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/octet_tensor.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

constexpr int kBlockChannels = kWarpSize * kOctet, kTurns = kBlockChannels / kThreads;
constexpr int kForwardBlocks = 3, kBackwardBlocks = 2;  // That a multiprocessor has registers for.

template <typename Base>
struct AcrossArgs : Base {
  OctetTensor<3> in, incoming, out;  // (batch, length, dim)
  Segments segments;
  Divisor channel_blocks, row_blocks;
};

// A thread's channels.
struct Lane {
  int64_t batch, row_block, channel;
  int count;
  Filter filters[kOctet];

  template <typename Args>
  __device__ __forceinline__ Lane(const Args& args, unsigned block) {
    channel = int64_t{args.channel_blocks.take(block)} * kBlockChannels + local();
    row_block = args.row_blocks.take(block), batch = block;
    count = octet_count(args.shape.dim - channel);
  }

  static __device__ __forceinline__ int local() { return threadIdx.x % kWarpSize * kOctet; }

  // Where the block's threads take its channels in turns.
  __device__ __forceinline__ int64_t channel_of(int turn) const {
    return channel - local() + threadIdx.x + turn * kThreads;
  }

  // The block reads its filters together: on their own, its lanes would each touch another line.
  __device__ __forceinline__ void load_filters(const ConvArgs& args) {
    __shared__ __align__(16) float staged[kTaps + 1][kBlockChannels];
    Filter own[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) own[turn] = Filter::of(args, channel_of(turn));
#pragma unroll
    for (int i = 0; i < kTurns * (kTaps + 1); ++i) {
      staged[i / kTurns][threadIdx.x + i % kTurns * kThreads] = own[i % kTurns].value[i / kTurns];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOctet * (kTaps + 1); ++i) {
      filters[i % kOctet].value[i / kOctet] = staged[i / kOctet][local() + i % kOctet];
    }
  }
};

// A lane's octets of some steps. Those outside [begin, end) read as zero.
template <typename Io, int kSteps>
class Rows {
 public:
  __device__ __forceinline__ Rows(const OctetTensor<3>& tensor, const Lane& lane, int64_t first,
                                  int64_t begin, int64_t end)
      : format_(tensor.format),
        count_(lane.count),
        begin_(static_cast<int>(max(begin - first, int64_t{0}))),
        end_(static_cast<int>(min(end - first, int64_t{kSteps}))) {
    const char* at = tensor.at(lane.channel, lane.batch, first);
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      Io::load(raw_[i], at + i * tensor.stride[1], format_, count(i));
  }

  __device__ __forceinline__ void widen(Octet& out, int i) const {
    Io::widen(out, raw_[i], format_, count(i), false);
  }

 private:
  __device__ __forceinline__ int count(int i) const { return i >= begin_ && i < end_ ? count_ : 0; }

  const OctetFormat& format_;
  int count_, begin_, end_;
  typename Io::Raw raw_[kSteps];
};

// Starts a lane's octets of some steps on their way to L2, while its block waits for the filters.
__device__ __forceinline__ void prefetch(const OctetTensor<3>& tensor, const Lane& lane,
                                         int64_t begin, int64_t end) {
  if (lane.count == 0) return;
  const char* at = tensor.at(lane.channel, lane.batch, begin);
#pragma unroll 1
  for (int left = end - begin; left > 0; --left, at += tensor.stride[1]) ptx::prefetch_l2(at);
}

// The last inputs of each channel, the newest first.
struct Window {
  Octet tap[kTaps] = {};

  template <typename AnyRows>
  __device__ __forceinline__ void push(const AnyRows& rows, int i) {
#pragma unroll
    for (int k = kHalo * kOctet - 1; k >= 0; --k)
      tap[k / kOctet + 1][k % kOctet] = tap[k / kOctet][k % kOctet];
    rows.widen(tap[0], i);
  }

  __device__ __forceinline__ auto of(int c) const {
    return [this, c](int back) { return tap[back][c]; };
  }
};

// Packed octets have the kernel of runs.cu.
template <int kSteps>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    conv_across_kernel(const __grid_constant__ AcrossArgs<ForwardArgs> args) {
  using Io = AnyIo;
  if (kept_last_inputs(args)) return;
  Lane lane(args, blockIdx.x - args.state_blocks);
  const int64_t begin = lane.row_block * args.segments.steps;
  const int64_t end = min(begin + args.segments.steps, args.shape.length);
  const int64_t first = begin + threadIdx.x / kWarpSize * kSteps, second = first + kWarps * kSteps;
  prefetch(args.in, lane, max(first - (first == begin) * kHalo, int64_t{0}),
           min(first + kSteps, end));
  prefetch(args.in, lane, second, min(second + kSteps, end));
  lane.load_filters(args);
  for (int64_t t = first; t < end; t += kWarps * kSteps) {
    const Rows<Io, kHalo + kSteps> x(args.in, lane, t - kHalo, 0, end);
    char* out = args.out.at(lane.channel, lane.batch, t);
    with_reach<kSteps>(Reach(args, lane.batch, t), [&](const auto& reach) {
      Window window;
#pragma unroll
      for (int i = -kHalo; i < kSteps; ++i) {
        window.push(x, kHalo + i);
        if (i < 0) continue;
        Octet y;
#pragma unroll
        for (int c = 0; c < kOctet; ++c)
          y[c] = args.activate(lane.filters[c].sum(reach, i, window.of(c)));
        Io::store(out + i * args.out.stride[1], y, args.out.format, t + i < end ? lane.count : 0,
                  false);
      }
    });
  }
}

template <typename Io>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    conv_across_backward_kernel(const __grid_constant__ AcrossArgs<BackwardArgs> args) {
  constexpr int kSteps = Io::kPacked ? 4 : 2;
  constexpr int kPrefetched = 16;
  Lane lane(args, blockIdx.x);
  const int64_t length = args.shape.length, steps = args.segments.steps / kWarps;
  const int64_t begin = (lane.row_block * kWarps + threadIdx.x / kWarpSize) * steps;
  const int64_t end = min(begin + steps, length), soon = min(begin + kPrefetched, end);
  prefetch(args.in, lane, begin, soon), prefetch(args.incoming, lane, begin, soon);
  lane.load_filters(args);
  Window window;
  Filter terms[kOctet] = {};
  Octet pending[kHalo] = {};  // The gradients of the last inputs so far, the newest first.
  for (int64_t t = begin - kHalo; begin < end && t < end + kHalo; t += kSteps) {
    const Rows<Io, kSteps> x(args.in, lane, t, 0, length),
        dy(args.incoming, lane, t, begin, length);
    char* out = args.out.at(lane.channel, lane.batch, t - kHalo);
    with_reach<kSteps>(Reach(args, lane.batch, t), [&](const auto& reach) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        Octet g, dx;
        window.push(x, i), dy.widen(g, i);
        if (args.silu) {
#pragma unroll
          for (int c = 0; c < kOctet; ++c)
            g[c] *= silu_slope(lane.filters[c].sum(reach, i, window.of(c)));
        }
        if (t + i >= begin && t + i < end) {
#pragma unroll
          for (int c = 0; c < kOctet; ++c) terms[c].add_terms(g[c], reach, i, window.of(c));
        }
#pragma unroll
        for (int c = 0; c < kOctet; ++c) {
#pragma unroll
          for (int tap = kHalo; tap >= 0; --tap) {
            float sum = tap > 0 ? pending[tap - 1][c] : 0.0f;
            if (reach.has(i, tap)) sum = fmaf(lane.filters[c].value[tap], g[c], sum);
            (tap == kHalo ? dx[c] : pending[tap][c]) = sum;
          }
        }
        const bool own = args.out.data && t + i - kHalo >= begin && t + i - kHalo < end;
        Io::store(out + i * args.out.stride[1], dx, args.out.format, own ? lane.count : 0, false);
      }
    });
  }
  store_block_terms(args, lane.batch * args.segments.count + lane.row_block, lane.channel, terms);
}

int64_t channel_blocks(const Shape& s) { return ceil_div(s.dim, kBlockChannels); }

int64_t blocks_of(const Shape& s, const Segments& segments) {
  return s.batch * segments.count * channel_blocks(s);
}

template <typename Base>
AcrossArgs<Base> args_of(const Base& base, const Streams& streams, const Segments& segments) {
  const Streams last = streams.channels_last();
  return {base,
          OctetTensor<3>(last.x),
          OctetTensor<3>(last.grad_y),
          OctetTensor<3>(last.result),
          segments,
          Divisor(channel_blocks(base.shape)),
          Divisor(segments.count)};
}

void forward(const ForwardArgs& base, const Streams& streams, const Plan& plan,
             StreamHandle stream) {
  constexpr int kLongTurn = 4, kShortTurn = 2, kBlocksToDouble = 4096;
  const Shape& s = base.shape;
  constexpr int kUsualSteps = 2 * kWarps * kLongTurn;  // Of a block.
  const int64_t usual = s.batch * ceil_div(s.length, kUsualSteps) * channel_blocks(s);
  // A GPU that is not full waits for one warp's instructions, and for their fetching.
  const bool small = usual < plan.multiprocessors;
  const int64_t steps = small ? kWarps * kShortTurn : kUsualSteps << (usual >= kBlocksToDouble);
  const Segments segments{ceil_div(s.length, steps), steps};
  launch(small ? conv_across_kernel<kShortTurn> : conv_across_kernel<kLongTurn>,
         {base.state_blocks + blocks_of(s, segments), kThreads}, stream,
         args_of(base, streams, segments));
}

// Long segments leave few parts to add up. Their blocks should then come in whole waves.
Segments backward_segments(const Shape& s, const Plan& plan) {
  constexpr int64_t kMostWaves = 4, kSetUpSteps = 24, kFewestSteps = 2;
  const int64_t resident = int64_t{kBackwardBlocks} * plan.multiprocessors;
  const int64_t columns = std::max<int64_t>(s.batch * channel_blocks(s), 1);
  int64_t best = 1, least = INT64_MAX;
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t row_blocks = std::max<int64_t>(waves * resident / columns, 1);
    const int64_t steps = std::max(ceil_div(s.length, row_blocks * kWarps), kFewestSteps);
    const int64_t cost = ceil_div(row_blocks * columns, resident) * (steps + kSetUpSteps);
    if (cost < least) least = cost, best = steps;
  }
  return {ceil_div(s.length, kWarps * best), kWarps * best};
}

void backward(const BackwardArgs& base, const Streams& streams, const Segments& segments,
              StreamHandle stream) {
  const Streams last = streams.channels_last();
  with_octet_io({&last.x, &last.grad_y, &last.result}, [&](auto io) {
    launch(conv_across_backward_kernel<decltype(io)>, {blocks_of(base.shape, segments), kThreads},
           stream, args_of(base, streams, segments));
  });
}

}  // namespace

Bulk across_channels() { return {forward, backward_segments, backward}; }

}  // namespace ssm::cuda::causal_conv1d

// The streaming kernels for channel-last tensors. args.cuh has the algebra.
//
// A lane has one vector of eight channels, so a warp has 256. The warps of a block have the same
// channels at different times.
//
// Forward, the warps take a few steps each in rotation, so the three inputs before a warp's steps
// are still in the cache. Backward, each warp walks a long range of time, and finishes dx three
// steps after it has read x and dy.
//
// Shared memory is used twice with a barrier: at the start to hand out the filters, and at the end
// of the backward pass to add the warps' partial sums. That pass also receives its next steps there
// (RowStream).
#include <algorithm>

#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/common/divisor.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

constexpr int kBlockChannels = kWarpSize * kVectorSize;
constexpr int kRounds = kBlockChannels / kThreads;
// A multiprocessor has registers for this many blocks.
constexpr int kForwardBlocks = 3;
constexpr int kBackwardBlocks = 2;

template <typename Base>
struct ChannelLastArgs : VectorArgs<Base> {
  Splits splits;
  Divisor channel_blocks, row_blocks;
};

// A Lane holds a thread's channels and their filters.
struct Lane {
  int64_t batch, row_block, channel;
  int count;
  Filter filters[kVectorSize];

  template <typename Args>
  __device__ __forceinline__ Lane(const Args& args, unsigned block) {
    channel = int64_t{args.channel_blocks.take(block)} * kBlockChannels + local();
    row_block = args.row_blocks.take(block);
    batch = block;
    count = valid_count(args.shape.dim - channel);
  }

  static __device__ __forceinline__ int local() { return threadIdx.x % kWarpSize * kVectorSize; }

  // Returns this thread's channel in a round where the block's threads take one channel each.
  __device__ __forceinline__ int64_t channel_of(int round) const {
    return channel - local() + threadIdx.x + round * kThreads;
  }

  // The block reads its filters together, since separately each lane would touch another cache
  // line.
  __device__ __forceinline__ void load_filters(const ConvArgs& args) {
    __shared__ __align__(16) float staged[kTaps + 1][kBlockChannels];
    Filter own[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) own[round] = Filter::of(args, channel_of(round));
#pragma unroll
    for (int i = 0; i < kRounds * (kTaps + 1); ++i) {
      staged[i / kRounds][threadIdx.x + i % kRounds * kThreads] =
          own[i % kRounds].value[i / kRounds];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVectorSize * (kTaps + 1); ++i) {
      filters[i % kVectorSize].value[i / kVectorSize] =
          staged[i / kVectorSize][local() + i % kVectorSize];
    }
  }
};

// Rows holds a lane's vectors of some steps. Steps outside [begin, end) read as zero.
template <typename Io, int kSteps>
class Rows {
 public:
  __device__ __forceinline__ Rows(const VectorView<3>& tensor, const Lane& lane, int64_t first,
                                  int64_t begin, int64_t end)
      : tensor_(tensor),
        at_(tensor.at(lane.channel, lane.batch, first)),
        count_(lane.count),
        begin_(static_cast<int>(max(begin - first, int64_t{0}))),
        end_(static_cast<int>(min(end - first, int64_t{kSteps}))) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) Io::load(raw_[i], address(i), tensor_, count(i));
  }

  // These two load packed vectors by way of the thread's own slots in shared memory.
  using Slots = uint4[kSteps][kThreads];

  __device__ __forceinline__ void start_copy(Slots& to) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      ptx::copy_async_or_zero(&to[i][threadIdx.x], address(i), count(i) > 0);
  }

  __device__ __forceinline__ void read(const Slots& from) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) raw_[i] = from[i][threadIdx.x];
  }

  __device__ __forceinline__ void widen(FloatVector& out, int i) const {
    Io::widen(out, raw_[i], tensor_, count(i), false);
  }

 private:
  __device__ __forceinline__ const char* address(int i) const {
    return at_ + i * tensor_.stride[1];
  }
  __device__ __forceinline__ int count(int i) const { return i >= begin_ && i < end_ ? count_ : 0; }

  const VectorView<3>& tensor_;
  const char* at_;
  int count_, begin_, end_;
  typename Io::Raw raw_[kSteps];
};

// Prefetches a lane's vectors of some steps to L2, while its block waits for the filters.
__device__ __forceinline__ void prefetch(const VectorView<3>& tensor, const Lane& lane,
                                         int64_t begin, int64_t end) {
  if (lane.count == 0) return;
  const char* at = tensor.at(lane.channel, lane.batch, begin);
#pragma unroll 1
  for (int left = end - begin; left > 0; --left, at += tensor.stride[1]) ptx::prefetch_l2(at);
}

// A RowStream gives the backward pass its Rows in order. That pass has no registers to load ahead
// into, so with PackedIo the next Rows are copied to shared memory while it works.
template <typename Io, int kSteps>
struct RowStream {
  using Own = Rows<Io, kSteps>;

  const VectorView<3>& tensor;
  const Lane& lane;
  int64_t begin, end;
  typename Own::Slots& slots;

  __device__ __forceinline__ void start(int64_t first) const {
    constexpr int kPrefetched = 16;
    if constexpr (Io::kPacked) {
      Own(tensor, lane, first, begin, end).start_copy(slots);
    } else {
      prefetch(tensor, lane, max(first, begin), min(first + kPrefetched, end));
    }
  }

  // With PackedIo, the caller must have waited for the copies.
  __device__ __forceinline__ Own take(int64_t first) const {
    Own rows(tensor, lane, first, begin, end);
    if constexpr (Io::kPacked) {
      rows.read(slots);
      start(first + kSteps);
    } else {
      rows.load();
    }
    return rows;
  }
};

// A Window holds the last inputs of each channel, the newest first.
struct Window {
  FloatVector tap[kTaps] = {};

  template <typename AnyRows>
  __device__ __forceinline__ void push(const AnyRows& rows, int i) {
#pragma unroll
    for (int k = kHalo * kVectorSize - 1; k >= 0; --k)
      tap[k / kVectorSize + 1][k % kVectorSize] = tap[k / kVectorSize][k % kVectorSize];
    rows.widen(tap[0], i);
  }

  __device__ __forceinline__ auto of(int c) const {
    return [this, c](int back) { return tap[back][c]; };
  }
};

// This kernel needs only GenericIo, since thread_tiles.cu takes the aligned tensors.
template <int kSteps>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    conv_channel_last_kernel(const __grid_constant__ ChannelLastArgs<ForwardArgs> args) {
  using Io = GenericIo;
  if (wrote_final_state(args)) return;
  Lane lane(args, blockIdx.x - args.state_blocks);
  const int64_t begin = lane.row_block * args.splits.steps;
  const int64_t end = min(begin + args.splits.steps, args.shape.length);
  const int64_t first = begin + threadIdx.x / kWarpSize * kSteps, second = first + kWarps * kSteps;
  prefetch(args.in, lane, max(first - (first == begin) * kHalo, int64_t{0}),
           min(first + kSteps, end));
  prefetch(args.in, lane, second, min(second + kSteps, end));
  lane.load_filters(args);
  for (int64_t t = first; t < end; t += kWarps * kSteps) {
    Rows<Io, kHalo + kSteps> x(args.in, lane, t - kHalo, 0, end);
    x.load();
    char* out = args.out.at(lane.channel, lane.batch, t);
    with_tap_mask<kSteps>(TapMask(args, lane.batch, t), [&](const auto& mask) {
      Window window;
#pragma unroll
      for (int i = -kHalo; i < kSteps; ++i) {
        window.push(x, kHalo + i);
        if (i < 0) continue;
        FloatVector y;
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c)
          y[c] = args.activate(lane.filters[c].sum(mask, i, window.of(c)));
        Io::store(out + i * args.out.stride[1], y, args.out, t + i < end ? lane.count : 0, false);
      }
    });
  }
}

template <typename Io>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    conv_channel_last_backward_kernel(const __grid_constant__ ChannelLastArgs<BackwardArgs> args) {
  constexpr int kSteps = Io::kPacked ? 4 : 2;
  __shared__ typename Rows<Io, kSteps>::Slots slots[2];
  Lane lane(args, blockIdx.x);
  const int64_t length = args.shape.length, steps = args.splits.steps / kWarps;
  const int64_t begin = (lane.row_block * kWarps + threadIdx.x / kWarpSize) * steps;
  const int64_t end = min(begin + steps, length), read_end = min(end + kHalo, length);
  const RowStream<Io, kSteps> inputs{args.in, lane, 0, read_end, slots[0]};
  const RowStream<Io, kSteps> gradients{args.dy, lane, begin, read_end, slots[1]};
  inputs.start(begin - kHalo);
  gradients.start(begin - kHalo);
  lane.load_filters(args);
  Window window;
  Filter partials[kVectorSize] = {};
  // These are the unfinished dx of the last inputs, the newest first.
  FloatVector pending[kHalo] = {};
  for (int64_t t = begin - kHalo; begin < end && t < end + kHalo; t += kSteps) {
    if (Io::kPacked) ptx::wait_for_copies();
    const Rows<Io, kSteps> x = inputs.take(t), dy = gradients.take(t);
    char* out = args.out.at(lane.channel, lane.batch, t - kHalo);
    with_tap_mask<kSteps>(TapMask(args, lane.batch, t), [&](const auto& mask) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        FloatVector g, dx;
        window.push(x, i);
        dy.widen(g, i);
        if (args.silu) {
#pragma unroll
          for (int c = 0; c < kVectorSize; ++c)
            g[c] *= silu_slope(lane.filters[c].sum(mask, i, window.of(c)));
        }
        if (t + i >= begin && t + i < end) {
#pragma unroll
          for (int c = 0; c < kVectorSize; ++c)
            partials[c].add_partials(g[c], mask, i, window.of(c));
        }
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) {
#pragma unroll
          for (int tap = kHalo; tap >= 0; --tap) {
            float sum = tap > 0 ? pending[tap - 1][c] : 0.0f;
            if (mask.has(i, tap)) sum = fmaf(lane.filters[c].value[tap], g[c], sum);
            (tap == kHalo ? dx[c] : pending[tap][c]) = sum;
          }
        }
        const bool own = args.out.data && t + i - kHalo >= begin && t + i - kHalo < end;
        Io::store(out + i * args.out.stride[1], dx, args.out, own ? lane.count : 0, false);
      }
    });
  }
  if (Io::kPacked) ptx::wait_for_copies();
  store_block_partials(args, lane.batch * args.splits.count + lane.row_block, lane.channel,
                       partials);
}

int64_t channel_blocks(const Shape& s) { return ceil_div(s.dim, kBlockChannels); }

int64_t blocks_of(const Shape& s, const Splits& splits) {
  return s.batch * splits.count * channel_blocks(s);
}

template <typename Base>
ChannelLastArgs<Base> args_of(const Base& base, const Activations& tensors, const Splits& splits) {
  ChannelLastArgs<Base> args{VectorArgs<Base>(base, tensors.channels_last())};
  // An only step may have any stride, and even a copy of no bytes must be aligned.
  if (base.shape.length == 1) args.in.stride[1] = args.dy.stride[1] = 0;
  args.splits = splits;
  args.channel_blocks = Divisor(channel_blocks(base.shape));
  args.row_blocks = Divisor(splits.count);
  return args;
}

void forward(const ForwardArgs& base, const Activations& tensors, const Plan& plan,
             StreamHandle stream) {
  constexpr int kLongRound = 4;
  constexpr int kShortRound = 2;
  constexpr int kBlocksToDouble = 4096;
  const Shape& s = base.shape;
  constexpr int kUsualSteps = 2 * kWarps * kLongRound;  // A block usually takes this many steps.
  const int64_t usual = s.batch * ceil_div(s.length, kUsualSteps) * channel_blocks(s);
  // On a GPU that is not full, the time is that of fetching and running one warp's instructions.
  const bool small = usual < plan.multiprocessors;
  const int64_t steps = small ? kWarps * kShortRound : kUsualSteps << (usual >= kBlocksToDouble);
  const Splits splits{ceil_div(s.length, steps), steps};
  launch(small ? conv_channel_last_kernel<kShortRound> : conv_channel_last_kernel<kLongRound>,
         {base.state_blocks + blocks_of(s, splits), kThreads}, stream,
         args_of(base, tensors, splits));
}

// Long splits leave few partial sums to add. Their blocks should then come in whole waves.
Splits backward_splits(const Shape& s, const Plan& plan) {
  constexpr int64_t kMaxWaves = 4;
  constexpr int64_t kSetUpSteps = 24;
  constexpr int64_t kMinSteps = 2;
  const int64_t resident = int64_t{kBackwardBlocks} * plan.multiprocessors;
  const int64_t columns = std::max<int64_t>(s.batch * channel_blocks(s), 1);
  int64_t best = 1, best_cost = INT64_MAX;
  for (int64_t waves = 1; waves <= kMaxWaves; ++waves) {
    const int64_t row_blocks = std::max<int64_t>(waves * resident / columns, 1);
    const int64_t steps = std::max(ceil_div(s.length, row_blocks * kWarps), kMinSteps);
    const int64_t cost = ceil_div(row_blocks * columns, resident) * (steps + kSetUpSteps);
    if (cost < best_cost) {
      best_cost = cost;
      best = steps;
    }
  }
  return {ceil_div(s.length, kWarps * best), kWarps * best};
}

void backward(const BackwardArgs& base, const Activations& tensors, const Splits& splits,
              StreamHandle stream) {
  const Activations last = tensors.channels_last();
  with_vector_io({&last.x, &last.grad_y, &last.result}, [&](auto io) {
    launch(conv_channel_last_backward_kernel<decltype(io)>,
           {blocks_of(base.shape, splits), kThreads}, stream, args_of(base, tensors, splits));
  });
}

}  // namespace

KernelFamily channel_last_kernels() { return {forward, backward_splits, backward}; }

}  // namespace ssm::cuda::causal_conv1d

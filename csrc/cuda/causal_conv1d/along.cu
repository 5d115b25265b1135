// The bulk where time is contiguous. A team, which is a warp or for short rows part of one, has a
// segment of one channel, and its lanes take turns at octets of steps. The few steps beside an
// octet are a neighbour's, so they come from the cache.
#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/common/octet_tensor.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

constexpr int kSegmentSteps = 2048;

Segments segments_of(const Shape& s) { return {ceil_div(s.length, kSegmentSteps), kSegmentSteps}; }

template <typename Base>
struct AlongArgs : Base {
  OctetTensor<3> in, incoming, out;
  Segments segments;
  int team_shift;  // The log2 of its lanes.
};

// Steps count from the segment's first.
struct Team {
  int64_t batch, channel, segment;
  int first, stride;  // Of this lane's octets.
  int end;            // Of the segment. It is zero for a team that is left over.
  int row_end;        // As far as it matters.

  template <typename Args>
  __device__ __forceinline__ Team(const Args& args, int64_t block)
      : stride(kOctet << args.team_shift) {
    const int64_t number = (block * kThreads + threadIdx.x) >> args.team_shift;
    const int64_t row = number / args.segments.count;
    segment = number - row * args.segments.count;
    batch = row / args.shape.dim, channel = row - batch * args.shape.dim;
    first = threadIdx.x * kOctet & (stride - 1);
    row_end = static_cast<int>(min(args.shape.length - begin(), int64_t{2 * kSegmentSteps}));
    end = batch < args.shape.batch ? min(row_end, kSegmentSteps) : 0;
  }

  __device__ __forceinline__ int64_t begin() const { return segment * kSegmentSteps; }
};

// A team's segment of one tensor.
template <typename Io>
class Line {
 public:
  const OctetFormat& format;

  __device__ __forceinline__ Line(const OctetTensor<3>& tensor, const Team& team)
      : format(tensor.format),
        data_(ptx::opaque(tensor.at(team.begin(), team.batch, team.channel))) {}

  __device__ __forceinline__ char* at(int t) const {
    return data_ + t * (Io::kPacked ? kVectorBytes / kOctet : format.step);
  }

 private:
  char* data_;
};

// An octet of steps, with the three before it or after it or both. Those outside the row are zero.
template <typename Io, bool kBefore, bool kAfter>
class Span {
 public:
  __device__ __forceinline__ Span(const Line<Io>& line, const Team& team, int t)
      : format_(line.format) {
    const bool exists = t < team.end;
    counts_[0] = exists && (t > 0 || team.segment > 0) ? kSide : 0;
    counts_[1] = exists ? min(team.row_end - t, kOctet) : 0;
    counts_[2] = exists ? min(team.row_end - t - kOctet, kSide) : 0;
    Io::load(raw_[1], line.at(t), format_, counts_[1]);
    if (kBefore) Io::load(raw_[0], line.at(t - kSide), format_, counts_[0]);
    if (kAfter) Io::load(raw_[2], line.at(t + kOctet), format_, counts_[2]);
  }

  __device__ __forceinline__ int count() const { return counts_[1]; }

  __device__ __forceinline__ void widen() {
#pragma unroll
    for (int i = !kBefore; i < 2 + kAfter; ++i)
      Io::widen(values_[i], raw_[i], format_, counts_[i], false);
  }

  // From the octet's first step.
  __device__ __forceinline__ float operator[](int i) const {
    return i < 0 ? values_[0][kSide + i] : values_[1 + i / kOctet][i % kOctet];
  }

 private:
  static constexpr int kSide = Io::kPacked ? kOctet : kHalo;

  const OctetFormat& format_;
  int counts_[3];
  typename Io::Raw raw_[3];
  Octet values_[3];
};

template <typename Io>
__global__ void __launch_bounds__(kThreads, Io::kPacked ? 8 : 6)
    conv_along_kernel(const __grid_constant__ AlongArgs<ForwardArgs> args) {
  if (kept_last_inputs(args)) return;
  const Team team(args, blockIdx.x - args.state_blocks);
  const Filter filter = Filter::of(args, team.channel);
  const Line<Io> in(args.in, team), out(args.out, team);
  const auto finish = [&](Span<Io, true, false>& x, int t) {
    if (t >= team.end) return;
    Octet y;
    x.widen();
    with_reach<kOctet>(Reach(args, team.batch, team.begin() + t), [&](const auto& reach) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i)
        y[i] = filter.sum(reach, i, [&](int tap) { return x[i - tap]; });
    });
#pragma unroll
    for (int i = 0; i < kOctet; ++i) y[i] = args.activate(y[i]);
    Io::store(out.at(t), y, out.format, x.count(), false);
  };
  for (int t = team.first; t < team.end; t += 2 * team.stride) {
    Span<Io, true, false> first(in, team, t), second(in, team, t + team.stride);
    finish(first, t), finish(second, t + team.stride);
  }
}

template <typename Io>
__global__ void __launch_bounds__(kThreads, Io::kPacked ? 6 : 4)
    conv_along_backward_kernel(const __grid_constant__ AlongArgs<BackwardArgs> args) {
  constexpr int kSteps = kOctet + kHalo;  // Whose sums read the octet.
  const Team team(args, blockIdx.x);
  const Filter filter = Filter::of(args, team.channel);
  const Line<Io> in(args.in, team), incoming(args.incoming, team), out(args.out, team);
  Filter terms{};
  for (int t = team.first; t < team.end; t += team.stride) {
    Span<Io, true, true> x(in, team, t);
    Span<Io, false, true> dy(incoming, team, t);
    if (t + team.stride < team.end) {
      ptx::prefetch_l2(in.at(t + team.stride)), ptx::prefetch_l2(incoming.at(t + team.stride));
    }
    x.widen(), dy.widen();
    Octet dx = {};
    with_reach<kSteps>(Reach(args, team.batch, team.begin() + t), [&](const auto& reach) {
      const auto input = [&](int i) { return [&x, i](int tap) { return x[i - tap]; }; };
      float g[kSteps];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) g[i] = dy[i];
      if (args.silu) {
#pragma unroll
        for (int i = 0; i < kSteps; ++i) g[i] *= silu_slope(filter.sum(reach, i, input(i)));
      }
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (Io::kPacked || i < x.count()) terms.add_terms(g[i], reach, i, input(i));
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (reach.has(i + tap, tap)) dx[i] = fmaf(filter.value[tap], g[i + tap], dx[i]);
        }
      }
    });
    if (args.out.data) Io::store(out.at(t), dx, out.format, x.count(), false);
  }
  for (int lane_bit = 1; lane_bit < 1 << args.team_shift; lane_bit *= 2) {
#pragma unroll
    for (float& term : terms.value) term = sum_pair(term, lane_bit);
  }
  if (team.end > 0 && team.first == 0) {
    terms.store_terms(args, team.batch * args.segments.count + team.segment, team.channel);
  }
}

// Calls body(policy, arguments, blocks).
template <typename Base, typename Body>
void with_args(const Base& base, const Streams& streams, const Segments& segments, Body body) {
  const Shape& s = base.shape;
  int team_shift = 0;
  while (kOctet << team_shift < s.length && 1 << team_shift < kWarpSize) ++team_shift;
  const AlongArgs<Base> args{base,
                             OctetTensor<3>(streams.x),
                             OctetTensor<3>(streams.grad_y),
                             OctetTensor<3>(streams.result),
                             segments,
                             team_shift};
  with_octet_io({&streams.x, &streams.grad_y, &streams.result}, [&](auto io) {
    body(io, args, ceil_div(s.batch * s.dim * segments.count << team_shift, kThreads));
  });
}

void forward(const ForwardArgs& base, const Streams& streams, StreamHandle stream) {
  with_args(base, streams, segments_of(base.shape), [&](auto io, const auto& args, int64_t blocks) {
    launch(conv_along_kernel<decltype(io)>, {base.state_blocks + blocks, kThreads}, stream, args);
  });
}

void backward(const BackwardArgs& base, const Streams& streams, const Segments& segments,
              StreamHandle stream) {
  with_args(base, streams, segments, [&](auto io, const auto& args, int64_t blocks) {
    launch(conv_along_backward_kernel<decltype(io)>, {blocks, kThreads}, stream, args);
  });
}

}  // namespace

Bulk along_time() { return {forward, segments_of, backward}; }

}  // namespace ssm::cuda::causal_conv1d

// The bulk where time is contiguous. A team, which is a warp or for short rows part of one, has a
// segment of one channel. It goes through it in tiles, of which each lane has an octet of steps.
// The inputs before an octet are a neighbour's, so they come from the cache.
//
// Backward, an input's gradient needs those of the next three sums. The tiles then go from last to
// first, and each lane passes its first three to the lane before it.
//
// If the length is no multiple of eight, rows start anywhere in 16 bytes. Each is then taken to
// begin so many steps earlier that its octets are aligned, and only its first and last are partial.
#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/octet_tensor.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

// Longer segments save on setting up, but spread the accesses that run at once over more of DRAM.
constexpr int kSegmentSteps = 1024;

// The tiles that are loaded together. Packed ones make a whole segment.
template <typename Io>
constexpr int kTiles = Io::kPacked ? kSegmentSteps / (kWarpSize * kOctet) : 2;

// With the most steps by which a row may begin early.
int64_t padded_length(const Shape& s) { return s.length + (s.length % kOctet ? kOctet - 1 : 0); }

// The log2 of the segments that a block has of one channel.
int segment_shift_of(const Shape& s) {
  const int64_t segments = ceil_div(padded_length(s), kSegmentSteps);
  static_assert(kWarps == 4);
  return segments % 4 == 0 ? 2 : segments % 2 == 0;
}

// What a block has of one channel.
Segments spans_of(const Shape& s) {
  const int64_t steps = kSegmentSteps << segment_shift_of(s);
  return {ceil_div(padded_length(s), steps), steps};
}

template <typename Base>
struct AlongArgs : Base {
  OctetTensor<3> in, incoming, out;
  OctetTensor<3> guide;  // Whose octets are aligned by beginning early. It may be absent.
  int64_t spans, padded_length;
  int team_shift, segment_shift;  // The log2 of a team's lanes, and of a block's segments.
  Divisor segment_blocks, channel_blocks;
};

// Steps count from the segment's first.
struct Team {
  int64_t batch, channel, segment, begin;
  int first, tile_steps;  // `first` is this lane's in a tile.
  int end;                // Of the segment, and the same for a whole warp.
  int row_begin = 0;      // As far as it matters, and only if the octets are not packed.
  int row_end;            // As far as it matters. It is zero for a team that is left over.

  template <typename Args>
  __device__ __forceinline__ Team(const Args& args, unsigned block, bool packed)
      : first(threadIdx.x * kOctet & ((kOctet << args.team_shift) - 1)),
        tile_steps(kOctet << args.team_shift) {
    const unsigned in_block = threadIdx.x >> args.team_shift, shift = args.segment_shift;
    segment = (int64_t{args.segment_blocks.take(block)} << shift) + (in_block & ((1 << shift) - 1));
    channel = int64_t{args.channel_blocks.take(block)} * (kThreads >> (args.team_shift + shift)) +
              (in_block >> shift);
    batch = block, begin = segment * kSegmentSteps;
    if (!packed) {
      const int bytes =
          reinterpret_cast<uintptr_t>(args.guide.at(0, batch, channel)) % kVectorBytes;
      const int early = bytes >> (args.guide.format.step == 2 ? 1 : 2);
      end = static_cast<int>(min(args.padded_length - begin, int64_t{kSegmentSteps}));
      begin -= early, row_begin = segment == 0 ? early : -kOctet;
    }
    row_end = static_cast<int>(min(args.shape.length - begin, int64_t{kSegmentSteps + kOctet}));
    if (packed) end = min(row_end, kSegmentSteps);
    if (channel >= args.shape.dim) row_end = 0;
  }

  __device__ __forceinline__ int lane() const { return first / kOctet; }

  __device__ __forceinline__ float from_lane(float value, int other) const {
    return __shfl_sync(kAllLanes, value, other, tile_steps / kOctet);
  }

  __device__ __forceinline__ Filter filter(const ConvArgs& args) const {
    return Filter::of_team(args, channel, lane(), tile_steps / kOctet);
  }
};

// The steps of an octet that exist.
struct Extent {
  int skipped, count;
};

// A team's segment of one tensor.
template <typename Io>
class Line {
 public:
  const OctetFormat& format;

  __device__ __forceinline__ Line(const OctetTensor<3>& tensor, const Team& team)
      : format(tensor.format),
        data_(ptx::opaque(tensor.at(team.begin, team.batch, team.channel))) {}

  __device__ __forceinline__ char* at(int t) const {
    return data_ + t * (Io::kPacked ? kVectorBytes / kOctet : format.step);
  }

  __device__ __forceinline__ void prefetch(const Team& team, int end) const {
    const int begin = team.row_begin > 0 ? kOctet : 0, whole = Io::kPacked ? end : end & -kOctet;
    if ((Io::kPacked || format.packed) && team.first == 0 && whole > begin)
      ptx::prefetch_l2(at(begin), at(whole) - at(begin));
  }

  __device__ __forceinline__ void load(typename Io::Raw& raw, int t, Extent extent) const {
    if constexpr (Io::kPacked) {
      Io::load(raw, at(t), format, extent.count);
    } else {
      Io::load(raw, at(t), format, extent.count, extent.skipped);
    }
  }

  __device__ __forceinline__ void widen(Octet& out, const typename Io::Raw& raw,
                                        Extent extent) const {
    Io::widen(out, raw, format, extent.skipped > 0 ? 0 : extent.count, false);
  }

  __device__ __forceinline__ void store(Octet& values, int t, Extent extent) const {
    if constexpr (Io::kPacked) {
      Io::store(at(t), values, format, extent.count, false);
    } else {
      Io::store(at(t), values, format, extent.count, false, extent.skipped);
    }
  }

 private:
  char* data_;
};

// A lane's inputs for one tile, with the three before them. Those outside the row are zero.
template <typename Io>
class Window {
 public:
  Extent extent;

  // Nothing from `end` on exists.
  __device__ __forceinline__ void load(const Line<Io>& line, const Team& team, int t, int end) {
    const auto skipped = [&](int from) { return Io::kPacked ? 0 : max(team.row_begin - from, 0); };
    extent = {skipped(t), t < 0 ? 0 : Io::kPacked ? (t < end) * kOctet : min(end - t, kOctet)};
    line.load(own_, t, extent);
    const bool preceded = extent.count > 0 && (t > 0 || team.segment > 0);
    if constexpr (Io::kPacked) {
      const uint2 words = preceded ? ptx::load(reinterpret_cast<uint2*>(line.at(t)) - 1) : uint2{};
      // Or the compiler would widen them here, and so wait before it issues the other loads.
      before_ = {ptx::opaque(words.x), ptx::opaque(words.y)};
    } else {
      Io::load(before_, line.at(t - kBefore), {line.format.step, line.format.dtype, false},
               preceded ? kBefore : 0, skipped(t - kBefore));
    }
  }

  struct Values {
    Octet before, own;

    // What each tap of a step reads.
    __device__ __forceinline__ auto of(int step) const {
      return [this, step](int tap) {
        return step < tap ? before[kBefore + step - tap] : own[step - tap];
      };
    }
  };

  __device__ __forceinline__ Values widen(const Line<Io>& line) const {
    Values values;
    line.widen(values.before, before_, {0, kBefore});
    line.widen(values.own, own_, extent);
    return values;
  }

 private:
  static constexpr int kBefore = Io::kPacked ? 4 : kHalo;

  typename Io::Raw before_, own_;
};

template <typename Io>
__global__ void __launch_bounds__(kThreads, Io::kPacked ? 8 : 6)
    conv_along_kernel(const __grid_constant__ AlongArgs<ForwardArgs> args) {
  if (kept_last_inputs(args)) return;
  const Team team(args, blockIdx.x - args.state_blocks, Io::kPacked);
  const Line<Io> in(args.in, team), out(args.out, team);
  const int end = min(team.end, team.row_end);
  in.prefetch(team, end);
  Window<Io> windows[kTiles<Io>];
  const auto load = [&](int t) {
#pragma unroll
    for (int k = 0; k < kTiles<Io>; ++k) windows[k].load(in, team, t + k * team.tile_steps, end);
  };
  load(team.first);
  const Filter filter = team.filter(args);
  for (int t = team.first;; load(t)) {
#pragma unroll
    for (int k = 0; k < kTiles<Io>; ++k, t += team.tile_steps) {
      if (t >= end) return;
      const auto x = windows[k].widen(in);
      Octet y;
      with_reach<kOctet>(Reach(args, team.batch, team.begin + t), [&](const auto& reach) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) y[i] = filter.sum(reach, i, x.of(i));
      });
#pragma unroll
      for (int i = 0; i < kOctet; ++i) y[i] = args.activate(y[i]);
      out.store(y, t, windows[k].extent);
    }
    if (t >= end) return;
  }
}

// A team's way back through its segment. With kFull, every step has all its taps.
template <typename Io, bool kFull>
class Adjoint {
 public:
  struct Tile {
    Window<Io> x;
    typename Io::Raw dy;
  };

  __device__ __forceinline__ Adjoint(const AlongArgs<BackwardArgs>& args, const Team& team)
      : args_(args),
        team_(team),
        in_(args.in, team),
        incoming_(args.incoming, team),
        out_(args.out, team) {}

  __device__ __forceinline__ void prefetch() const {
    const int end = min(team_.end, team_.row_end);
    in_.prefetch(team_, end), incoming_.prefetch(team_, end);
  }

  __device__ __forceinline__ Tile load(int start) const {
    Tile tile;
    tile.x.load(in_, team_, start + team_.first, team_.row_end);
    incoming_.load(tile.dy, start + team_.first, tile.x.extent);
    return tile;
  }

  // As a loop, the compiler would not always unroll it.
  template <int kCount>
  __device__ __forceinline__ void load_back(Tile* tiles, int start) const {
    *tiles = load(start);
    if constexpr (kCount > 1) load_back<kCount - 1>(tiles + 1, start - team_.tile_steps);
  }

  // The first octet after the segment, the same for every lane.
  __device__ __forceinline__ Tile load_after() const { return load(kSegmentSteps - team_.first); }

  __device__ __forceinline__ void begin(const Tile& after, const Filter& filter) {
    if (team_.row_end <= kSegmentSteps) return;
    Octet g;
    const auto sum = [&](const auto& reach) {
      sum_gradients(g, after, after.x.widen(in_), filter, reach);
    };
    kFull ? sum(FullReach{})
          : with_reach<kHalo>(Reach(args_, team_.batch, team_.begin + kSegmentSteps), sum);
#pragma unroll
    for (int i = 0; i < kHalo; ++i) later_[i] = g[i];
  }

  __device__ __forceinline__ void pass(const Tile& tile, int start, const Filter& filter) {
    const int t = start + team_.first;
    if constexpr (!kFull) {
      const Reach reach(args_, team_.batch, team_.begin + t);
      if (__any_sync(kAllLanes, reach.blocks(kOctet + kHalo))) return pass(tile, t, filter, reach);
    }
    pass(tile, t, filter, FullReach{});
  }

  __device__ __forceinline__ void store_terms() const {
    float sum = terms_.team_sum(1 << args_.team_shift);
    if (const int others = (1 << args_.segment_shift) - 1) {
      __shared__ float sums[kThreads];
      sums[threadIdx.x] = sum;
      __syncthreads();
      if (team_.segment & others) return;
      for (int i = 1; i <= others; ++i) sum += sums[threadIdx.x + i * kWarpSize];
    }
    Filter::store_term(args_, team_.batch * args_.spans + (team_.segment >> args_.segment_shift),
                       team_.channel, team_.lane(), sum);
  }

 private:
  using Inputs = typename Window<Io>::Values;

  template <typename AnyReach>
  __device__ __forceinline__ void sum_gradients(Octet& g, const Tile& tile, const Inputs& x,
                                                const Filter& filter, const AnyReach& reach) const {
    incoming_.widen(g, tile.dy, tile.x.extent);
    if (!args_.silu) return;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) g[i] *= silu_slope(filter.sum(reach, i, x.of(i)));
  }

  template <typename AnyReach>
  __device__ __forceinline__ void pass(const Tile& tile, int t, const Filter& filter,
                                       const AnyReach& reach) {
    const auto [skipped, count] = tile.x.extent;
    const Inputs x = tile.x.widen(in_);
    Octet g, dx;
    sum_gradients(g, tile, x, filter, reach);
    float after[kHalo];
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      after[i] = team_.from_lane(team_.first == 0 ? later_[i] : g[i], threadIdx.x + 1);
      later_[i] = g[i];
    }
    if (count <= 0) return;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (Io::kPacked || (i >= skipped && i < count)) terms_.add_terms(g[i], reach, i, x.of(i));
      dx[i] = filter.value[0] * g[i];
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap) {
        const float later = i + tap < kOctet ? g[i + tap] : after[i + tap - kOctet];
        if (reach.has(i + tap, tap)) dx[i] = fmaf(filter.value[tap], later, dx[i]);
      }
    }
    if (args_.out.data) out_.store(dx, t, tile.x.extent);
  }

  const AlongArgs<BackwardArgs>& args_;
  const Team& team_;
  Line<Io> in_, incoming_, out_;
  Filter terms_{};
  float later_[kHalo] = {};  // Of the tile before, which is later in time.
};

// The last rows come first, as whatever wrote dy has left them in L2.
template <typename Io, bool kFull>
__global__ void __launch_bounds__(kThreads, kFull         ? 6
                                            : Io::kPacked ? 5
                                                          : 4)
    conv_along_backward_kernel(const __grid_constant__ AlongArgs<BackwardArgs> args) {
  const Team team(args, gridDim.x - 1 - blockIdx.x, Io::kPacked);
  Adjoint<Io, kFull> adjoint(args, team);
  adjoint.prefetch();
  typename Adjoint<Io, kFull>::Tile tiles[kTiles<Io>];
  const auto load = [&](int start) { adjoint.template load_back<kTiles<Io>>(tiles, start); };
  int start = (team.end - 1) & -team.tile_steps;
  const auto after = adjoint.load_after();
  load(start);
  const Filter filter = team.filter(args);
  adjoint.begin(after, filter);
  for (;; load(start)) {
#pragma unroll
    for (int k = 0; k < kTiles<Io>; ++k, start -= team.tile_steps) {
      if (start >= 0) adjoint.pass(tiles[k], start, filter);
    }
    if (Io::kPacked || start < 0) break;
  }
  adjoint.store_terms();
}

// Calls body(policy, arguments, blocks).
template <typename Base, typename Body>
void with_args(const Base& base, const Streams& streams, Body body) {
  const Shape& s = base.shape;
  constexpr int kLaneSteps = kSegmentSteps / kWarpSize;
  int team_shift = kLeastTeamShift;
  while (kLaneSteps << team_shift < padded_length(s) && 1 << team_shift < kWarpSize) ++team_shift;
  const TensorView& guide = streams.result.present() ? streams.result : streams.x;
  const bool early = padded_length(s) > s.length && guide.stride[2] == 1;
  const auto octets = [&](const TensorView& view) {
    OctetTensor<3> tensor(view);
    if (early && view.present()) tensor.format.packed = are_aligned_alike(view, guide);
    return tensor;
  };
  const int segment_shift = segment_shift_of(s);
  const int64_t spans = spans_of(s).count;
  const int64_t channel_blocks = ceil_div(s.dim, kThreads >> (team_shift + segment_shift));
  const AlongArgs<Base> args{base,
                             octets(streams.x),
                             octets(streams.grad_y),
                             octets(streams.result),
                             OctetTensor<3>(early ? guide : TensorView{}),
                             spans,
                             padded_length(s),
                             team_shift,
                             segment_shift,
                             Divisor(spans),
                             Divisor(channel_blocks)};
  with_octet_io({&streams.x, &streams.grad_y, &streams.result},
                [&](auto io) { body(io, args, s.batch * channel_blocks * spans); });
}

void forward(const ForwardArgs& base, const Streams& streams, const Plan&, StreamHandle stream) {
  with_args(base, streams, [&](auto io, const auto& args, int64_t blocks) {
    launch(conv_along_kernel<decltype(io)>, {base.state_blocks + blocks, kThreads}, stream, args);
  });
}

void backward(const BackwardArgs& base, const Streams& streams, const Segments&,
              StreamHandle stream) {
  const bool full = !base.boundaries.edges && base.shape.width == kTaps;
  with_args(base, streams, [&](auto io, const auto& args, int64_t blocks) {
    using Io = decltype(io);
    launch(
        full ? conv_along_backward_kernel<Io, Io::kPacked> : conv_along_backward_kernel<Io, false>,
        {blocks, kThreads}, stream, args);
  });
}

}  // namespace

Bulk along_time() {
  return {forward, [](const Shape& s, const Plan&) { return spans_of(s); }, backward};
}

}  // namespace ssm::cuda::causal_conv1d

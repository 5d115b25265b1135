// The bulk with one run for each thread. These kernels are short and straight, and need few
// registers, so they are the quicker to fill and to drain the GPU. They pay with narrower accesses,
// and backward with sums that two threads compute.
#include "cuda/causal_conv1d/run.cuh"
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/common/divisor.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

template <typename Base>
struct RunArgs : Base {
  OctetTensor<3> in, incoming, out;
  Divisor channel_blocks, segments;
};

// What each tap of a step reads.
template <typename Values>
__device__ __forceinline__ auto taps(const Values& x, int step, int c) {
  return [&x, step, c](int tap) { return x(step - tap, c); };
}

// Calls body(filters, reach, plain), if the run is in its row. A plain run is whole, and has every
// tap and silu: its code has no tests.
template <int kSums, typename Run, typename Body>
__device__ __forceinline__ void with_filters(const ConvArgs& args, const Place<Run>& place,
                                             Body body) {
  __syncwarp();  // Or some of the run's loads would be issued only once the filters have come.
  Filter filters[Run::kChannels];
  Run::load(filters, args, place);
  if (!place.has(0)) return;
  const Reach reach(args, place.batch, place.first);
  if (args.silu && place.has(Run::kSteps - 1) && !reach.blocks(kSums))
    return body(filters, FullReach{}, std::true_type{});
  body(filters, reach, std::false_type{});
}

template <typename Run>
__global__ void __launch_bounds__(kThreads)
    conv_run_kernel(const __grid_constant__ RunArgs<ForwardArgs> args) {
  if (kept_last_inputs(args)) return;
  const Place<Run> place(args, blockIdx.x - args.state_blocks);
  const typename Run::template Values<kHalo, 0> x(args.in, place);
  with_filters<Run::kSteps>(args, place, [&](const auto& filters, const auto& reach, auto plain) {
    constexpr bool kPlain = decltype(plain)::value;
    typename Run::Results results(args.out, place);
#pragma unroll
    for (int i = 0; i < Run::kSteps; ++i) {
      float y[Run::kChannels];
#pragma unroll
      for (int c = 0; c < Run::kChannels; ++c) {
        const float sum = filters[c].sum(reach, i, taps(x, i, c));
        y[c] = kPlain ? silu(sum) : args.activate(sum);
      }
      results.put(i, y, kPlain || place.has(i));
    }
  });
}

// An input's gradient needs those of the next three sums.
template <typename Run>
__global__ void __launch_bounds__(kThreads, Run::kChannels == 2 ? 5 : 10)
    conv_run_backward_kernel(const __grid_constant__ RunArgs<BackwardArgs> args) {
  constexpr int kSums = Run::kSteps + kHalo;
  const Place<Run> place(args, blockIdx.x);
  const typename Run::template Values<kHalo, kHalo> x(args.in, place);
  const typename Run::template Values<0, kHalo> dy(args.incoming, place);
  Filter terms[Run::kChannels] = {};
  with_filters<kSums>(args, place, [&](const auto& filters, const auto& reach, auto plain) {
    constexpr bool kPlain = decltype(plain)::value;
    typename Run::Results results(args.out, place);
    float g[kSums][Run::kChannels];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int done = i - kHalo;
      float dx[Run::kChannels] = {};
#pragma unroll
      for (int c = 0; c < Run::kChannels; ++c) {
        g[i][c] = dy(i, c);
        if (kPlain || args.silu) g[i][c] *= silu_slope(filters[c].sum(reach, i, taps(x, i, c)));
        if (i < Run::kSteps && (kPlain || place.has(i)))
          terms[c].add_terms(g[i][c], reach, i, taps(x, i, c));
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (done >= 0 && reach.has(done + tap, tap))
            dx[c] = fmaf(filters[c].value[tap], g[done + tap][c], dx[c]);
        }
      }
      if (done >= 0) results.put(done, dx, args.out.data && (kPlain || place.has(done)));
    }
  });
  Run::store(terms, args, place);
}

template <typename Run>
Segments segments_of(const Shape& s) {
  return {ceil_div(s.length, Run::kBlockSteps), Run::kBlockSteps};
}

template <typename Run>
int64_t blocks_of(const Shape& s) {
  return s.batch * segments_of<Run>(s).count * ceil_div(s.dim, Run::kBlockChannels);
}

template <typename Run, typename Base>
RunArgs<Base> args_of(const Base& base, const Streams& streams) {
  const Streams ordered = Run::in_order(streams);
  return {base,
          OctetTensor<3>(ordered.x),
          OctetTensor<3>(ordered.grad_y),
          OctetTensor<3>(ordered.result),
          Divisor(ceil_div(base.shape.dim, Run::kBlockChannels)),
          Divisor(segments_of<Run>(base.shape).count)};
}

template <typename Run>
void forward(const ForwardArgs& args, const Streams& streams, const Plan&, StreamHandle stream) {
  launch(conv_run_kernel<Run>, {args.state_blocks + blocks_of<Run>(args.shape), kThreads}, stream,
         args_of<Run>(args, streams));
}

template <typename Run>
void backward(const BackwardArgs& args, const Streams& streams, const Segments&,
              StreamHandle stream) {
  launch(conv_run_backward_kernel<Run>, {blocks_of<Run>(args.shape), kThreads}, stream,
         args_of<Run>(args, streams));
}

// Where runs are the faster. Either of these is enough.
struct Limit {
  int elements;    // For each multiprocessor, in units of 1024, with those that pad a block.
  int length = 0;  // Rows of up to so many steps.
};
constexpr Limit kAlways{0, INT32_MAX};

template <typename Run>
bool suits(const Shape& s, const Plan& plan, Limit limit) {
  if (plan.forced_runs != 0) return plan.forced_runs > 0;
  const double padded = 1.0 * blocks_of<Run>(s) * Run::kBlockChannels * Run::kBlockSteps;
  return padded <= 1024.0 * limit.elements * plan.multiprocessors || s.length <= limit.length;
}

}  // namespace

void prefer_runs(Bulk& bulk, const Shape& s, const Streams& streams, bool across,
                 const Plan& plan) {
  const Streams ordered = across ? streams.channels_last() : streams;
  if (s.length > INT32_MAX / 2 || !have_like_octets({&ordered.x, &ordered.grad_y, &ordered.result}))
    return;
  const auto offer = [&](auto forward_run, Limit forward_limit, auto backward_run,
                         Limit backward_limit) {
    using Forward = decltype(forward_run);
    using Backward = decltype(backward_run);
    if (suits<Forward>(s, plan, forward_limit)) bulk.forward = forward<Forward>;
    if (!suits<Backward>(s, plan, backward_limit)) return;
    bulk.backward_segments = [](const Shape& shape, const Plan&) {
      return segments_of<Backward>(shape);
    };
    bulk.backward = backward<Backward>;
  };
  with_type(streams.x.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    if constexpr (kType == DType::kFloat32) {
      across ? offer(AcrossRun<kType, 8>{}, kAlways, AcrossRun<kType, 8>{}, kAlways)
             : offer(AlongRun<kType, 4>{}, {32}, AlongRun<kType, 8>{}, {36});
    } else if (across) {
      using Short = AcrossRun<kType, 8>;
      s.length <= Short::kBlockSteps ? offer(Short{}, kAlways, Short{}, kAlways)
                                     : offer(AcrossRun<kType, 16>{}, kAlways, Short{}, {48, 64});
    } else {
      offer(AlongRun<kType, 8>{}, {16}, AlongRun<kType, 8>{}, {6});
    }
  });
}

}  // namespace ssm::cuda::causal_conv1d

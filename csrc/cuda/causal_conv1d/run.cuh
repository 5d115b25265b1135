// A run is a few steps of one or two channels, which a thread loads all at once. Each memory order
// has its kind. The tensors have one type and whole octets, and their contiguous axis last.
#pragma once

#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/common/octet_tensor.cuh"
#include "cuda/common/vector.cuh"

namespace ssm::cuda::causal_conv1d {

// A thread's first channel and step.
template <typename Run>
struct Place {
  int64_t part, batch, channel;
  int first, left;  // The latter counts the row's steps from `first` on.

  template <typename Args>
  __device__ __forceinline__ Place(const Args& args, unsigned block) {
    channel = int64_t{args.channel_blocks.take(block)} * Run::kBlockChannels + Run::channel();
    part = block;
    first = args.segments.take(block) * Run::kBlockSteps + Run::step();
    batch = block;
    left = channel < args.shape.dim ? static_cast<int>(args.shape.length) - first : 0;
  }

  // The halo lies within the run before.
  __device__ __forceinline__ bool has(int step) const {
    return step < 0 ? first > 0 && left > 0 : step < left;
  }
};

// A warp's lanes have neighbouring channels, and a block's warps have runs
// that follow one another.
template <DType kType, int kRunSteps>
struct AcrossRun {
  static constexpr int kChannels = 2, kSteps = kRunSteps;
  static constexpr int kBlockChannels = kWarpSize * kChannels, kBlockSteps = kWarps * kSteps;
  using Step = Vector<kType, kChannels>;

  static Streams in_order(const Streams& streams) { return streams.channels_last(); }
  static __device__ __forceinline__ int channel() { return threadIdx.x % kWarpSize * kChannels; }
  static __device__ __forceinline__ int step() { return warp() * kSteps; }

  static __device__ __forceinline__ char* start(const OctetTensor<3>& tensor,
                                                const Place<AcrossRun>& place) {
    return tensor.data + place.batch * tensor.stride[0] + place.first * tensor.stride[1] +
           place.channel * Step::kElementBytes;
  }

  // A run's values, and so many before and after it. Those outside the row are zero.
  template <int kBefore, int kAfter>
  struct Values {
    Step steps[kBefore + kSteps + kAfter];

    __device__ __forceinline__ Values(const OctetTensor<3>& tensor, const Place<AcrossRun>& place) {
      const char* at = start(tensor, place) - kBefore * tensor.stride[1];
#pragma unroll
      for (int i = -kBefore; i < kSteps + kAfter; ++i, at += tensor.stride[1])
        steps[kBefore + i].load(at, place.has(i));
    }

    __device__ __forceinline__ float operator()(int i, int c) const {
      return steps[kBefore + i][c];
    }
  };

  // It takes the steps in order.
  struct Results {
    char* at;
    int64_t pace;

    __device__ __forceinline__ Results(const OctetTensor<3>& tensor, const Place<AcrossRun>& place)
        : at(start(tensor, place)), pace(tensor.stride[1]) {}

    __device__ __forceinline__ void put(int, const float (&values)[kChannels], bool wanted) {
      Step::store(at, values, wanted);
      at += pace;
    }
  };

  // Each warp fetches one tap for them all.
  static __device__ __forceinline__ void load(Filter (&filters)[kChannels], const ConvArgs& args,
                                              const Place<AcrossRun>& place) {
    static_assert(kWarps == kTaps);
    __shared__ __align__(16) float taps[kTaps][kBlockChannels];
    Fetched tap[kChannels], bias[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      tap[c] = Filter::fetch(args, place.channel + c, warp() % kTaps);
      bias[c] = Filter::fetch(args, place.channel + c, kTaps);
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) taps[warp()][channel() + c] = args.weight.widen(tap[c]);
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int k = 0; k < kTaps; ++k) filters[c].value[k] = taps[k][channel() + c];
      filters[c].value[kTaps] = args.bias.widen(bias[c]);
    }
  }

  static __device__ __forceinline__ void store(const Filter (&terms)[kChannels],
                                               const BackwardArgs& args,
                                               const Place<AcrossRun>& place) {
    store_block_terms(args, place.part, place.channel, terms);
  }

 private:
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
};

// A warp has one channel, and its lanes have runs that follow one another. A run lies wholly inside
// its row, or outside.
template <DType kType, int kRunSteps>
struct AlongRun {
  static constexpr int kChannels = 1, kSteps = kRunSteps;
  static constexpr int kBlockChannels = kWarps, kBlockSteps = kWarpSize * kSteps;
  using Own = Vector<kType, kSteps>;

  static Streams in_order(const Streams& streams) { return streams; }
  static __device__ __forceinline__ int channel() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int step() { return lane() * kSteps; }

  static __device__ __forceinline__ char* start(const OctetTensor<3>& tensor,
                                                const Place<AlongRun>& place) {
    return tensor.data + place.batch * tensor.stride[0] + place.channel * tensor.stride[1] +
           int64_t{place.first} * Own::kElementBytes;
  }

  template <int kBefore, int kAfter>
  struct Values {
    Vector<kType, kTaps> before, after;
    Own own;

    __device__ __forceinline__ Values(const OctetTensor<3>& tensor, const Place<AlongRun>& place) {
      const char* at = start(tensor, place);
      own.load(at, place.has(0));
      if (kBefore > 0) before.load(at - before.kBytes, place.has(-1));
      if (kAfter > 0) after.load(at + own.kBytes, place.has(kSteps));
    }

    __device__ __forceinline__ float operator()(int i, int) const {
      return i < 0 ? before[kTaps + i] : i < kSteps ? own[i] : after[i - kSteps];
    }
  };

  struct Results {
    char* at;
    float all[kSteps];

    __device__ __forceinline__ Results(const OctetTensor<3>& tensor, const Place<AlongRun>& place)
        : at(start(tensor, place)) {}

    __device__ __forceinline__ void put(int i, const float (&values)[kChannels], bool wanted) {
      all[i] = values[0];
      if (i == kSteps - 1) Own::store(at, all, wanted);
    }
  };

  static __device__ __forceinline__ void load(Filter (&filters)[kChannels], const ConvArgs& args,
                                              const Place<AlongRun>& place) {
    filters[0] = Filter::of_team(args, place.channel, lane(), kWarpSize);
  }

  static __device__ __forceinline__ void store(const Filter (&terms)[kChannels],
                                               const BackwardArgs& args,
                                               const Place<AlongRun>& place) {
    Filter::store_term(args, place.part, place.channel, lane(), terms[0].team_sum(kWarpSize));
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
};

}  // namespace ssm::cuda::causal_conv1d

// The two I/O policies with which the step moves a tile of S.
//
// In both, `fetch` starts the loads and `receive` gives the values. A negative slot, and whatever
// lies outside the tile, reads as zero and is not written.
#pragma once

#include "cuda/mamba3_update/step_args.cuh"

namespace ssm::cuda::mamba3_update {

inline constexpr int kChannelLanes = kTileColumns / kVectorSize;  // These lanes share a channel.

// Loads a vector from shared memory, in two parts of 16 aligned bytes.
__device__ __forceinline__ void load_floats(FloatVector& out, const float* low, const float* high) {
  const float4 a = *reinterpret_cast<const float4*>(low),
               b = *reinterpret_cast<const float4*>(high);
  out[0] = a.x, out[1] = a.y, out[2] = a.z, out[3] = a.w;
  out[4] = b.x, out[5] = b.y, out[6] = b.z, out[7] = b.w;
}

// A thread has eight columns of kChannels adjacent channels. A channel's lanes take its accesses in
// rotation, so that together they are contiguous.
template <int kAccessSize, int kChannelCount, typename TileIndex>
struct ThreadPart {
  using Index = TileIndex;
  using Tile = mamba3_update::Tile<Index>;
  static constexpr int kChannels = kChannelCount;
  static constexpr int kThreads = kRunSize / kChannels * kChannelLanes;
  static constexpr int kChannelAccesses = kVectorSize / kAccessSize;

  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % kChannelLanes; }
  static __device__ __forceinline__ unsigned channel(int i) {
    return threadIdx.x / kChannelLanes * kChannels + i;
  }

  // Returns where a column lies in a row of floats in shared memory. Whatever the accesses to S
  // are, a thread then finds its eight values in two float4, without bank conflicts.
  static __device__ __forceinline__ unsigned staged(unsigned column) {
    return kAccessSize == 4 ? column : column / 4 % 2 * kRunSize + column / 8 * 4 + column % 4;
  }

  static __device__ __forceinline__ void load_staged(FloatVector& out, const float* row) {
    load_floats(out, row + 4 * lane(), row + kRunSize + 4 * lane());
  }

  // Calls body(address, how many elements exist, the thread's channel, its access of that channel).
  template <typename Body>
  static __device__ __forceinline__ void each_access(const StepArgs& args, const Tile& tile,
                                                     int64_t slot, unsigned head, Body body) {
#pragma unroll
    for (int access = 0; access < kChannelAccesses; ++access) {
      const unsigned column = (lane() + access * kChannelLanes) * kAccessSize;
      const auto run = tile.states(column >= kRunSize);
      const int within = column % kRunSize, count = slot >= 0 ? run.count - within : 0;
      char* at = args.state.at(run.first + within, slot, head, tile.channels.first + channel(0));
#pragma unroll
      for (int i = 0; i < kChannels; ++i, at += args.state.stride[2]) {
        body(at, channel(i) < tile.channels.count ? count : 0, i, access);
      }
    }
  }
};

// This policy serves a state that is one tile, in whole and aligned 16-byte accesses. They wait in
// shared memory, which leaves the registers free until the token is staged.
template <DType kType>
struct AlignedStates : ThreadPart<kType == DType::kFloat32 ? 4 : 8, 4, int> {
  static constexpr bool kOneTile = true;
  static constexpr int kAccessSize = kType == DType::kFloat32 ? 4 : 8;
  using Part = ThreadPart<kAccessSize, 4, int>;
  using Tile = typename Part::Tile;
  using Access = Vector<kType, kAccessSize>;

  struct Shared {
    uint4 accesses[Part::kChannels][Part::kChannelAccesses][Part::kThreads];
  };

  __device__ __forceinline__ void fetch(const StepArgs& args, Shared& shared, const Tile& tile,
                                        int64_t slot, unsigned head) {
    Part::each_access(args, tile, slot, head, [&](const char* at, int count, int i, int access) {
      ptx::copy_async_or_zero(&shared.accesses[i][access][threadIdx.x], at, count > 0);
    });
  }

  __device__ __forceinline__ void receive(FloatVector (&h)[Part::kChannels], const StepArgs&,
                                          const Shared& shared) const {
    ptx::wait_for_copies();
#pragma unroll
    for (int j = 0; j < Part::kChannels * kVectorSize; ++j) {
      const int i = j / kVectorSize, n = j % kVectorSize;
      Access access;
      access.set_words(0, shared.accesses[i][n / kAccessSize][threadIdx.x]);
      h[i][n] = access[n % kAccessSize];
    }
  }

  static __device__ __forceinline__ void store(FloatVector (&h)[Part::kChannels],
                                               const StepArgs& args, const Tile& tile, int64_t slot,
                                               unsigned head) {
    Part::each_access(args, tile, slot, head, [&](char* at, int count, int i, int access) {
      float values[kAccessSize];
#pragma unroll
      for (int n = 0; n < kAccessSize; ++n) values[n] = h[i][access * kAccessSize + n];
      Access::store(at, values, count > 0);
    });
  }
};

// This policy serves any type, strides and sizes.
struct AnyStates : ThreadPart<kVectorSize, 2, int64_t> {
  static constexpr bool kOneTile = false;

  struct Shared {};

  GenericIo::Raw raw[kChannels];
  int counts[kChannels];

  __device__ __forceinline__ void fetch(const StepArgs& args, Shared&, const Tile& tile,
                                        int64_t slot, unsigned head) {
    each_access(args, tile, slot, head, [&](const char* at, int count, int i, int) {
      counts[i] = valid_count(count);
      GenericIo::load(raw[i], at, args.state, counts[i]);
    });
  }

  __device__ __forceinline__ void receive(FloatVector (&h)[kChannels], const StepArgs& args,
                                          const Shared&) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      GenericIo::widen(h[i], raw[i], args.state, counts[i], /*flip=*/false);
  }

  static __device__ __forceinline__ void store(FloatVector (&h)[kChannels], const StepArgs& args,
                                               const Tile& tile, int64_t slot, unsigned head) {
    each_access(args, tile, slot, head, [&](char* at, int count, int i, int) {
      GenericIo::store(at, h[i], args.state, valid_count(count), /*flip=*/false);
    });
  }
};

}  // namespace ssm::cuda::mamba3_update

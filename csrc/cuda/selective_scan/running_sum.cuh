// Adds up a result over the state tiles.
//
// Every launch but the last leaves its running sum in float32, and every launch but the first adds
// the one before. All these launches divide the work alike, so a thread reads back only what a
// thread in its place wrote. The sums are therefore in the order of the threads, and their accesses
// are coalesced whatever the result's own layout. They are padded to whole tiles and channel
// blocks.
#pragma once

#include "cuda/selective_scan/block.cuh"

namespace ssm::cuda::selective_scan {

// A thread has kVectorSize values of a tile, and moves kWidth at a time.
template <int kChannels, int kWidth>
class RunningSum {
  static constexpr int kTileValues = kChannels * kTileSteps;
  static constexpr int kTileThreads = kTileValues / kVectorSize;

 public:
  using Part = Vector<DType::kFloat32, kWidth>;

  __device__ __forceinline__ RunningSum(const ScanArgs& args, float* sums, const Block& block,
                                        int tile)
      : args_(args) {
    const int64_t group = block.batch * args.groups + block.group;
    const int64_t channel_block = group * args.group_blocks(kChannels) + block.index_in_group;
    own_ = sums + (channel_block * args.tiles + tile) * kTileValues + threadIdx.x * kWidth;
  }

  __device__ __forceinline__ void next_tile() { own_ += kTileValues; }

  // This fetches all the threads' sums for a later tile.
  __device__ __forceinline__ void prefetch(int tiles_ahead, bool exists) const {
    const float* sector = own_ + tiles_ahead * kTileValues + threadIdx.x * (kVectorSize - kWidth);
    if (exists && !args_.first_state_tile) ptx::prefetch_l2(sector);
  }

  // The first launch gets zeros. Nothing waits until they are read.
  __device__ __forceinline__ Part load(int part, bool exists = true) const {
    Part earlier;
    earlier.load(at(part), exists && !args_.first_state_tile);
    return earlier;
  }

  // Adds `earlier` to the values, and keeps those for the next launch.
  __device__ __forceinline__ void add(float* values, const Part& earlier, int part,
                                      bool exists = true) const {
    float totals[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals[i] = values[i] += earlier[i];
    Part::store(at(part), totals, exists && !args_.last_state_tile);
  }

 private:
  __device__ __forceinline__ char* at(int part) const {
    return reinterpret_cast<char*>(own_ + part * kTileThreads * kWidth);
  }

  const ScanArgs& args_;
  float* own_;
};

// This is for the kernels in which a thread has a whole vector of a tile.
template <int kChannels>
struct VectorSum : RunningSum<kChannels, kQuad> {
  using Base = RunningSum<kChannels, kQuad>;
  using Base::Base;

  struct Earlier {
    typename Base::Part low, high;
  };

  __device__ __forceinline__ Earlier load(bool exists) const {
    return {Base::load(0, exists), Base::load(1, exists)};
  }

  __device__ __forceinline__ void add(FloatVector& values, const Earlier& earlier,
                                      bool exists) const {
    Base::add(values, earlier.low, 0, exists);
    Base::add(values + kQuad, earlier.high, 1, exists);
  }
};

}  // namespace ssm::cuda::selective_scan

// The scans for one to four states, with time contiguous. They are bound by memory, so they put
// lanes along time, where the other kernels put them along the states.
//
// A block has some channels of one group and one batch row, and takes time in windows of 256 steps.
// It stages B and C of a window once, and then takes its channels in passes. In a pass a lane has
// eight consecutive steps, and a row group is the lanes that have one channel. That is a whole
// warp, except in a short last window, where a warp has up to eight channels:
//
//   window of 256 steps   |----------------------- channel 0 ----------------------|
//   window of 64 steps    |- channel 0 -|- channel 1 -|- channel 2 -|- channel 3 -|
//                         lane 0        lane 8        lane 16       lane 24
//
// For each state, a lane walks its steps from zero. A scan over the row group then gives it the
// state that really enters, and it walks them again. The state that leaves a window waits in shared
// memory. A block has all the steps of its channels, so no block waits for another.
//
// Steps are numbered by position, as in sequences.cuh, and the checkpoints are those of the other
// kernels. Either forward pass therefore suits either backward pass.
#pragma once

#include "cuda/common/dt.cuh"
#include "cuda/selective_scan/bc_tiles.cuh"
#include "cuda/selective_scan/few_states/variant.cuh"

namespace ssm::cuda::selective_scan::few_states {

inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kTileLanes = kTileSteps / kVectorSize;

// A warp has this many slots. The block's slots hold the steps of a pass's first channel, then
// those of its second, and so on. A pass is named by the number of its first channel in the block.
inline constexpr int kSlots = kWarpSize * kVectorSize;

struct Window {
  int first;  // It starts at this position.
  int shift;  // A channel has 1 << shift slots.

  __device__ __forceinline__ Window(const ScanArgs& args, int first) : first(first) {
    const int tiles = args.tiles - first / kTileSteps;
    shift = 5 + (tiles > 1) + (tiles > 2) + (tiles > 4);
    static_assert(kTileSteps == 1 << 5 && kSlots == 8 * kTileSteps);
  }

  __device__ __forceinline__ int steps() const { return 1 << shift; }
  __device__ __forceinline__ int row_lanes() const { return steps() / kVectorSize; }
  __device__ __forceinline__ int pass_channels() const { return kWarps * kSlots >> shift; }

  // These two take any slot of a pass.
  __device__ __forceinline__ int channel(int slot) const { return slot >> shift; }
  __device__ __forceinline__ int position(int slot) const { return first + (slot & (steps() - 1)); }
};

// A RowGroup is a lane's place in a pass.
struct RowGroup {
  int lanes, channel, lane;
  unsigned real_steps;  // It has a bit for each of the lane's steps that is not padding.

  __device__ __forceinline__ RowGroup(const Extras& extras, const Window& window)
      : lanes(window.row_lanes()),
        channel(window.channel(threadIdx.x * kVectorSize)),
        lane(ptx::pinned(threadIdx.x & (lanes - 1))) {
    const auto below = [&](int position) {
      return (1u << min(max(position - window.first - lane * kVectorSize, 0), kVectorSize)) - 1;
    };
    real_steps = ptx::pinned(below(extras.end) & ~below(extras.begin));
  }

  // Padding has dt = 0, and so changes nothing.
  __device__ __forceinline__ void clear_padding(FloatVector& values) const {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] = real_steps >> i & 1 ? values[i] : 0.0f;
  }

  // Sums over the lanes whose numbers differ in `first_bit` and above.
  __device__ __forceinline__ float sum(float value, int first_bit = 1) const {
#pragma unroll
    for (int bit = first_bit; bit < kWarpSize; bit *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, value, bit);
      if (bit < kTileLanes || bit < lanes) value += other;
    }
    return value;
  }
};

// A scan over a row group has so many levels, and one over the lanes of a tile so many.
inline constexpr int kRowLevels = 5, kTileLevels = 2;

// A LaneScan passes a state through such a group of lanes, or with kFromEnd a state's gradient.
// The decay across several lanes comes from their sum of dt, which all the states share.
// It is then one exponential, whose error does not grow with the number of steps.
template <int kLevels, bool kFromEnd>
struct LaneScan {
  int lanes;
  int passed;              // So many lanes of the group come before this one.
  float dt_sums[kLevels];  // Each covers this lane and those that it has joined before that level.

  __device__ __forceinline__ LaneScan(const RowGroup& row, const FloatVector& dt)
      : lanes(kLevels == kTileLevels ? kTileLanes : row.lanes),
        passed((kFromEnd ? ~row.lane : row.lane) & (lanes - 1)) {
    dt_sums[0] = ((dt[0] + dt[1]) + (dt[2] + dt[3])) + ((dt[4] + dt[5]) + (dt[6] + dt[7]));
#pragma unroll
    for (int level = 1; level < kLevels; ++level) {
      dt_sums[level] = dt_sums[level - 1] + from_earlier(dt_sums[level - 1], 1 << (level - 1));
    }
  }

  __device__ __forceinline__ bool is_first() const { return passed == 0; }

  // `own` is what the lane's steps make of zero, or in the first lane of what enters the group. The
  // result is what enters this lane, or in the first lane what leaves the group.
  __device__ __forceinline__ float run(float own, float scaled_A) const {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const float earlier = from_earlier(own, 1 << level);
      own = cross_steps(earlier, dt_sums[level] * (0.5f * scaled_A), own, passed < 1 << level);
    }
    return __shfl_sync(kAllLanes, own, kFromEnd ? lanes - passed : passed + lanes - 1, lanes);
  }

 private:
  static __device__ __forceinline__ float from_earlier(float value, int distance) {
    return kFromEnd ? __shfl_down_sync(kAllLanes, value, distance)
                    : __shfl_up_sync(kAllLanes, value, distance);
  }
};

// A Walk is one state over a lane's steps.
struct Walk {
  FloatVector decay;
  float h[kVectorSize + 1];  // These are the state that enters the lane, and those after its steps.
  float leaving;  // In the first lane of a group, this is the state after the group's steps.

  // Only the first lane's `start` counts.
  template <typename Scan>
  __device__ __forceinline__ Walk(const Scan& scan, float start, float scaled_A,
                                  const FloatVector& dt, const FloatVector& dt_x,
                                  const FloatVector& B) {
    float own = scan.is_first() ? start : 0.0f;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      decay[i] = ptx::exp2(dt[i] * scaled_A);
      own = fmaf(decay[i], own, dt_x[i] * B[i]);
    }
    leaving = scan.run(own, scaled_A);
    h[0] = scan.is_first() ? start : leaving;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) h[i + 1] = fmaf(decay[i], h[i], dt_x[i] * B[i]);
  }
};

// A Channel is what a block keeps of one channel. It is zero where the channel does not exist.
struct Channel {
  float scaled_A[kMaxStates];
  float carry[kMaxStates];  // This is the state between two windows, or its gradient.
  float D, dt_bias;

  // A thread loads and stores the channel that has its number.
  __device__ __forceinline__ void load(const ScanArgs& args, const Block& block,
                                       const DeviceView<3>& start) {
    const bool exists = threadIdx.x < block.channels;
    const int64_t channel = block.first_channel + threadIdx.x;
    const Fetched skip = args.D.fetch(exists, channel), bias = args.dt_bias.fetch(exists, channel);
#pragma unroll 1
    for (int s = 0; s < args.states; ++s) {
      const Fetched A = args.A.fetch(exists, channel, s);
      const Fetched h = start.fetch(exists, block.batch, channel, s);
      scaled_A[s] = scale_for_exp2(args.A.widen(A));
      carry[s] = start.widen(h);
    }
    D = args.D.widen(skip);
    dt_bias = args.dt_bias.widen(bias);
  }

  __device__ __forceinline__ void store_carry(const ScanArgs& args, const Block& block,
                                              const DeviceView<3>& to) const {
    if (threadIdx.x >= block.channels) return;
#pragma unroll 1
    for (int s = 0; s < args.states; ++s) {
      to.store(carry[s], block.batch, block.first_channel + threadIdx.x, s);
    }
  }
};

static_assert(kMaxBlockChannels == kThreads);

// A Checkpoints locates those of the tile that has a lane's steps.
struct Checkpoints {
  float* first;  // These are the checkpoints of the row group's channel in the block's first pass.
  int channels;  // The row group's channel exists in the passes that start below this channel.

  __device__ __forceinline__ Checkpoints(const ScanArgs& args, const Block& block,
                                         const Window& window, const RowGroup& row) {
    const int tile = window.first / kTileSteps + row.lane / kTileLanes;
    const auto address = reinterpret_cast<uint64_t>(
        StateSlots<1>(args, block, row.channel, 0).checkpoint(args, block, tile));
    const uint32_t low = ptx::pinned(address), high = ptx::pinned(address >> 32);
    first = reinterpret_cast<float*>(uint64_t{high} << 32 | low);
    channels =
        ptx::pinned(args.checkpoints && tile < args.tiles ? block.channels - row.channel : 0);
  }

  __device__ __forceinline__ bool exist(int pass) const { return pass < channels; }

  __device__ __forceinline__ float* at(int states, int pass, int state) const {
    return first + (pass * states + state);
  }
};

}  // namespace ssm::cuda::selective_scan::few_states

// Chooses how a selective scan is divided among thread blocks. This header needs no CUDA toolkit.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/common/plan.h"
#include "cuda/selective_scan/shared_memory.h"

namespace ssm::cuda::selective_scan {

using ssm::selective_scan::Shape;

// The registers of one multiprocessor hold this many blocks of each kernel.
inline constexpr int kForwardResidency = 5;
inline constexpr int kPipelinedResidency = 4;

// Returns how many blocks a multiprocessor holds, given those that its registers hold.
template <typename Shared>
int residency_of(const Device& device, int by_registers) {
  static_assert(sizeof(Shared) <= kBlockSharedBytes);
  constexpr int kBytes = sizeof(Shared) + kReservedSharedBytes;
  return std::clamp(device.shared_bytes / kBytes, 1, by_registers);
}

// A block combines the summaries of all the splits before its own, so more would not be faster.
inline constexpr int kMaxSplits = 128;

// The scans of few_states/ have these limits and residencies.
namespace few_states {

inline constexpr int kMaxStates = 4;
inline constexpr int kMaxBlockChannels = 128;
inline constexpr int kForwardResidency = 5;
inline constexpr int kBackwardResidency = 3;

}  // namespace few_states

// Zero leaves a choice to the plan.
struct Overrides : virtual Guarantees {
  int64_t splits = 0;
  int64_t stream_k_blocks = 0;  // With this a scan has one split.
  // It applies where the scans for few states can run. A negative number rules them out, and so
  // does forcing only the fields above.
  int64_t few_states_channels = 0;
  int64_t backward_stages = 0;  // Only 1 can be forced.

  static constexpr const char* kName = "selective_scan";

  template <typename Visit>
  void fields(Visit visit) {
    visit("splits", splits);
    visit("stream_k_blocks", stream_k_blocks);
    visit("few_states_channels", few_states_channels);
    visit("backward_stages", backward_stages);
  }
};

struct Plan {
  int lane_states;  // A lane holds 1 or 4 states, and kLanesPerChannel lanes share a channel.
  // The scan is a sum over states, so it runs once for each kStateTileSize of them.
  int state_tiles;
  // Time is cut into this many splits, which run side by side after a pass that summarizes them.
  int splits;
  int split_tiles;  // A split has this many tiles, and the last may have fewer.

  // If this is not zero, blocks continue each other's work where whole sequences would load the
  // multiprocessors unevenly. There is then one split, which this many blocks share (stream_k.cuh).
  int64_t stream_k_blocks = 0;

  // If this is not zero, the scans of few_states/ run, and a block has this many channels.
  int few_states_channels = 0;

  int backward_stages = 0;  // A block of the backward scan has this many tiles in shared memory.

  static constexpr const char* kName = "selective_scan";

  template <typename Visit>
  void fields(Visit visit) const {
    visit("lane_states", lane_states);
    visit("state_tiles", state_tiles);
    visit("splits", splits);
    visit("split_tiles", split_tiles);
    visit("stream_k_blocks", stream_k_blocks);
    visit("few_states_channels", few_states_channels);
    visit("backward_stages", backward_stages);
  }
};

// Counts the blocks that one split needs.
inline int64_t channel_blocks(const Shape& shape, int block_channels) {
  return shape.batch * shape.groups * ceil_div(shape.group_channels(), block_channels);
}

// A TileCost is a kernel's time for one tile, in thousands of cycles of an H100.
struct TileCost {
  int channels;
  // A block takes this long if it has its multiprocessor to itself, and waits on latency.
  double alone;
  double shared;  // Each further block adds this.
  double start;   // A block's prologue and epilogue cost as much as this many tiles.
  // This many blocks of a multiprocessor end together. It is zero if they end one by one.
  int wave;

  double launch(const Device& device, int64_t blocks, double tiles) const {
    constexpr double kLaunch = 8;
    const int64_t queue = ceil_div(blocks, device.multiprocessors);
    const int64_t waves = wave ? ceil_div(queue, wave) : 1;
    return kLaunch + (waves * alone + (queue - waves) * shared) * (tiles + start);
  }
};

inline constexpr TileCost kSummary{kForwardChannels, /*alone=*/1.55, /*shared=*/1.17, /*start=*/0.5,
                                   /*wave=*/0};
inline constexpr double kCrossing = 0.06;  // A block takes this long to combine one more summary.

inline Plan plan_with_splits(const Shape& shape, int64_t splits) {
  const int64_t tiles = std::max<int64_t>(shape.tiles(), 1);
  const int64_t split_tiles = ceil_div(tiles, std::clamp<int64_t>(splits, 1, kMaxSplits));
  Plan plan{};
  plan.lane_states = shape.states <= kLanesPerChannel ? 1 : kStateTileSize / kLanesPerChannel;
  plan.state_tiles = static_cast<int>(std::max<int64_t>(ceil_div(shape.states, kStateTileSize), 1));
  plan.splits = static_cast<int>(ceil_div(tiles, split_tiles));
  plan.split_tiles = static_cast<int>(split_tiles);
  return plan;
}

// Returns how many steps in a row may each take an exponential. See limit_drift.
inline int64_t accurate_steps(DType result) {
  return result == DType::kFloat32 ? 8192 : (result == DType::kFloat16 ? 32768 : 65536);
}

// The hardware's exponential is off by up to 1e-7 just below 1, mostly the same way, and that adds
// up over the steps that a slowly decaying state is carried through. A split's summary takes one
// exponential for all its steps. So a long scan is split, whatever that costs, which keeps the
// error below 3e-4 in float32, and within the bounds of the 16-bit types.
inline Plan limit_drift(Plan plan, const Shape& shape, DType result) {
  constexpr int64_t kMaxAccurateSplits = 1024;  // Beyond this, the summaries' own errors dominate.
  const int64_t whole_steps = accurate_steps(result);
  const int64_t split_tiles =
      std::max(whole_steps / 4 / kTileSteps, ceil_div(shape.tiles(), kMaxAccurateSplits));
  if (shape.length <= whole_steps || (plan.splits > 1 && plan.split_tiles <= split_tiles))
    return plan;
  plan.split_tiles =
      static_cast<int>(ceil_div(shape.tiles(), ceil_div(shape.tiles(), split_tiles)));
  plan.splits = static_cast<int>(ceil_div(shape.tiles(), plan.split_tiles));
  plan.stream_k_blocks = 0;
  return plan;
}

struct Cheapest {
  Plan plan;
  double time;

  void consider(const Plan& other, double other_time) {
    if (other_time < time) {
      plan = other;
      time = other_time;
    }
  }
};

// Splitting time costs a second exponential for each step, so it pays only where the channels alone
// would leave much of the GPU idle.
inline Cheapest cheapest_split(const Shape& shape, const Device& device, const TileCost& scan,
                               int64_t max_splits = kMaxSplits) {
  const int64_t blocks = channel_blocks(shape, scan.channels);
  Cheapest best{plan_with_splits(shape, 1), scan.launch(device, blocks, shape.tiles())};
  for (int64_t count = 2; count <= std::min(shape.tiles(), max_splits); ++count) {
    const Plan plan = plan_with_splits(shape, count);
    const int64_t summaries = (plan.splits - 1) * channel_blocks(shape, kSummary.channels);
    const double tiles = plan.split_tiles + plan.splits * kCrossing / scan.shared;
    best.consider(plan, kSummary.launch(device, summaries, plan.split_tiles) +
                            scan.launch(device, plan.splits * blocks, tiles));
  }
  return best;
}

inline Plan plan_summary(const Shape& shape, const Device& device) {
  Cheapest best{plan_with_splits(shape, 1), HUGE_VAL};
  for (int64_t count = 1; count <= std::min<int64_t>(shape.tiles(), kMaxSplits); ++count) {
    const Plan plan = plan_with_splits(shape, count);
    const int64_t blocks = plan.splits * channel_blocks(shape, kSummary.channels);
    best.consider(plan,
                  kSummary.launch(device, blocks, plan.split_tiles) + plan.splits * kCrossing);
  }
  return best.plan;
}

inline Plan plan_forward(const Shape& shape, const Device& device, bool allows_stream_k,
                         int64_t max_splits = kMaxSplits) {
  constexpr TileCost kScan{kForwardChannels, /*alone=*/2.05, /*shared=*/1.47, /*start=*/0.5,
                           /*wave=*/0};
  // A block pays this for each channel block that its share touches.
  constexpr double kRestartTiles = 0.75;
  Cheapest best = cheapest_split(shape, device, kScan, max_splits);
  const int64_t whole = channel_blocks(shape, kForwardChannels);
  const int residency = residency_of<pipelined::Shared>(device, kPipelinedResidency);
  Plan stream_k = plan_with_splits(shape, 1);
  stream_k.stream_k_blocks =
      std::min<int64_t>(whole / device.multiprocessors, residency) * device.multiprocessors;
  if (allows_stream_k && stream_k.stream_k_blocks > 0) {
    const double load = static_cast<double>(whole) / stream_k.stream_k_blocks;
    const double tiles = load * (shape.tiles() + kRestartTiles) + kRestartTiles;
    best.consider(stream_k, kScan.launch(device, stream_k.stream_k_blocks, tiles));
  }
  return best.plan;
}

// Considers a plan for channel blocks that do not fill a wave evenly. It has as many long splits as
// the wave holds, and a short last split, whose blocks run one after another in the room that is
// left. Their numbers are the highest, so they start last.
inline void consider_short_last_split(Cheapest& best, const Shape& shape, const Device& device,
                                      const TileCost& scan) {
  const int64_t whole = channel_blocks(shape, scan.channels);
  const int64_t wave = scan.wave * device.multiprocessors;
  const int64_t count = wave / whole, spare = wave % whole;
  if (spare == 0 || count >= kMaxSplits) return;
  const double rounds = ceil_div(whole, spare);
  const double tiles =
      std::ceil((rounds * (shape.tiles() + scan.start) - scan.start) / (rounds * count + 1));
  const double rest = shape.tiles() - count * tiles;
  if (rest < 1) return;
  Plan plan = plan_with_splits(shape, 1);
  plan.splits = static_cast<int>(count + 1);
  plan.split_tiles = static_cast<int>(tiles);
  const int64_t summaries = count * channel_blocks(shape, kSummary.channels);
  best.consider(plan, kSummary.launch(device, summaries, count > 1 ? tiles : rest) +
                          scan.launch(device, wave, tiles + plan.splits * kCrossing / scan.shared));
}

inline int backward_stages(const Device& device) {
  using Largest = BackwardShared<kStateTileSize / kLanesPerChannel>;
  return Largest::bytes(2) + 2 * kReservedSharedBytes <= device.shared_bytes ? 2 : 1;
}

// A multiprocessor holds one block.
inline Plan plan_backward(const Shape& shape, const Device& device) {
  const int64_t whole = channel_blocks(shape, kBackwardChannels);
  if (whole > device.multiprocessors) {
    Plan stream_k = plan_with_splits(shape, 1);
    stream_k.stream_k_blocks = device.multiprocessors;
    return stream_k;
  }
  const double tile = backward_stages(device) > 1 ? 10.2 : 13.0;
  const TileCost scan{kBackwardChannels, /*alone=*/tile, /*shared=*/tile, /*start=*/1.0,
                      /*wave=*/1};
  Cheapest best = cheapest_split(shape, device, scan);
  if (whole > 0) consider_short_last_split(best, shape, device, scan);
  return best.plan;
}

// A Workload is all that a plan depends on, besides the device.
struct Workload {
  Shape shape;
  DType result_type;
  bool backward;
  bool only_summary;
  bool pipelined;  // Whether the pipelined forward kernel runs, which alone has stream-K.
  bool packed_io;  // Whether the other kernels would move plain rows with PackedIo.
  // Whether the sequences are not packed, and all the activations have contiguous steps and the
  // same distance between channels.
  bool plain_rows;
};

// The scans for few states take longer with each state, and the other kernels do not.
struct FewStatesLimits {
  int states;            // Up to this many states, they are the faster ones.
  int states_if_packed;  // This applies where the others would have PackedIo.
  int waves;             // Their blocks should fill the multiprocessors this many times.
  int residency;         // A multiprocessor holds this many blocks.
};

inline constexpr FewStatesLimits kFewStatesForward{/*states=*/3, /*states_if_packed=*/1,
                                                   /*waves=*/4, few_states::kForwardResidency};
inline constexpr FewStatesLimits kFewStatesBackward{/*states=*/4, /*states_if_packed=*/2,
                                                    /*waves=*/2, few_states::kBackwardResidency};

// Returns the channels of a block of the scans for few states, or zero if the other kernels run.
// Large blocks share B and C more widely, and leave fewer partial sums of their gradients. So the
// blocks are the largest that still come in a few waves. The forward pass has no such sums, and is
// fastest with eight passes in a window.
inline int few_states_channels(const Workload& work, const Device& device,
                               const Overrides& overrides) {
  constexpr int kMinChannels = 16;
  // A state that crosses 256 steps meets the errors of 18 exponentials.
  constexpr int kDriftGain = 8;
  const Shape& shape = work.shape;
  // The bits of a scan over lanes depend on where in its row a sequence starts.
  const bool can_run = work.plain_rows && !work.only_summary && shape.length > 0 &&
                       shape.states > 0 && shape.states <= few_states::kMaxStates &&
                       (work.backward || !overrides.batch_invariant);
  if (!can_run) return 0;
  if (overrides.few_states_channels != 0 || overrides.splits > 0 || overrides.stream_k_blocks > 0) {
    return std::clamp<int64_t>(overrides.few_states_channels, 0, few_states::kMaxBlockChannels);
  }
  const FewStatesLimits& limits = work.backward ? kFewStatesBackward : kFewStatesForward;
  if (shape.states > (work.packed_io ? limits.states_if_packed : limits.states)) return 0;
  // These scans never split time.
  if (channel_blocks(shape, kMinChannels) < device.multiprocessors ||
      shape.length > kDriftGain * accurate_steps(work.result_type)) {
    return 0;
  }
  const int wanted = limits.waves * limits.residency;
  int channels = few_states::kMaxBlockChannels;
  if (!work.backward) channels >>= (shape.tiles() > 2) + (shape.tiles() > 4);
  while (channels > kMinChannels &&
         channel_blocks(shape, channels) < wanted * device.multiprocessors) {
    channels /= 2;
  }
  const int64_t even = ceil_div(shape.group_channels(), ceil_div(shape.group_channels(), channels));
  return static_cast<int>(ceil_div(even, kMinChannels) * kMinChannels);
}

// Splits are counted from the start of a batch row, and a summary has other bits than the steps
// that it stands for. Stream-K changes no bit.
inline Plan plan_unsplit(const Workload& work, const Device& device, const Overrides& overrides) {
  Plan plan = plan_forward(work.shape, device, work.pipelined, /*max_splits=*/1);
  if (overrides.stream_k_blocks > 0) plan.stream_k_blocks = overrides.stream_k_blocks;
  return plan;
}

inline Plan divide_work(const Workload& work, const Device& device, const Overrides& overrides) {
  const Shape& shape = work.shape;
  if (const int channels = few_states_channels(work, device, overrides)) {
    Plan plan = plan_with_splits(shape, 1);
    plan.few_states_channels = channels;
    return plan;
  }
  if (overrides.batch_invariant && !work.backward && !work.only_summary) {
    return plan_unsplit(work, device, overrides);
  }
  const bool forces_stream_k = overrides.stream_k_blocks > 0 && !work.only_summary;
  if (forces_stream_k || overrides.splits > 0) {
    Plan forced = plan_with_splits(shape, forces_stream_k ? 1 : overrides.splits);
    if (forces_stream_k) forced.stream_k_blocks = overrides.stream_k_blocks;
    return forced;
  }
  const Plan fastest = work.only_summary ? plan_summary(shape, device)
                       : work.backward   ? plan_backward(shape, device)
                                         : plan_forward(shape, device, work.pipelined);
  return limit_drift(fastest, shape, work.result_type);
}

inline Plan plan_workload(const Workload& work, const Device& device, const Overrides& overrides) {
  Plan plan = divide_work(work, device, overrides);
  if (!work.backward) return plan;
  plan.backward_stages = backward_stages(device);
  if (overrides.backward_stages == 1) plan.backward_stages = 1;
  return plan;
}

}  // namespace ssm::cuda::selective_scan

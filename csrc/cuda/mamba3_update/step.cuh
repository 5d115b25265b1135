// The step of Mamba-3, for one token of each row. With k' and x' from the token before:
//
//   S = decay S + sum_r (decay late x' x_weight_r) k'_r^T + sum_r (now x x_weight_r) k_r^T
//   y = sum_r (S q_r + D x x_weight_r) * silu(z z_weight_r) y_weight_r
//
// Its cost is reading and writing S. A block has a whole head of one row, because all of a head's
// threads need the phases, k' and x', which the step replaces. It takes S in tiles of 64 channels
// and 128 states, and the usual head is one tile. For each tile:
//
//   all         start the loads of S, and bring the token and the small states to shared memory
//   barrier     the token has landed, and a collision with another row is known
//   four warps  turn B and C, and work out each channel's factors
//   barrier     the factors are ready
//   all         store the small states, advance and store S, add up S q with shuffles, and finish y
//
// Every load of a tile is issued before any is waited for, since at batch 1 their latency is most
// of the time. No pool is written before the barriers. A row without a source does the same work on
// zeros.
#pragma once

#include "cuda/common/dependent_launch.cuh"
#include "cuda/mamba3_update/step_token.cuh"

namespace ssm::cuda::mamba3_update {

// Each thread compares its block's slot with that of one other row.
inline constexpr int kMaxComparedRows = 256;

template <typename Io, int kRanks>
class Step {
 public:
  static constexpr int kThreads = Io::kThreads, kChannels = Io::kChannels;
  static_assert(kThreads >= kMaxComparedRows);

  using Index = typename Io::Index;
  using Tile = typename Io::Tile;

  struct Shared {
    StagedToken<kRanks, Io> token;
    typename Io::Shared states;
    int outcome;  // It waits here, since the registers are full while S advances.
  };

  __device__ __forceinline__ Step(const StepArgs& args, Shared& shared)
      : args_(args),
        shared_(shared),
        token_(shared.token),
        row_(blockIdx.x),
        head_(args.heads.take(row_)) {}

  __device__ __forceinline__ void run() {
    const int zero = touch_arguments();
    join_previous_kernel();
    if (args_.has_indices) find_slots();
    Index channel = 0;
    do {
      const bool are_last_channels = Io::kOneTile || channel + kRunSize >= args_.channels;
      float sum = 0.0f;
      Index pair = 0;
      bool are_last_pairs;
      do {
        const Tile tile(args_, channel, pair);
        are_last_pairs = Io::kOneTile || 2 * pair + kTileColumns >= args_.states;
        io_.fetch(args_, shared_.states, tile, start_, head_);
        token_.load(args_, tile, row_, start_, head_);
        if (__syncthreads_or(collides_)) outcome_ = SlotMapping::kBad, target_ = SlotMapping::kNone;
        if (threadIdx.x == 0) shared_.outcome = outcome_ | zero;
        token_.prepare(args_, tile);
        __syncthreads();
        // A small state is replaced by the last tile that reads it.
        token_.store(args_, tile, target_, head_, are_last_channels, are_last_pairs);
        sum += advance(tile);
        if (are_last_pairs) finish(tile, sum);
        if (!Io::kOneTile) __syncthreads();  // The token may be overwritten.
        pair += kRunSize;
      } while (!are_last_pairs);
      channel += kRunSize;
    } while (!Io::kOneTile && channel < args_.channels);
  }

 private:
  // Each 64 bytes of the arguments cost a miss in the constant cache. The warps take those misses
  // here, side by side. The result is zero, but the assembler cannot tell.
  __device__ __forceinline__ int touch_arguments() const {
    constexpr int kLineWords = 16, kWarps = kThreads / kWarpSize;
    constexpr unsigned kWords = sizeof(StepArgs) / sizeof(int);
    int bits = 0;
#pragma unroll
    for (unsigned first = 0; first < kWords; first += kWarps * kLineWords) {
      const unsigned word = first + threadIdx.x / kWarpSize * kLineWords;
      bits |= reinterpret_cast<const int*>(&args_)[min(word, kWords - 1)];
    }
    return bits & args_.zero;
  }

  // The source is safe to read even if it collides with another row's.
  __device__ __forceinline__ void find_slots() {
    const StepIndices& in = args_.indices;
    const bool has_other = threadIdx.x < in.compared_rows && threadIdx.x != row_;
    const auto own = in.sources.fetch(row_), other = in.sources.fetch(threadIdx.x, 0, has_other);
    const int64_t target = in.targets.value(in.targets.fetch(row_));
    const bool resumes = in.starts_from_slot(row_), is_dropped = target == in.target_pad;
    const int64_t source =
        in.source(in.sources.value(own), !in.is_refused(row_) & (is_dropped | in.exists(target)));
    start_ = resumes ? source : SlotMapping::kNone;
    target_ = source < 0 || is_dropped ? SlotMapping::kNone : target;
    outcome_ = static_cast<int>(min(source, int64_t{0}));
    collides_ = has_other & (own == other) & (source >= 0);
  }

  // Advances and stores the tile. Lane l of a channel's lanes gets the tile's part of S q for the
  // rank l / kChannels and the thread's channel l % kChannels.
  __device__ __forceinline__ float advance(const Tile& tile) const {
    FloatVector h[kChannels];
    io_.receive(h, args_, shared_.states);
    const float decay = token_.decay();
    each_value([&](int i, int n) { h[i][n] *= decay; });
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      if (!Io::kOneTile && rank >= args_.ranks) continue;
      FloatVector k, last_k;
      Io::load_staged(k, token_.of(kB, rank));
      Io::load_staged(last_k, token_.of(kLastK, rank));
      each_value([&](int i, int n) {
        const float now = token_.of(kXWeight, rank)[Io::channel(i)];
        const float late = token_.of(kZWeight, rank)[Io::channel(i)];
        h[i][n] = fmaf(now, k[n], fmaf(late, last_k[n], h[i][n]));
      });
    }
    Io::store(h, args_, tile, target_, head_);

    constexpr int kSums = kRanks * kChannels;
    static_assert(kSums <= kChannelLanes);
    float sums[kSums] = {};
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      if (!Io::kOneTile && rank >= args_.ranks) continue;
      FloatVector q;
      Io::load_staged(q, token_.of(kC, rank));
      each_value([&](int i, int n) {
        float& sum = sums[rank * kChannels + i];
        sum = fmaf(h[i][n], q[n], sum);
      });
    }
#pragma unroll
    for (int lane_bit = 1; lane_bit < kChannelLanes; lane_bit *= 2) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        if (i < kSums / 2 / lane_bit) sums[i] = fold_pair(sums[2 * i], sums[2 * i + 1], lane_bit);
      }
      if (lane_bit >= kSums) sums[0] = sum_pair(sums[0], lane_bit);
    }
    return sums[0];
  }

  __device__ __forceinline__ void finish(const Tile& tile, float sum) const {
    const unsigned rank = Io::lane() / kChannels, channel = Io::channel(Io::lane() % kChannels);
    const float term =
        (sum + token_.skip(rank % kRanks, channel)) * token_.of(kYWeight, rank % kRanks)[channel];
    float y = rank < args_.ranks ? term : 0.0f;
    if (kRanks > 1 && !args_.returns_each_rank) {
#pragma unroll
      for (int lane_bit = kChannels; lane_bit < kChannelLanes; lane_bit *= 2)
        y = sum_pair(y, lane_bit);
    }
    if (rank >= (args_.returns_each_rank ? args_.ranks : 1) || channel >= tile.channels.count)
      return;
    args_.y.store(shared_.outcome == 0 ? y : SlotMapping::filler(shared_.outcome), row_, rank,
                  head_, tile.channels.first + channel);
  }

  template <typename Body>
  static __device__ __forceinline__ void each_value(Body body) {
#pragma unroll
    for (int j = 0; j < kChannels * kVectorSize; ++j) body(j / kVectorSize, j % kVectorSize);
  }

  const StepArgs& args_;
  Shared& shared_;
  StagedToken<kRanks, Io>& token_;
  unsigned row_, head_;
  Io io_;
  int64_t start_ = row_, target_ = row_;  // A fresh row has no slot to start from.
  int outcome_ = 0;                       // For a row without a source, this is kNone or kBad.
  bool collides_ = false;
};

template <typename Io, int kRanks>
__global__ void __launch_bounds__(Io::kThreads, Io::kOneTile ? 4 : 1)
    step_kernel(const __grid_constant__ StepArgs args) {
  using Own = Step<Io, kRanks>;
  __shared__ typename Own::Shared shared;
  Own(args, shared).run();
}

}  // namespace ssm::cuda::mamba3_update

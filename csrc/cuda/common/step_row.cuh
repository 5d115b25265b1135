// The row that a block of a step's kernel works on: its slots, its tokens, and whether it is
// refused.
//
// A multiprocessor answers loads in order, so while states stream through it even a cached index
// takes as long as a state. SlotMapping reads one index after another. The fast kernels therefore
// take StepIndices, and load all that they need at once. They also check their rows themselves if
// the mapping has compared rows, which saves a launch: each thread of a block looks at one or two
// other rows. Without compared rows, a kernel before them has checked, or no row can be refused.
#pragma once

#include "cuda/common/sequences.cuh"
#include "cuda/common/slot_mapping.cuh"

namespace ssm::cuda {

// Returns how many rows get blocks. The tokens after the last offset need some, even if no row
// does.
inline int64_t launched_rows(const PoolRows& rows) {
  return rows.count == 0 && rows.cu_seqlens.present() ? 1 : rows.count;
}

// Returns how many rows a kernel that takes a StepRow can check itself.
inline int max_compared_rows(const SlotMapping& mapping, const PoolRows& rows) {
  constexpr int kMaxRows = 64;
  return mapping.has_targets() || mapping.has_counts() || rows.cu_seqlens.present() ? 0 : kMaxRows;
}

class StepRow {
 public:
  int64_t index;
  int64_t source = SlotMapping::kNone;
  SequenceRange range{};

  __device__ __forceinline__ StepRow(const SlotMapping& mapping, const PoolRows& rows,
                                     int64_t index)
      : StepRow(rows, index) {
    if (rows.cu_seqlens.rank >= 0)
      last_offset_ = load_index(rows.cu_seqlens, rows.count * rows.cu_seqlens.stride[0]);
    if (index >= rows.count) return;
    range = sequence_range(rows.cu_seqlens, index, rows.length);
    source = unique_source(mapping, index);
  }

  __device__ __forceinline__ void refuse() {
    if (source != SlotMapping::kNone) source = SlotMapping::kBad;
  }

  // Calls fill(value, token) for the outputs that are not computed: those of a row without a
  // source, or the row's share of all of them if the offsets are bad. With `zeroes_padding`, the
  // rows also share the tokens after the last offset.
  template <typename Fill>
  __device__ __forceinline__ void fill_others(bool zeroes_padding, Fill fill) const {
    const auto fill_each = [&](int64_t reason, int64_t begin, int64_t end, int64_t step) {
#pragma unroll 1
      for (int64_t t = begin; t < end; t += step) fill(SlotMapping::filler(reason), t);
    };
    const bool has_padding = zeroes_padding && last_offset_ >= 0 && last_offset_ < rows_.length;
    if (source >= 0 && !has_padding) return;
    const int64_t rows = max(rows_.count, int64_t{1});
    if (has_bad_offsets_) return fill_each(SlotMapping::kBad, index, rows_.length, rows);
    if (source < 0) fill_each(source, range.begin, range.begin + range.length, 1);
    if (has_padding) fill_each(SlotMapping::kNone, last_offset_ + index, rows_.length, rows);
  }

 protected:
  __device__ __forceinline__ StepRow(const PoolRows& rows, int64_t index)
      : index(index), rows_(rows) {}

  const PoolRows& rows_;
  int64_t last_offset_ = -1;
  bool has_bad_offsets_ = false;
};

// A tensor of indices or counts, whose loads do not wait for each other. An absent one gives each
// row its own number.
class IndexView : DeviceView<2, Strides::kBytes> {
 public:
  struct Fetched {
    uint32_t low, high;

    __device__ __forceinline__ bool operator==(const Fetched& other) const {
      return (low == other.low) & (high == other.high);
    }
  };

  explicit IndexView(const TensorView& view)
      : DeviceView(view.rank == 1 ? unsqueeze(view, 1) : view, view.dtype),
        is_present_(view.data),
        is_wide_(view.data && view.dtype == DType::kInt64) {}

  __device__ __forceinline__ bool present() const { return is_present_; }

  __device__ __forceinline__ Fetched fetch(unsigned row, unsigned column = 0,
                                           bool wanted = true) const {
    const auto* at = reinterpret_cast<const uint32_t*>(ptx::opaque(address(row, column)));
    const uint32_t low = wanted & is_present_ ? ptx::load(at) : row;
    const uint32_t high = wanted & is_wide_ ? ptx::load(at + 1) : 0;
    return {ptx::opaque(low), ptx::opaque(high)};
  }

  __device__ __forceinline__ int64_t value(Fetched bits) const {
    return is_wide_ ? static_cast<int64_t>(uint64_t{bits.high} << 32 | bits.low)
                    : static_cast<int32_t>(bits.low);
  }

 private:
  bool is_present_, is_wide_;
};

// A call's indices for the fast kernels. It must have rows, but no checkpoints.
struct StepIndices {
  static constexpr int kMaxColumns = kWarpSize;

  IndexView sources;
  int64_t source_pad, slots;
  const bool* refused;
  int compared_rows, columns;
  bool has_targets;
  const uint8_t* resumes;
  int64_t resumes_stride;
  IndexView targets;  // Without dst_indices, these are the sources.
  int64_t target_pad;
  IndexView accepted, offsets;
  PoolRows rows;

  StepIndices(const Slots& given, const SlotMapping& mapping, const TensorView& state,
              const PoolRows& rows)
      : sources(given.state_indices),
        source_pad(given.state_indices.present() ? given.pad_index : INT64_MIN),
        slots(state.size[0]),
        refused(given.refused),
        compared_rows(mapping.compared_rows()),
        columns(static_cast<int>(mapping.targets())),
        has_targets(mapping.has_targets()),
        resumes(static_cast<const uint8_t*>(given.has_initial_state.data)),
        resumes_stride(given.has_initial_state.stride[0]),
        targets(mapping.has_targets() ? given.dst_indices : given.state_indices),
        target_pad(mapping.has_targets() ? given.pad_index : source_pad),
        accepted(given.num_accepted),
        offsets(rows.cu_seqlens),
        rows(rows) {
    if (mapping.has_sources() != given.state_indices.present()) {
      throw std::logic_error("ssm_cuda: a step's slots do not match its mapping");
    }
  }

  __device__ __forceinline__ bool exists(int64_t slot) const {
    return static_cast<uint64_t>(slot) < static_cast<uint64_t>(slots);
  }

  __device__ __forceinline__ bool is_refused(unsigned row) const { return refused && refused[row]; }

  __device__ __forceinline__ bool starts_from_slot(unsigned row) const {
    return !resumes || resumes[row * resumes_stride];
  }

  // This is SlotMapping::source, given the row's index and whether all else about it is good.
  __device__ __forceinline__ int64_t source(int64_t slot, bool is_good) const {
    return slot == source_pad       ? SlotMapping::kNone
           : is_good & exists(slot) ? slot
                                    : SlotMapping::kBad;
  }
};

// This is the row of a call that has only state_indices. Its kernel is the shortest, so it does not
// look at the other rows until the loads that need its source are in flight.
class DenseRow {
 public:
  static constexpr int kThreads = 128;
  static constexpr int kMaxRows = 2 * kThreads;

  int64_t source;
  bool resumes;

  __device__ __forceinline__ DenseRow(const StepIndices& in, unsigned row)
      : in_(in), row_(row), given_(in.sources.fetch(row)) {
    resumes = in.starts_from_slot(row);
    source = in.source(in.sources.value(given_), !in.is_refused(row));
  }

  // Every thread of the block calls this before it writes anything.
  __device__ __forceinline__ void check() {
    if (in_.compared_rows == 0) return;
    bool collides = false;
#pragma unroll
    for (int first = 0; first < kMaxRows; first += kThreads) {
      const unsigned other = first + threadIdx.x;
      const bool exists = other < in_.compared_rows && other != row_;
      collides |= exists & (in_.sources.fetch(other, 0, exists) == given_);
    }
    if (__syncthreads_or(collides) && source != SlotMapping::kNone) source = SlotMapping::kBad;
  }

 private:
  const StepIndices& in_;
  unsigned row_;
  IndexView::Fetched given_;
};

// A CheckingRow's call may have cu_seqlens and counts of accepted tokens.
enum class RowKind {
  kOneSlot,  // The kernel interprets those counts.
  kTargets,  // It may have dst_indices too, and the counts choose among their columns.
};

// Its source and its range are safe to read from the start, so a kernel issues its loads first, and
// calls `check` while they are in flight.
template <RowKind kKind>
class CheckingRow : public StepRow {
  static constexpr bool kHasTargets = kKind == RowKind::kTargets;
  static constexpr int kOthers = kHasTargets ? 1 : 2;  // A thread looks at this many rows.

 public:
  static constexpr int kThreads = 128;
  static constexpr int kMaxRows = kOthers * kThreads;
  static constexpr int kMaxColumns = 4;  // It can check no row with more targets.

  int64_t accepted = 0;
  bool resumes = true;

  // Only kTargets needs the mapping.
  __device__ __forceinline__ CheckingRow(const StepIndices& in, unsigned row,
                                         const SlotMapping* mapping = nullptr)
      : StepRow(in.rows, row), in_(in) {
    const Given own = fetch(row, true);
    const Bits target =
        kHasTargets
            ? in.targets.fetch(row, min(threadIdx.x % kWarpSize, in.columns - 1u), in.columns > 0)
            : Bits{};
    const Bits count = in.accepted.fetch(row);
    const Bits last = in.offsets.fetch(in.rows.count);
    Given others[kOthers];
#pragma unroll
    for (int i = 0; i < kOthers; ++i) others[i] = fetch(other(i), other(i) < in.compared_rows);
    uint32_t written[kMaxColumns];
#pragma unroll
    for (int j = 0; kHasTargets && j < kMaxColumns; ++j)
      written[j] = in.targets.fetch(other(0), j, other(0) < in.compared_rows && j < in.columns).low;
    resumes = kHasTargets || in.starts_from_slot(row);
    bool is_good = !in.is_refused(row);

    range = {row, 0, in.rows.length};
    if (in.accepted.present()) accepted = in.accepted.value(count);
    if (is_packed()) {
      const int64_t begin = min(max(in.offsets.value(own.begin), int64_t{0}), in.rows.length);
      range = {0, begin, min(max(in.offsets.value(own.end), begin), in.rows.length) - begin};
      last_offset_ = in.offsets.value(last);
    }
    int64_t slot = in.sources.value(own.source);
    if constexpr (kHasTargets) {
      target_ = in.targets.value(target);
      if (in.columns == 0 || target_ == in.target_pad) {
        target_ = SlotMapping::kNone;
      } else {
        is_good &= in.exists(target_);
      }
      const bool has_column = accepted >= 0 && accepted <= in.columns;
      if (in.accepted.present()) {
        slot = __shfl_sync(kAllLanes, in.targets.value(target),
                           has_column && accepted > 0 ? accepted - 1 : 0);
      }
      is_good = __all_sync(kAllLanes, is_good) && has_column &&
                (!mapping->per_token() || range.length <= in.columns);
    }
    source = in.source(slot, is_good);

    if (threadIdx.x / kWarpSize * kWarpSize >= in.compared_rows) return;
#pragma unroll
    for (int i = 0; i < kOthers; ++i) {
      const bool exists = other(i) < in.compared_rows;
      if (is_packed()) sees_bad_offsets_ |= exists & are_bad(others[i], other(i));
      bool collides = exists & (other(i) != row);
      if constexpr (kHasTargets) {
        // The low words are compared first, and nearly always settle it.
        collides &= may_collide(others[i].source.low, written) & (source >= 0);
        if (collides) collides = mapping->collide(row, other(i));
      } else {
        collides &= others[i].source == own.source;
      }
      sees_collision_ |= collides;
    }
  }

  // Every thread of the block calls this before it writes anything.
  __device__ __forceinline__ void check() {
    if (in_.compared_rows == 0 || !__syncthreads_or(sees_collision_ | sees_bad_offsets_)) return;
    has_bad_offsets_ = __syncthreads_or(sees_bad_offsets_);
    refuse();
  }

  // This is SlotMapping::target. Whole warps must call it.
  __device__ __forceinline__ int64_t target(int column) const {
    return __shfl_sync(kAllLanes, target_, column);
  }

 private:
  using Bits = IndexView::Fetched;

  struct Given {
    Bits source, begin, end;
  };

  static __device__ __forceinline__ unsigned other(int i) { return threadIdx.x + i * kThreads; }
  __device__ __forceinline__ bool is_packed() const { return in_.offsets.present(); }

  __device__ __forceinline__ Given fetch(unsigned row, bool wanted) const {
    return {in_.sources.fetch(row, 0, wanted), in_.offsets.fetch(row, 0, wanted),
            in_.offsets.fetch(row + 1, 0, wanted)};
  }

  __device__ __forceinline__ bool are_bad(const Given& given, unsigned row) const {
    const int64_t begin = in_.offsets.value(given.begin), end = in_.offsets.value(given.end);
    return (row == 0 && begin != 0) | (end < begin) | (end > in_.rows.length);
  }

  __device__ __forceinline__ bool may_collide(uint32_t their_source,
                                              const uint32_t (&written)[kMaxColumns]) const {
    const auto is_written = [&](uint32_t slot) {
      bool found = false;
#pragma unroll
      for (int j = 0; j < kMaxColumns; ++j) found |= slot == written[j] && j < in_.columns;
      return found;
    };
    bool found = is_written(static_cast<uint32_t>(source));
#pragma unroll
    for (int j = 0; j < kMaxColumns; ++j) {
      const uint32_t own = __shfl_sync(kAllLanes, static_cast<uint32_t>(target_), j);
      found |= own == their_source || is_written(own);
    }
    return found;
  }

  const StepIndices& in_;
  int64_t target_ = SlotMapping::kNone;  // Lane j has that of column j.
  bool sees_collision_ = false, sees_bad_offsets_ = false;
};

}  // namespace ssm::cuda

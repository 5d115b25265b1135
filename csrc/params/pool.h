// A pool of states, and which slot each row of a call reads and writes.
#pragma once

#include "params/inline.h"
#include "params/tensor.h"

namespace ssm {

// Each tensor may be absent.
struct Slots {
  TensorView state_indices;      // (rows,). Default: the row's own number.
  TensorView dst_indices;        // (rows,) or (rows, tokens). Default: the slot that it reads.
  TensorView has_initial_state;  // (rows,). Default: true.
  // (rows,). With this, state_indices is (rows, tokens), and dst_indices is the same tensor. A row
  // reads the slot in the column of its last accepted token.
  TensorView num_accepted;
  // Both are (rows,). The state after so many of a row's tokens also goes to this slot.
  TensorView checkpoint_offsets, checkpoint_indices;
  int64_t pad_index = -1;
  const bool* refused = nullptr;  // (rows,). On a GPU, where that is known only to the kernels.
};

// The rows of a call. Each has `length` tokens, unless cu_seqlens divides so many among them.
struct PoolRows {
  int64_t count, length;
  TensorView cu_seqlens;
};

// Which of a row's states an operator can keep.
enum class Targets {
  kLast,
  kEachToken,    // dst_indices may have an axis of tokens.
  kSpeculative,  // Likewise, or num_accepted may choose among the columns of state_indices.
};

// Reads the indices of a call, which address the first axis of `state`. If the host can read them,
// it also refuses a slot outside the pool, one that two rows contend for, and a bad count.
Slots read_slots(const Arguments& args, const TensorView& state, const PoolRows& rows,
                 Targets targets);

// What the indices mean. This is their one definition, for both devices.
class SlotMapping {
 public:
  static constexpr int64_t kNone = -1, kBad = -2;

  SlotMapping() = default;
  SlotMapping(const Slots& slots, const TensorView& state)
      : source_(slots.state_indices),
        target_(slots.dst_indices),
        accepted_(slots.num_accepted),
        checkpoint_offset_(slots.checkpoint_offsets),
        checkpoint_(slots.checkpoint_indices),
        resumes_(static_cast<const uint8_t*>(slots.has_initial_state.data)),
        resumes_stride_(slots.has_initial_state.stride[0]),
        pad_(slots.pad_index),
        slots_(state.size[0]),
        targets_(slots.dst_indices.rank == 2 ? slots.dst_indices.size[1] : 1),
        per_token_(slots.dst_indices.rank == 2),
        has_sources_(slots.state_indices.present()),
        has_targets_(slots.dst_indices.present()),
        has_checkpoints_(slots.checkpoint_indices.present()),
        refused_(slots.refused) {}

  void refuse(const bool* rows) { refused_ = rows; }

  // Whether the call has state_indices, dst_indices, and checkpoint_indices.
  bool has_sources() const { return has_sources_; }
  bool has_targets() const { return has_targets_; }
  bool has_checkpoints() const { return has_checkpoints_; }

  // Whether `fits` may be false for some row. If so, a GPU must ask it before any kernel runs.
  bool has_counts() const { return accepted_.data || has_checkpoints_; }

  // Makes a step's kernel compare the state_indices of all the rows, which are so many.
  void compare_rows(int rows) { compared_rows_ = rows; }
  SSM_ANY_DEVICE int compared_rows() const { return compared_rows_; }

  // Whether a row has a target after each token. Otherwise it has one, after the last.
  SSM_ANY_DEVICE bool per_token() const { return per_token_; }
  SSM_ANY_DEVICE int64_t targets() const { return targets_; }

  // The slot that a row reads. It is kNone for padding, and kBad if any of the row's indices is
  // outside the pool, or if the row is refused.
  SSM_ANY_DEVICE int64_t source(int64_t row) const {
    const int64_t slot = given_source(row);
    if (refused_ && refused_[row]) return kBad;
    bool good = exists(slot);
    if (target_.data) good &= targets_exist(row);
    return is_padding(slot) ? kNone : good ? slot : kBad;
  }

  // What state_indices holds, whether that is a slot or not.
  SSM_ANY_DEVICE int64_t given_source(int64_t row) const {
    if (!accepted_.data) return source_.data ? source_.at(row, 0) : row;
    const int64_t column = accepted_.at(row, 0) - 1;
    return source_.at(row, column > 0 && column < targets_ ? column : 0);
  }

  // Whether a row's counts and its checkpoint suit its number of tokens. Padding always does.
  SSM_ANY_DEVICE bool fits(int64_t row, int64_t tokens) const {
    if (is_padding(given_source(row))) return true;
    if (per_token_ && tokens > targets_) return false;
    if (accepted_.data && (accepted_.at(row, 0) < 0 || accepted_.at(row, 0) > targets_)) {
      return false;
    }
    if (!checkpoint_.data) return true;
    const int64_t offset = checkpoint_offset_.at(row, 0), slot = checkpoint_.at(row, 0);
    if (offset < 0 || offset > tokens) return false;
    return !checkpoint_offset(row) || (exists(slot) && !is_source_or_target(row, slot));
  }

  // After how many of its tokens a row keeps a checkpoint. It is zero if the row keeps none.
  SSM_ANY_DEVICE int64_t checkpoint_offset(int64_t row) const {
    return checkpoint_.data && checkpoint_.at(row, 0) != pad_ ? checkpoint_offset_.at(row, 0) : 0;
  }

  // For a row that has a source: the slot of its checkpoint, or kNone.
  SSM_ANY_DEVICE int64_t checkpoint(int64_t row) const {
    return checkpoint_offset(row) ? checkpoint_.at(row, 0) : kNone;
  }

  // Whether one of two different rows writes a slot that the other uses.
  SSM_ANY_DEVICE bool collide(int64_t row, int64_t other) const {
    const int64_t own = given_source(row), theirs = given_source(other);
    if (is_padding(own) || is_padding(theirs)) return false;
    if (checkpoint_.data && (uses_checkpoint_of(row, other) || uses_checkpoint_of(other, row))) {
      return true;
    }
    if (!target_.data) return own == theirs;
    bool found = false;
    for (int64_t i = 0; i < targets_; ++i) {
      const int64_t written = target_.at(row, i), their_written = target_.at(other, i);
      found |= their_written != pad_ && their_written == own;
      if (written == pad_) continue;
      found |= written == theirs;
      for (int64_t j = 0; j < targets_; ++j) found |= written == target_.at(other, j);
    }
    return found;
  }

  // For a row that has a source: a slot that it writes, or kNone.
  SSM_ANY_DEVICE int64_t target(int64_t row, int64_t source, int64_t token = 0) const {
    if (!target_.data) return source;
    const int64_t slot = target_.at(row, token);
    return slot == pad_ ? kNone : slot;
  }

  // If not, the row starts from zero.
  SSM_ANY_DEVICE bool resumes(int64_t row) const {
    return !resumes_ || resumes_[row * resumes_stride_];
  }

  // The output of a row without a source.
  static SSM_ANY_DEVICE float filler(int64_t source) {
    return source == kNone ? 0.0f : __builtin_nanf("");
  }

 private:
  struct Indices {
    const void* data = nullptr;
    int64_t stride[2] = {};
    bool wide = false;

    Indices() = default;
    explicit Indices(const TensorView& view)
        : data(view.data),
          stride{view.stride[0], view.stride[1]},
          wide(view.dtype == DType::kInt64) {}

    SSM_ANY_DEVICE int64_t at(int64_t row, int64_t token) const {
      const int64_t i = row * stride[0] + token * stride[1];
      return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
    }
  };

  Indices source_, target_, accepted_, checkpoint_offset_, checkpoint_;
  const uint8_t* resumes_ = nullptr;
  int64_t resumes_stride_ = 0, pad_ = -1, slots_ = 0, targets_ = 1;
  bool per_token_ = false, has_sources_ = false, has_targets_ = false, has_checkpoints_ = false;
  int compared_rows_ = 0;
  const bool* refused_ = nullptr;

  SSM_ANY_DEVICE bool is_padding(int64_t source) const { return source_.data && source == pad_; }
  SSM_ANY_DEVICE bool exists(int64_t slot) const { return slot >= 0 && slot < slots_; }

  SSM_ANY_DEVICE bool is_source_or_target(int64_t row, int64_t slot) const {
    bool found = slot == given_source(row);
    for (int64_t i = 0; target_.data && i < targets_; ++i) found |= slot == target_.at(row, i);
    return found;
  }

  SSM_ANY_DEVICE bool uses_checkpoint_of(int64_t row, int64_t other) const {
    if (!checkpoint_offset(other)) return false;
    const int64_t slot = checkpoint(other);
    return is_source_or_target(row, slot) || (checkpoint_offset(row) && slot == checkpoint(row));
  }

  SSM_ANY_DEVICE bool targets_exist(int64_t row) const {
    for (int64_t i = 0; i < targets_; ++i) {
      const int64_t target = target_.at(row, i);
      if (!exists(target) && target != pad_) return false;
    }
    return true;
  }
};

namespace pool {

// Finds the rows that an update on a GPU must refuse: those that collide with another or whose
// counts do not fit, and all of them if cu_seqlens is bad.
struct CheckRowsParams {
  SlotMapping mapping;
  PoolRows rows;
  bool* refused;  // (rows,)
};

}  // namespace pool
}  // namespace ssm

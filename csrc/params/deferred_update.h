// Steps of Mamba-2 that rarely write the state. A slot has an older state, and a ring of the inputs
// since. The ring's live entries and then the row's tokens are numbered j = 0, 1, and so on:
//
//   decay(j, t) = exp(A * (dt_(j + 1) + ... + dt_t))
//   y_t = decay(-1, t) * state . C_t + sum over j <= t of decay(j, t) * dt_j * (B_j . C_t) * x_j
//
// To fold the entries up to t is to make the state the one after them:
//
//   state = decay(-1, t) * state + sum over j <= t of decay(j, t) * dt_j * x_j B_j
#pragma once

#include "params/pool.h"
#include "params/recurrence.h"

namespace ssm::deferred_update {

// On a GPU, a lane has one entry, a product has a column for each token, and a block keeps the ring
// of B in shared memory.
inline constexpr int kMaxEntries = 32;
inline constexpr int kMaxTokens = 8;
inline constexpr int kMaxStates = 256;

// x   (slots, H, L, P)
// B   (slots, G, L, N)
// dt  (slots, H, L), float32, after the bias, the softplus and the clamp
struct Ring {
  TensorView x, B, dt;
};

// What one row does with its ring.
struct RingUse {
  int start;   // The place of the oldest live entry.
  int live;    // The entries before the row's tokens.
  int folded;  // So many entries go into the state. The row's tokens may be among them.
  bool is_valid;
};

// What the counters of a ring mean. This is their one definition, for both devices.
class RingCounters {
 public:
  enum class Form {
    kPlain,        // A row has a count, and perhaps a flag that folds its tokens too.
    kSpeculative,  // A slot has a start and a count. Drafts are never folded.
    kFold,         // A row has a count, and perhaps a start.
  };

  RingCounters() = default;
  RingCounters(Form form, const TensorView& start, const TensorView& count, const TensorView& flush,
               int64_t entries, int64_t max_tokens)
      : start_(start),
        count_(count),
        flush_(static_cast<const uint8_t*>(flush.data)),
        flush_stride_(flush.stride[0]),
        form_(form),
        entries_(static_cast<int>(entries)),
        max_tokens_(static_cast<int>(max_tokens)) {}

  // The slot must exist.
  SSM_ANY_DEVICE RingUse use(int64_t row, int64_t slot, int64_t tokens) const {
    const int64_t owner = form_ == Form::kSpeculative ? slot : row;
    const int64_t start = start_.data ? start_.at(owner) : 0;
    const int64_t live = count_.at(owner);
    const bool is_flushed = flush_ && flush_[row * flush_stride_];
    if (start < 0 || start >= entries_ || tokens > max_tokens_ || live < 0 ||
        live > entries_ - tokens) {
      return {};
    }
    const int64_t total = live + tokens;
    int64_t folded = live;
    if (form_ == Form::kPlain) folded = (flush_ ? is_flushed : total == entries_) ? total : 0;
    if (form_ == Form::kSpeculative && total <= entries_ - max_tokens_) folded = 0;
    return {static_cast<int>(start), static_cast<int>(live), static_cast<int>(folded), true};
  }

  // Where an entry lies in the ring.
  SSM_ANY_DEVICE int place(const RingUse& use, int entry) const {
    const int sum = use.start + entry;
    return sum < entries_ ? sum : sum - entries_;
  }

 private:
  struct Counter {
    const void* data = nullptr;
    int64_t stride = 0;
    bool wide = false;

    Counter() = default;
    explicit Counter(const TensorView& view)
        : data(view.data), stride(view.stride[0]), wide(view.dtype == DType::kInt64) {}

    SSM_ANY_DEVICE int64_t at(int64_t i) const {
      return wide ? static_cast<const int64_t*>(data)[i * stride]
                  : static_cast<const int32_t*>(data)[i * stride];
    }
  };

  Counter start_, count_;
  const uint8_t* flush_ = nullptr;
  int64_t flush_stride_ = 0;
  Form form_ = Form::kPlain;
  int entries_ = 0, max_tokens_ = 0;
};

// state     (slots, H, P, N)
// x, z      (batch, tokens, H, P). Packed rows are one batch row.
// dt        (batch, tokens, H)
// A         (H,)
// B, C      (batch, tokens, G, N)
// D         (H, P), where an axis that the caller left out has stride 0
// dt_bias   (H,)
struct Inputs {
  TensorView state, x, dt, A, B, C, D, z, dt_bias;
  Ring ring;
  DtTransform dt_transform;
  bool is_A_log = false;  // If set, A is -exp of what that tensor holds.
};

struct Shape {
  int64_t heads, head_dim, states, groups;
  int64_t entries;     // L
  int64_t max_tokens;  // No row has more. A fold has none.
};

// A fold has no activations and no y.
struct Params {
  Shape shape;
  Inputs in;
  TensorView y;
  PoolRows rows;
  SlotMapping mapping;
  RingCounters counters;
};

// It leaves y absent.
Params read(const Arguments& args);
Params read_fold(const Arguments& args);

// Reads the ring that goes with `in.state`, and sets all of the shape but max_tokens.
void read_ring(const Arguments& args, bool is_written, Params& params);

// Reads `positions` and `flush`, once the rows and the mapping are set.
void read_plain_counters(const Arguments& args, Params& params);

// Gives an activation in the caller's shape the axes of the batch and the tokens.
TensorView with_batch_and_tokens(const TensorView& view, int rank, const PoolRows& rows);

}  // namespace ssm::deferred_update

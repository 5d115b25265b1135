// The step with deferred writes. params/deferred_update.h has the algebra.
//
// A task is one head of one row. It goes through tiles of a vector of channels, whose x and y have
// a channel in each lane, and whose states are worked on along N.
#include "cpu/common/dt.h"
#include "cpu/common/parallel.h"
#include "cpu/common/row.h"
#include "cpu/deferred_update/kernels.h"
#include "params/row_range.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using deferred_update::Buffers;
using deferred_update::Params;
using ssm::deferred_update::kMaxEntries;
using ssm::deferred_update::kMaxTokens;
using ssm::deferred_update::RingUse;

template <typename... Index>
Row row_at(const TensorView& view, Index... index) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += index * view.stride[axis++]), ...);
  return Row(view, offset);
}

float element(const Row& row, int64_t index) { return row.load(index, 1)[0]; }

// What the state and each entry's x B count for in the state after some entry.
struct Weights {
  float of_state;
  float of_entry[kMaxEntries];
};

class DeferredStepper {
 public:
  DeferredStepper(const Params& params, const Buffers& buffers, int thread)
      : p_(params),
        in_(params.in),
        s_(params.shape),
        row_floats_(buffers.row_floats),
        B_(buffers.threads + thread * buffers.thread_floats),
        C_(B_ + s_.entries * row_floats_) {}

  void run(int64_t row, int64_t head) {
    head_ = head;
    range_ = range_on_host(p_.rows, row);
    slot_ = row < p_.rows.count ? p_.mapping.source(row) : SlotMapping::kNone;
    if (slot_ < 0) return fill(SlotMapping::filler(slot_));
    use_ = p_.counters.use(row, slot_, range_.length);
    if (!use_.is_valid) return fill(SlotMapping::filler(SlotMapping::kBad));
    tokens_ = static_cast<int>(range_.length);
    stage_group(row);
    read_dt();

    for (int t = 0; t < tokens_; ++t) weigh(use_.live + t + 1, outputs_[t]);
    weigh(use_.folded, fold_);
    const int64_t target = p_.mapping.target(row, slot_);
    const bool folds = target != SlotMapping::kNone && (use_.folded > 0 || target != slot_);
    for_vectors(s_.head_dim, [&](int64_t, int64_t channel, int lanes) {
      read_x(channel, lanes);
      for (int t = 0; t < tokens_; ++t) write_output(t, channel, lanes);
      if (folds) fold(target, channel, lanes);
    });
  }

 private:
  Row of_token(const TensorView& view, int64_t t, int64_t head_or_group) const {
    return row_at(view, range_.batch, range_.begin + t, head_or_group);
  }

  Row of_entry(const TensorView& ring, int entry, int64_t head_or_group) const {
    return row_at(ring, slot_, head_or_group, p_.counters.place(use_, entry));
  }

  SSM_INLINE Vec staged(const float* rows, int row, int64_t n) const {
    return load_lanes<Vec>(rows, row * row_floats_ + n, 1, kLanes);
  }

  void fill(float value) const {
    for (int64_t t = 0; t < range_.length; ++t) {
      const Row y = of_token(p_.y, t, head_);
      for_vectors(s_.head_dim,
                  [&](int64_t, int64_t first, int lanes) { y.store(splat(value), first, lanes); });
    }
  }

  // The heads of a group share B, C and their products. The first of them appends B to the ring.
  void stage_group(int64_t row) {
    const int64_t group_heads = s_.heads / s_.groups, group = head_ / group_heads;
    if (staged_ == row * s_.groups + group) return;
    staged_ = row * s_.groups + group;
    const auto stage = [&](float* rows, int index, const Row& from) {
      for_vectors(s_.states, [&](int64_t, int64_t n, int lanes) {
        store_lanes(from.load(n, lanes), rows, index * row_floats_ + n, 1, kLanes);
      });
    };
    for (int j = 0; j < use_.live; ++j) stage(B_, j, of_entry(in_.ring.B, j, group));
    for (int t = 0; t < tokens_; ++t) {
      const int entry = use_.live + t;
      stage(B_, entry, of_token(in_.B, t, group));
      stage(C_, t, of_token(in_.C, t, group));
      for (int j = 0; j <= entry; ++j) {
        Vec dot{};
        for (int64_t n = 0; n < s_.states; n += kLanes) dot += staged(B_, j, n) * staged(C_, t, n);
        scores_[t][j] = sum_of_lanes(dot);
      }
      if (head_ % group_heads != 0) continue;
      const Row appended = of_entry(in_.ring.B, entry, group);
      for_vectors(s_.states, [&](int64_t, int64_t n, int lanes) {
        appended.store(staged(B_, entry, n), n, lanes);
      });
    }
  }

  // It also appends the tokens' dt to the ring.
  void read_dt() {
    const Row ring = row_at(in_.ring.dt, slot_, head_);
    for (int j = 0; j < use_.live; ++j) dt_[j] = element(ring, p_.counters.place(use_, j));
    const Vec bias = row_at(in_.dt_bias, 0).load(head_, 1);
    for (int t = 0; t < tokens_; ++t) {
      const Vec raw = row_at(in_.dt, range_.batch, range_.begin + t).load(head_, 1);
      const Vec dt = transform_dt(in_.dt_transform, raw, bias).value;
      dt_[use_.live + t] = dt[0];
      ring.store(dt, p_.counters.place(use_, use_.live + t), 1);
    }
    const Vec A = splat(element(row_at(in_.A, 0), head_));
    rate_ = to_base2(in_.is_A_log ? -exp2(A * kLog2e) : A)[0];
  }

  // Finds the weights in the state after the first `count` entries.
  void weigh(int count, Weights& weights) const {
    float later[kMaxEntries] = {};  // The sum of dt over the entries after each.
    float total = 0;
    for (int j = count - 1; j >= 0; --j) {
      later[j] = total;
      total += dt_[j];
    }
    weights.of_state = exp2(splat(total * rate_))[0];
    for (int j = 0; j < count; j += kLanes) {
      const Vec decay = exp2(load_lanes<Vec>(later, j, 1, kLanes) * rate_);
      store_lanes(decay * load_lanes<Vec>(dt_, j, 1, kLanes), weights.of_entry, j, 1, kLanes);
    }
  }

  // It also appends the tokens' x to the ring.
  void read_x(int64_t channel, int lanes) {
    for (int j = 0; j < use_.live; ++j) x_[j] = of_entry(in_.ring.x, j, head_).load(channel, lanes);
    for (int t = 0; t < tokens_; ++t) {
      const int entry = use_.live + t;
      x_[entry] = of_token(in_.x, t, head_).load(channel, lanes);
      of_entry(in_.ring.x, entry, head_).store(x_[entry], channel, lanes);
    }
  }

  // Returns state . C for each channel of a tile.
  Vec read_out(int t, int64_t channel, int lanes) const {
    const TensorView& state = in_.state;
    const int64_t first =
        slot_ * state.stride[0] + head_ * state.stride[1] + channel * state.stride[2];
    Vec dots[kLanes] = {};
    with_dtype(state.dtype, [&](auto dtype) SSM_ALWAYS {
      for (int i = 0; i < lanes; ++i) {
        const int64_t offset = first + i * state.stride[2];
        Vec dot{};
        for_vectors(s_.states, [&](int64_t, int64_t n, int count) SSM_ALWAYS {
          dot += load(state.data, dtype, offset + n * state.stride[3], state.stride[3], count) *
                 staged(C_, t, n);
        });
        dots[i] = dot;
      }
    });
    return lane_sums(dots);
  }

  void write_output(int t, int64_t channel, int lanes) const {
    const Weights& weights = outputs_[t];
    const int entry = use_.live + t;
    Vec y = weights.of_state * read_out(t, channel, lanes);
    for (int j = 0; j <= entry; ++j) y += weights.of_entry[j] * scores_[t][j] * x_[j];
    if (in_.D.present()) y += row_at(in_.D, head_).load(channel, lanes) * x_[entry];
    if (in_.z.present()) y *= silu(of_token(in_.z, t, head_).load(channel, lanes));
    of_token(p_.y, t, head_).store(y, channel, lanes);
  }

  void fold(int64_t target, int64_t channel, int lanes) const {
    constexpr int kTogether = 4;  // So many channels share the loads of B.
    Vec weighted[kMaxEntries];
    for (int j = 0; j < use_.folded; ++j) weighted[j] = fold_.of_entry[j] * x_[j];
    for (int first = 0; first < lanes; first += kTogether) {
      for_vectors(s_.states, [&](int64_t, int64_t n, int count) SSM_ALWAYS {
        Vec sums[kTogether] = {};
        for (int j = 0; j < use_.folded; ++j) {
          const Vec B = staged(B_, j, n);
          for (int i = 0; i < kTogether; ++i) sums[i] += weighted[j][first + i] * B;
        }
        for (int i = 0; i < kTogether && first + i < lanes; ++i) {
          const Vec before = row_at(in_.state, slot_, head_, channel + first + i).load(n, count);
          row_at(in_.state, target, head_, channel + first + i)
              .store(fold_.of_state * before + sums[i], n, count);
        }
      });
    }
  }

  const Params& p_;
  const ssm::deferred_update::Inputs& in_;
  const ssm::deferred_update::Shape& s_;
  int64_t row_floats_;
  float *B_, *C_;
  int64_t staged_ = -1;  // This numbers the row and group that B_, C_ and scores_ belong to.

  int64_t slot_ = 0, head_ = 0;
  RowRange range_{};
  RingUse use_{};
  int tokens_ = 0;
  float rate_ = 0;
  float dt_[kMaxEntries] = {};
  float scores_[kMaxTokens][kMaxEntries];  // Each is B_j . C_t.
  Weights outputs_[kMaxTokens], fold_;
  Vec x_[kMaxEntries];
};

}  // namespace

void deferred_update_kernel(const Params& params, int threads, const Buffers& buffers) {
  const int64_t heads = params.shape.heads;
  const int64_t rows = params.rows.count + params.rows.cu_seqlens.present();
  parallel_shares(rows * heads, threads, [&](int64_t begin, int64_t end, int thread) {
    DeferredStepper stepper(params, buffers, thread);
    for (int64_t task = begin; task < end; ++task) stepper.run(task / heads, task % heads);
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

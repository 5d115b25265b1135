// The step:
//
//   h = exp(dt * A) * h + (dt * x) * B
//   y = (h . C + D * x) * silu(z)
//
// A tile is a vector of channels of one head. Its dt and y have a channel in each lane, and its
// states are worked on along N. A float32 state in whole vectors is updated where it lies.
#include "cpu/common/dt.h"
#include "cpu/common/panel.h"
#include "cpu/common/parallel.h"
#include "cpu/common/sequences.h"
#include "cpu/state_update/kernels.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using state_update::Buffers;
using state_update::Params;

// This has a row of floats for each channel, in whole vectors.
struct FloatRows {
  float* data;
  int64_t stride;

  SSM_INLINE Vec load(int row, int64_t n) const {
    return load_lanes<Vec>(data, row * stride + n, 1, kLanes);
  }
  SSM_INLINE void store(Vec value, int row, int64_t n) const {
    store_lanes(value, data, row * stride + n, 1, kLanes);
  }
};

// Returns the r with exp(dt * A) = exp2(dt * r), given A or log(-A).
SSM_INLINE Vec rate(Vec given, bool is_A_log) {
  return to_base2(is_A_log ? -exp2(to_base2(given)) : given);
}

class Stepper {
 public:
  Stepper(const Params& params, const Buffers& buffers, int thread)
      : p_(params),
        in_(params.in),
        rows_(params.rows().count),
        states_(params.shape.states),
        BC_{.data = buffers.threads + thread * buffers.thread_floats, .stride = buffers.row_floats},
        state_buffer_{.data = BC_.data + 2 * buffers.row_floats, .stride = buffers.row_floats},
        A_buffer_{.data = state_buffer_.data + kMaxLanes * buffers.row_floats,
                  .stride = buffers.row_floats} {}

  // Counting is far cheaper than dividing for each tile.
  void run(int64_t begin, int64_t end) {
    const auto& s = p_.shape;
    const int64_t tiles = ceil_div(s.head_dim, kLanes);
    for (int64_t i = begin; i < end;) {
      row_ = i / tiles / s.heads;
      range_ = row_ < rows_ ? steps_of_row(in_.cu_seqlens, row_, s.tokens)
                            : padding_steps(in_.cu_seqlens, s.tokens);
      head_ = i / tiles % s.heads;
      group_ = head_ / (s.heads / s.groups);
      for (channel_ = i % tiles * kLanes; channel_ < s.head_dim && i < end;
           channel_ += kLanes, ++i) {
        run_tile();
      }
    }
  }

 private:
  void run_tile() {
    lanes_ = lanes_of(p_.shape.head_dim - channel_);
    const int64_t source = row_ < rows_ ? p_.mapping.source(row_) : SlotMapping::kNone;
    const int64_t tokens = range_.length;
    if (source < 0) {
      for (int64_t t = 0; t < tokens; ++t) store_output(splat(SlotMapping::filler(source)), t);
      return;
    }
    const FloatRows A = p_.has_one_A_per_channel() ? A_buffer_ : rows_of(in_.A, 0, 0, A_buffer_);
    FloatRows from = rows_of(in_.state, source * in_.state.stride[0], 1, state_buffer_);
    for (int64_t t = 0; t < tokens; ++t) {
      const bool is_stored = p_.mapping.per_token() || t == tokens - 1;
      const int64_t target = is_stored
                                 ? p_.mapping.target(row_, source, p_.mapping.per_token() ? t : 0)
                                 : SlotMapping::kNone;
      const bool direct = target != SlotMapping::kNone && is_direct(in_.state, 1);
      const FloatRows to =
          direct ? in_place(in_.state, target * in_.state.stride[0], 1) : state_buffer_;
      step(t, from, to, A);
      if (!direct) store_state(to, target);
      from = to;
    }
    if (tokens == 0 && !p_.mapping.per_token()) store_state(from, p_.mapping.target(row_, source));
  }

  // Tells whether a tensor can be used where it lies. `axis` is that of the heads. Those of the
  // channels and the states follow it.
  bool is_direct(const TensorView& view, int axis) const {
    return view.dtype == DType::kFloat32 && view.stride[axis + 2] == 1 && states_ % kLanes == 0;
  }

  int64_t tile_offset(const TensorView& view, int axis) const {
    return head_ * view.stride[axis] + channel_ * view.stride[axis + 1];
  }

  FloatRows in_place(const TensorView& view, int64_t offset, int axis) const {
    return {.data = static_cast<float*>(view.data) + offset + tile_offset(view, axis),
            .stride = view.stride[axis + 1]};
  }

  FloatRows rows_of(const TensorView& view, int64_t offset, int axis, FloatRows buffer) const {
    if (is_direct(view, axis)) return in_place(view, offset, axis);
    for (int i = 0; i < lanes_; ++i) {
      const int64_t at = offset + tile_offset(view, axis) + i * view.stride[axis + 1];
      load_row(buffer.data + i * buffer.stride, view, at, view.stride[axis + 2], states_);
    }
    return buffer;
  }

  void store_state(FloatRows rows, int64_t slot) const {
    const TensorView& state = in_.state;
    for (int i = 0; i < lanes_ && slot != SlotMapping::kNone; ++i) {
      const int64_t at = slot * state.stride[0] + tile_offset(state, 1) + i * state.stride[2];
      store_row(rows.data + i * rows.stride, state, at, state.stride[3], states_);
    }
  }

  SSM_INLINE Vec channels(const TensorView& view, int64_t offset, int axis) const {
    if (!view.present()) return Vec{};
    const int64_t at = offset + tile_offset(view, axis), stride = view.stride[axis + 1];
    if (stride == 0) return splat(load(view.data, view.dtype, at, 1, 1)[0]);
    return load(view.data, view.dtype, at, stride, lanes_);
  }

  int64_t token_offset(const TensorView& view, int64_t t) const {
    return range_.batch * view.stride[0] + (range_.begin + t) * view.stride[1];
  }

  SSM_INLINE Vec activation(const TensorView& view, int64_t t) const {
    return channels(view, token_offset(view, t), 2);
  }

  void store_output(Vec y, int64_t t) const {
    const TensorView& out = p_.y;
    store(y, out.data, out.dtype, token_offset(out, t) + tile_offset(out, 2), out.stride[3],
          lanes_);
  }

  void stage_BC(int64_t t) {
    const auto& s = p_.shape;
    const int64_t key = (range_.batch * s.tokens + range_.begin + t) * s.groups + group_;
    if (key == staged_) return;
    staged_ = key;
    float* to = BC_.data;
    for (const TensorView* view : {&in_.B, &in_.C}) {
      load_row(to, *view, token_offset(*view, t) + group_ * view->stride[2], view->stride[3],
               states_);
      to += BC_.stride;
    }
  }

  void step(int64_t t, FloatRows from, FloatRows to, FloatRows A) {
    stage_BC(t);
    const Vec x = activation(in_.x, t);
    const Vec dt =
        transform_dt(in_.dt_transform, activation(in_.dt, t), channels(in_.dt_bias, 0, 0)).value;
    Vec y;
    if (p_.has_one_A_per_channel()) {
      const Vec decay = states_ > 0 ? exp2(dt * rate(channels(in_.A, 0, 0), in_.is_A_log)) : Vec{};
      y = advance(from, to, dt * x, [&](int i, int64_t) { return decay[i]; });
    } else {
      const bool is_A_log = in_.is_A_log;
      y = advance(from, to, dt * x, [&](int i, int64_t n) SSM_ALWAYS {
        return exp2(dt[i] * rate(A.load(i, n), is_A_log));
      });
    }
    if (in_.D.present()) y += channels(in_.D, 0, 0) * x;
    if (in_.z.present()) y *= silu(activation(in_.z, t));
    store_output(y, t);
  }

  template <typename Decay>
  SSM_INLINE Vec advance(FloatRows from, FloatRows to, Vec dt_x, Decay decay) const {
    constexpr int kTogether = kLanes == 16 ? 8 : 4;  // So many channels share the loads of B and C.
    const FloatRows BC = BC_;
    const int64_t states = states_;
    Vec sums[kLanes];
    const auto channels = [&](int first, auto count) SSM_ALWAYS {
      constexpr int kCount = count();
      Vec dots[kCount] = {};
      for (int64_t n = 0; n < states; n += kLanes) {
        const Vec B = BC.load(0, n), C = BC.load(1, n);
        Vec h[kCount];
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) {
          h[i] = decay(first + i, n) * from.load(first + i, n) + dt_x[first + i] * B;
          dots[i] += h[i] * C;
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) to.store(h[i], first + i, n);
      }
      for (int i = 0; i < kCount; ++i) sums[first + i] = dots[i];
    };
    int first = 0;
    for (; first + kTogether <= lanes_; first += kTogether)
      channels(first, std::integral_constant<int, kTogether>{});
    for (; first < lanes_; ++first) channels(first, std::integral_constant<int, 1>{});
    for (; first < kLanes; ++first) sums[first] = Vec{};
    return lane_sums(sums);
  }

  const Params& p_;
  const ssm::state_update::Inputs& in_;
  int64_t rows_, states_;
  FloatRows BC_, state_buffer_, A_buffer_;
  int64_t staged_ = -1;  // This numbers the token and group whose B and C are in BC_.
  int64_t row_ = 0, head_ = 0, group_ = 0, channel_ = 0;
  StepRange range_{};
  int lanes_ = 0;
};

}  // namespace

void state_update_kernel(const Params& params, int threads, const Buffers& buffers) {
  const auto& s = params.shape;
  // One more row has the tokens after the last offset.
  const int64_t rows = params.rows().count + params.in.cu_seqlens.present();
  parallel_shares(rows * s.heads * ceil_div(s.head_dim, kLanes), threads,
                  [&](int64_t begin, int64_t end, int thread) {
                    Stepper(params, buffers, thread).run(begin, end);
                  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

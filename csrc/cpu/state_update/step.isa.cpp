// The step:
//
//   h = exp2(dt * rate) * h + (dt * x) * B
//   y = (h . C + D * x) * silu(z)
//
// A strip is a vector of channels of one head. Its dt and y have a channel in each lane, and its
// states are worked on along N. A float32 state in whole vectors is updated where it lies.
#include "cpu/common/dt.h"
#include "cpu/common/panel.h"
#include "cpu/common/parallel.h"
#include "cpu/state_update/kernels.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

using state_update::Buffers;
using state_update::Params;

// A row of floats for each channel, in whole vectors.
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

class Stepper {
 public:
  Stepper(const Params& params, const Buffers& buffers, int thread)
      : p_(params),
        in_(params.in),
        states_(params.shape.states),
        projections_{buffers.threads + thread * buffers.thread_floats, buffers.row_floats},
        own_states_{projections_.data + 2 * buffers.row_floats, buffers.row_floats},
        own_A_{own_states_.data + kMostLanes * buffers.row_floats, buffers.row_floats} {}

  // Counting is far cheaper than dividing for each strip.
  void run(int64_t begin, int64_t end) {
    const auto& s = p_.shape;
    const int64_t strips = ceil_div(s.head_dim, kLanes);
    for (int64_t i = begin; i < end;) {
      row_ = i / strips / s.heads, head_ = i / strips % s.heads;
      group_ = head_ / (s.heads / s.groups);
      for (channel_ = i % strips * kLanes; channel_ < s.head_dim && i < end;
           channel_ += kLanes, ++i) {
        run_strip();
      }
    }
  }

 private:
  void run_strip() {
    lanes_ = lanes_of(p_.shape.head_dim - channel_);
    const int64_t source = p_.routes.source(row_), tokens = p_.shape.tokens;
    if (source < 0) {
      for (int64_t t = 0; t < tokens; ++t) store_output(splat(Routes::filler(source)), t);
      return;
    }
    const FloatRows A = p_.one_rate_a_channel() ? own_A_ : rows_of(in_.A, 0, 0, own_A_);
    FloatRows from = rows_of(in_.state, source * in_.state.stride[0], 1, own_states_);
    for (int64_t t = 0; t < tokens; ++t) {
      const bool keeps = p_.routes.per_token() || t == tokens - 1;
      const int64_t target =
          keeps ? p_.routes.target(row_, source, p_.routes.per_token() ? t : 0) : Routes::kNone;
      const bool direct = target != Routes::kNone && is_direct(in_.state, 1);
      const FloatRows to =
          direct ? in_place(in_.state, target * in_.state.stride[0], 1) : own_states_;
      step(t, from, to, A);
      if (!direct) keep(to, target);
      from = to;
    }
    if (tokens == 0 && !p_.routes.per_token()) keep(from, p_.routes.target(row_, source));
  }

  // `axis` is that of the heads. Those of the channels and the states follow it.
  bool is_direct(const TensorView& view, int axis) const {
    return view.dtype == DType::kFloat32 && view.stride[axis + 2] == 1 && states_ % kLanes == 0;
  }

  int64_t strip_offset(const TensorView& view, int axis) const {
    return head_ * view.stride[axis] + channel_ * view.stride[axis + 1];
  }

  FloatRows in_place(const TensorView& view, int64_t offset, int axis) const {
    return {static_cast<float*>(view.data) + offset + strip_offset(view, axis),
            view.stride[axis + 1]};
  }

  FloatRows rows_of(const TensorView& view, int64_t offset, int axis, FloatRows room) const {
    if (is_direct(view, axis)) return in_place(view, offset, axis);
    for (int i = 0; i < lanes_; ++i) {
      const int64_t at = offset + strip_offset(view, axis) + i * view.stride[axis + 1];
      load_row(room.data + i * room.stride, view, at, view.stride[axis + 2], states_);
    }
    return room;
  }

  void keep(FloatRows rows, int64_t slot) const {
    const TensorView& state = in_.state;
    for (int i = 0; i < lanes_ && slot != Routes::kNone; ++i) {
      const int64_t at = slot * state.stride[0] + strip_offset(state, 1) + i * state.stride[2];
      store_row(rows.data + i * rows.stride, state, at, state.stride[3], states_);
    }
  }

  SSM_INLINE Vec channels(const TensorView& view, int64_t offset, int axis) const {
    if (!view.present()) return Vec{};
    const int64_t at = offset + strip_offset(view, axis), stride = view.stride[axis + 1];
    if (stride == 0) return splat(load(view.data, view.dtype, at, 1, 1)[0]);
    return load(view.data, view.dtype, at, stride, lanes_);
  }

  int64_t token_offset(const TensorView& view, int64_t t) const {
    return row_ * view.stride[0] + t * view.stride[1];
  }

  SSM_INLINE Vec activation(const TensorView& view, int64_t t) const {
    return channels(view, token_offset(view, t), 2);
  }

  void store_output(Vec y, int64_t t) const {
    const TensorView& out = p_.y;
    store(y, out.data, out.dtype, token_offset(out, t) + strip_offset(out, 2), out.stride[3],
          lanes_);
  }

  void stage_projections(int64_t t) {
    const auto& s = p_.shape;
    const int64_t key = (row_ * s.tokens + t) * s.groups + group_;
    if (key == staged_) return;
    staged_ = key;
    float* to = projections_.data;
    for (const TensorView* view : {&in_.B, &in_.C}) {
      load_row(to, *view, token_offset(*view, t) + group_ * view->stride[2], view->stride[3],
               states_);
      to += projections_.stride;
    }
  }

  void step(int64_t t, FloatRows from, FloatRows to, FloatRows A) {
    stage_projections(t);
    const Vec x = activation(in_.x, t);
    const Vec dt =
        transform_dt(in_.dt_transform, activation(in_.dt, t), channels(in_.dt_bias, 0, 0)).value;
    Vec y;
    if (p_.one_rate_a_channel()) {
      const Vec decay = states_ > 0 ? exp2(dt * base2_rate(channels(in_.A, 0, 0))) : Vec{};
      y = advance(from, to, dt * x, [&](int i, int64_t) { return decay[i]; });
    } else {
      y = advance(from, to, dt * x,
                  [&](int i, int64_t n) { return exp2(dt[i] * base2_rate(A.load(i, n))); });
    }
    if (in_.D.present()) y += channels(in_.D, 0, 0) * x;
    if (in_.z.present()) y *= silu(activation(in_.z, t));
    store_output(y, t);
  }

  template <typename Decay>
  SSM_INLINE Vec advance(FloatRows from, FloatRows to, Vec signal, Decay decay) const {
    constexpr int kTogether = kLanes == 16 ? 8 : 4;  // Channels that share the loads of B and C.
    const FloatRows projections = projections_;
    const int64_t states = states_;
    Vec sums[kLanes];
    const auto channels = [&](int first, auto count) SSM_ALWAYS {
      constexpr int kCount = count();
      Vec own[kCount] = {};
      for (int64_t n = 0; n < states; n += kLanes) {
        const Vec B = projections.load(0, n), C = projections.load(1, n);
        Vec h[kCount];
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) {
          h[i] = decay(first + i, n) * from.load(first + i, n) + signal[first + i] * B;
          own[i] += h[i] * C;
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) to.store(h[i], first + i, n);
      }
      for (int i = 0; i < kCount; ++i) sums[first + i] = own[i];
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
  int64_t states_;
  FloatRows projections_, own_states_, own_A_;
  int64_t staged_ = -1;  // Which B and C are in projections_.
  int64_t row_ = 0, head_ = 0, group_ = 0, channel_ = 0;
  int lanes_ = 0;
};

}  // namespace

void update_states(const Params& params, const state_update::Plan& plan, const Buffers& buffers) {
  const auto& s = params.shape;
  parallel_shares(s.batch * s.heads * ceil_div(s.head_dim, kLanes), plan.threads,
                  [&](int64_t begin, int64_t end, int thread) {
                    Stepper(params, buffers, thread).run(begin, end);
                  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

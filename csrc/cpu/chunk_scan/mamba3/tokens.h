// What a token's dt, A, trap and rate mean. The scans and the step share these definitions.
#pragma once

#include "cpu/chunk_scan/mamba3/kernels.h"
#include "cpu/common/dt.h"
#include "cpu/common/row.h"
#include "cpu/common/sequences.h"
#include "cpu/simd/complex.h"

namespace ssm::cpu::SSM_CPU_ISA::turning {

using mamba3::Inputs;
using mamba3::Padded;
using mamba3::States;
using ssm::mamba3::AForm;
using ssm::mamba3::kMaxRanks;
using ssm::mamba3::Pairing;

// Finds the place of these leading indices in a tensor.
template <typename... Indices>
SSM_INLINE int64_t offset_of(const TensorView& t, Indices... indices) {
  int64_t offset = 0;
  int axis = 0;
  ((offset += indices * t.stride[axis++]), ...);
  return offset;
}

// Gives the last axis of a tensor at all the other indices.
template <typename... Indices>
SSM_INLINE Row row_of(const TensorView& t, Indices... indices) {
  return Row(t, offset_of(t, indices...));
}

// Gives a row of a tensor of states, which is absent for kNoRow.
template <typename... Indices>
SSM_INLINE Row state_row_of(const TensorView& t, int64_t row, Indices... indices) {
  return row_of(unless_no_row(t, row), row, indices...);
}

// These two move a row to and from whole vectors.
inline void read_row(Vec* to, const Row& row, int64_t size, float absent = 0) {
  for_vectors(size, [&](int64_t i, int64_t first, int lanes)
                        SSM_ALWAYS { to[i] = row.load(first, lanes, absent); });
}

inline void write_row(const Vec* from, const Row& row, int64_t size) {
  for_vectors(size, [&](int64_t i, int64_t first, int lanes)
                        SSM_ALWAYS { row.store(from[i], first, lanes); });
}

SSM_INLINE Vec* as_vectors(float* memory) { return reinterpret_cast<Vec*>(memory); }

// These are up to a vector of one head's tokens, in a (batch, length, H) tensor.
struct Tokens {
  int64_t batch, step, head;
  int lanes;

  SSM_INLINE Vec load(const TensorView& t) const {
    return SSM_CPU_ISA::load(t.data, t.dtype, offset_of(t, batch, step, head), t.stride[1], lanes);
  }

  SSM_INLINE void store(Vec value, const TensorView& t) const {
    if (!t.present()) return;
    SSM_CPU_ISA::store(value, t.data, t.dtype, offset_of(t, batch, step, head), t.stride[1], lanes);
  }
};

// The trapezoid divides dt between a token and the one before.
struct Trapezoid {
  Dt dt;
  Vec now_share, late_share;

  Trapezoid(const Inputs& in, const Tokens& tokens) {
    const Vec bias = splat(Row(in.dt_bias, 0).load(tokens.head, 1)[0]), trap = tokens.load(in.trap);
    dt = transform_dt(in.dt_transform, tokens.load(in.dt), bias);
    now_share = sigmoid(trap), late_share = sigmoid(-trap);
  }

  Vec now() const { return dt.value * now_share; }
  Vec late() const { return dt.value * late_share; }
};

// The logarithm of a token's decay, and its derivatives.
struct LogDecay {
  Vec value, by_A, by_dt;

  LogDecay(const Inputs& in, const Tokens& tokens, Vec dt) {
    const Vec A = tokens.load(in.A), one = splat(1.0f);
    if (in.A_form == AForm::kLogDecay) {
      value = A, by_A = one, by_dt = Vec{};
      return;
    }
    by_dt = A, by_A = dt;
    if (in.A_form != AForm::kDirect) {
      const Vec tail = one / (one - A);
      const Dt f = in.A_form == AForm::kSoftplus ? transform_dt({.softplus = true}, A, Vec{})
                                                 : Dt{.value = A >= 0.0f ? one + A : tail,
                                                      .derivative = A >= 0.0f ? one : tail * tail};
      by_dt = -clamp_min(f.value, in.A_floor);
      by_A = f.value < in.A_floor ? Vec{} : -dt * f.derivative;
    }
    // It is kept finite, so that an infinite A gives a decay of zero whose gradients are zero too.
    by_dt = clamp_min(by_dt, -__FLT_MAX__);
    value = dt * by_dt;
  }
};

// Both keep their relative accuracy, near zero and far from it.
struct Tanh {
  Vec value, derivative;

  SSM_INLINE explicit Tanh(Vec x) {
    const Vec exponent = -2.0f * abs(x);
    const TwoParts parts = Exp2Factor(exponent * kLog2e) * splat(1.0f);
    const Vec less_one =
        exponent > -0.35f ? expm1_series(exponent) : (parts.large - 1.0f) + parts.small;
    const Vec sum = 2.0f + less_one, size = -less_one / sum;
    value = x < 0.0f ? -size : size;
    derivative = 4.0f * Vec(parts) / (sum * sum);
  }
};

// This is a vector of phases. They are counted in whole turns, so that wrapping is exact, and are
// added up in double, so that a long sequence collects no roundings.
class Phases {
 public:
  static constexpr double kTurn = 6.283185307179586;

  SSM_INLINE static Phases of_angles(Vec angles) {
    Phases phases;
    phases.turns_ = __builtin_convertvector(angles, Doubles) * (1 / kTurn);
    phases.wrap();
    return phases;
  }

  // Adds pi * speed * dt to the angles.
  SSM_INLINE void advance(Vec speed, float dt) {
    turns_ += __builtin_convertvector(speed, Doubles) * (0.5 * dt);
    wrap();
  }

  // They lie between -1/2 and 1/2.
  SSM_INLINE Vec turns() const { return __builtin_convertvector(turns_, Vec); }

  // They lie in [0, 2 pi). The nearest float to 2 pi is beyond it.
  SSM_INLINE Vec angles() const {
    const Vec whole = turns() < 0.0f ? splat(1.0f) : Vec{};
    const Vec angles =
        __builtin_convertvector((turns_ + __builtin_convertvector(whole, Doubles)) * kTurn, Vec);
    return angles >= static_cast<float>(kTurn) ? Vec{} : angles;
  }

 private:
  using Doubles = double __attribute__((vector_size(8 * kLanes)));

  SSM_INLINE void wrap() { turns_ -= (turns_ + 0x1.8p52) - 0x1.8p52; }

  Doubles turns_;
};

// Gives the cosine and the sine of so many turns. A pair is turned by multiplying it by this.
SSM_INLINE ComplexVec phasor(Vec turns) {
  turns -= round(turns);
  const Vec quarters = round(turns * 4.0f);
  const Vec angle = (turns - quarters * 0.25f) * static_cast<float>(Phases::kTurn);
  const ComplexVec axis{1.0f - abs(quarters), quarters * (2.0f - abs(quarters))};
  return multiply_add(axis, {cosm1_series(angle), sin_series(angle)}, axis);
}

// Pair i is the states i * stride and i * stride + distance.
struct Pairs {
  int64_t stride, distance;

  Pairs(Pairing pairing, int64_t states)
      : stride(pairing == Pairing::kHalves ? 1 : 2),
        distance(pairing == Pairing::kHalves ? states / 2 : 1) {}

  int64_t first(int64_t pair) const { return pair * stride; }
  int64_t second(int64_t pair) const { return pair * stride + distance; }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::turning

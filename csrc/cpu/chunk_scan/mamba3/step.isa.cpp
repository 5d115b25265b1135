// Mamba-3's step. With the earlier token's v' and k':
//
//   S   = decay * S + sum_r (decay * late * v'_r) k'_r + (now * v_r) k_r
//   o_r = S q_r + D * v_r
//
// A head first turns its k and q, with N in the lanes. It then updates the rows of a few channels
// at a time, and the R readouts find those rows in the cache. A float32 state in whole vectors is
// updated where it lies.
#include "cpu/chunk_scan/mamba3/step.h"

#include "cpu/common/parallel.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace turning {
namespace {

// This has a row of floats for each channel or rank, in whole vectors.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// The rows of one vector of channels move from `from` to `to`. `keys` has all k', k and q.
struct Pass {
  Rows from, to, keys;
  int64_t states;
  int lanes;
  float decay;
};

SSM_INLINE Vec vector_at(const float* row, int64_t n) { return load_lanes<Vec>(row, n, 1, kLanes); }

// Updates kColumns vectors, from n on, in the rows of kCount channels.
template <int kRanks, int kCount, int kColumns>
SSM_INLINE void update_block(const Pass& pass, const Vec* factors, int first, int64_t n) {
  const auto each = [](auto body) SSM_ALWAYS {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
#pragma GCC unroll 2
      for (int c = 0; c < kColumns; ++c) body(i, c);
    }
  };
  // The next vector of channels is asked for in the order of memory.
  const float* const ahead = pass.from[first + kLanes] + kCount * n;
#pragma GCC unroll 16
  for (int i = 0; i < kCount * kColumns * kLanes; i += kCacheLineBytes / 4)
    __builtin_prefetch(ahead + i);
  Vec h[kCount][kColumns];
  each([&](int i, int c)
           SSM_ALWAYS { h[i][c] = pass.decay * vector_at(pass.from[first + i] + n, c * kLanes); });
  const float* key = pass.keys[0] + n;
#pragma GCC unroll 1
  for (int term = 0; term < 2 * kRanks; ++term, key += pass.keys.stride)
    each([&](int i, int c)
             SSM_ALWAYS { h[i][c] += factors[term][first + i] * vector_at(key, c * kLanes); });
  each([&](int i, int c)
           SSM_ALWAYS { store_lanes(h[i][c], pass.to[first + i] + n, c * kLanes, 1, kLanes); });
}

// Multiplies the new rows of kCount channels by the q of kSome ranks, and leaves the lanes
// unsummed.
template <int kRanks, int kCount, int kSome>
SSM_INLINE void read_block(const Pass& pass, int first, int rank, Vec (*sums)[kLanes]) {
  const auto each = [](auto body) SSM_ALWAYS {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
#pragma GCC unroll 2
      for (int r = 0; r < kSome; ++r) body(i, r);
    }
  };
  Vec dots[kCount][kSome] = {};
  for (int64_t n = 0; n < pass.states; n += kLanes) {
    each([&](int i, int r) SSM_ALWAYS {
      dots[i][r] +=
          vector_at(pass.to[first + i], n) * vector_at(pass.keys[2 * kRanks + rank + r], n);
    });
  }
  each([&](int i, int r) SSM_ALWAYS { sums[rank + r][first + i] = dots[i][r]; });
}

// Takes each channel's factors of k' and k, and gives its readouts.
template <int kRanks>
void advance(const Pass pass, const Vec* factors, Vec* readouts) {
  constexpr int kTogether = kLanes == 16 ? 8 : 4;  // So many channels share the loads of the keys.
  Vec sums[kRanks][kLanes];
  const auto channels = [&](int first, auto count) SSM_ALWAYS {
    constexpr int kCount = count();
    int64_t n = 0;
    for (; n + kLanes < pass.states; n += 2 * kLanes)
      update_block<kRanks, kCount, 2>(pass, factors, first, n);
    if (n < pass.states) update_block<kRanks, kCount, 1>(pass, factors, first, n);
    for (int r = 0; r + 1 < kRanks; r += 2) read_block<kRanks, kCount, 2>(pass, first, r, sums);
    if (kRanks % 2) read_block<kRanks, kCount, 1>(pass, first, kRanks - 1, sums);
  };
  int first = 0;
  for (; first + kTogether <= pass.lanes; first += kTogether)
    channels(first, std::integral_constant<int, kTogether>{});
  for (; first < pass.lanes; ++first) channels(first, std::integral_constant<int, 1>{});
  for (int r = 0; r < kRanks; ++r) {
    for (int i = first; i < kLanes; ++i) sums[r][i] = Vec{};
    readouts[r] = lane_sums(sums[r]);
  }
}

// Calls body(ranks) with the number as a constant.
template <int kRanks = 1, typename Body>
void with_ranks(int64_t ranks, Body body) {
  if (ranks == kRanks) return body(std::integral_constant<int, kRanks>{});
  if constexpr (kRanks < kMaxRanks) with_ranks<kRanks + 1>(ranks, body);
}

}  // namespace

Stepper::Stepper(const mamba3::UpdateParams& update, const mamba3::StepBuffers& buffers, int thread)
    : shape_(update.scan.shape),
      in_(update.scan.in),
      y_(update.scan.y),
      pools_(update.pools),
      scratch_(buffers.scratch(shape_, thread)),
      row_floats_(Padded(shape_).N) {}

void Stepper::fill(const Tokens& token, float value) const {
  for (int64_t r = 0; r < y_.size[2]; ++r) {
    const Row y = row_of(y_, token.batch, token.step, r, token.head);
    for_vectors(shape_.head_dim,
                [&](int64_t, int64_t first, int lanes) { y.store(splat(value), first, lanes); });
  }
}

void Stepper::pass_phases(const Tokens& token, float dt, int64_t source, int64_t target) const {
  const Row rate = row_of(in_.rate, token.batch, token.step, in_.rate.size[2] > 1 ? token.head : 0);
  const Row before = state_row_of(pools_.phase, source, token.head);
  const Row after = state_row_of(pools_.phase, target, token.head);
  for_vectors(shape_.pairs, [&](int64_t c, int64_t first, int lanes) SSM_ALWAYS {
    Phases phases = Phases::of_angles(before.load(first, lanes));
    phases.advance(Tanh(rate.load(first, lanes)).value, dt);
    after.store(phases.angles(), first, lanes);
    const ComplexVec value = phasor(phases.turns());
    as_vectors(scratch_.cos)[c] = value.re, as_vectors(scratch_.sin)[c] = value.im;
  });
}

void Stepper::stage_turned(float* to, const TensorView& projection, const TensorView& bias,
                           const Tokens& token, int rank) const {
  const Row values =
      row_of(projection, token.batch, token.step, rank, token.head / shape_.group_heads());
  const Row biases = row_of(bias, token.head, rank);
  for_vectors(shape_.states, [&](int64_t c, int64_t first, int lanes) SSM_ALWAYS {
    as_vectors(to)[c] = values.load(first, lanes) + biases.load(first, lanes);
  });
  const Pairs pairs(in_.pairing, shape_.states);
  for_vectors(shape_.pairs, [&](int64_t c, int64_t first, int lanes) SSM_ALWAYS {
    const ComplexVec by{as_vectors(scratch_.cos)[c], as_vectors(scratch_.sin)[c]};
    float *const re = to + pairs.first(first), *const im = to + pairs.second(first);
    if (in_.pairing == Pairing::kAdjacent && lanes == kLanes)
      return store_whole(load_whole(re) * by, re);
    const ComplexVec turned = ComplexVec{load_lanes<Vec>(re, 0, pairs.stride, lanes),
                                         load_lanes<Vec>(im, 0, pairs.stride, lanes)} *
                              by;
    store_lanes(turned.re, re, 0, pairs.stride, lanes);
    store_lanes(turned.im, im, 0, pairs.stride, lanes);
  });
}

template <int kRanks>
void Stepper::pass_state(const Tokens& token, const Trapezoid& trapezoid, int64_t source,
                         int64_t target) const {
  const TensorView& S = pools_.S;
  const int64_t head = token.head, states = shape_.states;
  const float decay = exp2(LogDecay(in_, token, trapezoid.dt.value).value * kLog2e)[0];
  const float late = decay * trapezoid.late()[0], now = trapezoid.now()[0];
  const float D = Row(in_.D, 0).load(head, 1)[0];
  const bool is_direct = S.dtype == DType::kFloat32 && S.stride[3] == 1 && states % kLanes == 0;
  const Rows buffer{scratch_.states, row_floats_};
  const Row xs = row_of(in_.x, token.batch, token.step, head);
  const Row zs = row_of(in_.z, token.batch, token.step, head);

  for (int64_t first = 0; first < shape_.head_dim; first += kLanes) {
    const int lanes = lanes_of(shape_.head_dim - first);
    const auto rows_of = [&](int64_t slot) {
      if (!is_direct || slot == kNoRow) return buffer;
      return Rows{static_cast<float*>(S.data) + offset_of(S, slot, head, first), S.stride[2]};
    };
    const auto weight = [&](const TensorView& t, int r)
                            SSM_ALWAYS { return row_of(t, head, r).load(first, lanes, 1); };
    const Pass pass{.from = rows_of(source),
                    .to = rows_of(target),
                    .keys = {scratch_.keys, row_floats_},
                    .states = states,
                    .lanes = lanes,
                    .decay = decay};
    const Vec x = xs.load(first, lanes), z = zs.load(first, lanes);
    const Vec earlier_x = state_row_of(pools_.x, source, head).load(first, lanes);
    state_row_of(pools_.x, target, head).store(x, first, lanes);
    Vec v[kRanks], factors[2 * kRanks], gates[kRanks], readouts[kRanks];
    for (int r = 0; r < kRanks; ++r) {
      const Vec x_weight = weight(in_.x_weight, r);
      v[r] = x * x_weight;
      gates[r] = weight(in_.y_weight, r);
      if (zs.present()) gates[r] *= silu(z * weight(in_.z_weight, r));
      factors[r] = late * (earlier_x * x_weight), factors[kRanks + r] = now * v[r];
    }

    for (int i = 0; i < lanes && pass.from.data == buffer.data; ++i)
      read_row(as_vectors(buffer[i]), state_row_of(S, source, head, first + i), states);
    advance<kRanks>(pass, factors, readouts);
    for (int i = 0; i < lanes && !is_direct; ++i)
      write_row(as_vectors(buffer[i]), state_row_of(S, target, head, first + i), states);

    const bool each_rank = in_.returns_each_rank();
    Vec sum{};
    for (int r = 0; r < kRanks; ++r) {
      const Vec term = (in_.D.present() ? readouts[r] + D * v[r] : readouts[r]) * gates[r];
      sum = each_rank ? term : sum + term;
      if (!each_rank && r < kRanks - 1) continue;
      row_of(y_, token.batch, token.step, each_rank ? r : 0, head).store(sum, first, lanes);
    }
  }
}

void Stepper::step(const Tokens& token, int64_t source, int64_t target) const {
  const Trapezoid trapezoid(in_, token);
  pass_phases(token, trapezoid.dt.value[0], source, target);
  for (int r = 0; r < shape_.ranks; ++r) {
    const Rows keys{scratch_.keys + r * row_floats_, shape_.ranks * row_floats_};
    read_row(as_vectors(keys[0]), state_row_of(pools_.B, source, r, token.head), shape_.states);
    stage_turned(keys[1], in_.B, in_.B_bias, token, r);
    stage_turned(keys[2], in_.C, in_.C_bias, token, r);
    write_row(as_vectors(keys[1]), state_row_of(pools_.B, target, r, token.head), shape_.states);
  }
  with_ranks(shape_.ranks,
             [&](auto ranks) { pass_state<ranks()>(token, trapezoid, source, target); });
}

}  // namespace turning

void mamba3_step_kernel(const mamba3::UpdateParams& update, int threads,
                        const mamba3::StepBuffers& buffers) {
  const mamba3::Shape& s = update.scan.shape;
  const SlotMapping& mapping = update.mapping;
  parallel_shares(s.batch * s.heads, threads, [&](int64_t begin, int64_t end, int thread) {
    const turning::Stepper stepper(update, buffers, thread);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / s.heads, source = mapping.source(row);
      const turning::Tokens token{.batch = row, .step = 0, .head = i % s.heads, .lanes = 1};
      if (source < 0) {
        stepper.fill(token, SlotMapping::filler(source));
      } else {
        stepper.step(token, mapping.resumes(row) ? source : kNoRow, mapping.target(row, source));
      }
    }
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

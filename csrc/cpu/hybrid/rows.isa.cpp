// SwiGLU, dropout and the softmax.
#include "cpu/common/line.h"
#include "cpu/common/parallel.h"
#include "cpu/hybrid/kernels.h"

namespace ssm::cpu::SSM_CPU_ISA {
namespace {

// Part of a row, which is the same in every tensor of a call.
struct Piece {
  int64_t outer, inner, first, size;
  int64_t index;  // Of its first element, counted by rows.

  Line of(const TensorView& view) const {
    return {view, outer * view.stride[0] + inner * view.stride[1] + first * view.stride[2]};
  }
};

template <typename Body>
void for_each_piece(const TensorView& like, int64_t most, int threads, Body body) {
  const int64_t width = like.size[2], parts = width == 0 ? 0 : ceil_div(width, most);
  parallel_shares(like.size[0] * like.size[1] * parts, threads,
                  [&](int64_t begin, int64_t end, int) {
                    for (int64_t i = begin; i < end; ++i) {
                      const int64_t row = i / parts, first = i % parts * most;
                      body(Piece{row / like.size[1], row % like.size[1], first,
                                 std::min(most, width - first), row * width + first});
                    }
                  });
}

constexpr int64_t kPieceSize = 2048;

// One half of the random bits of kLanes blocks, in the order of their elements.
SSM_INLINE void draw(uint16_t* to, int64_t first_block, uint32_t half, uint64_t seed) {
  Bits words[4] = {}, offsets;
  for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = lane;
  words[0] = offsets + static_cast<uint32_t>(first_block);
  words[1] = static_cast<uint32_t>(first_block >> 32) - bit_cast<Bits>(words[0] < offsets);
  words[2] += half;
  ssm::hybrid::philox(words, seed, [](Bits a, uint32_t b, Bits& high) SSM_ALWAYS {
    return multiply_wide(a, b, high);
  });
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint32_t block[] = {words[0][lane], words[1][lane], words[2][lane], words[3][lane]};
    std::memcpy(to + 8 * lane, block, sizeof(block));
  }
}

}  // namespace

void hybrid_swiglu(const hybrid::SwigluParams& p, int threads) {
  for_each_piece(p.a, kPieceSize, threads, [&](const Piece& s) {
    const Line a = s.of(p.a), b = s.of(p.b), y = s.of(p.y);
    for_vectors(s.size, [&](int64_t, int64_t at, int lanes) SSM_ALWAYS {
      y.store(silu(a.load(at, lanes)) * b.load(at, lanes), at, lanes);
    });
  });
}

void hybrid_swiglu_backward(const hybrid::SwigluBackwardParams& p, int threads) {
  for_each_piece(p.a, kPieceSize, threads, [&](const Piece& s) {
    const Line a = s.of(p.a), b = s.of(p.b), grad_y = s.of(p.grad_y);
    const Line grad_a = s.of(p.grad_a), grad_b = s.of(p.grad_b);
    for_vectors(s.size, [&](int64_t, int64_t at, int lanes) SSM_ALWAYS {
      const Vec gate = a.load(at, lanes), dy = grad_y.load(at, lanes);
      grad_a.store(dy * silu_slope(gate) * b.load(at, lanes), at, lanes);
      grad_b.store(dy * silu(gate), at, lanes);
    });
  });
}

void hybrid_dropout(const hybrid::DropoutParams& p, int threads) {
  for_each_piece(p.x, kPieceSize, threads, [&](const Piece& s) {
    uint16_t upper[kPieceSize + 8 * kLanes], lower[kPieceSize + 8 * kLanes];
    const int64_t skipped = s.index % 8;
    const auto tie = static_cast<uint16_t>(p.threshold >> 16);
    for (int64_t i = 0; i < skipped + s.size; i += 8 * kLanes) {
      draw(upper + i, (s.index + i) / 8, 0, p.seed);
      int ties = 0;
      for (int j = 0; j < 8 * kLanes; ++j) ties |= upper[i + j] == tie;
      ties ? draw(lower + i, (s.index + i) / 8, 1, p.seed)
           : void(std::fill_n(lower + i, 8 * kLanes, 0));
    }
    const Line x = s.of(p.x), y = s.of(p.y);
    const auto threshold = static_cast<uint32_t>(p.threshold);
    for_vectors(s.size, [&](int64_t, int64_t at, int lanes) SSM_ALWAYS {
      const auto half = [&](const uint16_t* bits) SSM_ALWAYS {
        return zero_extend(load_lanes<Halves>(bits, skipped + at, 1, lanes));
      };
      const Bits random = half(upper) << 16 | half(lower);
      const Vec kept = random >= threshold ? x.load(at, lanes) * p.scale : Vec{};
      y.store(p.threshold == threshold ? kept : Vec{}, at, lanes);
    });
  });
}

// A row is read three times, the last two from the cache.
void hybrid_softmax(const hybrid::SoftmaxParams& p, int threads) {
  for_each_piece(p.x, p.x.size[2], threads, [&](const Piece& s) {
    const Line x = s.of(p.x), y = s.of(p.y);
    const auto load = [&](int64_t at, int lanes) SSM_ALWAYS {
      Vec values = x.load(at, lanes);
      for (int lane = lanes; lane < kLanes; ++lane) values[lane] = -__builtin_inff();
      return values;
    };
    Vec largest = splat(-__FLT_MAX__);
    for_vectors(s.size, [&](int64_t, int64_t at, int lanes) SSM_ALWAYS {
      const Vec values = load(at, lanes);
      largest = values > largest ? values : largest;
    });
    const float max = largest_lane(largest);
    const auto relative = [&](int64_t at, int lanes)
                              SSM_ALWAYS { return exp2((load(at, lanes) - max) * kLog2e); };
    Sum sum;
    for_vectors(s.size, [&](int64_t i, int64_t at, int lanes)
                            SSM_ALWAYS { sum.add(i, relative(at, lanes)); });
    const float scale = 1 / sum.total();
    for_vectors(s.size, [&](int64_t, int64_t at, int lanes)
                            SSM_ALWAYS { y.store(relative(at, lanes) * scale, at, lanes); });
  });
}

void hybrid_softmax_backward(const hybrid::SoftmaxBackwardParams& p, int threads) {
  for_each_piece(p.y, p.y.size[2], threads, [&](const Piece& s) {
    const Line y = s.of(p.y), grad_y = s.of(p.grad_y), grad_x = s.of(p.grad_x);
    Sum sum;
    for_vectors(s.size, [&](int64_t i, int64_t at, int lanes)
                            SSM_ALWAYS { sum.add(i, y.load(at, lanes) * grad_y.load(at, lanes)); });
    const float mean = sum.total();
    for_vectors(s.size, [&](int64_t, int64_t at, int lanes) SSM_ALWAYS {
      grad_x.store(y.load(at, lanes) * (grad_y.load(at, lanes) - mean), at, lanes);
    });
  });
}

}  // namespace ssm::cpu::SSM_CPU_ISA

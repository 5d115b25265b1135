// One head's decays over one chunk.
//
// Within the chunk they are products of the steps' own decays, and not exponentials of differences
// of a running sum. So a huge dt spoils no later step.
#pragma once

#include <algorithm>

#include "cpu/chunk_scan/plan.h"
#include "cpu/simd/product.h"

namespace ssm::cpu::SSM_CPU_ISA::chunks {

using chunk_scan::kChunkSteps;

inline constexpr int kChunkVectors = kChunkSteps / kLanes;

// This has a value for each step of a chunk.
struct PerStep {
  Vec vectors[kChunkVectors];

  float& operator[](int64_t step) { return reinterpret_cast<float*>(vectors)[step]; }
  float operator[](int64_t step) const { return reinterpret_cast<const float*>(vectors)[step]; }
};

// This has a value for each step t, and each step s up to it.
struct PerPair {
  PerStep rows[kChunkSteps];

  VectorMatrix matrix() { return {.data = rows[0].vectors, .columns = kChunkVectors}; }
  Vec& at(int64_t t, int64_t v) { return rows[t].vectors[v]; }
};

// Numbers the steps in the lanes of a chunk's v-th vector.
SSM_INLINE Vec steps_of(int v) {
  Vec steps;
  for (int lane = 0; lane < kLanes; ++lane) steps[lane] = lane;
  return steps + static_cast<float>(v * kLanes);
}

struct Decays {
  PerStep dt, dt_derivative;
  PerStep since_start;  // The entering state has decayed by this, up to and including a step.
  PerStep until_end;    // A step's input decays by this until the chunk ends.
  // The input of step s decays by this until step t. For s > t it is zero, or is unset if all of a
  // vector's s are greater.
  PerPair between;
  float whole;  // The entering state decays by this over the whole chunk.

  // Works out all the decays. That of a step is 2^(exponents * scale).
  void compute(const PerStep& exponents, float scale, int steps, int vectors) {
    PerStep step_decays{};
    for (int v = 0; v < vectors; ++v) step_decays.vectors[v] = exp2(exponents.vectors[v] * scale);
    float product = 1.0f;
    since_start = {};
    for (int t = 0; t < steps; ++t) {
      product *= step_decays[t];
      since_start[t] = product;
    }
    // The state goes through this one for every chunk, so it is rounded once, not at each step.
    double exponent = 0;
    for (int t = 0; t < steps; ++t) exponent += exponents[t] * scale;
    whole = exp2(splat(static_cast<float>(exponent)))[0];
    for (int v = 0; v < vectors; ++v) {
      const Vec s = steps_of(v);
      Vec row{};
      int t = v * kLanes;
      for (const int end = std::min(t + kLanes, steps); t < end; ++t) {
        const float step = t;
        row = s < step ? row * step_decays[t] : s == step ? splat(1.0f) : Vec{};
        between.at(t, v) = row;
      }
      for (; t < steps; ++t) {
        row *= step_decays[t];
        between.at(t, v) = row;
      }
      until_end.vectors[v] = row;
    }
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA::chunks

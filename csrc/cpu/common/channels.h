// One vector of neighbouring channels in one batch row, and its part of any tensor whose last axis
// is the channels. T is Vec or ComplexVec. An absent tensor reads as zero, and ignores stores.
#pragma once

#include "cpu/common/panel.h"
#include "cpu/common/sequences.h"
#include "cpu/simd/complex.h"

namespace ssm::cpu::SSM_CPU_ISA {

struct Channels {
  int64_t batch, first;
  int lanes;
  int ahead = 0;  // The steps from those of a run to those that it prefetches.

  // Of (dim,), (batch, dim) or (batch, length, dim).
  template <typename T>
  SSM_INLINE T load(const TensorView& view, int64_t step = 0) const {
    if (!view.present()) return T{};
    if constexpr (std::is_same_v<T, Vec>) {
      return SSM_CPU_ISA::load(view.data, view.dtype, offset(view, step), stride(view), lanes);
    } else {
      return load_complex(view, offset(view, step), stride(view), lanes);
    }
  }

  SSM_INLINE void store(Vec value, const TensorView& view, int64_t step = 0) const {
    if (!view.present()) return;
    SSM_CPU_ISA::store(value, view.data, view.dtype, offset(view, step), stride(view), lanes);
  }

  SSM_INLINE void store(ComplexVec value, const TensorView& view, int64_t step = 0) const {
    if (view.present()) store_complex(value, view, offset(view, step), stride(view), lanes);
  }

  // The steps of a run, in the order of a scan.
  template <typename T>
  SSM_INLINE void load(T* to, const TensorView& view, const Run& run, bool reverse) const {
    if constexpr (std::is_same_v<T, Vec>) {
      if (is_along_time(view)) return panel(view, run).load(to, reverse);
    }
    if (is_plain<T>(view)) {
      return each_step<T>(view, run, reverse,
                          [&](int i, const float* at) SSM_ALWAYS { load_whole(to[i], at); });
    }
    for (int i = 0; i < run.steps; ++i) to[i] = load<T>(view, step_of(run, reverse, i));
  }

  template <typename T>
  SSM_INLINE void store(const T* from, const TensorView& view, const Run& run, bool reverse) const {
    if constexpr (std::is_same_v<T, Vec>) {
      if (is_along_time(view)) return panel(view, run).store(from, reverse);
    }
    if (is_plain<T>(view)) {
      return each_step<T>(view, run, reverse,
                          [&](int i, float* at) SSM_ALWAYS { store_whole(from[i], at); });
    }
    for (int i = 0; i < run.steps; ++i) store(from[i], view, step_of(run, reverse, i));
  }

  // `store` around the caches, for a view that is_streamed.
  SSM_INLINE void stream(const Vec* from, const TensorView& view, const Run& run,
                         bool reverse) const {
    float* data = static_cast<float*>(view.data);
    for (int i = 0; i < run.steps; ++i)
      SSM_CPU_ISA::stream(from[i], data + offset(view, step_of(run, reverse, i)));
  }

  // The state before each step of a run, and one more after them.
  template <typename T>
  SSM_INLINE void load_states(T* to, const TensorView& h, const TensorView& initial, const Run& run,
                              bool reverse) const {
    const Edge entry = run.entry(reverse);
    to[0] = !entry.is_boundary    ? load<T>(h, step_of(run, reverse, -1))
            : entry.row == kNoRow ? T{}
                                  : load<T>(initial);
    load(to + 1, h, run, reverse);
  }

 private:
  // Whether a step is one whole T in memory.
  template <typename T>
  SSM_INLINE bool is_plain(const TensorView& view) const {
    const DType own = std::is_same_v<T, Vec> ? DType::kFloat32 : DType::kComplex64;
    return view.present() && view.dtype == own && lanes == kLanes && stride(view) == 1;
  }

  // Calls body(i, address). The processor's own prefetcher loses track of rows that take turns.
  template <typename T, typename Body>
  SSM_INLINE void each_step(const TensorView& view, Run run, bool reverse, Body body) const {
    constexpr int kParts = sizeof(T) / sizeof(Vec), kLineFloats = 16;
    const int64_t step = view.rank > 2 ? kParts * view.stride[1] : 0, later = ahead * step;
    float* at = static_cast<float*>(view.data) + kParts * offset(view, step_of(run, reverse, 0));
    for (int i = 0; i < run.steps; ++i, at += reverse ? -step : step) {
      for (int line = 0; line < kParts * kLanes; line += kLineFloats)
        __builtin_prefetch(at + later + line, 0, 2);
      body(i, at);
    }
  }

  static SSM_INLINE int64_t step_of(const Run& run, bool reverse, int i) {
    return run.begin + (reverse ? run.steps - 1 - i : i);
  }

  static SSM_INLINE bool is_along_time(const TensorView& view) {
    return view.rank == 3 && view.stride[2] != 1;
  }

  static SSM_INLINE int64_t stride(const TensorView& view) { return view.stride[view.rank - 1]; }

  SSM_INLINE int64_t offset(const TensorView& view, int64_t step) const {
    return (view.rank > 1 ? batch * view.stride[0] : 0) +
           (view.rank > 2 ? step * view.stride[1] : 0) + first * stride(view);
  }

  SSM_INLINE Panel panel(const TensorView& view, const Run& run) const {
    return {view, offset(view, run.begin), view.stride[2], view.stride[1], lanes, run.steps};
  }
};

}  // namespace ssm::cpu::SSM_CPU_ISA

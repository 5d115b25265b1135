// A thread's steps of a tensor of any type and strides. T is float or Complex<float>; a real tensor
// has no imaginary part.
#pragma once

#include "cuda/common/affine/segment.cuh"
#include "cuda/common/complex_elements.cuh"

namespace ssm::cuda::affine {

// (batch, length, dim), or (dim,) for the same at every step. If absent it ignores stores.
struct Series {
  char* data = nullptr;
  int64_t batch_bytes = 0, step_bytes = 0, channel_bytes = 0;
  DType dtype = DType::kFloat32;
  bool in_pieces = false;  // Whether whole segments of real numbers are aligned runs of 16 bytes.

  explicit Series(const TensorView& given, const Guide& guide = Guide({})) {
    if (!given.present()) return;
    const TensorView view = with_leading_axes(given, 3);
    const int64_t bytes = element_bytes(view.dtype);
    data = static_cast<char*>(view.data), dtype = view.dtype;
    batch_bytes = view.stride[0] * bytes, step_bytes = view.stride[1] * bytes;
    channel_bytes = view.stride[2] * bytes;
    const TensorView columns = transpose(view, 1, 2);
    in_pieces = guide.view.present() ? are_aligned_alike(columns, guide.view)
                                     : !view.is_complex() && has_aligned_rows(columns);
  }

  template <int kSteps>
  __device__ __forceinline__ char* start(const Segment<kSteps>& s) const {
    return data + s.batch * batch_bytes + s.time * step_bytes + s.channel * channel_bytes;
  }

  template <int kSteps>
  __device__ __forceinline__ int64_t pace(const Segment<kSteps>& s) const {
    return s.reverse ? -step_bytes : step_bytes;
  }

  template <int kSteps>
  __device__ __forceinline__ bool has_pieces(const Segment<kSteps>& s) const {
    return in_pieces && s.existing == s.kAllSteps;
  }

  // The lowest address of a segment that has them.
  template <int kSteps>
  __device__ __forceinline__ char* first_piece(const Segment<kSteps>& s) const {
    return start(s) - (s.reverse ? (kSteps - 1) * step_bytes : 0);
  }
};

// Fetch every tensor before unpacking any, and all their loads are in flight together.
template <typename T, int kSteps>
class Values {
  static constexpr bool kComplex = std::is_same_v<T, Complex<float>>;

 public:
  __device__ __forceinline__ T operator[](int i) const {
    if constexpr (kComplex) {
      return {__uint_as_float(re_[i]), __uint_as_float(im_[i])};
    } else {
      return __uint_as_float(re_[i]);
    }
  }

  __device__ __forceinline__ void set(int i, T value) {
    if constexpr (kComplex) {
      re_[i] = __float_as_uint(value.re), im_[i] = __float_as_uint(value.im);
    } else {
      re_[i] = __float_as_uint(value);
    }
  }

  // Steps that do not exist are zero. A tensor that is known to be complex needs no unpacking.
  template <bool kKnownComplex = false>
  __device__ __forceinline__ void fetch(const Series& series, const Segment<kSteps>& s) {
    if (kKnownComplex || (kComplex && series.dtype == DType::kComplex64)) {
      fetch_each<uint2>(series, s, [&](int i, uint2 v) { re_[i] = v.x, im_[i] = v.y; });
    } else if (!kComplex && series.has_pieces(s)) {
      const auto* pieces = reinterpret_cast<const uint4*>(series.first_piece(s));
#pragma unroll
      for (int i = 0; i < kSteps; i += 4) {
        if (i >= kSteps / 2 && series.dtype != DType::kFloat32) break;
        const uint4 v = ptx::load(pieces + i / 4);
        re_[i] = v.x, re_[i + 1] = v.y, re_[i + 2] = v.z, re_[i + 3] = v.w;
      }
    } else if (series.dtype == DType::kFloat32) {
      fetch_each<uint32_t>(series, s, [&](int i, uint32_t v) { re_[i] = v; });
    } else {
      fetch_each<uint16_t>(series, s, [&](int i, uint32_t v) { re_[i] = v; });
    }
  }

  __device__ __forceinline__ void unpack(const Series& series, const Segment<kSteps>& s) {
    const bool narrow = series.dtype == DType::kFloat16 || series.dtype == DType::kBFloat16;
    if (!kComplex && series.has_pieces(s)) {
      if (narrow) {
#pragma unroll
        for (int i = kSteps - 1; i >= 0; --i) re_[i] = re_[i / 2] >> i % 2 * 16;
      }
      if (s.reverse) flip();
    }
    if (series.dtype == DType::kFloat16)
      each([&](int i) { re_[i] = __float_as_uint(widen_float16(re_[i])); });
    if (series.dtype == DType::kBFloat16) each([&](int i) { re_[i] <<= 16; });
  }

  // The values are lost.
  template <bool kKnownComplex = false>
  __device__ __forceinline__ void store(const Series& series, const Segment<kSteps>& s) {
    if (!series.data) return;
    if (kKnownComplex || (kComplex && series.dtype == DType::kComplex64)) {
      return store_each<uint2>(series, s, [&](int i) { return uint2{re_[i], im_[i]}; });
    }
    if (series.dtype == DType::kFloat16) {
      each([&](int i) { re_[i] = __half_as_ushort(__float2half_rn(__uint_as_float(re_[i]))); });
    } else if (series.dtype == DType::kBFloat16) {
      each([&](int i) {
        re_[i] = __bfloat16_as_ushort(__float2bfloat16_rn(__uint_as_float(re_[i])));
      });
    }
    const bool narrow = series.dtype != DType::kFloat32;
    if (!kComplex && series.has_pieces(s)) {
      if (s.reverse) flip();
      if (narrow) {
#pragma unroll
        for (int i = 0; i < kSteps / 2; ++i) re_[i] = re_[2 * i] | re_[2 * i + 1] << 16;
      }
      auto* pieces = reinterpret_cast<uint4*>(series.first_piece(s));
#pragma unroll
      for (int i = 0; i < kSteps; i += 4) {
        ptx::store_if(pieces + i / 4, {re_[i], re_[i + 1], re_[i + 2], re_[i + 3]},
                      i < kSteps / 2 || !narrow);
      }
    } else if (narrow) {
      store_each<uint16_t>(series, s, [&](int i) { return re_[i]; });
    } else {
      store_each<uint32_t>(series, s, [&](int i) { return re_[i]; });
    }
  }

 private:
  template <typename Body>
  static __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) body(i);
  }

  __device__ __forceinline__ void flip() {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const uint32_t early = re_[i];
      re_[i] = re_[kSteps - 1 - i], re_[kSteps - 1 - i] = early;
    }
  }

  template <typename Word, typename Take>
  static __device__ __forceinline__ void fetch_each(const Series& series, const Segment<kSteps>& s,
                                                    Take take) {
    const char* at = series.start(s);
    const int64_t pace = series.pace(s);
    each([&](int i) {
      if (s.has(i)) take(i, ptx::load(reinterpret_cast<const Word*>(at)));
      at += pace;
    });
  }

  template <typename Word, typename Give>
  static __device__ __forceinline__ void store_each(const Series& series, const Segment<kSteps>& s,
                                                    Give give) {
    char* at = series.start(s);
    const int64_t pace = series.pace(s);
    each([&](int i) {
      if (s.has(i)) *reinterpret_cast<Word*>(at) = give(i);
      at += pace;
    });
  }

  uint32_t re_[kSteps] = {}, im_[kSteps] = {};
};

// For the backward pass: the state before each step, from the states after them.
template <typename T, int kSteps>
class EarlierStates {
  static constexpr bool kComplex = std::is_same_v<T, Complex<float>>;

 public:
  __device__ __forceinline__ void fetch(const Series& h, const ComplexElements<2>& initial,
                                        const Segment<kSteps>& s) {
    after_.template fetch<kComplex>(h, s);
    if (s.has_step_before) {
      entry_ = load_number<T>(h.start(s) - h.pace(s), h.dtype, 0);
    } else {
      entry_ = s.existing ? initial.template load<T>(s.batch, s.channel) : T{};
    }
  }

  __device__ __forceinline__ void unpack(const Series& h, const Segment<kSteps>& s) {
    if (!kComplex) after_.unpack(h, s);
  }

  __device__ __forceinline__ T before(int i, const Segment<kSteps>& s) const {
    return s.restarts(i) ? T{} : i == 0 || !s.has(i - 1) ? entry_ : after_[i - 1];
  }

 private:
  Values<T, kSteps> after_;
  T entry_;
};

}  // namespace ssm::cuda::affine

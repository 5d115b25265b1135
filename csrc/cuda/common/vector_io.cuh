// Global memory in vectors: the eight evenly spaced elements that one thread moves at a time.
//
// A kernel is compiled for an I/O policy. All three have load, widen and store:
//
//   policy     serves
//   PackedIo   one 16-bit type, known at compile time, in whole and aligned vectors
//   AlignedIo  any types, in whole and aligned vectors
//   GenericIo  any types, strides and lengths
//
// Loading and widening are separate steps, so that a kernel can do other work while its loads are
// in flight. Only the first `count` elements of a vector exist, and the others read as zero.
//
// GenericIo has two more options. With `flip` it reverses the vector between memory and the floats.
// Its loads and stores can leave out the first `skipped` elements, and such a vector must then be
// widened with a count of zero.
#pragma once

#include "cuda/common/vector.cuh"

namespace ssm::cuda {

using FloatVector = float[kVectorSize];

// A view whose last axis moves in vectors. An absent one must not be read or written.
template <int kRank>
struct VectorView : DeviceView<kRank, Strides::kBytes> {
  bool aligned = false;  // Whether the elements are adjacent and every vector starts on 16 bytes.

  VectorView() = default;
  explicit VectorView(const TensorView& view, DType other = DType::kFloat32)
      : DeviceView<kRank, Strides::kBytes>(view, other),
        aligned(view.present() && is_aligned(view)) {}

  // Returns the bytes from one element of a vector to the next.
  __host__ __device__ __forceinline__ int64_t step() const { return this->stride[kRank - 1]; }

  // Returns the address of the element `first` of a row.
  template <typename... Index>
  __device__ __forceinline__ char* at(int64_t first, Index... row) const {
    static_assert(sizeof...(row) == kRank - 1);
    int axis = 0;
    int64_t offset = first * step();
    ((offset += row * this->stride[axis++]), ...);
    return this->bytes() + offset;
  }
};

// A policy takes a VectorView, or this in its place to treat a tensor as aligned, or as not.
struct VectorFormat {
  int64_t step_bytes;
  DType dtype;
  bool aligned;

  __device__ __forceinline__ int64_t step() const { return step_bytes; }
};

// Counts the elements of a vector that exist, if so many are left in its row.
__device__ __forceinline__ int valid_count(int64_t left) {
  return left >= kVectorSize ? kVectorSize : left > 0 ? static_cast<int>(left) : 0;
}

template <DType kElementType>
struct PackedIo {
  static constexpr DType kType = kElementType;
  static constexpr bool kPacked = true;
  // As a Vector, the compiler would schedule the address arithmetic of its load differently.
  using Raw = uint4;

  template <typename View>
  static __device__ __forceinline__ void load(Raw& raw, const char* at, const View&, int count) {
    raw = count > 0 ? ptx::load(reinterpret_cast<const uint4*>(at)) : uint4{};
  }

  template <typename View>
  static __device__ __forceinline__ void widen(FloatVector& out, const Raw& raw, const View&, int,
                                               bool) {
    const uint32_t pairs[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) {
      const float2 pair = widen_pair<kType>(pairs[i]);
      out[2 * i] = pair.x;
      out[2 * i + 1] = pair.y;
    }
  }

  template <typename View>
  static __device__ __forceinline__ void store(char* at, const FloatVector& values, const View&,
                                               int count, bool) {
    if (count > 0) __stwb(reinterpret_cast<uint4*>(at), narrow(values));
  }

  static __device__ __forceinline__ Raw narrow(const FloatVector& values) {
    return Vector<kType, kVectorSize>::narrow(values);
  }
};

using Float16Io = PackedIo<DType::kFloat16>;
using BFloat16Io = PackedIo<DType::kBFloat16>;

struct GenericIo {
  static constexpr bool kPacked = false;

  // Each word has one element, except that a whole aligned vector of 16-bit elements fills the
  // first four.
  using Raw = Vector<DType::kFloat32, kVectorSize>;

  template <typename View>
  static __device__ __forceinline__ void load(Raw& raw, const char* at, const View& view, int count,
                                              int skipped = 0) {
    const bool wide = view.dtype == DType::kFloat32;
    if (as_vectors(view, count - skipped)) {
      const auto* vectors = reinterpret_cast<const uint4*>(at);
      const uint4 low = ptx::load(vectors), high = wide ? ptx::load(vectors + 1) : uint4{};
      raw = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else if (wide) {
      gather<uint32_t>(raw, at, view.step(), count, skipped);
    } else {
      gather<uint16_t>(raw, at, view.step(), count, skipped);
    }
  }

  template <typename View>
  static __device__ __forceinline__ void widen(FloatVector& out, const Raw& raw, const View& view,
                                               int count, bool flip) {
    const uint4 pairs{raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
    if (view.dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) out[i] = __uint_as_float(raw.words[i]);
    } else if (as_vectors(view, count)) {
      view.dtype == DType::kFloat16 ? Float16Io::widen(out, pairs, view, count, false)
                                    : BFloat16Io::widen(out, pairs, view, count, false);
    } else if (view.dtype == DType::kFloat16) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) out[i] = widen_float16(raw.words[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) out[i] = widen_bfloat16(raw.words[i]);
    }
    if (flip) reverse(out);
  }

  template <typename View>
  static __device__ __forceinline__ void store(char* at, FloatVector& values, const View& view,
                                               int count, bool flip, int skipped = 0) {
    if (flip) reverse(values);
    const bool whole = as_vectors(view, count - skipped);
    if (view.dtype == DType::kFloat32) {
      if (!whole) {
        return scatter(at, view.step(), count, skipped, [&](int i) { return values[i]; });
      }
      auto* vectors = reinterpret_cast<float4*>(at);
      __stwb(vectors, make_float4(values[0], values[1], values[2], values[3]));
      __stwb(vectors + 1, make_float4(values[4], values[5], values[6], values[7]));
      return;
    }
    const uint4 raw =
        view.dtype == DType::kFloat16 ? Float16Io::narrow(values) : BFloat16Io::narrow(values);
    if (whole) return __stwb(reinterpret_cast<uint4*>(at), raw);
    const uint32_t pairs[] = {raw.x, raw.y, raw.z, raw.w};
    scatter(at, view.step(), count, skipped,
            [&](int i) { return static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)); });
  }

  static __device__ __forceinline__ void reverse(FloatVector& values) {
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) {
      const float first = values[i];
      values[i] = values[kVectorSize - 1 - i];
      values[kVectorSize - 1 - i] = first;
    }
  }

 private:
  template <typename View>
  static __device__ __forceinline__ bool as_vectors(const View& view, int count) {
    return view.aligned && count == kVectorSize;
  }

  template <typename Bits>
  static __device__ __forceinline__ void gather(Raw& raw, const char* at, int64_t step, int count,
                                                int skipped) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i, at = ptx::opaque(at + step)) {
      raw.words[i] = i >= skipped && i < count ? ptx::load(reinterpret_cast<const Bits*>(at)) : 0;
    }
  }

  template <typename Element>
  static __device__ __forceinline__ void scatter(char* at, int64_t step, int count, int skipped,
                                                 Element element) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i, at = ptx::opaque(at + step)) {
      if (i >= skipped && i < count)
        __stwb(reinterpret_cast<decltype(element(0))*>(at), element(i));
    }
  }
};

// This is GenericIo for whole, aligned vectors, without the code and the registers for other ones.
struct AlignedIo {
  static constexpr bool kPacked = false;
  using Raw = GenericIo::Raw;

  template <typename View>
  static __device__ __forceinline__ void load(Raw& raw, const char* at, const View& view,
                                              int count) {
    const auto* vectors = reinterpret_cast<const uint4*>(at);
    const uint4 low = count > 0 ? ptx::load(vectors) : uint4{};
    const uint4 high =
        count > 0 && view.dtype == DType::kFloat32 ? ptx::load(vectors + 1) : uint4{};
    raw = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  template <typename View>
  static __device__ __forceinline__ void widen(FloatVector& out, const Raw& raw, const View& view,
                                               int, bool) {
    GenericIo::widen(out, raw, VectorFormat{0, view.dtype, true}, kVectorSize, false);
  }

  template <typename View>
  static __device__ __forceinline__ void store(char* at, FloatVector& values, const View& view,
                                               int count, bool) {
    if (count > 0)
      GenericIo::store(at, values, VectorFormat{0, view.dtype, true}, kVectorSize, false);
  }
};

// Calls body(policy) with the PackedIo of a 16-bit type.
template <typename Body>
void with_packed_io(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16: return body(Float16Io{});
    case DType::kBFloat16: return body(BFloat16Io{});
    default: throw std::logic_error("ssm_cuda: this CUDA kernel takes only 16-bit types");
  }
}

// Calls body(policy) with a PackedIo if one serves all these tensors, or else with `Other`.
template <typename Other = GenericIo, typename Body>
void with_vector_io(Views views, Body body) {
  const DType dtype = (*views.begin())->dtype;
  const bool packed = dtype != DType::kFloat32 && have_whole_vectors(views) && have_one_type(views);
  packed ? with_packed_io(dtype, body) : body(Other{});
}

}  // namespace ssm::cuda

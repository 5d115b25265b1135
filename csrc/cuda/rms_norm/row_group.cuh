// What the norm's two passes share. A row group of threads takes one group of columns of one row.
// It is a part of a warp for a narrow group, or else a whole block. A thread keeps a fragment of
// two vectors in registers between reducing and scaling it. A group too wide for that has further
// fragments, which are read twice.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/common/divisor.cuh"
#include "cuda/common/math.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/rms_norm/launch.h"

namespace ssm::cuda::rms_norm {

using ssm::rms_norm::Inputs;
using ssm::rms_norm::Shape;

inline constexpr int kThreadVectors = 2;
inline constexpr int kMaxThreads = 512;
inline constexpr int kMinThreads = 128;

// A row group is a power of two of lanes within a warp, or else whole warps.
inline Plan plan_row_groups(const Shape& s) {
  const int64_t wanted =
      std::min<int64_t>(ceil_div(s.size, kThreadVectors * kVectorSize), kMaxThreads);
  Plan plan{};
  plan.row_threads = 1;
  while (plan.row_threads < wanted) plan.row_threads += std::min(plan.row_threads, kWarpSize);
  plan.block_rows = plan.row_threads <= kWarpSize ? kMinThreads / plan.row_threads : 1;
  return plan;
}

struct NormArgs {
  Shape shape;
  int64_t rows;
  int row_threads, block_rows;
  Divisor by_threads, by_groups, by_inner;
  float eps, inverse_size;
  bool gates_first, gates_last;
  VectorView<4> x, z, residual;
  VectorView<2> weight, bias;

  NormArgs(const Shape& s, const Inputs& in, const Plan& plan)
      : shape(s),
        rows(s.rows()),
        row_threads(plan.row_threads),
        block_rows(plan.block_rows),
        by_threads(row_threads),
        by_groups(s.groups),
        by_inner(s.inner),
        eps(in.eps),
        inverse_size(1.0f / s.size),
        gates_first(in.z.present() && !in.norm_before_gate),
        gates_last(in.z.present() && in.norm_before_gate),
        x(in.x),
        z(in.z),
        residual(in.residual),
        weight(in.weight),
        bias(in.bias) {}

  int threads() const { return row_threads * block_rows; }
};

// A kernel's I/O policy serves the activations. A kernel with GenericIo takes all sizes and
// strides. The others take one fragment of whole vectors, and their remaining tensors may have any
// type.
template <typename Io>
inline constexpr bool kGeneral = std::is_same_v<Io, GenericIo>;

template <typename Io>
using OtherIo = std::conditional_t<kGeneral<Io>, GenericIo, AlignedIo>;

template <typename Io>
using Index = std::conditional_t<kGeneral<Io>, int64_t, unsigned>;

// Says whether the activations' inner axis has a stride of at most 32 bits, in bytes.
inline bool have_short_inner_strides(Views views) {
  return std::all_of(views.begin(), views.end(), [](const TensorView* view) {
    const uint64_t bytes = view->stride[1] * element_bytes(view->dtype);
    return view->size[1] <= 1 || bytes <= UINT32_MAX;
  });
}

template <typename Body>
void with_policy(const Shape& s, Views activations, Views others, Body body) {
  const auto fit = [](Views views) {
    return have_whole_vectors(views) && have_short_inner_strides(views);
  };
  const bool usual = s.size <= kMaxThreads * kThreadVectors * kVectorSize &&
                     std::max(s.rows() * s.groups, s.width()) <= INT32_MAX / 2 &&
                     fit(activations) && fit(others);
  usual ? with_vector_io<AlignedIo>(activations, body) : body(GenericIo{});
}

// A VectorCoord locates one vector of a group. Its count is zero if the group does not exist, or
// ends before it.
template <typename Io>
struct VectorCoord {
  Index<Io> outer, inner, column;  // The column counts through all the groups.
  int count;

  __device__ __forceinline__ char* in(const VectorView<4>& tensor) const {
    return tensor.bytes() + outer * tensor.stride[0] + times(inner, tensor.stride[1]) +
           times(column, tensor.step());
  }
  __device__ __forceinline__ char* in(const VectorView<2>& tensor) const {
    return tensor.bytes() + times(column, tensor.step());
  }

  template <typename Policy = Io>
  __device__ __forceinline__ void load(typename Policy::Raw& raw,
                                       const VectorView<4>& tensor) const {
    Policy::load(raw, in(tensor), tensor, tensor.data ? count : 0);
  }

  template <typename Policy = Io>
  __device__ __forceinline__ void widen(FloatVector& out, const typename Policy::Raw& raw,
                                        const VectorView<4>& tensor) const {
    Policy::widen(out, raw, tensor, count, false);
  }

  // This and the next two skip a tensor that is absent.
  template <typename Policy = Io>
  __device__ __forceinline__ void store(FloatVector& values, const VectorView<4>& tensor) const {
    if (tensor.data) Policy::store(in(tensor), values, tensor, count, false);
  }

  template <typename Tensor>
  __device__ __forceinline__ void add(FloatVector& values, const Tensor& tensor) const {
    combine(tensor, [&](int i, float term) { values[i] += term; });
  }

  __device__ __forceinline__ void multiply(FloatVector& values, const VectorView<2>& tensor) const {
    combine(tensor, [&](int i, float factor) { values[i] *= factor; });
  }

 private:
  static __device__ __forceinline__ int64_t times(Index<Io> index, int64_t stride) {
    return int64_t{index} * static_cast<Index<Io>>(stride);
  }

  template <typename Tensor, typename Body>
  __device__ __forceinline__ void combine(const Tensor& tensor, Body body) const {
    if (!tensor.data) return;
    typename OtherIo<Io>::Raw raw;
    FloatVector values;
    OtherIo<Io>::load(raw, in(tensor), tensor, count);
    OtherIo<Io>::widen(values, raw, tensor, count, false);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) body(i, values[i]);
  }
};

template <typename Io>
class RowGroup {
 public:
  Index<Io> group;
  // Consecutive row groups take the groups of row 0, then those of row 1, and so on.
  Index<Io> first_row;

  __device__ __forceinline__ explicit RowGroup(const NormArgs& args) : args_(args) {
    unsigned in_block = threadIdx.x;
    lane_ = args.by_threads.take(in_block);
    first_row = Index<Io>{blockIdx.x} * args.block_rows + in_block;
    group = take(first_row, args.by_groups, args.shape.groups);
  }

  // Calls body(first element, whether to sum, whether to finish) for each fragment: in rising order
  // for the sums, and then in falling order for the results. Only the last fragment does both at
  // once.
  template <typename Body>
  __device__ __forceinline__ void for_each_fragment(Body body) const {
    if constexpr (kGeneral<Io>) {
      const int each = args_.row_threads * kThreadVectors * kVectorSize;
      const int64_t last = (args_.shape.size - 1) / each * each;
      for (int64_t i = -last; i <= last; i += each) body(last - abs(i), i <= 0, i >= 0);
    } else {
      body(0, true, true);
    }
  }

  __device__ __forceinline__ VectorCoord<Io> coord(Index<Io> row, bool exists,
                                                   Index<Io> fragment_first, int vector) const {
    const Index<Io> inner = take(row, args_.by_inner, args_.shape.inner);
    const Index<Io> first = fragment_first + (vector * args_.row_threads + lane_) * kVectorSize;
    const auto size = static_cast<Index<Io>>(args_.shape.size);
    const int count = kGeneral<Io> ? valid_count(size - first) : kVectorSize;
    return {row, inner, group * size + first, exists && first < size ? count : 0};
  }

  // Returns the means over the group. The whole block calls it, and the next call needs another
  // `scratch`.
  __device__ __forceinline__ float2 mean(float2 partials, float2 (&scratch)[kWarpSize]) const {
    const auto sum_lanes = [&](int lanes) {
#pragma unroll
      for (int bit = 1; bit < kWarpSize; bit *= 2) {
        if (bit < lanes) partials = {sum_pair(partials.x, bit), sum_pair(partials.y, bit)};
      }
    };
    sum_lanes(args_.row_threads);
    if (args_.row_threads > kWarpSize) {
      const int lane = threadIdx.x % kWarpSize;
      if (lane == 0) scratch[threadIdx.x / kWarpSize] = partials;
      __syncthreads();
      partials = lane * kWarpSize < args_.row_threads ? scratch[lane] : float2{};
      sum_lanes(kWarpSize);
    }
    return {partials.x * args_.inverse_size, partials.y * args_.inverse_size};
  }

 private:
  static __device__ __forceinline__ Index<Io> take(Index<Io>& number, const Divisor& divisor,
                                                   int64_t value) {
    if constexpr (kGeneral<Io>) {
      const int64_t whole = number;
      number /= value;
      return whole - number * value;
    } else {
      return divisor.take(number);
    }
  }

  const NormArgs& args_;
  unsigned lane_;
};

}  // namespace ssm::cuda::rms_norm

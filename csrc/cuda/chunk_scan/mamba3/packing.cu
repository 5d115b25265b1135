#include "cuda/chunk_scan/mamba3/packing.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;
using tiles::unrolled;

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kTokens = 4;
constexpr int kLaneValues = 4, kSegmentValues = kLaneValues * kWarpSize;

static_assert(sizeof(PackingJobs) <= 4096, "CUDA 12.1 allows a kernel no more arguments");

// A warp has one segment of the rows of a few tokens, so that they share its indexing. Its columns
// count in packed order.
struct Segment {
  int index[4], first, tokens;
  bool exists;

  __device__ __forceinline__ Segment(const PackingJob& job, unsigned warp)
      : exists(warp < job.warps) {
    first = job.by_segments.take(warp) * kSegmentValues + lane();
    unrolled<4>([&](int i) { index[3 - i] = job.by_size[3 - i].take(warp); });
    index[1] *= kTokens;
    tokens = min(kTokens, job.tokens - index[1]);
  }

  __device__ __forceinline__ int column(int i) const { return first + i * kWarpSize; }

  __device__ __forceinline__ int64_t offset(const DeviceView<5>& view, int column) const {
    return view.offset(index[0], index[1], index[2], index[3], column);
  }
};

__device__ __forceinline__ float converted(float value, Conversion conversion) {
  if (conversion == Conversion::kSpeeds) return 0.5f * tanhf(value);
  if (conversion == Conversion::kOnes) return 1.0f;
  const double revolutions = value * 0.15915494309189535;
  return static_cast<float>(revolutions - rint(revolutions));
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackingJobs jobs) {
  unsigned warp = global_thread() / kWarpSize;
  const PackingJob& job = jobs.own(warp);
  const Segment at(job, warp);
  if (!at.exists) return;
  const int width = at.index[2] < job.ranks ? job.given_width : 0;
  const int64_t row = at.offset(job.given, 0);
  int64_t sources[kLaneValues];
  unrolled<kLaneValues>([&](int i) {
    const int column = job.order(at.column(i));
    sources[i] = column < width ? row + column * job.given.stride[4] : kAbsent;
  });
  float values[kTokens * kLaneValues];
  job.given.gather(values, [&](int j) {
    const int token = j / kLaneValues, i = j % kLaneValues;
    const bool exists = token < at.tokens && sources[i] != kAbsent;
    return exists ? sources[i] + token * job.given.stride[1] : kAbsent;
  });
  if (job.conversion != Conversion::kNone) {
    unrolled<kTokens * kLaneValues>([&](int j) {
      const int column = at.column(j % kLaneValues);
      if (column < width) values[j] = converted(values[j], job.conversion);
    });
  }
  const int64_t first = at.offset(job.packed, at.first);
  unrolled<kTokens * kLaneValues>([&](int j) {
    const int token = j / kLaneValues, i = j % kLaneValues;
    if (token >= at.tokens || at.column(i) >= job.packed_width) return;
    store_float(job.packed.data, job.packed.dtype,
                first + token * job.packed.stride[1] + i * kWarpSize, values[j]);
  });
}

// Adds up the parts. Its loads take several tokens at a time, or several parts if there is one
// token.
__device__ __forceinline__ void add_parts(float (&sums)[kTokens][kLaneValues],
                                          const PackingJob& job, const Segment& at) {
  const float* const first =
      static_cast<const float*>(job.packed.data) + at.offset(job.packed, at.first);
  const auto load = [&](int64_t offset, int i, bool exists) {
    return exists && at.column(i) < job.given_width ? __ldg(first + offset + i * kWarpSize) : 0.0f;
  };
  constexpr int kParts = 16;
  for (int64_t part = 0; part < job.parts && job.tokens == 1; part += kParts) {
    float terms[kParts * kLaneValues];
    unrolled<kParts * kLaneValues>([&](int j) {
      const int64_t own = part + j / kLaneValues;
      terms[j] = load(own * job.part_stride, j % kLaneValues, own < job.parts);
    });
    unrolled<kParts * kLaneValues>([&](int j) { sums[0][j % kLaneValues] += terms[j]; });
  }
  for (int64_t part = 0; part < job.parts && job.tokens > 1; ++part) {
    unrolled<kTokens * kLaneValues>([&](int j) {
      const int token = j / kLaneValues, i = j % kLaneValues;
      sums[token][i] +=
          load(part * job.part_stride + token * job.packed.stride[1], i, token < at.tokens);
    });
  }
}

__global__ void __launch_bounds__(kThreads)
    unpack_kernel(const __grid_constant__ PackingJobs jobs) {
  unsigned warp = global_thread() / kWarpSize;
  const PackingJob& job = jobs.own(warp);
  const Segment at(job, warp);
  if (!at.exists) return;
  float sums[kTokens][kLaneValues] = {};
  add_parts(sums, job, at);
  const int64_t row = at.offset(job.given, 0), of_rates = at.offset(job.rates, 0);
  unrolled<kLaneValues>([&](int i) {
    if (at.column(i) >= job.given_width) return;
    const int column = job.order(at.column(i));
    float rates[kTokens];
    job.rates.gather(rates, [&](int token) {
      const int64_t offset = of_rates + token * job.rates.stride[1] + column * job.rates.stride[4];
      return token < at.tokens ? offset : kAbsent;
    });
    unrolled<kTokens>([&](int token) {
      if (token >= at.tokens) return;
      float sum = sums[token][i];
      // This is pi (1 - tanh^2), in a form that stays accurate where the tanh saturates.
      if (job.rates.data)
        sum *= 2.0f * kTwoPi * sigmoid(2.0f * rates[token]) * sigmoid(-2.0f * rates[token]);
      store_float(job.given.data, job.given.dtype,
                  row + token * job.given.stride[1] + column * job.given.stride[4], sum);
    });
  });
}

}  // namespace

PackingJob& PackingJobs::add_job(const TensorView& given, const TensorView& packed,
                                 const int64_t* sizes, GivenOrder order) {
  if (count_ == kCapacity) throw std::logic_error("ssm_cuda: Mamba-3 has too many tensors to pack");
  PackingJob& job = jobs_[count_++] = {};
  int64_t warps = ceil_div(sizes[4], kSegmentValues);
  job.by_segments = Divisor(warps);
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t size = axis == 1 ? ceil_div(sizes[axis], kTokens) : sizes[axis];
    job.by_size[axis] = Divisor(size);
    warps *= size;
  }
  warps_ += warps;
  if (warps_ > INT32_MAX) throw std::runtime_error("ssm_cuda: more than 2^31 rows of B and C");
  job.warps = warps;
  job.given = DeviceView<5>(given);
  job.packed = DeviceView<5>(packed);
  job.tokens = sizes[1];
  job.ranks = given.size[2];
  job.given_width = given.size[4];
  job.packed_width = packed.size[4];
  job.order = order;
  return job;
}

void PackingJobs::add(const TensorView& given, const TensorView& packed, GivenOrder order,
                      Conversion conversion) {
  add_job(given, packed, packed.size, order).conversion = conversion;
}

void PackingJobs::add_sum(const TensorView& given, const TensorView& partials, int64_t parts,
                          int64_t part_stride, GivenOrder order, const TensorView& rates) {
  if (!given.present()) return;
  PackingJob& job = add_job(given, partials, given.size, order);
  job.parts = parts;
  job.part_stride = part_stride;
  job.rates = DeviceView<5>(rates);
}

void PackingJobs::pack(StreamHandle stream) const {
  launch(pack_kernel, {ceil_div(warps_, kWarps), kThreads}, stream, *this);
}

void PackingJobs::unpack(StreamHandle stream) const {
  launch(unpack_kernel, {ceil_div(warps_, kWarps), kThreads}, stream, *this);
}

}  // namespace ssm::cuda::chunk_scan::mamba3

#include "cuda/chunk_scan/mamba3/packing.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;
using tiles::unrolled;

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kLaneValues = 4, kSegmentValues = kLaneValues * kWarpSize;

static_assert(sizeof(PackingJobs) <= 4096, "CUDA 12.1 allows a kernel no more arguments");

// A warp has a segment of one row. Its columns count in packed order.
struct Segment {
  int index[4], first;
  bool exists;

  __device__ __forceinline__ Segment(const PackingJob& job, unsigned warp)
      : exists(warp < job.warps) {
    first = job.by_segments.take(warp) * kSegmentValues + lane();
    unrolled<4>([&](int i) { index[3 - i] = job.by_size[3 - i].take(warp); });
  }

  __device__ __forceinline__ int column(int i) const { return first + i * kWarpSize; }

  __device__ __forceinline__ int64_t offset(const DeviceView<5>& view, int column) const {
    return view.offset(index[0], index[1], index[2], index[3], column);
  }
};

__device__ __forceinline__ float converted(float value, Conversion conversion) {
  if (conversion == Conversion::kSpeeds) return 0.5f * tanhf(value);
  if (conversion != Conversion::kPhases) return value;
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
  float values[kLaneValues];
  job.given.gather(values, [&](int i) {
    const int column = job.order(at.column(i));
    return column < width ? row + column * job.given.stride[4] : kAbsent;
  });
  const int64_t first = at.offset(job.packed, at.first);
  unrolled<kLaneValues>([&](int i) {
    if (at.column(i) >= job.packed_width) return;
    const bool is_one = job.conversion == Conversion::kOnes && at.column(i) < width;
    store_float(job.packed.data, job.packed.dtype, first + i * kWarpSize,
                is_one ? 1.0f : converted(values[i], job.conversion));
  });
}

__global__ void __launch_bounds__(kThreads)
    unpack_kernel(const __grid_constant__ PackingJobs jobs) {
  unsigned warp = global_thread() / kWarpSize;
  const PackingJob& job = jobs.own(warp);
  const Segment at(job, warp);
  if (!at.exists) return;
  const float* const first =
      static_cast<const float*>(job.packed.data) + at.offset(job.packed, at.first);
  float sums[kLaneValues] = {};
  const auto add_parts = [&](int64_t part, auto count) {
    constexpr int kCount = decltype(count)::value;
    float terms[kCount][kLaneValues];
    unrolled<kCount * kLaneValues>([&](int j) {
      const int k = j / kLaneValues, i = j % kLaneValues;
      const float* const from = first + (part + k) * job.part_stride + i * kWarpSize;
      terms[k][i] = at.column(i) < job.given_width ? __ldg(from) : 0.0f;
    });
    unrolled<kCount * kLaneValues>(
        [&](int j) { sums[j % kLaneValues] += terms[j / kLaneValues][j % kLaneValues]; });
  };
  constexpr int kAtOnce = 16;  // The loads of so many parts are in flight.
  int64_t part = 0;
  for (; part + kAtOnce <= job.parts; part += kAtOnce) add_parts(part, std::integral_constant<int, kAtOnce>{});
  for (; part < job.parts; ++part) add_parts(part, std::integral_constant<int, 1>{});
  unrolled<kLaneValues>([&](int i) {
    if (at.column(i) >= job.given_width) return;
    const int column = job.order(at.column(i));
    if (job.rates.data) {
      // This is pi (1 - tanh^2), in a form that stays accurate where the tanh saturates.
      const float rate = load_float(job.rates.data, job.rates.dtype, at.offset(job.rates, column));
      sums[i] *= 2.0f * kTwoPi * sigmoid(2.0f * rate) * sigmoid(-2.0f * rate);
    }
    store_float(job.given.data, job.given.dtype, at.offset(job.given, column), sums[i]);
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
    job.by_size[axis] = Divisor(sizes[axis]);
    warps *= sizes[axis];
  }
  warps_ += warps;
  if (warps_ > INT32_MAX) throw std::runtime_error("ssm_cuda: more than 2^31 rows of B and C");
  job.warps = warps;
  job.given = DeviceView<5>(given);
  job.packed = DeviceView<5>(packed);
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

// Moves the small tensors between the caller's form and the packed one. The jobs of a list share
// one launch.
#pragma once

#include "cuda/chunk_scan/mamba3/args.cuh"
#include "cuda/common/device.h"
#include "cuda/common/divisor.cuh"
#include "cuda/common/view.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// What packing does to each value.
enum class Conversion {
  kNone,
  kOnes,    // It gives one for each of the caller's elements, and reads nothing.
  kSpeeds,  // It takes a rate to revolutions for each unit of dt.
  kPhases,  // It takes radians to revolutions.
};

// A tensor of five axes in both forms. The packed one may be longer on its axes 2 and 4.
struct PackingJob {
  DeviceView<5> given, packed;
  Divisor by_size[4];  // These take a row's number apart into the indices of the first four axes.
  Divisor by_segments;
  unsigned warps = 0;
  int tokens, ranks, given_width, packed_width;
  GivenOrder order;
  Conversion conversion;

  // Unpacking adds up so many parts. It needs the rates for the gradient of the speeds.
  int64_t parts, part_stride;
  DeviceView<5> rates;
};

class PackingJobs {
 public:
  static constexpr int kCapacity = 10;

  // `given` has its sizes even if it has no data, and then reads as zero. Padding becomes zero.
  void add(const TensorView& given, const TensorView& packed, GivenOrder order = {},
           Conversion conversion = Conversion::kNone);

  // `partials` is the first of some float32 parts. An absent `given` is left out.
  void add_sum(const TensorView& given, const TensorView& partials, int64_t parts,
               int64_t part_stride, GivenOrder order = {}, const TensorView& rates = {});

  void pack(StreamHandle stream) const;
  void unpack(StreamHandle stream) const;

  __device__ __forceinline__ const PackingJob& own(unsigned& warp) const {
    int index = 0;
    while (index < count_ - 1 && warp >= jobs_[index].warps) warp -= jobs_[index++].warps;
    return jobs_[index];
  }

 private:
  PackingJob& add_job(const TensorView& given, const TensorView& packed, const int64_t* sizes,
                      GivenOrder order);

  PackingJob jobs_[kCapacity];
  int count_ = 0;
  int64_t warps_ = 0;
};

}  // namespace ssm::cuda::chunk_scan::mamba3

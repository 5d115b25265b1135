// Loads a lane's own eight steps of an activation, straight into its registers.
//
// The steps of neighbouring lanes are adjacent, so the loads of a warp together use every byte of
// the cache lines that they touch. One address serves all of a lane's loads from one tensor.
#pragma once

#include "cuda/selective_scan/few_states/window.cuh"

namespace ssm::cuda::selective_scan::few_states {

// The result of each load starts at the word that has its first step's number.
using Raw = Vector<DType::kFloat32, kVectorSize>;

// Calls body(fragment), with a Vector that has one access's steps.
template <int kAccess, typename Body>
__device__ __forceinline__ void with_fragment(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) {
    body(Vector<DType::kBFloat16, kAccess>{});
  } else if (dtype == DType::kFloat32) {
    body(Vector<DType::kFloat32, kAccess>{});
  } else {
    body(Vector<DType::kFloat16, kAccess>{});
  }
}

template <typename V>
class Loads {
  static constexpr int kAccess = V::kAccess;

 public:
  // A Place has what the tensors of one pass share.
  struct Place {
    int offset;       // It counts the elements from the block's first to the lane's first step.
    unsigned exists;  // It has a bit for each real step of a real channel.
  };

  __device__ __forceinline__ Loads(const ScanArgs& args, const Extras& extras, const Window& window,
                                   const RowGroup& row)
      : channel_(row.channel),
        real_steps_(row.real_steps),
        channel_stride_(extras.channel_stride),
        reverse_(V::is_reversed(args)) {
    const int first_step = step_at(args, window.first + row.lane * kVectorSize);
    offset_ = ptx::pinned(row.channel * channel_stride_ + first_step);
  }

  __device__ __forceinline__ Place place(const Block& block, int pass) const {
    const bool has_channel = pass + channel_ < block.channels;
    return {offset_ + pass * channel_stride_, has_channel ? real_steps_ : 0};
  }

  // What does not exist reads as zero. Nothing waits for the loads until `widen`.
  __device__ __forceinline__ void load(Raw& raw, const char* start, DType dtype, Place at) const {
    // Only bits move, so one form serves both 16-bit types.
    dtype == DType::kFloat32 ? load_as<DType::kFloat32>(raw, start, at)
                             : load_as<DType::kBFloat16>(raw, start, at);
  }

  static __device__ __forceinline__ void widen(FloatVector& values, const Raw& raw, DType dtype) {
    with_fragment<kAccess>(dtype, [&](auto fragment) {
#pragma unroll
      for (int i = 0; i < kVectorSize; i += kAccess) {
#pragma unroll
        for (int k = 0; k < fragment.kWords; ++k) fragment.words[k] = raw.words[i + k];
#pragma unroll
        for (int k = 0; k < kAccess; ++k) values[i + k] = fragment[k];
      }
    });
  }

 private:
  template <DType kType>
  __device__ __forceinline__ void load_as(Raw& raw, const char* start, Place at) const {
    Vector<kType, kAccess> fragment;
    const char* first = start + int64_t{at.offset} * fragment.kElementBytes;
    const auto load_all = [&](int step_bytes) {
#pragma unroll
      for (int i = 0; i < kVectorSize; i += kAccess) {
        fragment.load(first + i * step_bytes, at.exists >> i & 1);
#pragma unroll
        for (int k = 0; k < fragment.kWords; ++k) raw.words[i + k] = fragment.words[k];
      }
    };
    reverse_ ? load_all(-fragment.kElementBytes) : load_all(fragment.kElementBytes);
  }

  int channel_;
  unsigned real_steps_;
  int channel_stride_, offset_;
  bool reverse_;
};

}  // namespace ssm::cuda::selective_scan::few_states

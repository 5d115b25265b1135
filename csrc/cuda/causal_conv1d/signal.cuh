// A Signal is one channel of one sequence with its initial state. It is convolved an element at a
// time, with a filter of any width.
#pragma once

#include "cuda/causal_conv1d/args.cuh"

namespace ssm::cuda::causal_conv1d {

struct Signal {
  static constexpr int64_t kNoState = SlotMapping::kNone;

  const ConvArgs& args;
  int64_t channel;
  SequenceRange range;
  int64_t state_row;
  int64_t unused_entries = 0;  // In a sliding window, so many entries follow the history.

  // A negative i is before the first step, and reads the state.
  __device__ __forceinline__ float input(int64_t i) const {
    if (i >= 0) return args.x.load(range.batch, channel, range.begin + i);
    return state_row == kNoState
               ? 0.0f
               : args.state.load(state_row, channel, args.shape.kept - unused_entries + i);
  }

  __device__ float sum(int64_t i) const {
    const int64_t width = args.shape.width;
    float total = args.bias.load(channel);
#pragma unroll 1
    for (int64_t k = 0; k < width; ++k) {
      total = fmaf(args.weight.load(channel, k), input(i + k + 1 - width), total);
    }
    return total;
  }

  __device__ __forceinline__ void store(float value, const DeviceView<3>& steps, int64_t i) const {
    steps.store(value, range.batch, channel, range.begin + i);
  }
};

// Returns the sequence that takes a row's initial state, or with `last` the one that gives its
// final state. Under seq_idx the sequence is cut off where neither state can matter any more.
__device__ __forceinline__ Signal outer_signal(const ConvArgs& args, int64_t row, int64_t channel,
                                               bool last) {
  const TensorView& labels = args.sequences.seq_idx;
  const int64_t length = args.shape.length;
  SequenceRange s = sequence_range(args.sequences.cu_seqlens, row, length);
  if (args.reverse) s.begin = length - s.begin - s.length;
  if (labels.rank < 0 || length == 0) return {args, channel, s, row};

  const auto label = [&](int64_t i) {
    const int64_t step = last != args.reverse ? length - 1 - i : i;
    return load_index(labels, row * labels.stride[0] + step * labels.stride[1]);
  };
  const int64_t own = label(0), limit = min(length, 3 * args.shape.width);
  for (s.length = 1; s.length < limit && label(s.length) == own;) ++s.length;
  s.begin = last ? length - s.length : 0;
  return {args, channel, s, s.begin == 0 ? row : Signal::kNoState};
}

// If this block is one of those that write the final state, this writes it and returns true.
__device__ __forceinline__ bool wrote_final_state(const ForwardArgs& args) {
  if (__builtin_expect(blockIdx.x >= args.state_blocks, true)) return false;
  const Shape& s = args.shape;
  const int64_t row = global_thread() / s.dim, channel = global_thread() % s.dim;
  if (row >= s.state_rows) return true;
  const Signal signal = outer_signal(args, row, channel, /*last=*/true);
#pragma unroll 1
  for (int64_t i = 0; i < s.kept; ++i) {
    args.final_state.store(signal.input(signal.range.length - s.kept + i), row, channel, i);
  }
  return true;
}

}  // namespace ssm::cuda::causal_conv1d

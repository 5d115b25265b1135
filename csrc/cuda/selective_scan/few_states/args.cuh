// The arguments that the scans for few states take beyond those of the other kernels.
#pragma once

#include "cuda/selective_scan/args.cuh"

namespace ssm::cuda::selective_scan::few_states {

struct Extras {
  int block_channels;
  int channel_stride;  // It is in elements, and all the activations have it.
  int begin, end;      // The positions outside these are padding.
  bool has_quads;      // If set, every activation moves in whole, aligned quads.
  DeviceView<4, Strides::kBytes> bc[2];

  __device__ __forceinline__ bool has(int position) const {
    return position >= begin && position < end;
  }
};

template <typename Base>
struct Args : Base {
  Extras extras;
};

// Returns a position's step in memory.
__device__ __forceinline__ int step_at(const ScanArgs& args, int position) {
  return args.reverse ? args.tiles * kTileSteps - 1 - position : position;
}

void scan_forward(const ForwardArgs& args, const Extras& extras, StreamHandle stream);

// It leaves partial.bc as (batch, groups, a group's blocks, N, 2, tiles * kTileQuads), and
// partial.A as (batch, dim, N).
void scan_backward(const BackwardArgs& args, const Extras& extras, StreamHandle stream);
void reduce_gradients(const BackwardArgs& args, const Extras& extras, const SummedGradients& grad,
                      StreamHandle stream);

}  // namespace ssm::cuda::selective_scan::few_states

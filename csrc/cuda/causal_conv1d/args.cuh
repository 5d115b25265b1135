// What the convolution's kernels share. For each channel, with a filter w of `width` taps:
//
//   s_t = bias + sum_k w_k * x_(t + k + 1 - width)     y_t = silu(s_t), or s_t
//   g_t = dy_t * silu'(s_t), or dy_t                   dx_t = sum_k w_k * g_(t - k - 1 + width)
//   dw_k = sum_t g_t * x_(t + k + 1 - width)           dbias = sum_t g_t
//
// A main kernel computes every step as if each sequence started from zeros. The plan picks its
// family:
//
//   channel_first.cu, channel_last.cu  stream 8-element vectors, for filters of up to four taps
//   thread_tiles.cu                    gives each thread a few steps, for either memory order
//   any_width.cu                       takes wider filters, an element at a time
//
// States matter only to the few steps at the ends of a sequence, which sequence_ends.cu or
// update.cu then computes again. A reverse convolution is a forward one on flipped views. A
// backward kernel leaves partial sums of dw and dbias, which a last kernel adds in a fixed order.
#pragma once

#include "cuda/causal_conv1d/launch.h"
#include "cuda/common/math.cuh"
#include "cuda/common/parameter_sums.cuh"
#include "cuda/common/sequences.cuh"
#include "cuda/common/vector_io.cuh"

namespace ssm::cuda::causal_conv1d {

using ssm::causal_conv1d::Shape;

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kTaps = ssm::causal_conv1d::kRegisterTaps;
inline constexpr int kHalo = kTaps - 1;

struct ConvArgs {
  Shape shape;
  DeviceView<3> x, state;
  DeviceView<2> weight;
  DeviceView<1> bias;
  bool silu, reverse;
  Boundaries boundaries;
  int first_position;  // Step 0 has this position in `boundaries`.
  Sequences sequences;

  __device__ __forceinline__ float activate(float sum) const {
    return silu ? cuda::silu(sum) : sum;
  }

  // Bit i is set if a sequence starts at step + i, which may lie outside the row.
  __device__ __forceinline__ uint32_t starts_from(int64_t batch, int64_t step) const {
    if (!boundaries.edges) return 0;
    const int64_t position = step + first_position;
    const auto word = [&](int64_t tile) {
      return boundaries.of_tile(batch, tile, tile >= 0 && tile < boundaries.tiles).starts;
    };
    return __funnelshift_r(word(position >> 5), word((position >> 5) + 1), position & 31);
  }
};

// A main kernel streams these tensors, as (batch, dim, length). `result` is y or dx.
struct Activations {
  TensorView x, grad_y, result;

  Activations channels_last() const {
    return {transpose(x, 1, 2), transpose(grad_y, 1, 2), transpose(result, 1, 2)};
  }
};

// The first `state_blocks` blocks of a main forward kernel write the final state.
struct ForwardArgs : ConvArgs {
  DeviceView<3> y, final_state;
  int64_t state_blocks;
};

struct BackwardArgs : ConvArgs {
  DeviceView<3> grad_y, grad_final_state, grad_x, grad_state;
  // The main kernel's parts come first. With a state, one for each state row follows.
  ParameterSums sums;
};

// These are the arguments of a main kernel that moves vectors. `out` is y or dx.
template <typename Base>
struct VectorArgs : Base {
  VectorView<3> in, dy, out;

  // The contiguous axis of the tensors must come last.
  VectorArgs(const Base& base, const Activations& tensors)
      : Base(base), in(tensors.x), dy(tensors.grad_y), out(tensors.result) {}
};

// A main kernel cuts each batch row into `count` splits of `steps` steps.
struct Splits {
  int64_t count, steps;
};

// These functions launch one family of main kernels. The backward pass leaves one part of the
// partial sums for each split of each batch row.
struct KernelFamily {
  void (*forward)(const ForwardArgs&, const Activations&, const Plan&, StreamHandle);
  Splits (*backward_splits)(const Shape&, const Plan&);
  void (*backward)(const BackwardArgs&, const Activations&, const Splits&, StreamHandle);
};

KernelFamily channel_last_kernels();
KernelFamily channel_first_kernels();
KernelFamily any_width_kernels();
KernelFamily thread_tile_kernels(const Shape& s, DType dtype, bool channel_last);

// The thread-tile kernels serve only some tensors, and are the faster only at some sizes.
bool fits_thread_tiles(const Shape& s, const Activations& tensors, bool channel_last);
bool prefers_thread_tiles(const Shape& s, DType dtype, const Plan& plan, bool is_backward);

// Computes the outputs of each sequence's first steps again, if there is an initial state.
void redo_first_outputs(const ForwardArgs& args, StreamHandle stream);

// Computes again every gradient that depends on the initial state or on the final state's gradient.
void redo_end_gradients(const BackwardArgs& args, StreamHandle stream);

// Writes the slots, and computes the outputs of a step, or those of a prefill that read a slot.
void update_pool(const ForwardArgs& args, const UpdateParams& params, const Plan& plan,
                 StreamHandle stream);

// Says whether the update can move its channels in 16-byte accesses.
bool fits_vector_channels(const UpdateParams& params);
int most_checked_rows(const UpdateParams& params);

}  // namespace ssm::cuda::causal_conv1d

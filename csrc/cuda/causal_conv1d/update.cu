// The update of a pool of states. A thread has one channel of one row, so it alone reads and writes
// that channel of the row's slots.
#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/slot_mapping.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

struct UpdateArgs : ForwardArgs {
  SlotMapping mapping;
  int64_t outputs;
  unsigned row_blocks;
};

struct Row {
  int64_t index, channel;
  SequenceRange range;

  __device__ __forceinline__ explicit Row(const UpdateArgs& args)
      : index(blockIdx.x / args.row_blocks),
        channel(int64_t{blockIdx.x % args.row_blocks} * kThreads + threadIdx.x),
        range(sequence_range(args.sequences.cu_seqlens, index, args.shape.length)) {}

  __device__ __forceinline__ void store(const UpdateArgs& args, float y, int64_t t) const {
    args.y.store(y, range.batch, channel, range.begin + t);
  }

  __device__ __forceinline__ void fill(const UpdateArgs& args, float value) const {
#pragma unroll 1
    for (int64_t t = 0; t < range.length; ++t) store(args, value, t);
  }
};

// This kernel takes a filter and a state of up to four values. It issues their loads together, and
// so waits for memory only once.
__global__ void __launch_bounds__(kThreads)
    conv_step_kernel(const __grid_constant__ UpdateArgs args) {
  join_previous_kernel();
  const Row row(args);
  const int64_t kept = args.shape.kept, length = row.range.length;
  if (row.channel >= args.shape.dim) return;
  const auto fetch = [&](int64_t t) {
    return args.x.fetch(t < length, row.range.batch, row.channel, row.range.begin + t);
  };
  Fetched next = fetch(0), filter_bits[kTaps + 1], state_bits[kTaps];
#pragma unroll
  for (int i = 0; i <= kTaps; ++i) filter_bits[i] = Filter::fetch(args, row.channel, i);
  const int64_t source = unique_source(args.mapping, row.index);
  if (source < 0) return row.fill(args, SlotMapping::filler(source));
  const bool resumes = args.mapping.resumes(row.index);
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    state_bits[i] = args.state.fetch(resumes && i < kept, source, row.channel, kept - 1 - i);
  }
  Filter filter;
  float window[kTaps];  // The newest input comes first.
#pragma unroll
  for (int i = 0; i <= kTaps; ++i) filter.value[i] = Filter::widen(args, filter_bits[i], i);
#pragma unroll
  for (int i = 0; i < kTaps; ++i) window[i] = args.state.widen(state_bits[i]);

  const auto store_state = [&](int64_t token) {
    const int64_t slot = args.mapping.target(row.index, source, token);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (slot != SlotMapping::kNone && i < kept)
        args.state.store(window[i], slot, row.channel, kept - 1 - i);
    }
  };
  const struct {
    int64_t width;
    __device__ __forceinline__ bool has(int, int tap) const { return tap < width; }
  } mask{args.shape.width};
#pragma unroll 1
  for (int64_t t = 0; t < length;) {
#pragma unroll
    for (int i = kHalo; i > 0; --i) window[i] = window[i - 1];
    window[0] = args.x.widen(next);
    // After the outputs, only the last inputs matter.
    const int64_t following = t + 1 < args.outputs ? t + 1 : max(t + 1, length - kTaps);
    next = fetch(following);
    if (t < args.outputs) {
      row.store(args, args.activate(filter.sum(mask, 0, [&](int tap) { return window[tap]; })), t);
    }
    if (args.mapping.per_token()) store_state(t);
    t = following;
  }
  if (!args.mapping.per_token()) store_state(0);
}

__global__ void __launch_bounds__(kThreads)
    conv_wide_step_kernel(const __grid_constant__ UpdateArgs args) {
  join_previous_kernel();
  const Row row(args);
  const int64_t kept = args.shape.kept, length = row.range.length;
  if (row.channel >= args.shape.dim) return;
  const int64_t source = unique_source(args.mapping, row.index);
  if (source < 0) return row.fill(args, SlotMapping::filler(source));
  const Signal signal{args, row.channel, row.range,
                      args.mapping.resumes(row.index) ? source : Signal::kNoState};
  for (int64_t t = 0; t < min(length, args.outputs); ++t)
    row.store(args, args.activate(signal.sum(t)), t);

  // The slot that is read must be written last, and from its oldest input on.
  const auto store_state = [&](int64_t slot, int64_t steps) {
    for (int64_t i = 0; i < kept; ++i)
      args.state.store(signal.input(steps - kept + i), slot, row.channel, i);
  };
  int64_t steps_in_source = -1;
  for (int64_t token = 0; token < args.mapping.targets(); ++token) {
    const int64_t slot = args.mapping.target(row.index, source, token);
    const int64_t steps = args.mapping.per_token() ? token + 1 : length;
    if (slot == source) {
      steps_in_source = steps;
    } else if (slot != SlotMapping::kNone) {
      store_state(slot, steps);
    }
  }
  if (steps_in_source >= 0) store_state(source, steps_in_source);
}

}  // namespace

void update_pool(const ForwardArgs& base, const SlotMapping& mapping, int64_t outputs,
                 StreamHandle stream) {
  const Shape& s = base.shape;
  const int64_t row_blocks = ceil_div(s.dim, kThreads);
  UpdateArgs args{base};
  args.mapping = mapping;
  args.outputs = outputs;
  args.row_blocks = static_cast<unsigned>(row_blocks);
  launch_dependent(s.width <= kTaps && s.kept <= kTaps ? conv_step_kernel : conv_wide_step_kernel,
                   {s.state_rows * row_blocks, kThreads}, stream, args);
}

}  // namespace ssm::cuda::causal_conv1d

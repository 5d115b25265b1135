// The update of a pool of states. A thread has a few channels of one row, so it alone reads and
// writes those channels of the row's slots.
//
// A step takes so little time that each wait for memory shows. A thread waits twice: for the
// indices (common/step_row.cuh), and then for its state and its filters. The block checks its row
// meanwhile.
//
// The thread then slides a window of four inputs over its tokens, which it loads four at a time. In
// a prefill the main kernel has computed all outputs but the first few, so after those the thread
// skips to the four inputs before a checkpoint, and then to the last four.
#include "cuda/causal_conv1d/signal.cuh"
#include "cuda/causal_conv1d/step_channels.cuh"
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/step_row.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

using ssm::causal_conv1d::SlidingWindow;

// These are the indices of any call, where StepIndices has those of the usual ones.
struct AnyIndices {
  SlotMapping mapping;
  PoolRows rows;
  TensorView num_accepted;
};

// This has the members of a CheckingRow, but a kernel before it makes most of the checks.
struct AnyRow : StepRow {
  int64_t accepted = 0;
  bool resumes = false;

  __device__ __forceinline__ AnyRow(const AnyIndices& in, int64_t index)
      : StepRow(in.mapping, in.rows, index) {
    if (source < 0) return;
    resumes = in.mapping.resumes(index);
    if (in.num_accepted.rank >= 0)
      accepted = load_index(in.num_accepted, index * in.num_accepted.stride[0]);
  }

  __device__ __forceinline__ void check() const {}
};

template <typename Channels, typename Indices>
struct UpdateArgs {
  typename Channels::Args tensors;
  Divisor row_blocks;
  int width, kept;
  bool slides;
  int64_t outputs;  // The kernel computes up to this many of a row's first outputs.
  SlidingWindow window;
  Indices indices;
};

// A Place is a thread's row, and its first channel.
struct Place {
  unsigned row = blockIdx.x;
  int64_t channel;

  __device__ __forceinline__ Place(const Divisor& row_blocks, int channels)
      : channel((int64_t{row_blocks.take(row)} * kThreads + threadIdx.x) * channels) {}
};

// Returns the first entry of a row's history in a sliding window, and refuses a row that the window
// does not hold.
template <typename Row>
__device__ __forceinline__ int64_t find_history(const SlidingWindow& window, Row& row) {
  if (!window.holds(row.accepted) || !window.holds(row.range.length)) row.refuse();
  return row.source < 0 ? 0 : SlidingWindow::first_entry(row.accepted);
}

template <typename Entry>
__device__ __forceinline__ void push(Entry (&queue)[kTaps], const Entry& last) {
#pragma unroll
  for (int i = 0; i < kHalo; ++i) queue[i] = queue[i + 1];
  queue[kHalo] = last;
}

// This kernel takes one token for each row of the batch.
template <typename Channels>
__global__ void __launch_bounds__(kThreads)
    conv_step_kernel(const __grid_constant__ UpdateArgs<Channels, StepIndices> args) {
  const Place place(args.row_blocks, Channels::kCount);
  Channels own(args.tensors, place.channel);
  join_previous_kernel();
  const auto input = own.fetch_input(place.row, 0, true);
  __syncwarp();  // Without these two, the assembler issues the filters' loads first.
  DenseRow row(args.indices, place.row);
  own.fetch_state({row.source, 0, args.kept, true}, (row.source >= 0) & row.resumes);
  __syncwarp();
  own.fetch_filters();
  row.check();
  if (!own.exists()) return;
  if (row.source < 0) return own.fill(SlotMapping::filler(row.source), place.row, 0);
  typename Channels::Window window;
  own.receive(window);
  push(window, own.entry_of(input));
  own.store_state(window, row.source);
  own.convolve(window, place.row, 0);
}

template <typename Channels, typename Indices>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Indices, StepIndices> ? 5 : 4)
    conv_tokens_kernel(const __grid_constant__ UpdateArgs<Channels, Indices> args) {
  constexpr bool kIsUsual = std::is_same_v<Indices, StepIndices>;
  const PoolRows& rows = args.indices.rows;
  const Place place(args.row_blocks, Channels::kCount);
  Channels own(args.tensors, place.channel);
  typename Channels::Input inputs[kTaps];
  const auto fetch_inputs = [&](unsigned batch, int first, int count) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) inputs[i] = own.fetch_input(batch, first + i, i < count);
  };
  const bool is_packed = rows.cu_seqlens.rank >= 0;
  join_previous_kernel();
  if (!is_packed) fetch_inputs(place.row, 0, static_cast<int>(rows.length));
  std::conditional_t<kIsUsual, CheckingRow<RowKind::kOneSlot>, AnyRow> row(args.indices, place.row);
  const int first_entry = args.slides ? static_cast<int>(find_history(args.window, row)) : 0;
  const auto batch = static_cast<unsigned>(row.range.batch);
  const int begin = static_cast<int>(row.range.begin), length = static_cast<int>(row.range.length);
  if (is_packed) fetch_inputs(batch, begin, length);
  own.fetch_state({row.source, first_entry, args.slides ? args.width - 1 : args.kept, length > 0},
                  (row.source >= 0) & row.resumes);
  own.fetch_filters();
  row.check();
  if (!own.exists()) return;
  row.fill_others(args.slides, [&](float value, int64_t t) { own.fill(value, batch, t); });
  if (row.source < 0) return;

  typename Channels::Window window;
  own.receive(window);
  // In a sliding window, token t goes to the entry `first_token + t`, and the history before it.
  const int first_token = args.width - 2;
  if (args.slides && length > 0) {
#pragma unroll
    for (int i = kTaps - 2; i < kTaps; ++i)
      own.store_entry(window[i], row.source, first_token + i - kTaps);
  }
  // The usual calls have no other slot than their source.
  int checkpoint = 0;
  bool per_token = false;
  if constexpr (!kIsUsual) {
    checkpoint = static_cast<int>(args.indices.mapping.checkpoint_offset(row.index));
    per_token = args.indices.mapping.per_token();
  }
  const auto store_state = [&](int token) {
    int64_t slot = row.source;
    if constexpr (!kIsUsual) slot = args.indices.mapping.target(row.index, row.source, token);
    if (slot != SlotMapping::kNone) own.store_state(window, slot);
  };
  const int outputs = static_cast<int>(args.outputs);
  const auto next_stop = [&](int t) { return t < checkpoint ? checkpoint : length; };
  for (int t = 0; t < length;) {
#pragma unroll 1
    for (const int end = min(t + kTaps, next_stop(t)); t < end; ++t) {
      push(window, own.entry_of(inputs[0]));
      push(inputs, inputs[kHalo]);
      if (t < outputs) own.convolve(window, batch, begin + t);
      if (args.slides) own.store_entry(window[kHalo], row.source, first_token + t);
      if (per_token) store_state(t);
    }
    if constexpr (!kIsUsual) {
      if (t == checkpoint) own.store_state(window, args.indices.mapping.checkpoint(row.index));
    }
    if (t == length) break;
    if (t >= outputs) t = max(t, next_stop(t) - kTaps);
    fetch_inputs(batch, begin + t, length - t);
  }
  if (!args.slides && !per_token) store_state(0);
}

// This kernel takes a filter or a state that is too long for the registers, an element at a time.
__global__ void __launch_bounds__(kThreads)
    conv_wide_step_kernel(const __grid_constant__ UpdateArgs<OneChannel, AnyIndices> update) {
  const ForwardArgs& args = update.tensors;
  const SlotMapping& mapping = update.indices.mapping;
  const Place place(update.row_blocks, 1);
  join_previous_kernel();
  if (place.channel >= args.shape.dim) return;
  AnyRow row(update.indices, place.row);
  const int64_t kept = args.shape.kept, history = args.shape.width - 1, length = row.range.length;
  const int64_t unused_entries =
      update.slides ? kept - history - find_history(update.window, row) : 0;
  row.fill_others(update.slides, [&](float value, int64_t t) {
    args.y.store(value, row.range.batch, place.channel, t);
  });
  if (row.source < 0) return;
  const Signal signal{args, place.channel, row.range, row.resumes ? row.source : Signal::kNoState,
                      unused_entries};
  for (int64_t t = 0; t < min(length, update.outputs); ++t)
    signal.store(args.activate(signal.sum(t)), args.y, t);

  // The slot that is read must be written last, and from its oldest input on.
  const auto store_inputs = [&](int64_t slot, int64_t steps, int64_t count) {
#pragma unroll 1
    for (int64_t i = 0; i < count; ++i)
      args.state.store(signal.input(steps - count + i), slot, place.channel, i);
  };
  if (update.slides) return store_inputs(row.source, length, length > 0 ? history - 1 + length : 0);
  if (const int64_t steps = mapping.checkpoint_offset(row.index)) {
    store_inputs(mapping.checkpoint(row.index), steps, kept);
  }
  int64_t steps_in_source = -1;
  for (int64_t token = 0; token < mapping.targets(); ++token) {
    const int64_t slot = mapping.target(row.index, row.source, token);
    const int64_t steps = mapping.per_token() ? token + 1 : length;
    if (slot == row.source) {
      steps_in_source = steps;
    } else if (slot != SlotMapping::kNone) {
      store_inputs(slot, steps, kept);
    }
  }
  if (steps_in_source >= 0) store_inputs(row.source, steps_in_source, kept);
}

template <typename Channels, typename Indices>
void launch_update(void (*kernel)(UpdateArgs<Channels, Indices>), const ForwardArgs& tensors,
                   const Indices& indices, const UpdateParams& p, StreamHandle stream) {
  const Shape& s = p.shape;
  const int64_t row_blocks = ceil_div(s.dim, kThreads * Channels::kCount);
  const UpdateArgs<Channels, Indices> args{typename Channels::Args(tensors),
                                           Divisor(row_blocks),
                                           static_cast<int>(s.width),
                                           static_cast<int>(s.kept),
                                           p.num_accepted.present(),
                                           p.is_step() ? s.length : s.width - 1,
                                           SlidingWindow(s),
                                           indices};
  launch_dependent(kernel, {launched_rows(indices.rows) * row_blocks, kThreads}, stream, args);
}

AnyIndices any_indices(const UpdateParams& p) { return {p.mapping, p.rows(), p.num_accepted}; }

// Says whether the call takes StepIndices.
bool is_usual(const UpdateParams& p) {
  return p.fits_registers() && p.shape.state_rows > 0 && !p.mapping.has_targets() &&
         !p.mapping.has_checkpoints();
}

template <typename Channels>
void update_in_registers(const ForwardArgs& tensors, const UpdateParams& p, StreamHandle stream) {
  if (!is_usual(p))
    return launch_update(conv_tokens_kernel<Channels, AnyIndices>, tensors, any_indices(p), p,
                         stream);
  StepIndices indices(p.slots, p.mapping, p.in.state, p.rows());
  indices.accepted = IndexView(p.num_accepted);
  const bool is_one_token =
      p.shape.length == 1 && !p.in.sequences.packed() && !p.num_accepted.present();
  launch_update(
      is_one_token ? conv_step_kernel<Channels> : conv_tokens_kernel<Channels, StepIndices>,
      tensors, indices, p, stream);
}

// Says whether the last two axes form one contiguous, aligned row.
bool has_aligned_matrices(const TensorView& view) {
  const int last = view.rank - 1;
  TensorView rows = view;
  rows.stride[last - 1] = 0;
  return view.stride[last - 1] == view.size[last] && is_aligned(rows);
}

// Says whether VectorTensors can hold a tensor's strides, from this axis on.
bool has_short_strides(const TensorView& view, int first_axis = 0) {
  constexpr int64_t kLimit = INT32_MAX / sizeof(float);
  bool is_short = true;
  for (int axis = first_axis; axis < view.rank; ++axis)
    is_short &= view.size[axis] <= 1 || (view.stride[axis] >= 0 && view.stride[axis] <= kLimit);
  return is_short;
}

}  // namespace

bool fits_vector_channels(const UpdateParams& p) {
  constexpr int64_t kMaxChannels = 1 << 24;
  const auto& in = p.in;
  const TensorView x = transpose(in.x, 1, 2), y = transpose(p.y, 1, 2),
                   state = transpose(in.state, 1, 2);
  const bool fits_filter = (in.weight.dtype == x.dtype || in.weight.dtype == DType::kFloat32) &&
                           have_one_type({&in.weight, &in.bias}) &&
                           has_aligned_matrices(in.weight) && is_aligned(in.bias);
  const bool fits_pool = is_aligned(state) || (!p.num_accepted.present() && p.shape.kept > 1 &&
                                               has_aligned_matrices(in.state));
  const bool is_small = p.shape.dim <= kMaxChannels && has_short_strides(x) &&
                        has_short_strides(y) && has_short_strides(state, 1);
  return p.fits_registers() && is_small && fits_filter && fits_pool &&
         have_one_type({&x, &y, &state}) && is_aligned(x, RowLength::kWholeAccesses) &&
         is_aligned(y);
}

int most_checked_rows(const UpdateParams& p) {
  using Row = CheckingRow<RowKind::kOneSlot>;
  static_assert(Row::kThreads == kThreads && DenseRow::kThreads == kThreads);
  static_assert(Row::kMaxRows == DenseRow::kMaxRows);
  return is_usual(p) ? Row::kMaxRows : max_compared_rows(p.mapping, p.rows());
}

void update_pool(const ForwardArgs& args, const UpdateParams& p, const Plan& plan,
                 StreamHandle stream) {
  if (!p.fits_registers())
    return launch_update(conv_wide_step_kernel, args, any_indices(p), p, stream);
  if (!plan.vector_channels) return update_in_registers<OneChannel>(args, p, stream);
  with_float_type(p.in.x.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    if (p.in.weight.dtype == kType)
      return update_in_registers<VectorChannels<kType, kType>>(args, p, stream);
    update_in_registers<VectorChannels<kType, DType::kFloat32>>(args, p, stream);
  });
}

}  // namespace ssm::cuda::causal_conv1d

// The steps at the ends of sequences, where the states matter. A thread has one value of one
// channel of one state row.
#include "cuda/causal_conv1d/signal.cuh"

namespace ssm::cuda::causal_conv1d {
namespace {

struct Job {
  int64_t row, index, channel;

  __device__ __forceinline__ Job(const Shape& s, int64_t jobs)
      : row(global_thread() / s.dim / jobs),
        index(global_thread() / s.dim % jobs),
        channel(global_thread() % s.dim) {}
};

__global__ void __launch_bounds__(kThreads)
    conv_first_kernel(const __grid_constant__ ForwardArgs args) {
  const Job job(args.shape, args.shape.kept);
  if (job.row >= args.shape.state_rows) return;
  const Signal signal = outer_signal(args, job.row, job.channel, /*last=*/false);
  if (job.index >= signal.stretch.length) return;
  signal.store(args.activate(signal.sum(job.index)), args.y, job.index);
}

// Of the sum of step i.
__device__ float grad_sum(const BackwardArgs& args, const Signal& signal, int64_t i) {
  const float dy = args.grad_y.load(signal.stretch.batch, signal.channel, signal.stretch.begin + i);
  return args.silu ? dy * silu_slope(signal.sum(i)) : dy;
}

__device__ float grad_input(const BackwardArgs& args, const Signal& signal, int64_t row,
                            int64_t i) {
  const Shape& s = args.shape;
  const Stretch& stretch = signal.stretch;
  const bool gives_final =
      args.sequences.seq_idx.rank < 0 || stretch.begin + stretch.length == s.length;
  const int64_t in_final = i + s.kept - stretch.length;
  float sum = gives_final && in_final >= 0
                  ? args.grad_final_state.load(row, signal.channel, in_final)
                  : 0.0f;
#pragma unroll 1
  for (int64_t step = max(i, int64_t{0}); step < min(i + s.width, stretch.length); ++step) {
    sum = fmaf(args.weight.load(signal.channel, s.kept - (step - i)), grad_sum(args, signal, step),
               sum);
  }
  return sum;
}

// What the initial state adds to the bulk kernel's terms for weight k, or for the bias.
__device__ float state_term(const BackwardArgs& args, const Signal& signal, int64_t k) {
  const Shape& s = args.shape;
  const Signal cold{args, signal.channel, signal.stretch, Signal::kNoState};
  const auto term = [&](const Signal& of, int64_t i) {
    return grad_sum(args, of, i) * (k == s.width ? 1.0f : of.input(i + k - s.kept));
  };
  float sum = 0.0f;
#pragma unroll 1
  for (int64_t i = 0; i < min(s.kept, signal.stretch.length); ++i)
    sum += term(signal, i) - term(cold, i);
  return sum;
}

// The gradients of the initial state, of the first inputs and of the last; then the terms.
__host__ __device__ int64_t gradient_jobs(const Shape& s) { return 3 * s.kept + s.width + 1; }

__global__ void __launch_bounds__(kThreads)
    conv_ends_kernel(const __grid_constant__ BackwardArgs args) {
  const Shape& s = args.shape;
  const Job job(s, gradient_jobs(s));
  if (job.row >= s.state_rows) return;
  const bool last = job.index >= 2 * s.kept && job.index < 3 * s.kept;
  if (!(last ? args.grad_final_state.data : args.state.data)) return;
  const Signal signal = outer_signal(args, job.row, job.channel, last);

  if (const int64_t k = job.index - 3 * s.kept; k >= 0) {
    const int64_t part = args.sums.parts - s.state_rows + job.row;
    if (args.sums.terms) args.sums.row(part, k)[job.channel] = state_term(args, signal, k);
    return;
  }
  const int64_t i = last ? signal.stretch.length + job.index - 3 * s.kept : job.index - s.kept;
  const bool has_state = args.state.data && signal.state_row != Signal::kNoState;
  if (i >= signal.stretch.length || (last && i < (has_state ? s.kept : 0))) return;
  const float gradient = grad_input(args, signal, job.row, i);
  if (i < 0) return args.grad_state.store(gradient, job.row, job.channel, job.index);
  signal.store(gradient, args.grad_x, i);
}

}  // namespace

void redo_first_outputs(const ForwardArgs& args, StreamHandle stream) {
  const Shape& s = args.shape;
  if (!args.state.data) return;
  launch(conv_first_kernel, {ceil_div(s.state_rows * s.kept * s.dim, kThreads), kThreads}, stream,
         args);
}

void redo_end_gradients(const BackwardArgs& args, StreamHandle stream) {
  const Shape& s = args.shape;
  if (!args.state.data && !args.grad_final_state.data) return;
  launch(conv_ends_kernel, {ceil_div(s.state_rows * gradient_jobs(s) * s.dim, kThreads), kThreads},
         stream, args);
}

}  // namespace ssm::cuda::causal_conv1d

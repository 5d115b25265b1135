#include "cuda/chunk_scan/dt.cuh"
#include "cuda/chunk_scan/dt_gradients.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

using tiles::lane;
using tiles::unrolled;

constexpr int kParameters = 3;  // These are A, the bias and D.

// In dt the heads are contiguous, and in the StepGradients time is. A block therefore transposes a
// panel of 64 steps by 32 heads in shared memory.
constexpr int kPanelHeads = kWarpSize, kPanelWarps = 8;
constexpr int kPanelThreads = kPanelWarps * kWarpSize;
constexpr int kThreadSteps = kChunkSteps / kPanelWarps;
using Panel = float[kPanelHeads][kChunkSteps + 1];

struct FinishArgs {
  const float* steps;
  const float* cumsum_terms;
  Decays decays;
  DeviceView<3> grad_dt;
  float* terms;
  int64_t length, panels;
  int heads, tiles_per_head;
  unsigned head_panels, row_panels;
};

// A block has one panel. It sums the StepGradients over each head's tiles, writes the gradient of
// dt, and leaves the panel's term of each parameter's gradient.
__global__ void __launch_bounds__(kPanelThreads)
    finish_kernel(const __grid_constant__ FinishArgs args) {
  __shared__ Panel dt_panel, decay_panel;
  __shared__ float terms[2][kPanelWarps][kPanelHeads];
  const int warp = threadIdx.x / kWarpSize;
  const int first_head = blockIdx.x % args.head_panels * kPanelHeads;
  const unsigned panel = blockIdx.x / args.head_panels;
  const int64_t batch = panel / args.row_panels;
  const int64_t start = panel % args.row_panels * kChunkSteps;
  const auto term = [&](int parameter, int head) -> float& {
    return args.terms[(int64_t{parameter} * args.heads + head) * args.panels + panel];
  };

  constexpr int kWarpHeads = kPanelHeads / kPanelWarps;
  float sums[kWarpHeads][2][kStepGradients] = {};
  for (int head_tile = 0; head_tile < args.tiles_per_head; ++head_tile) {
    unrolled<kWarpHeads * 2>([&](int i) {
      const int head = first_head + warp + i / 2 * kPanelWarps;
      const int64_t step = start + lane() + i % 2 * kWarpSize;
      const int64_t row = (batch * args.heads + head) * args.tiles_per_head + head_tile;
      const float* from = args.steps + row * kStepGradients * args.length + step;
      const bool exists = head < args.heads && step < args.length;
      unrolled<kStepGradients>(
          [&](int k) { sums[i / 2][i % 2][k] += exists ? from[k * args.length] : 0.0f; });
    });
  }
  const int head = first_head + lane();
  const bool exists = head < args.heads;
  const int64_t first = start + warp * kThreadSteps;
  const int64_t end = exists ? args.length : 0;
  const float A = exists ? args.decays.A.load(head) : 0.0f;
  float dt[kThreadSteps], slope[kThreadSteps];
  args.decays.load(dt, slope, batch, head, first, end);
  unrolled<kWarpHeads>([&](int k) {
    const int row = warp + k * kPanelWarps;
    unrolled<2>([&](int i) {
      dt_panel[row][lane() + i * kWarpSize] = sums[k][i][kGradDt];
      decay_panel[row][lane() + i * kWarpSize] = sums[k][i][kGradLogDecay];
    });
    const float grad_D = sum_warp(sums[k][0][kGradD] + sums[k][1][kGradD]);
    if (lane() == 0 && first_head + row < args.heads) term(2, first_head + row) = grad_D;
  });
  __syncthreads();  // The panels are written. From here on a lane has one head.

  float grad_A = 0.0f, grad_bias = 0.0f;
  unrolled<kThreadSteps>([&](int i) {
    if (first + i >= end) return;
    const bool bounded = dt[i] * A * kLog2e < kMinLog2Decay;
    float grad_decay = bounded ? 0.0f : decay_panel[lane()][warp * kThreadSteps + i];
    if (args.cumsum_terms) {
      grad_decay += args.cumsum_terms[(batch * args.heads + head) * args.length + first + i];
    }
    const float through_A = grad_decay == 0.0f ? 0.0f : A * grad_decay;  // A may be infinite.
    const float grad_dt = (dt_panel[lane()][warp * kThreadSteps + i] + through_A) * slope[i];
    args.grad_dt.store(grad_dt, batch, first + i, head);
    grad_A = fmaf(grad_decay, dt[i], grad_A);
    grad_bias += grad_dt;
  });
  terms[0][warp][lane()] = grad_A;
  terms[1][warp][lane()] = grad_bias;
  __syncthreads();  // Every warp has written its terms.
  if (warp < 2 && exists) {
    float sum = 0.0f;
    unrolled<kPanelWarps>([&](int other) { sum += terms[warp][other][lane()]; });
    term(warp, head) = sum;
  }
}

struct SumArgs {
  const float* terms;  // (outputs, rows, columns, count)
  DeviceView<2> outputs[kParameters];
  int64_t sums, rows, columns, count;
};

// A warp adds up the terms of one output element, in a fixed order.
__global__ void __launch_bounds__(kPanelThreads)
    sum_terms_kernel(const __grid_constant__ SumArgs args) {
  const int64_t i = global_thread() / kWarpSize;
  if (i >= args.sums) return;
  float sum = 0.0f;
#pragma unroll 8
  for (int64_t term = lane(); term < args.count; term += kWarpSize) {
    sum += args.terms[i * args.count + term];
  }
  sum = sum_warp(sum);
  const int64_t row = i / args.columns;
  if (lane() == 0) args.outputs[row / args.rows].store(sum, row % args.rows, i % args.columns);
}

// Each output is (rows, columns), or absent. Each of its elements has `count` terms.
void sum_terms(const float* terms, int64_t count, std::initializer_list<TensorView> outputs,
               int64_t rows, int64_t columns, StreamHandle stream) {
  SumArgs args;
  args.terms = terms;
  int used = 0;
  for (const TensorView& output : outputs) args.outputs[used++] = DeviceView<2>(output);
  args.sums = used * rows * columns;
  args.rows = rows;
  args.columns = columns;
  args.count = count;
  launch(sum_terms_kernel, {ceil_div(args.sums, kPanelWarps), kPanelThreads}, stream, args);
}

// These are the arguments of the two kernels for dA_cumsum, in which a warp has one head's chunk.
struct CumsumArgs {
  DeviceView<4> sums, grad_sums;
  const float* steps;
  float* cumsum_terms;
  int64_t warps, heads, chunks, chunk_size, length, tiles_per_head;
};

struct HeadChunk {
  int64_t row, batch, head, chunk, start;

  __device__ explicit HeadChunk(const CumsumArgs& args) {
    const int64_t warp = global_thread() / kWarpSize;
    row = warp / args.chunks;
    chunk = warp % args.chunks;
    batch = row / args.heads;
    head = row % args.heads;
    start = chunk * args.chunk_size;
  }
};

// A step's dt A is part of its own running sum and of the later ones, so its gradient is a suffix
// sum of theirs.
__global__ void cumsum_backward_kernel(const __grid_constant__ CumsumArgs args) {
  if (global_thread() / kWarpSize >= args.warps) return;
  const HeadChunk at(args);
  float later = 0.0f;
  for (int64_t end = args.chunk_size; end > 0; end -= kWarpSize) {
    const int64_t step = end - 1 - lane();
    const float sum =
        later +
        scan_warp(step >= 0 ? args.grad_sums.load(at.batch, at.head, at.chunk, step) : 0.0f);
    if (step >= 0 && at.start + step < args.length) {
      args.cumsum_terms[at.row * args.length + at.start + step] = sum;
    }
    later = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
}

// The readout clamps dA_cumsum at zero, so a positive one has no gradient.
__global__ void finish_readout_kernel(const __grid_constant__ CumsumArgs args) {
  if (global_thread() / kWarpSize >= args.warps) return;
  const HeadChunk at(args);
  for (int64_t step = lane(); step < args.chunk_size; step += kWarpSize) {
    float sum = 0.0f;
    if (at.start + step < args.length &&
        args.sums.load(at.batch, at.head, at.chunk, step) <= 0.0f) {
      for (int64_t head_tile = 0; head_tile < args.tiles_per_head; ++head_tile) {
        const int64_t row =
            (at.row * args.tiles_per_head + head_tile) * kStepGradients + kGradLogDecay;
        sum += args.steps[row * args.length + at.start + step];
      }
    }
    args.grad_sums.store(sum, at.batch, at.head, at.chunk, step);
  }
}

}  // namespace

DtGradients::DtGradients(const Problem& problem, Workspace& workspace) : problem_(problem) {
  const Shape& s = problem.shape;
  panels_ = s.batch * ceil_div(s.length, kChunkSteps);
  const int count = problem.mamba3 ? kMamba3StepGradients : kStepGradients;
  steps_ = workspace.take<float>(s.batch * s.heads * tiles_per_head(s) * count * s.length);
  head_terms_ = workspace.take<float>(kParameters * s.heads * panels_);
  if (problem.grad.D.rank == 2) {
    channel_terms_ = workspace.take<float>(s.heads * s.head_dim * terms_per_channel());
  }
  if (problem.grad_dA_cumsum.present() && !problem.readout()) {
    cumsum_terms_ = workspace.take<float>(s.batch * s.heads * s.length);
  }
}

int64_t DtGradients::terms_per_channel() const {
  return problem_.shape.batch * expected_chunks(problem_);
}

void DtGradients::start(const ChunkTable& chunks, StreamHandle stream) const {
  if (problem_.grad.D.rank != 2 || !chunks.list) return;
  const int64_t count = problem_.shape.heads * problem_.shape.head_dim * terms_per_channel();
  check(
      cudaMemsetAsync(channel_terms_, 0, count * sizeof(float), static_cast<cudaStream_t>(stream)));
}

void DtGradients::finish(StreamHandle stream) const {
  const Shape& s = problem_.shape;
  if (problem_.grad_dA_cumsum.present()) finish_cumsum(stream);
  finish_steps(stream);
  if (problem_.grad.D.rank != 2) return;
  sum_terms(channel_terms_, terms_per_channel(), {problem_.grad.D}, s.heads, s.head_dim, stream);
}

void DtGradients::finish_cumsum(StreamHandle stream) const {
  const Shape& s = problem_.shape;
  CumsumArgs args;
  args.sums = DeviceView<4>(problem_.dA_cumsum);
  args.grad_sums = DeviceView<4>(problem_.grad_dA_cumsum);
  args.steps = steps_;
  args.cumsum_terms = cumsum_terms_;
  args.heads = s.heads;
  args.chunks = problem_.grad_dA_cumsum.size[2];
  args.warps = s.batch * s.heads * args.chunks;
  args.chunk_size = problem_.grad_dA_cumsum.size[3];
  args.length = s.length;
  args.tiles_per_head = tiles_per_head(s);
  launch(problem_.readout() ? finish_readout_kernel : cumsum_backward_kernel,
         {ceil_div(args.warps, kPanelWarps), kPanelThreads}, stream, args);
}

void DtGradients::finish_steps(StreamHandle stream) const {
  const Shape& s = problem_.shape;
  const ScanGradients& grad = problem_.grad;
  const TensorView head_D = grad.D.rank == 1 ? grad.D : TensorView{};
  const bool parameters = grad.A.present() || grad.dt_bias.present() || head_D.present();
  if (!parameters && !grad.dt.present()) return;
  FinishArgs args;
  args.steps = steps_;
  args.cumsum_terms = cumsum_terms_;
  args.decays = Decays(problem_.in);
  args.grad_dt = DeviceView<3>(grad.dt);
  args.terms = head_terms_;
  args.length = s.length;
  args.panels = panels_;
  args.heads = s.heads;
  args.tiles_per_head = tiles_per_head(s);
  args.head_panels = ceil_div(s.heads, kPanelHeads);
  args.row_panels = ceil_div(s.length, kChunkSteps);
  launch(finish_kernel, {panels_ * args.head_panels, kPanelThreads}, stream, args);
  if (!parameters) return;
  sum_terms(head_terms_, panels_,
            {unsqueeze(grad.A, 1), unsqueeze(grad.dt_bias, 1), unsqueeze(head_D, 1)}, s.heads, 1,
            stream);
}

}  // namespace ssm::cuda::chunk_scan

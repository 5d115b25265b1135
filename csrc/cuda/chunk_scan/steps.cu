#include "cuda/chunk_scan/carry.cuh"
#include "cuda/chunk_scan/write_steps.cuh"
#include "cuda/common/divisor.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

struct PrepareArgs {
  Step* steps;
  Decays decays;
  ChunkTable chunks;
  int heads, grid_chunks;
  Divisor by_heads, by_chunks;  // These take a block's index apart.
  bool counts_from_start;
};

// A warp has one head's chunk. It gathers dt straight from memory, where the block's other warps
// share its sectors. Staging would cost instructions, and a short scan waits for this kernel's
// instructions more than for its data.
template <typename Sum>
__global__ void __launch_bounds__(kThreads)
    prepare_steps_kernel(const __grid_constant__ PrepareArgs args) {
  unsigned batch = blockIdx.x;
  const int head = args.by_heads.take(batch) * kWarps + threadIdx.x / kWarpSize;
  const int first = args.by_chunks.take(batch);
  if (head >= args.heads) return;
  const Fetched A = args.decays.A.fetch(true, head);
  Step* const row = args.steps + (int64_t{batch} * args.heads + head) * args.chunks.length;
  const int count = args.chunks.count(batch);
#pragma unroll 1
  for (int index = first; index < count; index += args.grid_chunks) {
    const Chunk chunk = args.chunks.at(batch, index);
    float dt[2], slope[2];
    args.decays.load<kWarpSize>(dt, slope, batch, head, chunk.start + tiles::lane(),
                                chunk.sequence_end);
    const float rate = args.decays.A.widen(A);
    write_steps<Sum>(
        row + chunk.start, dt, [&](int i) { return Sum{dt[i]} * rate; }, chunk.steps(),
        args.counts_from_start);
  }
}

struct ReadoutArgs {
  Step* steps;
  DeviceView<4> dA_cumsum;
  int64_t count, heads, length, chunk_size;
};

__global__ void prepare_readout_kernel(const __grid_constant__ ReadoutArgs args) {
  const int64_t i = global_thread();
  const int64_t step = i % args.length;
  const int64_t row = i / args.length;
  if (i >= args.count) return;
  const float sum = args.dA_cumsum.load(row / args.heads, row % args.heads, step / args.chunk_size,
                                        step % args.chunk_size);
  Step out{};
  out.from_start = expf(ptx::min_or_nan(sum, 0.0f));
  args.steps[i] = out;
}

struct SumArgs {
  DeviceView<4> dA_cumsum;
  float* chunk_decays;
  Decays decays;
  int64_t warps, heads, chunks, length, chunk_size;
};

// A warp has one of the caller's chunks for one head.
__global__ void sum_decays_kernel(const __grid_constant__ SumArgs args) {
  const int64_t warp = global_thread() / kWarpSize;
  if (warp >= args.warps) return;
  const int64_t head = warp % args.heads;
  const int64_t chunk = warp / args.heads % args.chunks;
  const int64_t batch = warp / args.heads / args.chunks;
  const int64_t start = chunk * args.chunk_size;
  const int64_t end = min(start + args.chunk_size, args.length);
  const float A = args.decays.A.load(head);
  double total = 0;
  for (int64_t first = 0; first < args.chunk_size; first += kWarpSize) {
    const int64_t step = first + tiles::lane();
    float dt[1], slope[1];
    args.decays.load(dt, slope, batch, head, start + step, end);
    const double sum = total + scan_warp(start + step < end ? double{dt[0]} * A : 0.0);
    if (step < args.chunk_size) {
      args.dA_cumsum.store(static_cast<float>(sum), batch, head, chunk, step);
    }
    total = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
  if (tiles::lane() == 0) args.chunk_decays[warp] = carried_decay(exp(total));
}

void prepare_readout(Step* steps, const Problem& p, StreamHandle stream) {
  ReadoutArgs args;
  args.steps = steps;
  args.dA_cumsum = DeviceView<4>(p.dA_cumsum);
  args.count = p.shape.batch * p.shape.heads * p.shape.length;
  args.heads = p.shape.heads;
  args.length = p.shape.length;
  args.chunk_size = p.dA_cumsum.size[3];
  launch(prepare_readout_kernel, {ceil_div(args.count, kThreads), kThreads}, stream, args);
}

}  // namespace

void prepare_steps(Step* steps, const Problem& p, const ChunkTable& chunks, DType type,
                   StreamHandle stream) {
  if (p.readout()) return prepare_readout(steps, p, stream);
  const int64_t head_blocks = ceil_div(p.shape.heads, kWarps);
  const int64_t chunk_blocks = p.shape.batch * head_blocks;
  PrepareArgs args;
  args.steps = steps;
  args.decays = Decays(p.in);
  args.chunks = chunks;
  args.heads = p.shape.heads;
  args.grid_chunks = step_blocks(p, kWarps);
  args.by_heads = Divisor(head_blocks);
  args.by_chunks = Divisor(args.grid_chunks);
  args.counts_from_start = p.y.present();
  launch(type == DType::kFloat32 ? prepare_steps_kernel<double> : prepare_steps_kernel<float>,
         {args.grid_chunks * chunk_blocks, kThreads}, stream, args);
}

void sum_decays(const TensorView& dA_cumsum, float* decays, const Shape& s,
                const ssm::chunk_scan::Inputs& in, int64_t chunk_size, StreamHandle stream) {
  SumArgs args;
  args.dA_cumsum = DeviceView<4>(dA_cumsum);
  args.chunk_decays = decays;
  args.decays = Decays(in);
  args.heads = s.heads;
  args.chunks = ceil_div(s.length, chunk_size);
  args.warps = s.batch * args.chunks * s.heads;
  args.length = s.length;
  args.chunk_size = chunk_size;
  launch(sum_decays_kernel, {ceil_div(args.warps, kWarps), kThreads}, stream, args);
}

}  // namespace ssm::cuda::chunk_scan

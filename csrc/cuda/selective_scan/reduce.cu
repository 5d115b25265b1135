// Finishes the gradients that sum over blocks of the backward scan, in a fixed order. One launch
// does both kinds: its first blocks have dB and dC, and the others dA, dD and the bias.
//
// A block has 32 sums. Each of its warps adds every kWarps-th term, which keeps enough loads in
// flight when the sums are few and long. After a barrier the first warp adds up the warps. The scan
// for few states leaves many short sums of dB and dC, so there each thread has its own.
#include "cuda/selective_scan/backward_tile.cuh"
#include "cuda/selective_scan/few_states/args.cuh"

namespace ssm::cuda::selective_scan {
namespace {

constexpr int kWarps = kThreads / kWarpSize;

struct ReduceArgs {
  BackwardArgs scan;
  SummedGradients grad;
  int64_t bc_blocks;
};

// Returns the sum of `count` terms that lie `stride` apart. Only the first warp's result is
// complete.
template <typename T>
__device__ __forceinline__ T sum_terms(const T* first, int64_t count, int64_t stride) {
  __shared__ T warp_sums[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  T sum{};
#pragma unroll 4
  for (int64_t i = warp; i < count; i += kWarps) sum = add(sum, __ldcs(first + i * stride));
  warp_sums[warp][lane] = sum;
  __syncthreads();
  if (warp == 0) {
    for (int other = 1; other < kWarps; ++other) sum = add(sum, warp_sums[other][lane]);
  }
  return sum;
}

__device__ __forceinline__ void reduce_bc(const ReduceArgs& args) {
  const BackwardArgs& scan = args.scan;
  const int lanes = bc_rows(scan.lane_states), tile_sums = kTileQuads * lanes;
  const unsigned tile_blocks = tile_sums / kWarpSize;
  const unsigned tile_row = blockIdx.x / tile_blocks;
  const int i = blockIdx.x % tile_blocks * kWarpSize + threadIdx.x % kWarpSize;
  const int64_t terms = scan.group_blocks(kBackwardChannels);
  const float4 sum =
      sum_terms(scan.partial.bc + tile_row * terms * tile_sums + i, terms, tile_sums);

  const BcLane owner(i % lanes, scan.lane_states);
  if (threadIdx.x >= kWarpSize || owner.state >= scan.states) return;
  const TileRow where(scan, tile_row);
  float values[kQuad];
  unpack(values, sum);
#pragma unroll
  for (int t = 0; t < kQuad; ++t) {
    const int position = i / lanes * kQuad + t;
    if (!where.has(scan, position)) continue;
    args.grad.bc[owner.which].store(values[t], where.batch, where.group, owner.state,
                                    where.step(scan, position));
  }
}

// A thread has one quad of one state's dB or dC.
__device__ __forceinline__ void reduce_few_states_bc(const few_states::Args<ReduceArgs>& args) {
  const BackwardArgs& scan = args.scan;
  const unsigned quads = scan.tiles * kTileQuads, rows = 2 * scan.states;
  const unsigned group_blocks = (rows * quads + kThreads - 1) / kThreads, groups = scan.groups;
  const unsigned group = blockIdx.x / group_blocks;  // It counts those of all the batch rows.
  const unsigned i = blockIdx.x % group_blocks * kThreads + threadIdx.x, row = i / quads;
  if (row >= rows) return;
  const int block_channels = args.extras.block_channels;
  const int terms = (static_cast<int>(scan.group_channels) + block_channels - 1) / block_channels;
  const float4* term = scan.partial.bc + int64_t{group} * terms * rows * quads + i;
  float4 sum{};
#pragma unroll 4
  for (int n = 0; n < terms; ++n, term += rows * quads) sum = add(sum, __ldcs(term));

  float values[kQuad];
  unpack(values, sum);
#pragma unroll
  for (int t = 0; t < kQuad; ++t) {
    const int position = i % quads * kQuad + t;
    if (!args.extras.has(position)) continue;
    args.grad.bc[row % 2].store(values[t], group / groups, group % groups, row / 2,
                                few_states::step_at(scan, position));
  }
}

// The sums are numbered: all of dA, then dD, then the bias. partial.A has `width` sums a channel.
__device__ __forceinline__ void reduce_parameters(const ReduceArgs& args, int width) {
  const BackwardArgs& scan = args.scan;
  const int64_t i = (blockIdx.x - args.bc_blocks) * kWarpSize + threadIdx.x % kWarpSize;
  const int64_t A_elements = scan.dim * width;
  const int64_t channel = i < A_elements ? i / width : (i - A_elements) % scan.dim;
  const int state = i % width;
  const bool is_A = i < A_elements, is_D = !is_A && i < A_elements + scan.dim;
  const bool exists = is_A ? state < scan.states : i < A_elements + 2 * scan.dim;
  const float* first =
      is_A ? scan.partial.A + i : (is_D ? scan.partial.D : scan.partial.dt_bias) + channel;
  const float sum =
      sum_terms(first, exists ? scan.splits * scan.batch : 0, is_A ? A_elements : scan.dim);
  if (threadIdx.x >= kWarpSize || !exists) return;
  if (is_A) {
    args.grad.A.store(sum, channel, state);
  } else {
    (is_D ? args.grad.D : args.grad.dt_bias).store(sum, channel);
  }
}

__global__ void __launch_bounds__(kThreads) reduce_kernel(const __grid_constant__ ReduceArgs args) {
  blockIdx.x < args.bc_blocks ? reduce_bc(args) : reduce_parameters(args, kStateTileSize);
}

__global__ void __launch_bounds__(kThreads)
    few_states_reduce_kernel(const __grid_constant__ few_states::Args<ReduceArgs> args) {
  blockIdx.x < args.bc_blocks ? reduce_few_states_bc(args)
                              : reduce_parameters(args, args.scan.states);
}

// These two count the blocks of each kind. A group of one batch row needs `group_blocks`.
int64_t bc_blocks(const BackwardArgs& args, const SummedGradients& grad, int64_t group_blocks) {
  return grad.bc[0].data || grad.bc[1].data ? args.batch * args.groups * group_blocks : 0;
}

int64_t parameter_blocks(const BackwardArgs& args, const SummedGradients& grad, int width) {
  const bool wanted = grad.A.data || grad.D.data || grad.dt_bias.data;
  return wanted ? ceil_div(args.dim * (width + 2), kWarpSize) : 0;
}

}  // namespace

void reduce_gradients(const BackwardArgs& args, const SummedGradients& grad, StreamHandle stream) {
  const int64_t tile_blocks = kTileQuads * bc_rows(args.lane_states) / kWarpSize;
  const ReduceArgs reduce{args, grad, bc_blocks(args, grad, args.tiles * tile_blocks)};
  const int64_t blocks = reduce.bc_blocks + parameter_blocks(args, grad, kStateTileSize);
  launch(reduce_kernel, {blocks, kThreads}, stream, reduce);
}

void few_states::reduce_gradients(const BackwardArgs& args, const Extras& extras,
                                  const SummedGradients& grad, StreamHandle stream) {
  const int64_t sums = int64_t{2} * args.states * args.tiles * kTileQuads;
  const ReduceArgs reduce{args, grad, bc_blocks(args, grad, ceil_div(sums, kThreads))};
  const int64_t blocks = reduce.bc_blocks + parameter_blocks(args, grad, args.states);
  launch(few_states_reduce_kernel, {blocks, kThreads}, stream, Args<ReduceArgs>{reduce, extras});
}

}  // namespace ssm::cuda::selective_scan

// y = x @ weight.T + bias, for the few rows of a decoding step.
//
// Its cost is reading the weight. A warp has the rows of two outputs, and a few warps share long
// rows, so that each waits for memory only once. The weight does not depend on the stream's
// previous kernel, as x does. So if the weight is small, a warp asks L2 for its part before it
// waits for that kernel, and memory stays busy while the small kernels of a step run.
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/math.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/few_rows/launch.h"

namespace ssm::cuda::few_rows {
namespace {

using ssm::few_rows::kMaxGpuRows;

constexpr int kMinWarps = 4, kMaxWarps = 8;  // These are the warps of a block.
constexpr int kWarpOutputs = 2;
constexpr int kAccessesInFlight = 3;  // A lane loads so many of each output's row at a time.
constexpr int kWarpBytes = kWarpSize * kAccessBytes;

struct LinearArgs {
  DeviceView<1, Strides::kBytes> weight;  // Its rows are contiguous.
  int64_t input_stride;                   // It is that of x, in bytes.
  const char* x[kMaxGpuRows];             // A row that does not exist repeats the last one.
  char* y[kMaxGpuRows];                   // Each is contiguous, or null if it does not exist.
  DeviceView<1> bias;
  int64_t inputs, outputs;
  int64_t split_bytes;  // A warp has so many of each row.
  int prefetch_bytes;
  Divisor by_splits;
  int splits, block_pairs;
  bool is_aligned;
};

template <DType kType, int kRows>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kRows == 1 ? 5 : 3)
    linear_kernel(const __grid_constant__ LinearArgs args) {
  constexpr int kElementBytes = kType == DType::kFloat32 ? 4 : 2;
  constexpr int kCount = kAccessBytes / kElementBytes;
  __shared__ float partial[kMaxWarps][kRows * kWarpOutputs];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  unsigned pair = warp;
  const int split = args.by_splits.take(pair);
  const int64_t first_output = (int64_t{blockIdx.x} * args.block_pairs + pair) * kWarpOutputs;
  const int64_t begin = split * args.split_bytes;
  const int64_t end = min(begin + args.split_bytes, args.inputs * kElementBytes);
  const char* weights[kWarpOutputs];
#pragma unroll
  for (int i = 0; i < kWarpOutputs; ++i) {
    weights[i] = args.weight.address(min(first_output + i, args.outputs - 1));
    if (lane == 0 && args.prefetch_bytes > 0 && begin < end) {
      ptx::prefetch_l2(weights[i] + begin, min(end - begin, int64_t{args.prefetch_bytes}));
    }
  }
  join_previous_kernel();

  float sums[kRows][kWarpOutputs] = {};
  const int64_t aligned_end = args.is_aligned ? end : 0;
#pragma unroll 1
  for (int64_t first = begin + lane * kAccessBytes; first < aligned_end;
       first += kAccessesInFlight * kWarpBytes) {
    Vector<kType, kCount> weight[kAccessesInFlight][kWarpOutputs];
#pragma unroll
    for (int n = 0; n < kAccessesInFlight * kWarpOutputs; ++n) {
      const int k = n / kWarpOutputs, i = n % kWarpOutputs;
      const int64_t at = first + k * kWarpBytes;
      weight[k][i].load_ahead(weights[i] + at, at < end);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Vector<kType, kCount> x[kAccessesInFlight];
#pragma unroll
      for (int k = 0; k < kAccessesInFlight; ++k) {
        const int64_t at = first + k * kWarpBytes;
        x[k].load_ahead(args.x[row] + at, at < end);
      }
#pragma unroll
      for (int n = 0; n < kAccessesInFlight * kCount; ++n) {
        const int k = n / kCount, j = n % kCount;
#pragma unroll
        for (int i = 0; i < kWarpOutputs; ++i) {
          sums[row][i] = fmaf(weight[k][i][j], x[k][j], sums[row][i]);
        }
      }
    }
  }
#pragma unroll 1
  for (int64_t input = begin / kElementBytes + lane;
       !args.is_aligned && input < end / kElementBytes; input += kWarpSize) {
#pragma unroll
    for (int n = 0; n < kRows * kWarpOutputs; ++n) {
      const int row = n / kWarpOutputs, i = n % kWarpOutputs;
      const float x = load_float(args.x[row] + input * args.input_stride, kType, 0);
      sums[row][i] = fmaf(load_float(weights[i], kType, input), x, sums[row][i]);
    }
  }

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    static_assert(kWarpOutputs == 2);
    float sum = fold_pair(sums[row][0], sums[row][1], 1);
#pragma unroll
    for (int lane_bit = 2; lane_bit < kWarpSize; lane_bit *= 2) sum = sum_pair(sum, lane_bit);
    if (lane < kWarpOutputs) partial[warp][row * kWarpOutputs + lane] = sum;
  }
  __syncthreads();
  const int row = lane / kWarpOutputs;
  const int64_t output = first_output + lane % kWarpOutputs;
  if (split > 0 || row >= kRows || output >= args.outputs || !args.y[row]) return;
  float sum = args.bias.load(output);
#pragma unroll 1
  for (int other = 0; other < args.splits; ++other) sum += partial[warp + other][lane];
  store_float(args.y[row], kType, output, sum);
}

char* row_address(const TensorView& view, int64_t row) {
  const int64_t offset = row / view.size[1] * view.stride[0] + row % view.size[1] * view.stride[1];
  return static_cast<char*>(view.data) + offset * element_bytes(view.dtype);
}

}  // namespace

void run(const Params& p, NoPlan, void*, StreamHandle stream) {
  const int64_t rows = p.rows(), bytes = element_bytes(p.x.dtype);
  if (rows == 0) return;
  LinearArgs args{};
  args.weight = DeviceView<1, Strides::kBytes>(p.weight);
  args.input_stride = p.x.stride[2] * bytes;
  for (int64_t row = 0; row < kMaxGpuRows; ++row) {
    args.x[row] = row_address(p.x, std::min(row, rows - 1));
    args.y[row] = row < rows ? row_address(p.y, row) : nullptr;
  }
  args.bias = DeviceView<1>(p.bias);
  args.inputs = p.inputs();
  args.outputs = p.outputs();
  args.is_aligned = is_aligned(p.x) && is_aligned(p.weight, RowLength::kWholeAccesses);
  const int64_t warp_accesses = std::max<int64_t>(ceil_div(p.inputs() * bytes, kWarpBytes), 1);
  args.splits = std::min<int64_t>(ceil_div(warp_accesses, kAccessesInFlight), kMaxWarps);
  args.by_splits = Divisor(args.splits);
  args.split_bytes = ceil_div(warp_accesses, args.splits) * kWarpBytes;
  args.block_pairs = ceil_div(kMinWarps, args.splits);
  args.prefetch_bytes =
      args.is_aligned && p.has_small_weight() ? kAccessesInFlight * kWarpBytes : 0;
  with_float_type(p.x.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    const auto kernel = rows == 1   ? linear_kernel<kType, 1>
                        : rows == 2 ? linear_kernel<kType, 2>
                                    : linear_kernel<kType, kMaxGpuRows>;
    launch_dependent(kernel,
                     {ceil_div(p.outputs(), args.block_pairs * kWarpOutputs),
                      args.block_pairs * args.splits * kWarpSize},
                     stream, args);
  });
}

}  // namespace ssm::cuda::few_rows

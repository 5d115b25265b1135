// The softmax of short rows that are adjacent in memory and do not end on 16 bytes.
//
// A block copies its rows to shared memory as one range of aligned accesses, whatever their width.
// After a barrier, one or two lanes take each row, element by element, and write the result over
// the first input. After a second barrier the block copies the range out.
#include "cuda/hybrid/softmax.cuh"

namespace ssm::cuda::hybrid::softmax {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadBytes = 128;  // This counts all the inputs together.
constexpr int kMaxLanes = 2;       // With more lanes for a row, registers serve it better.
static_assert(kThreads / kMaxLanes % kVectorSize == 0, "every block starts on 16 bytes");
constexpr int kUnroll = 4;

struct ShortArgs {
  char* result;
  const char* inputs[2];
  int64_t elements;
  int width, lane_shift, block_elements;
};

template <DType kType, typename Pass>
__global__ void __launch_bounds__(kThreads)
    short_softmax_kernel(const __grid_constant__ ShortArgs args) {
  using Bits = std::conditional_t<kType == DType::kFloat32, uint32_t, uint16_t>;
  constexpr int kInputs = Pass::kInputs;
  constexpr int kAccessSize = kAccessBytes / sizeof(Bits);
  __shared__ alignas(kAccessBytes)
      Bits staged[kInputs][kThreads * kThreadBytes / kInputs / sizeof(Bits)];
  const int64_t first = int64_t{blockIdx.x} * args.block_elements;
  const int count = static_cast<int>(min(args.elements - first, int64_t{args.block_elements}));
  const int whole = count & -kAccessSize, odd = whole + threadIdx.x;

#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const Bits* from = reinterpret_cast<const Bits*>(args.inputs[i]) + first;
    for (int at = threadIdx.x * kAccessSize; at < whole; at += kThreads * kAccessSize)
      ptx::copy_async(staged[i] + at, from + at);
    if (odd < count) staged[i][odd] = from[odd];
  }
  ptx::wait_for_copies();
  __syncthreads();

  const int lanes = 1 << args.lane_shift;
  const int round_elements = (kThreads >> args.lane_shift) * args.width;
  const int own = threadIdx.x >> args.lane_shift, lane = threadIdx.x & (lanes - 1);
  for (int start = 0; start < count; start += round_elements) {
    const int row = start + own * args.width, end = min(row + args.width, count);
    float values[kInputs][kUnroll];
    const auto read = [&](int at) {
#pragma unroll
      for (int n = 0; n < kInputs * kUnroll; ++n) {
        const int i = n / kUnroll, k = n % kUnroll;
        values[i][k] =
            at + k * lanes < end ? load_float(staged[i], kType, at + k * lanes) : Pass::kPadding;
      }
    };
    float2 total = Pass::identity();
    for (int at = row + lane; at < end; at += kUnroll * lanes) {
      read(at);
      Pass::add(total, values);
    }
    total = Pass::finalize(combine_lanes<Pass>(total, lanes));
    for (int at = row + lane; at < end; at += kUnroll * lanes) {
      read(at);
      Pass::finish(values, total);
#pragma unroll
      for (int k = 0; k < kUnroll; ++k) {
        if (at + k * lanes < end) store_float(staged[0], kType, at + k * lanes, values[0][k]);
      }
    }
  }
  __syncthreads();

  Bits* to = reinterpret_cast<Bits*>(args.result) + first;
  for (int at = threadIdx.x * kAccessSize; at < whole; at += kThreads * kAccessSize)
    *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(staged[0] + at);
  if (odd < count) to[odd] = staged[0][odd];
}

}  // namespace

template <typename Pass>
bool run_short_rows(Views views, StreamHandle stream) {
  const TensorView& result = **views.begin();
  const int64_t width = result.size[2], bytes = element_bytes(result.dtype);
  const auto fits = [&](const TensorView* view) {
    return view->dtype == result.dtype && is_aligned_from(*view, 0);
  };
  if (width * bytes * Pass::kInputs > kMaxLanes * kThreadBytes ||
      is_aligned(result, RowLength::kWholeAccesses) ||
      !std::all_of(views.begin(), views.end(), fits)) {
    return false;
  }
  const int64_t thread_elements = kThreadBytes / Pass::kInputs / bytes;
  const int lane_shift = lane_shift_for(ceil_div(width, thread_elements), kMaxLanes);
  const int64_t rows = (thread_elements << lane_shift) / width * (kThreads >> lane_shift);
  ShortArgs args{};
  args.result = static_cast<char*>(result.data);
  args.elements = result.size[0] * result.size[1] * width;
  args.width = static_cast<int>(width);
  args.lane_shift = lane_shift;
  args.block_elements = static_cast<int>(rows * width);
  for (int i = 0; i < Pass::kInputs; ++i)
    args.inputs[i] = static_cast<const char*>(views.begin()[1 + i]->data);
  with_float_type(result.dtype, [&](auto type) {
    launch(short_softmax_kernel<decltype(type)::value, Pass>,
           {ceil_div(args.elements, args.block_elements), kThreads}, stream, args);
  });
  return true;
}

template bool run_short_rows<Forward>(Views, StreamHandle);
template bool run_short_rows<Backward>(Views, StreamHandle);

}  // namespace ssm::cuda::hybrid::softmax

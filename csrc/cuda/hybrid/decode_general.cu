// Decoding for any types, widths and strides, in float32 arithmetic. A block has 128 columns of the
// result. For a tile's scores a thread takes one token. For the values it takes one octet of
// columns of every eighth token.
#include "cuda/hybrid/decode.cuh"

namespace ssm::cuda::hybrid {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize, kHeads = 8, kColumns = 128;
constexpr int kLanes = kColumns / kOctet, kTurns = kThreads / kLanes;

struct Shared {
  alignas(16) float q[kHeads][kColumns];
  alignas(16) float weights[kThreads][kHeads];
  float of_warps[kWarps][kHeads];
  float sums[kWarps][kHeads][kColumns];
};

__device__ __forceinline__ void add_scores(float (&scores)[kHeads], Shared& shared,
                                           const Share& share, const Elements<3>& q,
                                           const OctetTensor<4>& k, int64_t width, int64_t step) {
  constexpr int kAtOnce = 4;
  for (int64_t first = 0; first < width; first += kColumns) {
    float own[kHeads];
    q.gather(own, [&](int h) {
      const int64_t column = first + threadIdx.x;
      return h < share.heads && column < width ? q.offset(share.batch, share.first_head + h, column)
                                               : kAbsent;
    });
    __syncthreads();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) shared.q[h][threadIdx.x] = own[h];
    __syncthreads();
    for (int at = 0; at < kColumns && first + at < width && step < share.end;
         at += kAtOnce * kOctet) {
      AnyIo::Raw raw[kAtOnce];
      const auto count = [&](int i) { return octet_count(width - first - at - i * kOctet); };
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        AnyIo::load(raw[i], k.at(first + at + i * kOctet, share.batch, share.group, step), k.format,
                    count(i));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Octet key;
        AnyIo::widen(key, raw[i], k.format, count(i), false);
#pragma unroll
        for (int n = 0; n < kHeads * kOctet; ++n) {
          scores[n / kOctet] =
              fmaf(key[n % kOctet], shared.q[n / kOctet][at + i * kOctet + n % kOctet],
                   scores[n / kOctet]);
        }
      }
    }
  }
}

// Over the block, for each head.
template <typename Join>
__device__ __forceinline__ void join_threads(float (&values)[kHeads], Shared& shared, Join join) {
  __syncthreads();
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      values[h] = join(values[h], __shfl_xor_sync(kAllLanes, values[h], bit));
    if (threadIdx.x % kWarpSize == 0) shared.of_warps[threadIdx.x / kWarpSize][h] = values[h];
  }
  __syncthreads();
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    values[h] = shared.of_warps[0][h];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) values[h] = join(values[h], shared.of_warps[warp][h]);
  }
}

__device__ __forceinline__ void add_values(Octet (&sums)[kHeads], const Shared& shared,
                                           const Share& share, const DecodeArgs& args,
                                           int64_t first_step) {
  constexpr int kAtOnce = 4;
  const int64_t column = int64_t{share.column_block} * kColumns + threadIdx.x % kLanes * kOctet;
  for (int first = threadIdx.x / kLanes; first < kThreads && first_step + first < share.end;
       first += kAtOnce * kTurns) {
    AnyIo::Raw raw[kAtOnce];
    const auto token = [&](int i) { return first + i * kTurns; };
    const auto count = [&](int i) {
      return first_step + token(i) < share.end ? octet_count(args.width - column) : 0;
    };
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      AnyIo::load(raw[i], args.v.at(column, share.batch, share.group, first_step + token(i)),
                  args.v.format, count(i));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Octet value;
      AnyIo::widen(value, raw[i], args.v.format, count(i), false);
#pragma unroll
      for (int n = 0; n < kHeads * kOctet; ++n) {
        sums[n / kOctet][n % kOctet] = fmaf(shared.weights[token(i)][n / kOctet], value[n % kOctet],
                                            sums[n / kOctet][n % kOctet]);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    general_decode_kernel(const __grid_constant__ DecodeArgs args) {
  __shared__ Shared shared;
  const Share share(args, kHeads);
  float max[kHeads], weight[kHeads] = {};
  Octet sums[kHeads] = {};
#pragma unroll
  for (float& each : max) each = -FLT_MAX;

  for (int64_t first = share.begin; first < share.end; first += kThreads) {
    const int64_t step = first + threadIdx.x;
    float scores[kHeads] = {}, largest[kHeads];
#pragma unroll 1
    for (int extra = 0; extra < 2; ++extra) {
      add_scores(scores, shared, share, extra ? args.qpe : args.q, extra ? args.kpe : args.k,
                 extra ? args.extra_width : args.width, step);
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      scores[h] = step < share.end ? scores[h] * args.scale : -INFINITY;
      largest[h] = fmaxf(max[h], scores[h]);
    }
    join_threads(largest, shared, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float factor = ptx::exp2(max[h] - largest[h]), own = ptx::exp2(scores[h] - largest[h]);
      max[h] = largest[h], weight[h] = fmaf(weight[h], factor, own),
      shared.weights[threadIdx.x][h] = own;
#pragma unroll
      for (float& sum : sums[h]) sum *= factor;
    }
    __syncthreads();
    add_values(sums, shared, share, args, first);
  }

#pragma unroll
  for (int n = 0; n < kHeads * kOctet; ++n) {
    static_assert(2 * kLanes == kWarpSize);
    const float sum = sum_pair(sums[n / kOctet][n % kOctet], kLanes);
    if (threadIdx.x % kWarpSize < kLanes)
      shared.sums[threadIdx.x / kWarpSize][n / kOctet][threadIdx.x % kLanes * kOctet + n % kOctet] =
          sum;
  }
  join_threads(weight, shared, [](float a, float b) { return a + b; });
  const int64_t column = int64_t{share.column_block} * kColumns + threadIdx.x;
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= share.heads) break;
    float sum = 0.0f;
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.sums[warp][h][threadIdx.x];
    const int64_t head = share.first_head + h;
    if (column < args.width)
      args.parts.store(sum / weight[h], share.batch, head, share.split, column);
    if (column == 0) args.lse.store(max[h] + log2f(weight[h]), share.batch, head, share.split);
  }
}

}  // namespace

Decoder general_decoder(const DecodeParams& p) {
  static_assert(kColumns == kThreads);
  return {general_decode_kernel,
          kThreads,
          0,
          kHeads,
          kThreads,
          std::max<int64_t>(ceil_div(p.q.size[2], kColumns), 1),
          2};
}

}  // namespace ssm::cuda::hybrid

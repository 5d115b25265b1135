#include "cuda/chunk_scan/projections.cuh"
#include "cuda/common/elements.cuh"
#include "cuda/common/tiles/rows.cuh"
#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

constexpr int kThreads = 128;

struct SumArgs {
  Elements<4> results[2];
  const float4* terms[2];
  int64_t parts, part_quads, row_quads;  // A row is one of the batch.
  unsigned row_blocks, groups, quads;
  int states;
  bool packed[2];  // Whether the result has 16 bits, and whole pieces.
};

template <typename T>
__device__ __forceinline__ uint2 pack(float4 v) {
  return {tiles::pack_pair<T>(v.x, v.y), tiles::pack_pair<T>(v.z, v.w)};
}

bool is_packed(const TensorView& view) {
  return view.present() && element_bytes(view.dtype) == 2 && tiles::has_whole_pieces(view);
}

// A thread has four neighbouring sums of each result.
template <typename Index>
__global__ void __launch_bounds__(kThreads)
    sum_projections_kernel(const __grid_constant__ SumArgs args) {
  const int64_t batch = blockIdx.x / args.row_blocks;
  const Index i = static_cast<Index>(blockIdx.x % args.row_blocks) * kThreads + threadIdx.x;
  if (i >= args.row_quads) return;
  float4 sums[2] = {};
#pragma unroll 4
  for (int64_t part = 0; part < args.parts; ++part) {
    const int64_t at = part * args.part_quads + batch * args.row_quads + i;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      sums[which] = add(sums[which], args.terms[which] ? __ldcs(args.terms[which] + at) : float4{});
    }
  }
  const int first = i % args.quads * 4;
  const Index row = i / args.quads;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Elements<4>& result = args.results[which];
    if (!result.data) continue;
    const int64_t offset = result.offset(batch, row / args.groups, row % args.groups, first);
    const float4 sum = sums[which];
    if (args.packed[which]) {
      *reinterpret_cast<uint2*>(static_cast<uint16_t*>(result.data) + offset) =
          result.dtype == DType::kFloat16 ? pack<__half>(sum) : pack<__nv_bfloat16>(sum);
      continue;
    }
    const float values[] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (first + k < args.states) {
        store_float(result.data, result.dtype, offset + k * result.stride[3], values[k]);
      }
    }
  }
}

}  // namespace

void sum_projections(const TensorView (&results)[2], float* const (&terms)[2], int64_t parts,
                     StreamHandle stream) {
  const TensorView& shape = results[results[0].present() ? 0 : 1];
  if (!shape.present()) return;
  const int64_t quads = term_width(shape.size[3]) / 4,
                row_quads = shape.size[1] * shape.size[2] * quads;
  const int64_t row_blocks = ceil_div(row_quads, kThreads);
  const auto u = [](int64_t count) { return static_cast<unsigned>(count); };
  const SumArgs args{{Elements<4>(results[0]), Elements<4>(results[1])},
                     {reinterpret_cast<float4*>(terms[0]), reinterpret_cast<float4*>(terms[1])},
                     parts,
                     shape.size[0] * row_quads,
                     row_quads,
                     u(row_blocks),
                     u(shape.size[2]),
                     u(quads),
                     static_cast<int>(shape.size[3]),
                     {is_packed(results[0]), is_packed(results[1])}};
  // A division in 64 bits would cost more than all the rest.
  launch(
      row_quads <= INT32_MAX ? sum_projections_kernel<unsigned> : sum_projections_kernel<int64_t>,
      {shape.size[0] * row_blocks, kThreads}, stream, args);
}

}  // namespace ssm::cuda::chunk_scan

// Finds the rows that an update must refuse. A warp compares one row's slots with those of all the
// other rows.
#include "cuda/common/sequences.cuh"
#include "cuda/pool/launch.h"

namespace ssm::cuda::pool {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockRows = kThreads / kWarpSize;

__global__ void __launch_bounds__(kThreads)
    check_rows_kernel(const __grid_constant__ CheckRowsParams p) {
  const PoolRows& rows = p.rows;
  bool refused = rows.cu_seqlens.rank >= 0 && offsets_are_bad(rows.cu_seqlens, rows.length);
  const int64_t row = global_thread() / kWarpSize;
  if (row >= rows.count) return;
  refused |= !p.mapping.fits(row, sequence_range(rows.cu_seqlens, row, rows.length).length);
  for (int64_t other = threadIdx.x % kWarpSize; other < rows.count; other += kWarpSize)
    refused |= other != row && p.mapping.collide(row, other);
  refused = __any_sync(kAllLanes, refused);
  if (threadIdx.x % kWarpSize == 0) p.refused[row] = refused;
}

}  // namespace

void run(const CheckRowsParams& params, NoPlan, void*, StreamHandle stream) {
  launch(check_rows_kernel, {ceil_div(params.rows.count, int64_t{kBlockRows}), kThreads}, stream,
         params);
}

}  // namespace ssm::cuda::pool

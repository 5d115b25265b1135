// Routes the rows of a prefill, as common/pool_routes.cuh describes. To the scan, a checkpoint is
// the end of a sequence after which no other starts: it stores the state, and goes on with it.
#include "cuda/selective_scan/args.cuh"

namespace ssm::cuda::selective_scan {
namespace {

constexpr int kRowThreads = 128;

struct RouteArgs {
  Routes routes;
  Boundaries boundaries;
  int64_t split_steps;
};

// A thread has one row.
__global__ void __launch_bounds__(kRowThreads)
    route_rows_kernel(const __grid_constant__ RouteArgs args) {
  const Routes& routes = args.routes;
  const Boundaries& boundaries = args.boundaries;
  const int64_t row = global_thread();
  if (row >= routes.rows.count) return;
  const Segments steps = routes.segments(row);
  routes.route(row, steps, steps.begin, steps.end, args.split_steps);
  if (!boundaries.edges || steps.begin == steps.end) return;

  const bool is_packed = routes.rows.cu_seqlens.rank >= 0;
  const int64_t first_tile = is_packed ? 0 : row * boundaries.tiles;
  const auto mark = [&](uint32_t Edges::* kind, int64_t step, int64_t segment) {
    atomicOr(&(boundaries.edges[first_tile + step / kTileSteps].*kind), 1u << step % kTileSteps);
    boundaries.rows[first_tile * kTileSteps + step] = static_cast<int32_t>(segment);
  };
  if (!is_packed) {
    for (int64_t tile = 0; tile < boundaries.tiles; ++tile) {
      boundaries.edges[first_tile + tile] = {};
    }
    mark(&Edges::starts, steps.begin, row);
  }
  mark(&Edges::ends, steps.cut - 1, row);
  if (steps.cut < steps.end) mark(&Edges::ends, steps.end - 1, routes.rows.count + row);
}

}  // namespace

void route_rows(const Routes& routes, const Boundaries& boundaries, int split_tiles,
                StreamHandle stream) {
  const Boundaries cut = routes.mapping.has_checkpoints() ? boundaries : Boundaries{};
  launch(route_rows_kernel, {ceil_div(routes.rows.count, kRowThreads), kRowThreads}, stream,
         RouteArgs{routes, cut, int64_t{split_tiles} * kTileSteps});
}

}  // namespace ssm::cuda::selective_scan

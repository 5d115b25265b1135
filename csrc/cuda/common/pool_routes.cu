// The moves of states before and after a scan. Most rows have none, so the grid does not grow with
// the rows. A block first looks for any work at all. Each warp then goes through 32 moves at a
// time, and does its slice of each that is wanted.
#include <algorithm>

#include "cuda/common/pool_routes.cuh"
#include "cuda/common/tiles/staged.cuh"

namespace ssm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadItems = 8;
constexpr int64_t kMaxBlocks = 512;

struct MoveArgs {
  PoolRows rows;
  const Move* moves;
  int64_t move_count;
  DeviceView<4> pool, spares, y;
  int64_t heads, channels, pool_width, spare_width;
  bool dense;  // It is set if a slot is laid out as a spare is.
};

// One state, in the pool or among the spares. Its elements are numbered as a spare has them.
class StateAt {
 public:
  __device__ __forceinline__ StateAt(const MoveArgs& args, int64_t location)
      : view(is_spare(location) ? args.spares : args.pool),
        args_(args),
        index_(is_spare(location) ? spare(location) : location),
        dense_(is_spare(location) || args.dense) {}

  // Returns kAbsent for an element that the state lacks.
  __device__ __forceinline__ int64_t offset(int64_t element) const {
    if (index_ == kNowhere || element >= args_.heads * args_.channels * args_.spare_width) {
      return kAbsent;
    }
    return dense_ ? index_ * view.stride[0] + element : strided_offset(element);
  }

  const DeviceView<4>& view;

 private:
  __device__ __forceinline__ int64_t strided_offset(int64_t element) const {
    const int64_t n = element % args_.spare_width, channel = element / args_.spare_width;
    if (n >= args_.pool_width) return kAbsent;
    return view.offset(index_, channel / args_.channels, channel % args_.channels, n);
  }

  const MoveArgs& args_;
  int64_t index_;
  bool dense_;
};

__device__ __forceinline__ void move_state(const MoveArgs& args, const Move& move) {
  const StateAt from(args, move.from), to(args, move.to);
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t first = global_thread(); first < args.heads * args.channels * args.spare_width;
       first += kThreadItems * threads) {
    int64_t offsets[kThreadItems];
    float values[kThreadItems];
#pragma unroll
    for (int i = 0; i < kThreadItems; ++i) offsets[i] = from.offset(first + i * threads);
    from.view.gather(values, [&](int i) { return offsets[i]; });
#pragma unroll
    for (int i = 0; i < kThreadItems; ++i) {
      const int64_t offset = to.offset(first + i * threads);
      if (offset != kAbsent) store_float(to.view.data, to.view.dtype, offset, values[i]);
    }
  }
}

__device__ __forceinline__ void fill_output(const MoveArgs& args, int64_t row, float value) {
  const SequenceRange range = sequence_range(args.rows.cu_seqlens, row, args.rows.length);
  const int64_t step_elements = args.heads * args.channels;
  for (int64_t i = global_thread(); i < range.length * step_elements;
       i += int64_t{gridDim.x} * kThreads) {
    args.y.store(value, range.batch, range.begin + i / step_elements,
                 i % step_elements / args.channels, i % args.channels);
  }
}

// The grid's first axis divides a state, and its second axis the moves.
__global__ void __launch_bounds__(kThreads, 4)
    move_states_kernel(const __grid_constant__ MoveArgs args) {
  const auto is_wanted = [&](int64_t i) {
    return i < args.move_count && args.moves[i].to != kNowhere;
  };
  bool any = false;
  for (int64_t i = blockIdx.y + threadIdx.x * gridDim.y; i < args.move_count;
       i += kThreads * gridDim.y) {
    any |= is_wanted(i);
  }
  if (!__syncthreads_or(any)) return;
  for (int64_t first = blockIdx.y; first < args.move_count; first += gridDim.y * kWarpSize) {
    const int64_t own = first + threadIdx.x % kWarpSize * gridDim.y;
    for (unsigned lanes = __ballot_sync(kAllLanes, is_wanted(own)); lanes; lanes &= lanes - 1) {
      const int64_t i = first + (__ffs(lanes) - 1) * gridDim.y;
      const Move move = args.moves[i];
      move.to == Move::kOutput ? fill_output(args, i, SlotMapping::filler(move.from))
                               : move_state(args, move);
    }
  }
}

}  // namespace

PoolRouter::PoolRouter(const TensorView& pool, const SlotMapping& mapping, const PoolRows& rows,
                       int64_t splits, bool stages, Workspace& workspace)
    : pool_(pool), spares_(pool) {
  if (rows.count > INT32_MAX / 2) {
    throw std::invalid_argument("ssm_cuda: on CUDA, a prefill must have fewer than 2^30 rows");
  }
  routes_.mapping = mapping;
  routes_.rows = rows;
  routes_.entries.table = workspace.take<int64_t>(2 * rows.count);
  routes_.exits.table = workspace.take<int64_t>(2 * rows.count);
  routes_.after = workspace.take<Move>(2 * rows.count);
  if (stages) {
    routes_.before = workspace.take<Move>(rows.count);
    spares_.size[0] = (2 + mapping.has_checkpoints()) * rows.count;
    spares_ = take_padded(spares_, DType::kFloat32, workspace);
    return;
  }
  // At most one of a batch row's sequences goes on past the end of a split.
  routes_.spares_by_row = splits > 1 && (!rows.cu_seqlens.present() || rows.count < splits);
  spares_.size[0] = routes_.spares_by_row ? rows.count : splits - 1;
  spares_ = workspace.take_contiguous(spares_);
}

void PoolRouter::stage(StreamHandle stream) const {
  if (routes_.before) move(routes_.before, routes_.rows.count, {}, stream);
}

void PoolRouter::finish(const TensorView& y, StreamHandle stream) const {
  move(routes_.after, 2 * routes_.rows.count, y, stream);
}

void PoolRouter::move(const Move* moves, int64_t count, const TensorView& y,
                      StreamHandle stream) const {
  const int64_t rows = routes_.rows.count, channels = pool_.size[1] * pool_.size[2];
  if (rows == 0 || channels == 0) return;
  MoveArgs args{routes_.rows, moves, count};
  args.pool = DeviceView<4>(pool_);
  args.spares = DeviceView<4>(spares_);
  args.y = DeviceView<4>(y);
  args.heads = pool_.size[1];
  args.channels = pool_.size[2];
  args.pool_width = pool_.size[3];
  args.spare_width = spares_.size[3];
  args.dense = args.pool_width == args.spare_width;
  for (int axis = 1; axis < 4; ++axis) {
    args.dense &= pool_.size[axis] == 1 || pool_.stride[axis] == spares_.stride[axis];
  }
  const int64_t row_elements = channels * std::max(args.spare_width, y.size[0] * y.size[1] / rows);
  const int64_t slices =
      std::clamp<int64_t>(ceil_div(row_elements, kThreads * kThreadItems), 1, kMaxBlocks);
  launch(move_states_kernel, {slices, kThreads}, stream, args,
         static_cast<unsigned>(std::min(rows, kMaxBlocks / slices)));
}

}  // namespace ssm::cuda

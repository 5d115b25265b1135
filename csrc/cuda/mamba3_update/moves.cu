// The moves of a prefill's states between the pools and the workspace. One launch serves all four
// pools. Each row has some blocks for each of them, and a thread moves one vector.
#include <iterator>

#include "cuda/common/divisor.cuh"
#include "cuda/common/sequences.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/mamba3_update/launch.h"

namespace ssm::cuda::mamba3_update {
namespace {

constexpr int kThreads = 256;
constexpr TensorView States::* kPools[] = {&States::phase, &States::S, &States::B, &States::x};
constexpr int kPoolCount = std::size(kPools);

// The first axis of these views has the slots or the rows.
struct PoolMove {
  VectorView<4> pool, rows;
  int64_t width, outer_size;
  Divisor vectors, inner_size;
  unsigned first_block;
};

struct MoveArgs {
  PoolMove moves[kPoolCount];
  Divisor row_blocks;
  int64_t row_threads;
  SlotMapping mapping;
  PoolRows rows;
  TensorView y;
};

__device__ __forceinline__ void fill_output(const MoveArgs& args, int64_t row, int64_t thread,
                                            float value) {
  const TensorView& y = args.y;
  const SequenceRange range = sequence_range(args.rows.cu_seqlens, row, args.rows.length);
  const int64_t count = range.length * y.size[2] * y.size[3] * y.size[4];
  for (int64_t i = thread; i < count; i += args.row_threads) {
    int64_t offset = range.batch * y.stride[0], rest = i;
#pragma unroll 1
    for (int axis = 4; axis > 1; --axis) {
      offset += rest % y.size[axis] * y.stride[axis];
      rest /= y.size[axis];
    }
    store_float(y.data, y.dtype, offset + (range.begin + rest) * y.stride[1], value);
  }
}

template <bool kScatters>
__global__ void __launch_bounds__(kThreads)
    move_rows_kernel(const __grid_constant__ MoveArgs args) {
  unsigned row = blockIdx.x;
  const unsigned block = args.row_blocks.take(row);
  const int64_t source = args.mapping.source(row);
  int64_t slot = SlotMapping::kNone;
  if constexpr (kScatters) {
    if (source < 0) {
      const int64_t thread = int64_t{block} * kThreads + threadIdx.x;
      return fill_output(args, row, thread, SlotMapping::filler(source));
    }
    slot = args.mapping.target(row, source);
    if (slot == SlotMapping::kNone) return;
  } else if (source >= 0 && args.mapping.resumes(row)) {
    slot = source;
  }

  int which = 0;
#pragma unroll
  for (int i = 1; i < kPoolCount; ++i) which += block >= args.moves[i].first_block;
  const PoolMove& move = args.moves[which];
  unsigned outer = (block - move.first_block) * kThreads + threadIdx.x;
  const int64_t first = int64_t{move.vectors.take(outer)} * kVectorSize;
  const unsigned inner = move.inner_size.take(outer);
  const int count = valid_count(move.width - first);
  if (outer >= move.outer_size || count == 0) return;

  const VectorView<4>&from = kScatters ? move.rows : move.pool,
        &to = kScatters ? move.pool : move.rows;
  const int read = slot == SlotMapping::kNone ? 0 : count;
  GenericIo::Raw raw;
  FloatVector values;
  GenericIo::load(raw, from.at(first, kScatters ? row : slot, outer, inner), from, read);
  GenericIo::widen(values, raw, from, read, /*flip=*/false);
  GenericIo::store(to.at(first, kScatters ? slot : row, outer, inner), values, to, count,
                   /*flip=*/false);
}

TensorView with_four_axes(const TensorView& view) {
  return view.rank == 4 ? view : unsqueeze(view, 1);
}

template <bool kScatters>
void move_rows(const UpdateParams& update, const States& states, StreamHandle stream) {
  MoveArgs args;
  int64_t blocks = 0;
  for (int i = 0; i < kPoolCount; ++i) {
    const TensorView pool = with_four_axes(update.pools.*kPools[i]);
    const int64_t vectors = ceil_div(pool.size[3], kVectorSize);
    PoolMove& move = args.moves[i];
    move.pool = VectorView<4>(pool);
    move.rows = VectorView<4>(with_four_axes(states.*kPools[i]));
    move.width = pool.size[3];
    move.outer_size = pool.size[2] > 0 ? pool.size[1] : 0;
    move.vectors = Divisor(vectors);
    move.inner_size = Divisor(pool.size[2]);
    move.first_block = static_cast<unsigned>(blocks);
    blocks += ceil_div(pool.size[1] * pool.size[2] * vectors, kThreads);
  }
  args.row_blocks = Divisor(blocks);
  args.row_threads = blocks * kThreads;
  if (args.row_threads > INT32_MAX) {
    throw std::invalid_argument(
        "ssm_cuda: on CUDA, a slot's states must have fewer than 2^31 vectors");
  }
  args.mapping = update.mapping;
  args.rows = update.rows();
  args.y = update.scan.y;
  launch(move_rows_kernel<kScatters>, {args.rows.count * blocks, kThreads}, stream, args);
}

}  // namespace

States take_states(const UpdateParams& params, Workspace& workspace) {
  States states;
  for (const auto pool : kPools) {
    TensorView like = params.pools.*pool;
    like.size[0] = params.scan.shape.state_rows;
    like.dtype = DType::kFloat32;
    states.*pool = workspace.take_contiguous(like);
  }
  return states;
}

void run(const Gather& gather, NoPlan, void*, StreamHandle stream) {
  move_rows</*kScatters=*/false>(gather.update, gather.update.scan.in.initial, stream);
}

void run(const Scatter& scatter, NoPlan, void*, StreamHandle stream) {
  move_rows</*kScatters=*/true>(scatter.update, scatter.update.scan.final, stream);
}

}  // namespace ssm::cuda::mamba3_update

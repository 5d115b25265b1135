#include <algorithm>
#include <climits>

#include "cuda/chunk_scan/chunks.cuh"
#include "cuda/common/math.cuh"

namespace ssm::cuda::chunk_scan {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

struct ListArgs {
  ChunkTable table;
  Boundaries boundaries;
  int* starts;
  int rank_shift;  // The boundaries count tokens, each of which has 1 << rank_shift steps.
};

// Returns `total` plus the counts of the threads before this one, and then adds the counts of all
// threads to `total`. The whole block must call it.
__device__ int reserve(int count, int& total) {
  __shared__ int of_warp[kWarps];
  const int through = scan_warp(count);
  __syncthreads();  // The previous call has read the slots.
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warp[threadIdx.x / kWarpSize] = through;
  __syncthreads();  // Every warp has written its slot.
  int first = total + through - count;
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / kWarpSize) first += of_warp[warp];
    total += of_warp[warp];
  }
  return first;
}

__device__ __forceinline__ int count_chunks(int begin, int end) {
  return (end - begin + kChunkSteps - 1) / kChunkSteps;
}

// Lists the chunks of one sequence from `to` on, and returns where they end.
__device__ __forceinline__ Chunk* list_sequence(Chunk* to, int begin, int end, int row) {
  for (int start = begin; start < end; start += kChunkSteps) *to++ = {start, begin, end, row};
  return to;
}

// A block lists the sequences of one batch row, and then their chunks.
__global__ void __launch_bounds__(kThreads)
    list_chunks_kernel(const __grid_constant__ ListArgs args) {
  const ChunkTable& table = args.table;
  const Boundaries& boundaries = args.boundaries;
  int* starts = args.starts + blockIdx.x * (table.capacity + 1);
  int sequences = 0;
  for (int first = 0; first < boundaries.tiles; first += kThreads) {
    const int tile = first + threadIdx.x;
    uint32_t bits =
        boundaries.of_tile(blockIdx.x, tile, tile < boundaries.tiles).starts | (tile == 0);
    for (int at = reserve(__popc(bits), sequences); bits; bits &= bits - 1) {
      starts[at++] = (tile * kWarpSize + __ffs(bits) - 1) << args.rank_shift;
    }
  }
  if (threadIdx.x == 0) starts[sequences] = table.length;
  __syncthreads();  // All the starts are written.

  Chunk* list = table.list + blockIdx.x * table.capacity;
  int chunks = 0;
  for (int first = 0; first < sequences; first += kThreads) {
    const int sequence = first + threadIdx.x;
    const int begin = starts[min(sequence, sequences)];
    const int end = starts[min(sequence + 1, sequences)];
    const int row = boundaries.rows && begin < end ? boundaries.rows[begin >> args.rank_shift] : 0;
    list_sequence(list + reserve(count_chunks(begin, end), chunks), begin, end, row);
  }
  if (threadIdx.x == 0) table.counts[blockIdx.x] = chunks;
}

struct RouteArgs {
  ChunkTable table;
  Routes routes;
  int splits;
};

// A block has one batch row of a prefill, and a thread one of its rows at a time. The steps after
// the last offset count as one more row. With bad offsets no row has any steps.
__global__ void __launch_bounds__(kThreads)
    route_chunks_kernel(const __grid_constant__ RouteArgs args) {
  const ChunkTable& table = args.table;
  const Routes& routes = args.routes;
  const TensorView& offsets = routes.rows.cu_seqlens;
  const bool is_packed = offsets.rank >= 0;
  const bool is_bad = is_packed && offsets_are_bad(offsets, table.length);
  const int rows = is_packed ? routes.rows.count : 1;
  const auto segments_of = [&](int row) -> Segments {
    if (is_bad || row >= rows + is_packed) return {};
    if (row < rows) return routes.segments(blockIdx.x + row);
    return {load_index(offsets, rows * offsets.stride[0]), table.length, table.length};
  };
  const auto chunks_of = [](const Segments& steps) {
    return count_chunks(steps.begin, steps.cut) + count_chunks(steps.cut, steps.end);
  };

  int all_chunks = 0;
  for (int first = 0; args.splits > 1 && first <= rows; first += kThreads) {
    reserve(chunks_of(segments_of(first + threadIdx.x)), all_chunks);
  }
  const int split_size = args.splits > 1 ? split_chunks(all_chunks, args.splits) : INT_MAX;
  int chunks = 0;
  for (int first = 0; first <= rows; first += kThreads) {
    const int row = first + threadIdx.x;
    const Segments steps = segments_of(row);
    const int at = reserve(chunks_of(steps), chunks);
    if (row < rows) routes.route(blockIdx.x + row, steps, at, at + chunks_of(steps), split_size);
    if (table.capacity == 0) continue;
    Chunk* list = table.list + blockIdx.x * table.capacity + at;
    list = list_sequence(list, steps.begin, steps.cut, row < rows ? row : Boundaries::kNoRow);
    list_sequence(list, steps.cut, steps.end, routes.rows.count + row);
  }
  if (table.capacity > 0 && threadIdx.x == 0) table.counts[blockIdx.x] = chunks;
}

// Returns how many of a batch row's sequences may have a state.
int64_t stateful_sequences(const Problem& p) {
  return (p.in.sequences.cu_seqlens.present() ? p.shape.state_rows : 1) *
         (1 + p.keeps_checkpoints());
}

}  // namespace

int64_t expected_chunks(const Problem& p) {
  const Shape& s = p.shape;
  const Sequences& sequences = p.in.sequences;
  const int64_t whole = ceil_div(s.length, kChunkSteps);
  if (s.length == 0) return 0;
  if (sequences.cu_seqlens.present()) return whole + std::min(stateful_sequences(p), s.length);
  if (p.keeps_checkpoints()) return whole + 1;
  if (sequences.seq_idx.present()) return whole + whole / 8;
  if (p.period >= s.length) return whole;
  return s.length / p.period * ceil_div(p.period, kChunkSteps) +
         ceil_div(s.length % p.period, kChunkSteps);
}

Chunking::Chunking(const Problem& p, Workspace& workspace)
    : batch_(p.shape.batch), rank_shift_(p.rank_shift), sequences_(p.in.sequences) {
  const Shape& s = p.shape;
  if (std::max({s.batch, s.length, s.groups * tiles_per_group(s), s.head_dim, s.states}) >
      kMaxAxis) {
    throw std::invalid_argument("chunk_scan: on CUDA, each axis must be shorter than 2^31");
  }
  table_.length = static_cast<int>(s.length);
  if (!(sequences_.packed() || p.keeps_checkpoints()) || s.length == 0) {
    table_.period = static_cast<int>(std::min(p.period, s.length));
    table_.period_chunks = static_cast<int>(ceil_div(table_.period, kChunkSteps));
    table_.fixed_count = static_cast<int>(expected_chunks(p));
    return;
  }
  // Even with bad offsets, the row of a step is never below that of the step before. So there is at
  // most one sequence for each row, and two more that have no row.
  table_.outer_rows = sequences_.seq_idx.present();
  table_.capacity = table_.outer_rows ? s.length >> rank_shift_
                                      : s.length / kChunkSteps + stateful_sequences(p) + 2;
  table_.list = workspace.take<Chunk>(s.batch * table_.capacity);
  table_.counts = workspace.take<int>(s.batch);
  if (p.pool.present()) {
    table_.second_segments = static_cast<int>(s.state_rows);
    return;
  }
  boundaries_ = Boundaries(sequences_, batch_, s.length >> rank_shift_, workspace);
  starts_ = workspace.take<int>(s.batch * (table_.capacity + 1));
}

void Chunking::fill(StreamHandle stream) const {
  if (table_.capacity == 0) return;
  find_boundaries(boundaries_, sequences_, batch_, table_.length >> rank_shift_, /*reverse=*/false,
                  stream);
  launch(list_chunks_kernel, {batch_, kThreads}, stream,
         ListArgs{table_, boundaries_, starts_, rank_shift_});
}

void Chunking::fill_and_route(const Routes& routes, int splits, StreamHandle stream) const {
  launch(route_chunks_kernel, {batch_, kThreads}, stream, RouteArgs{table_, routes, splits});
}

}  // namespace ssm::cuda::chunk_scan

// Where the chunks lie. Each sequence starts a chunk of its own, so no product mixes two sequences.
// In a prefill each segment of a row (common/pool_routes.cuh) is such a sequence. Its number is the
// batch row plus Chunk::row.
#pragma once

#include <climits>

#include "cuda/chunk_scan/plan.h"
#include "cuda/chunk_scan/problem.h"
#include "cuda/common/pool_routes.cuh"

namespace ssm::cuda::chunk_scan {

inline constexpr int64_t kMaxAxis =
    INT_MAX - 1024;  // The kernels count in ints, with some padding.

struct alignas(16) Chunk {
  int start;
  int sequence_start, sequence_end;
  int row;  // The sequence's number among its batch row's states, or Boundaries::kNoRow.

  __device__ __forceinline__ int steps() const { return min(sequence_end - start, kChunkSteps); }

  // Returns how many chunks of its sequence a scan in this direction meets before it.
  __device__ __forceinline__ int preceded_by(bool reverse) const {
    return static_cast<unsigned>(reverse ? sequence_end - start - 1 : start - sequence_start) /
           kChunkSteps;
  }
  __device__ __forceinline__ bool opens(bool reverse) const { return preceded_by(reverse) == 0; }
  __device__ __forceinline__ bool closes(bool reverse) const { return opens(!reverse); }
};

// The chunks of every batch row. Packed sequences have a list, and other chunks are computed.
struct ChunkTable {
  int length = 0;

  // Without a list, every sequence but the last has `period` steps.
  int period = 1, period_chunks = 1, fixed_count = 0;

  Chunk* list = nullptr;  // (batch, capacity)
  int* counts = nullptr;  // (batch,)
  int64_t capacity = 0;
  bool outer_rows = false;        // Under seq_idx, only the two ends of a batch row have a state.
  int second_segments = INT_MAX;  // The sequences from this row on follow a pool's checkpoint.

  // Returns whether the chunk's sequence goes on from the state of the one before.
  __device__ __forceinline__ bool continues(const Chunk& chunk) const {
    return chunk.row >= second_segments;
  }

  // Returns whether a scan in this direction takes a new state at the chunk.
  __device__ __forceinline__ bool restarts(const Chunk& chunk, bool reverse) const {
    return chunk.opens(reverse) && !continues(chunk);
  }

  __device__ __forceinline__ int count(int batch) const {
    return list ? counts[batch] : fixed_count;
  }

  __device__ __forceinline__ Chunk at(int batch, int index) const {
    if (list) {
      const int4 words = __ldg(reinterpret_cast<const int4*>(list + batch * capacity + index));
      return {words.x, words.y, words.z, words.w};
    }
    if (period >= length) return {index * kChunkSteps, 0, length, 0};
    const int row = index / period_chunks, first = row * period;
    return {first + index % period_chunks * kChunkSteps, first, first + min(period, length - first),
            row};
  }

  // These return the row of the state with which a scan enters or leaves the chunk's sequence, or
  // kNoRow.
  __device__ __forceinline__ int entry_row(const Chunk& chunk, bool reverse) const {
    const bool outermost = reverse ? chunk.sequence_end == length : chunk.sequence_start == 0;
    return outer_rows && !outermost ? Boundaries::kNoRow : chunk.row;
  }
  __device__ __forceinline__ int exit_row(const Chunk& chunk, bool reverse) const {
    return entry_row(chunk, !reverse);
  }
};

__device__ __forceinline__ int split_chunks(int count, int splits) {
  return (count + splits - 1) / splits;
}

// The chunks of one split of a batch row. Their positions count in the direction of the scan.
struct ChunkRange {
  int batch, count, begin, end;
  bool reverse;

  __device__ __forceinline__ ChunkRange(const ChunkTable& table, int batch, int split, int splits,
                                        bool reverse)
      : batch(batch), count(table.count(batch)), reverse(reverse) {
    const int each = split_chunks(count, splits);
    begin = min(split * each, count);
    end = min(begin + each, count);
  }

  __device__ __forceinline__ void keep_part(int part, int parts) {
    const int each = split_chunks(end - begin, parts);
    begin = min(begin + part * each, end);
    end = min(begin + each, end);
  }

  __device__ __forceinline__ Chunk at(const ChunkTable& table, int position) const {
    return table.at(batch, reverse ? count - 1 - position : position);
  }

  // Moves `chunk` to `position`, which is the next one forward in time. Within a sequence that
  // needs no look at the table. After each look it calls `found`. Start with an empty chunk.
  template <typename Found>
  __device__ __forceinline__ void move_on(Chunk& chunk, const ChunkTable& table, int position,
                                          Found found) const {
    if (__builtin_expect(chunk.sequence_end - chunk.start <= kChunkSteps, false)) {
      chunk = at(table, position);
      found();
    } else {
      chunk.start += kChunkSteps;
    }
  }

  __device__ __forceinline__ void move_on(Chunk& chunk, const ChunkTable& table,
                                          int position) const {
    move_on(chunk, table, position, [] {});
  }
};

// Returns the chunks of a batch row that a grid is sized for. With packed sequences there may be
// more, and blocks then loop.
int64_t expected_chunks(const Problem& problem);

// Owns the memory of a ChunkTable, and launches the kernels that fill it.
class Chunking {
 public:
  Chunking(const Problem& problem, Workspace& workspace);

  const ChunkTable& table() const { return table_; }
  void fill(StreamHandle stream) const;

  // A prefill calls this in place of `fill`. It routes the rows as well.
  void fill_and_route(const Routes& routes, int splits, StreamHandle stream) const;

 private:
  int64_t batch_;
  int rank_shift_;
  Sequences sequences_;
  Boundaries boundaries_;
  ChunkTable table_;
  int* starts_ = nullptr;  // (batch, capacity + 1): where each sequence starts.
};

}  // namespace ssm::cuda::chunk_scan

// The definition of sequence boundaries on the GPU.
//
// A small kernel turns seq_idx or cu_seqlens into bit masks, one pair for 32 steps, so that a scan
// pays one load a tile. Steps are numbered by position: their order in the scan, over the length
// rounded up to 32. A reverse scan therefore meets its padding first.
#pragma once

#include "cuda/common/edges.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/view.cuh"
#include "params/recurrence.h"
#include "params/workspace.h"

namespace ssm::cuda {

__device__ __forceinline__ int64_t load_index(const TensorView& view, int64_t offset) {
  return view.dtype == DType::kInt64 ? static_cast<const int64_t*>(view.data)[offset]
                                     : static_cast<const int32_t*>(view.data)[offset];
}

struct Boundaries {
  static constexpr int kNoRow = -1;

  // Its shape is (batch, tiles). It is null unless the sequences are packed.
  Edges* edges = nullptr;
  // It has the state row of each position. It is null without cu_seqlens or a pool's checkpoints.
  int32_t* rows = nullptr;
  int64_t tiles = 0;

  Boundaries() = default;
  Boundaries(const Sequences& sequences, int64_t batch, int64_t length, Workspace& workspace)
      : tiles(ceil_div(length, kWarpSize)) {
    if (sequences.packed()) edges = workspace.take<Edges>(batch * tiles);
    if (sequences.cu_seqlens.present()) rows = workspace.take<int32_t>(tiles * kWarpSize);
  }

  __device__ __forceinline__ const Edges* at(int64_t batch, int tile) const {
    return edges + batch * tiles + tile;
  }

  __device__ __forceinline__ Edges of_tile(int64_t batch, int tile, bool exists) const {
    return edges && exists ? *at(batch, tile) : Edges{};
  }

  // Returns the row of the initial and final states that serves an edge. With kNoRow, the state
  // starts from zero and is dropped at the end.
  __device__ __forceinline__ int row_at(int tile, int position, int batch = 0) const {
    return rows ? rows[(batch * tiles + tile) * kWarpSize + position] : kNoRow;
  }
};

// Returns the sequence whose offsets enclose `step`.
__device__ inline int64_t search_row(const TensorView& offsets, int64_t step) {
  int64_t low = 0, high = offsets.size[0];
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (load_index(offsets, middle * offsets.stride[0]) <= step) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low == 0 || low == offsets.size[0] ? Boundaries::kNoRow : low - 1;
}

// Offsets are bad if they do not start at zero, if they fall, or if they exceed the length. Every
// thread of the block calls this.
__device__ __forceinline__ bool offsets_are_bad(const TensorView& cu_seqlens, int64_t length) {
  const auto offset = [&](int64_t i) { return load_index(cu_seqlens, i * cu_seqlens.stride[0]); };
  bool bad = false;
  for (int64_t i = threadIdx.x; i < cu_seqlens.size[0]; i += blockDim.x) {
    const int64_t own = offset(i);
    bad |= i == 0 ? own != 0 : own < offset(i - 1) || own > length;
  }
  return __syncthreads_or(bad);
}

// A SequenceRange is the steps that belong to one state row.
struct SequenceRange {
  int64_t batch, begin, length;
};

// The range lies inside the batch row, whatever the offsets are.
__device__ __forceinline__ SequenceRange sequence_range(const TensorView& cu_seqlens, int64_t row,
                                                        int64_t length) {
  if (cu_seqlens.rank < 0) return {row, 0, length};
  const int64_t first = load_index(cu_seqlens, row * cu_seqlens.stride[0]);
  const int64_t last = load_index(cu_seqlens, (row + 1) * cu_seqlens.stride[0]);
  const int64_t begin = min(max(first, int64_t{0}), length);
  return {0, begin, min(max(last, begin), length) - begin};
}

// Fills `boundaries`. Even bad offsets give rows that exist. A step outside all the offsets belongs
// to no row.
void find_boundaries(const Boundaries& boundaries, const Sequences& sequences, int64_t batch,
                     int64_t length, bool reverse, StreamHandle stream);

// Copies states of three axes, or zeros if `from` is absent. No scan visits an empty sequence, so
// this is how its state passes through.
void copy_states(const TensorView& to, const TensorView& from, StreamHandle stream);

}  // namespace ssm::cuda

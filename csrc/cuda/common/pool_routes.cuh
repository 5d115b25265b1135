// How a scan of whole sequences works in place on a pool.
//
// A row is one segment of steps, or two if its checkpoint lies before its end. Row r has the
// segments r and rows + r. The second goes on from the state in the registers, so a scan only needs
// to know the location from which a row starts, and the one that takes each segment's last state.
// A small kernel fills those two tables from the slot mapping, by calling Routes::route.
//
// A location is a slot of the pool, or a spare state in the workspace. Spares have two uses:
//
//   - Where time is split, the block with a row's end may run before the one with its start. If the
//     row writes the slot that it reads, its final state therefore waits in a spare.
//   - If the scan cannot address the pool, all the states are staged in spares.
//
// What is left after the scan is a list of moves: out of the spares, through the rows without
// steps, and from a checkpoint at a row's end to its final slot. The same list fills the outputs of
// rows that are padding or refused.
#pragma once

#include "cuda/common/sequences.cuh"
#include "params/pool.h"

namespace ssm::cuda {

// A state from here is zero, and a state that goes here is dropped.
inline constexpr int64_t kNowhere = Boundaries::kNoRow;
static_assert(kNowhere == SlotMapping::kNone);

// The locations below kNowhere are the spares. This turns an index into a location, and back.
__device__ __forceinline__ int64_t spare(int64_t index) { return kNowhere - 1 - index; }
__device__ __forceinline__ bool is_spare(int64_t location) { return location < kNowhere; }

// The location of each segment's state. Without a table, as in a plain scan, it is the segment.
struct Locations {
  int64_t* table = nullptr;

  __device__ __forceinline__ int64_t of(int segment) const {
    return table && segment != Boundaries::kNoRow ? table[segment] : segment;
  }
};

// A move to kOutput fills the output of a row without a source, which is then in `from`.
struct Move {
  static constexpr int64_t kOutput = INT64_MAX;

  int64_t from = kNowhere, to = kNowhere;
};

// A row's steps are [begin, end), and those from `cut` on are its second segment.
struct Segments {
  int64_t begin, cut, end;
  bool keeps_checkpoint;
};

struct Routes {
  SlotMapping mapping;
  PoolRows rows{};
  Locations entries, exits;
  Move* before = nullptr;      // (rows,), if the states are staged.
  Move* after = nullptr;       // (2 * rows,)
  bool spares_by_row = false;  // Otherwise each split but the last has a spare.

  __device__ __forceinline__ Segments segments(int64_t row) const {
    const SequenceRange range = sequence_range(rows.cu_seqlens, row, rows.length);
    const int64_t offset = mapping.source(row) >= 0 ? mapping.checkpoint_offset(row) : 0;
    return {range.begin, range.begin + (offset ? offset : range.length), range.begin + range.length,
            offset != 0};
  }

  // Fills the tables for one row. It has the positions [first, end) of its batch row, and a split
  // has `split_size` of them.
  __device__ __forceinline__ void route(int64_t row, const Segments& steps, int64_t first,
                                        int64_t end, int64_t split_size) const {
    const int64_t source = mapping.source(row), second = rows.count + row;
    const int64_t from = source >= 0 && mapping.resumes(row) ? source : kNowhere;
    const int64_t to = source >= 0 ? mapping.target(row, source) : kNowhere;
    entries.table[row] = before && from != kNowhere ? spare(row) : from;
    entries.table[second] = kNowhere;
    if (before) before[row] = {from, entries.table[row]};
    after[second] = {};
    if (steps.begin == steps.end) {
      exits.table[row] = exits.table[second] = kNowhere;
      after[row] = from == to ? Move{} : Move{from, to};
      return;
    }

    const int64_t split = first / split_size;
    const bool spans_splits = end > (split + 1) * split_size;
    const auto leave = [&](int64_t segment, int64_t slot) {
      int64_t location = slot;
      if (slot != kNowhere && before) {
        location = spare(rows.count + segment);
      } else if (slot != kNowhere && slot == from && spans_splits) {
        location = spare(spares_by_row ? row : split);
      }
      exits.table[segment] = location;
      after[segment] = is_spare(location) ? Move{location, slot} : Move{};
    };
    const bool is_cut = steps.cut < steps.end;
    leave(row, steps.keeps_checkpoint ? mapping.checkpoint(row) : to);
    leave(second, is_cut ? to : kNowhere);
    if (source < 0) after[row] = {source, Move::kOutput};
    if (steps.keeps_checkpoint && !is_cut) after[second] = {exits.table[row], to};
  }
};

// Owns the memory of the routes and the spares, and makes the moves.
class PoolRouter {
 public:
  // The pool is (slots, H, P, N). Staged states are float32, with N padded to whole vectors.
  PoolRouter(const TensorView& pool, const SlotMapping& mapping, const PoolRows& rows,
             int64_t splits, bool stages, Workspace& workspace);

  const Routes& routes() const { return routes_; }
  const TensorView& spares() const { return spares_; }

  // This comes between the routing and the scan.
  void stage(StreamHandle stream) const;

  // This follows the scan. It also fills the output, which is (batch, length, H, P), of each row
  // that has no source.
  void finish(const TensorView& y, StreamHandle stream) const;

 private:
  void move(const Move* moves, int64_t count, const TensorView& y, StreamHandle stream) const;

  TensorView pool_, spares_;
  Routes routes_;
};

}  // namespace ssm::cuda

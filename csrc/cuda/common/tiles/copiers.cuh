// Two ways to move tiles between global and shared memory, behind the same calls. They are made by
// a block's first warpgroup, in kCrews crews that each do a share of the copies. A crew consists of
// the threads for which serves() holds. Each crew's commit() arrives at the barrier, whose phase
// ends once all their loads have landed.
#pragma once

#include "cuda/common/tiles/rows.cuh"
#include "cuda/common/tiles/tile.cuh"
#include "cuda/ptx/memory.cuh"

namespace ssm::cuda::tiles {

inline constexpr int kMostPadding = kSide * kSide * sizeof(float);
static __device__ const uint4 zero_page[kMostPadding / kPieceBytes] = {};

class BulkCopier {
 public:
  // A copy takes its thread some hundred cycles to start, so each warp has one that does.
  static constexpr int kCrews = kGroupWarps, kArrivals = kCrews;

  static __device__ __forceinline__ int crew() { return uniform(warp_in_group()); }
  static __device__ __forceinline__ bool serves() { return ptx::elect_lane(); }

  __device__ __forceinline__ explicit BulkCopier(ptx::Barrier& barrier) : barrier_(barrier) {}

  // A transposed tile is one of a turned tensor.
  template <typename T, bool kTurned>
  __device__ __forceinline__ void load(Tile<T, Layout::kSwizzled, kTurned> to, const Rows& from,
                                       const Box& box) {
    if (box.column >= from.width) return load(to.data, nullptr, 0, Tile<T>::kBytes);
    ptx::load_box(to.data, from.map, corner<kTurned>(box).at, barrier_);
    bytes_ += Tile<T>::kBytes;
  }

  // Zeros follow the `bytes`, up to `padded`.
  __device__ __forceinline__ void load(void* to, const void* from, int bytes, int padded) {
    if (bytes > 0) ptx::load_bytes(to, from, bytes, barrier_);
    if (bytes < padded) {
      ptx::load_bytes(static_cast<char*>(to) + bytes, zero_page, padded - bytes, barrier_);
    }
    bytes_ += padded;
  }

  __device__ __forceinline__ void commit() { barrier_.arrive_expecting(bytes_); }

  template <typename T, bool kTurned>
  static __device__ __forceinline__ void store(const Rows& to, const Box& box,
                                               Tile<T, Layout::kSwizzled, kTurned> from) {
    ptx::store_box(to.map, corner<kTurned>(box).at, from.data);
  }

  // After this, the tiles that were stored may be loaded again.
  static __device__ __forceinline__ void finish_stores() { ptx::wait_for_bulk_stores(); }

 private:
  struct Corner {
    int at[5];
  };

  template <bool kTurned>
  static __device__ __forceinline__ Corner corner(const Box& box) {
    if constexpr (kTurned) return {{box.start, box.column, box.head, box.batch, 0}};
    return {{box.column, kSide - box.steps, box.start + box.steps, box.head, box.batch}};
  }

  ptx::Barrier& barrier_;
  int bytes_ = 0;
};

class ThreadCopier {
 public:
  static constexpr int kThreads = kGroupThreads, kCrews = 1, kArrivals = kThreads;

  static __device__ __forceinline__ int crew() { return 0; }
  static __device__ __forceinline__ bool serves() { return true; }

  __device__ __forceinline__ explicit ThreadCopier(ptx::Barrier& barrier) : barrier_(barrier) {}

  template <typename T>
  __device__ __forceinline__ void load(Tile<T> to, const Rows& from, const Box& box) {
    each_piece(to, from, box, [&](uint4* shared, const uint4* global, bool exists) {
      ptx::copy_async_or_zero(shared, exists ? global : zero_page, exists);
    });
  }

  __device__ __forceinline__ void load(void* to, const void* from, int bytes, int padded) {
    for (int i = threadIdx.x; i * kPieceBytes < padded; i += kThreads) {
      const bool exists = i * kPieceBytes < bytes;
      ptx::copy_async_or_zero(static_cast<uint4*>(to) + i,
                              exists ? static_cast<const uint4*>(from) + i : zero_page, exists);
    }
  }

  __device__ __forceinline__ void commit() { barrier_.arrive_after_copies(); }

  template <typename T>
  static __device__ __forceinline__ void store(const Rows& to, const Box& box, Tile<T> from) {
    each_piece(from, to, box, [](const uint4* shared, uint4* global, bool exists) {
      ptx::store_if(global, *shared, exists);
    });
  }

  // A thread loads the same pieces that it stored.
  static __device__ __forceinline__ void finish_stores() {}

 private:
  template <typename T, typename Body>
  static __device__ __forceinline__ void each_piece(Tile<T> tile, const Rows& rows, const Box& box,
                                                    Body body) {
    constexpr int kPiece = kPieceBytes / sizeof(T), kRowPieces = kSide / kPiece;
    constexpr int kRowsAtOnce = kThreads / kRowPieces;
    const int row = threadIdx.x / kRowPieces, column = threadIdx.x % kRowPieces * kPiece;
    const int steps = box.column + column < rows.width ? box.steps : 0;
    char* global = rows.data + box.batch * rows.batch_bytes + (box.start + row) * rows.step_bytes +
                   box.head * rows.head_bytes + (box.column + column) * sizeof(T);
    unrolled<kSide / kRowsAtOnce>([&](int i) {
      body(tile.template at<uint4>(row, column, i * kRowsAtOnce),
           reinterpret_cast<uint4*>(global + i * kRowsAtOnce * rows.step_bytes),
           row + i * kRowsAtOnce < steps);
    });
  }

  ptx::Barrier& barrier_;
};

}  // namespace ssm::cuda::tiles

// Two ways to move tiles between global and shared memory, behind the same calls. Only a block's
// first warpgroup, its producer, uses them.
//
// The producer consists of kIssuers issuers, among which a kernel shares out its copies. With TMA
// an issuer is the elected lane of one warp. With cp.async the whole warpgroup is the only issuer.
// An issuer makes a copier on a stage's `full` barrier, starts its loads, and calls commit(). The
// barrier's phase completes once the loads of all the issuers have landed.
#pragma once

#include "cuda/common/tiles/split.cuh"
#include "cuda/common/tiles/tiled_tensor.cuh"
#include "cuda/ptx/memory.cuh"

namespace ssm::cuda::tiles {

// Padding is copied from these zeros. The most is a zero state of two tiles.
inline constexpr int kMaxPadding = 2 * Tile<float>::kBytes;
static __device__ const uint4 zero_page[kMaxPadding / kAccessBytes] = {};

// Loads a tile of an OperandTensor.
template <typename Copier, typename AnyTile>
__device__ __forceinline__ void load_operand(Copier& copier, AnyTile to, const TiledTensor& from,
                                             Box box) {
  if constexpr (std::is_same_v<AnyTile, SplitTile<>>) {
    box.head *= 2;
    copier.load(to.high(), from, box);
    box.head += 1;
    copier.load(to.low(), from, box);
  } else {
    copier.load(to, from, box);
  }
}

class TmaCopier {
 public:
  // A thread takes some hundred cycles to start a copy, so each warp has an issuer.
  static constexpr int kIssuers = kWarpgroupWarps;
  static constexpr int kArrivals = kIssuers;

  static __device__ __forceinline__ int issuer() { return warp_uniform(warp_in_warpgroup()); }
  static __device__ __forceinline__ bool is_elected() { return ptx::elect_lane(); }

  __device__ __forceinline__ explicit TmaCopier(ptx::MBarrier& barrier) : barrier_(barrier) {}

  // A time-major tensor fills a transposed tile. A box that lies wholly outside its tensor must not
  // reach TMA (see tiled_tensor.cu).
  template <typename T, bool kTimeMajor>
  __device__ __forceinline__ void load(Tile<T, Layout::kSwizzled, kTimeMajor> to,
                                       const TiledTensor& from, const Box& box) {
    each_swizzled_box(to, from, box, [&](char* data, const Box& part) {
      if (part.column >= from.width) return load(data, nullptr, 0, kBoxBytes);
      ptx::tma_load(data, from.map, corner<kTimeMajor>(part).at, barrier_);
      bytes_ += kBoxBytes;
    });
  }

  // Loads `bytes` contiguous bytes, and then zeros up to `padded`.
  __device__ __forceinline__ void load(void* to, const void* from, int bytes, int padded) {
    if (bytes > 0) ptx::tma_load_1d(to, from, bytes, barrier_);
    if (bytes < padded) {
      ptx::tma_load_1d(static_cast<char*>(to) + bytes, zero_page, padded - bytes, barrier_);
    }
    bytes_ += padded;
  }

  __device__ __forceinline__ void commit() { barrier_.arrive_expecting(bytes_); }

  template <typename T, bool kTimeMajor>
  static __device__ __forceinline__ void store(const TiledTensor& to, const Box& box,
                                               Tile<T, Layout::kSwizzled, kTimeMajor> from) {
    each_swizzled_box(from, to, box, [&](const char* data, const Box& part) {
      if (kIsFloat<T> && part.column >= to.width) return;
      ptx::tma_store(to.map, corner<kTimeMajor>(part).at, data);
    });
  }

  // Waits until the tiles that this thread stored may be overwritten.
  static __device__ __forceinline__ void finish_stores() { ptx::tma_store_wait(); }

 private:
  static constexpr int kBoxBytes = kTileSize * kSwizzleBytes;

  // A row of the swizzle has 32 floats, so a float32 tensor needs two copies for a tile.
  template <typename AnyTile, typename Body>
  static __device__ __forceinline__ void each_swizzled_box(AnyTile tile, const TiledTensor& tensor,
                                                           Box box, Body body) {
    body(tile.data, box);
    if (!kIsFloat<typename AnyTile::Element> || tensor.dtype != DType::kFloat32) return;
    box.column += kTileSize / 2;
    body(tile.data + kBoxBytes, box);
  }

  struct Corner {
    int at[5];
  };

  // Returns the box's coordinates on the axes that tiled_tensor.cu gives the tensor map.
  template <bool kTimeMajor>
  static __device__ __forceinline__ Corner corner(const Box& box) {
    if constexpr (kTimeMajor) return {{box.start, box.column, box.head, box.batch, 0}};
    return {{box.column, kTileSize - box.steps, box.start + box.steps, box.head, box.batch}};
  }

  ptx::MBarrier& barrier_;
  int bytes_ = 0;
};

class CpAsyncCopier {
 public:
  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kIssuers = 1;
  static constexpr int kArrivals = kThreads;

  static __device__ __forceinline__ int issuer() { return 0; }
  static __device__ __forceinline__ bool is_elected() { return true; }

  __device__ __forceinline__ explicit CpAsyncCopier(ptx::MBarrier& barrier) : barrier_(barrier) {}

  template <typename T>
  __device__ __forceinline__ void load(Tile<T> to, const TiledTensor& from, const Box& box) {
    each_vector(to, from, box, [&](uint4* shared, const uint4* global, bool exists) {
      ptx::copy_async_or_zero(shared, exists ? global : zero_page, exists);
    });
  }

  __device__ __forceinline__ void load(void* to, const void* from, int bytes, int padded) {
    for (int i = threadIdx.x; i * kAccessBytes < padded; i += kThreads) {
      const bool exists = i * kAccessBytes < bytes;
      ptx::copy_async_or_zero(static_cast<uint4*>(to) + i,
                              exists ? static_cast<const uint4*>(from) + i : zero_page, exists);
    }
  }

  __device__ __forceinline__ void commit() { barrier_.arrive_after_copies(); }

  template <typename T>
  static __device__ __forceinline__ void store(const TiledTensor& to, const Box& box,
                                               Tile<T> from) {
    each_vector(from, to, box, [](const uint4* shared, uint4* global, bool exists) {
      ptx::store_if(global, *shared, exists);
    });
    // The next load may have another type, and give these vectors to other threads.
    if constexpr (kIsFloat<T>) sync_warpgroup();
  }

  // No wait is needed, because a thread overwrites only the vectors that it has itself stored.
  static __device__ __forceinline__ void finish_stores() {}

 private:
  template <typename T, typename Body>
  static __device__ __forceinline__ void each_vector(Tile<T> tile, const TiledTensor& tensor,
                                                     const Box& box, Body body) {
    if constexpr (kIsFloat<T>) {
      if (tensor.dtype != DType::kFloat32) {
        return each_vector(Tile<Part>{tile.data}, tensor, box, body);
      }
    }
    constexpr int kVectorSize = kAccessBytes / sizeof(T);
    constexpr int kRowVectors = kTileSize / kVectorSize;
    constexpr int kRowsAtOnce = kThreads / kRowVectors;
    const int row = threadIdx.x / kRowVectors;
    const int column = threadIdx.x % kRowVectors * kVectorSize;
    const int steps = box.column + column < tensor.width ? box.steps : 0;
    char* global = tensor.data + box.batch * tensor.batch_bytes +
                   (box.start + row) * tensor.step_bytes + box.head * tensor.head_bytes +
                   (box.column + column) * sizeof(T);
    unrolled<kTileSize / kRowsAtOnce>([&](int i) {
      body(tile.template at<uint4>(row, column, i * kRowsAtOnce),
           reinterpret_cast<uint4*>(global + i * kRowsAtOnce * tensor.step_bytes),
           row + i * kRowsAtOnce < steps);
    });
  }

  ptx::MBarrier& barrier_;
};

}  // namespace ssm::cuda::tiles

// Iterators over a thread's vectors of one activation, from tile to tile.
#pragma once

#include "cuda/common/dt.cuh"
#include "cuda/selective_scan/block.cuh"

namespace ssm::cuda::selective_scan {

// This is a PackedIo that reverses every vector. That only renames registers.
template <typename Packed>
struct FlippedIo : Packed {
  template <typename View>
  static __device__ __forceinline__ void widen(FloatVector& out, const typename Packed::Raw& raw,
                                               const View& view, int count, bool) {
    Packed::widen(out, raw, view, count, false);
    GenericIo::reverse(out);
  }

  static __device__ __forceinline__ void store(char* at, FloatVector& values, const TiledView& view,
                                               int count, bool) {
    GenericIo::reverse(values);
    Packed::store(at, values, view, count, false);
  }
};

// Coords locates a thread's vectors in a kernel's two orders. Whatever the variant fixes is a
// constant here, and costs no branch.
template <typename V>
struct Coords {
  VectorCoord x, dt;

  __device__ __forceinline__ Coords(const ScanArgs& args, int panel = 0)
      : x({V::kAlongTime, V::Io::kPacked || args.order.lanes_follow}, args.reverse, panel),
        dt(V::kOneOrder ? x : VectorCoord(args.dt_order, args.reverse, panel)) {}
};

// In these functions `steps` is the length of the current tile. Vectors outside it, or outside the
// block's channels, are skipped.
template <typename Io>
struct TileIterator {
  const TiledView& tensor;
  VectorCoord coord;
  int channels;
  char* at;

  __device__ __forceinline__ TileIterator(const ScanArgs& args, const TiledView& tensor,
                                          const Block& block, const VectorCoord& coord, int tile)
      : tensor(tensor), coord(coord) {
    seek(args, block, tile);
  }

  __device__ __forceinline__ void seek(const ScanArgs& args, const Block& block, int tile) {
    channels = block.channels;
    const int64_t tile_in_memory = args.reverse ? args.tiles - 1 - tile : tile;
    at = ptx::opaque(tensor.bytes() + block.batch * tensor.stride[kBatchAxis] +
                     (block.first_channel + coord.row) * tensor.stride[kChannelAxis] +
                     (tile_in_memory * kTileSteps + coord.step) * tensor.stride[kStepAxis]);
  }

  __device__ __forceinline__ bool present() const { return tensor.data != nullptr; }

  __device__ __forceinline__ void advance(int direction) {
    at = ptx::opaque(at + direction * tensor.stride[kTileAxis]);
  }

  __device__ __forceinline__ int count(int steps) const { return coord.count<Io>(channels, steps); }

  __device__ __forceinline__ void load(typename Io::Raw& raw, int steps) const {
    Io::load(raw, at, tensor, count(steps));
  }

  __device__ __forceinline__ void widen(FloatVector& out, const typename Io::Raw& raw,
                                        int steps) const {
    Io::widen(out, raw, tensor, count(steps), coord.flip);
  }

  __device__ __forceinline__ void store(FloatVector& values, int steps) const {
    Io::store(at, values, tensor, count(steps), coord.flip);
  }
};

// The values can be read after the block's next barrier.
template <int kChannels>
__device__ __forceinline__ void ChannelParams<kChannels>::load(const ScanArgs& args,
                                                               const Block& block) {
  const int row = threadIdx.x;
  if (row >= kChannels) return;
  D[row] = row < block.channels ? args.D.load(block.first_channel + row) : 0.0f;
  dt_bias[row] = row < block.channels ? args.dt_bias.load(block.first_channel + row) : 0.0f;
}

// Computes dt as the scan uses it, and its derivative.
template <typename Io>
__device__ __forceinline__ void prepare_dt(FloatVector& dt, FloatVector& slope,
                                           const TileIterator<Io>& iterator,
                                           const typename Io::Raw& raw, int steps,
                                           const DtTransform& transform, const float* dt_bias) {
  FloatVector bias;
  iterator.coord.per_row(bias, dt_bias);
  iterator.widen(dt, raw, steps);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) dt[i] += bias[i];
  transform_dt(transform, dt, slope);
}

}  // namespace ssm::cuda::selective_scan

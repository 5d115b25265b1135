// Iterators over a thread's vectors of one activation, from tile to tile.
#pragma once

#include "cuda/common/dt.cuh"
#include "cuda/selective_scan/block.cuh"

namespace ssm::cuda::selective_scan {

// This is a PackedIo that reverses every vector. That only renames registers.
template <typename Packed>
struct FlippedIo : Packed {
  static __device__ __forceinline__ void widen(FloatVector& out, const typename Packed::Raw& raw,
                                               const TiledView& view, int count, bool) {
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

  __device__ __forceinline__ Coords(const ScanArgs& args)
      : x({V::kAlongTime, V::Io::kPacked || args.order.lanes_follow}, args.reverse),
        dt(V::kOneOrder ? x : VectorCoord(args.dt_order, args.reverse)) {}
};

// In these functions `steps` is the length of the current tile. Vectors outside it, or outside the
// block's channels, are skipped.
template <typename Io>
struct InputIterator {
  const TiledView& tensor;
  VectorCoord coord;
  int channels;
  char* at;

  __device__ __forceinline__ InputIterator(const ScanArgs& args, const TiledView& tensor,
                                           const Block& block, const VectorCoord& coord, int tile)
      : tensor(tensor), coord(coord), channels(block.channels) {
    const int64_t tile_in_memory = args.reverse ? args.tiles - 1 - tile : tile;
    at = ptx::opaque(tensor.bytes() + block.batch * tensor.stride[kBatchAxis] +
                     (block.first_channel + coord.row) * tensor.stride[kChannelAxis] +
                     (tile_in_memory * kTileSteps + coord.step) * tensor.stride[kStepAxis]);
  }

  __device__ __forceinline__ bool present() const { return tensor.data != nullptr; }

  __device__ __forceinline__ void advance(int direction) {
    at = ptx::opaque(at + direction * tensor.stride[kTileAxis]);
  }

  __device__ __forceinline__ int count(int steps, int panel = 0) const {
    return coord.count<Io>(channels - panel * kPanelRows, steps);
  }

  __device__ __forceinline__ char* address(int panel) const {
    return at + panel * kPanelRows * tensor.stride[kChannelAxis];
  }

  __device__ __forceinline__ void load(typename Io::Raw& raw, int steps, int panel = 0) const {
    Io::load(raw, address(panel), tensor, count(steps, panel));
  }

  __device__ __forceinline__ void widen(FloatVector& out, const typename Io::Raw& raw, int steps,
                                        int panel = 0) const {
    Io::widen(out, raw, tensor, count(steps, panel), coord.flip);
  }

  // Vectors that are not contiguous are interleaved with those of other threads, so one element
  // from each thread reaches every cache line.
  __device__ __forceinline__ void prefetch(int steps, int panel) const {
    const int element = Io::kPacked ? 0 : (coord.along_time ? coord.row : coord.step) % kVectorSize;
    if (element < count(steps, panel)) {
      ptx::prefetch_l2(address(panel) + element * tensor.step());
    }
  }
};

template <typename Io>
struct OutputIterator : InputIterator<Io> {
  InputIterator<Io> addend;  // It is float32, so only GenericIo ever has one.

  __device__ __forceinline__ OutputIterator(const ScanArgs& args, const Output& output,
                                            const Block& block, const VectorCoord& coord, int tile)
      : InputIterator<Io>(args, output.to, block, coord, tile),
        addend(args, output.addend, block, coord, tile) {}

  __device__ __forceinline__ void advance(int direction) {
    InputIterator<Io>::advance(direction);
    if constexpr (!Io::kPacked) addend.advance(direction);
  }

  // `add_earlier` waits for its load, so a kernel calls this a tile's work before.
  __device__ __forceinline__ void prefetch_earlier(int steps, int panel = 0) const {
    if (!Io::kPacked && addend.present()) addend.prefetch(steps, panel);
  }

  // Adds the sum of the state tiles before. Earlier launches wrote it, and this thread alone
  // overwrites these elements of it.
  __device__ __forceinline__ void add_earlier(FloatVector& values, int steps, int panel = 0) const {
    if (Io::kPacked || !addend.present()) return;
    typename Io::Raw raw;
    FloatVector sum;
    addend.load(raw, steps, panel);
    addend.widen(sum, raw, steps, panel);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] += sum[i];
  }

  __device__ __forceinline__ void store(FloatVector& values, int steps, int panel = 0) const {
    Io::store(this->address(panel), values, this->tensor, this->count(steps, panel),
              this->coord.flip);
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
                                           const InputIterator<Io>& iterator,
                                           const typename Io::Raw& raw, int steps,
                                           const DtTransform& transform, const float* dt_bias,
                                           int panel = 0) {
  FloatVector bias;
  iterator.coord.per_row(bias, dt_bias, panel);
  iterator.widen(dt, raw, steps, panel);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) dt[i] += bias[i];
  transform_dt(transform, dt, slope);
}

}  // namespace ssm::cuda::selective_scan

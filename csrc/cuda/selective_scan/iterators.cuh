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
struct InputIterator {
  const TiledView& tensor;
  VectorCoord coord;
  int channels;
  char* at;

  __device__ __forceinline__ InputIterator(const ScanArgs& args, const TiledView& tensor,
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

  // Vectors that are not contiguous are interleaved with those of other threads, so one element
  // from each thread reaches every cache line.
  __device__ __forceinline__ void prefetch(int steps) const {
    const int element = Io::kPacked ? 0 : (coord.along_time ? coord.row : coord.step) % kVectorSize;
    if (element < count(steps)) {
      ptx::prefetch_l2(at + element * tensor.step());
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

  __device__ __forceinline__ void seek(const ScanArgs& args, const Block& block, int tile) {
    InputIterator<Io>::seek(args, block, tile);
    if constexpr (!Io::kPacked) addend.seek(args, block, tile);
  }

  __device__ __forceinline__ void advance(int direction) {
    InputIterator<Io>::advance(direction);
    if constexpr (!Io::kPacked) addend.advance(direction);
  }

  // A kernel calls this a tile's work before `load_earlier`.
  __device__ __forceinline__ void prefetch_earlier(int steps) const {
    if (!Io::kPacked && addend.present()) addend.prefetch(steps);
  }

  // Loads the sum of the state tiles before. Earlier launches wrote it, and this thread alone
  // overwrites these elements of it.
  __device__ __forceinline__ void load_earlier(typename Io::Raw& raw, int steps) const {
    if (Io::kPacked || !addend.present()) return;
    Io::load(raw, addend.at, addend_format(), addend.count(steps));
  }

  __device__ __forceinline__ void add_earlier(FloatVector& values,
                                              const typename Io::Raw& raw) const {
    if (Io::kPacked || !addend.present()) return;
    FloatVector sum;
    Io::widen(sum, raw, addend_format(), kVectorSize, this->coord.flip);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] += sum[i];
  }

  __device__ __forceinline__ void store(FloatVector& values, int steps) const {
    Io::store(this->at, values, this->tensor, this->count(steps), this->coord.flip);
  }

 private:
  __device__ __forceinline__ VectorFormat addend_format() const {
    return {addend.tensor.step(), DType::kFloat32, addend.tensor.aligned};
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
                                           const DtTransform& transform, const float* dt_bias) {
  FloatVector bias;
  iterator.coord.per_row(bias, dt_bias);
  iterator.widen(dt, raw, steps);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) dt[i] += bias[i];
  transform_dt(transform, dt, slope);
}

}  // namespace ssm::cuda::selective_scan

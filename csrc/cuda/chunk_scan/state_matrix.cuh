// Moves a head tile's state between a warpgroup's accumulators and global memory.
//
// A thread holds pairs of columns, which are only 8 or 4 bytes in memory. A short sequence waits
// for the number of requests that its state takes, so the four lanes of a row exchange their pairs,
// and each moves 16 bytes at a time.
//
// These moves lie in the loop of a scan that has no registers to spare, and their form decides what
// the compiler spills in all of that loop. Compare `cuobjdump -res-usage` after any change.
#pragma once

#include "cuda/common/tiles/global_matrix.cuh"
#include "cuda/ptx/memory.cuh"

namespace ssm::cuda::chunk_scan {

// A row-major matrix of any floating type, of which the calls below move the first 64 rows. Its
// rows are whole, aligned vectors of 16 bytes. Whatever lies outside it reads as zero and is not
// written. Whole warps must make these calls.
struct StateMatrix {
  char* data;
  int64_t row_bytes;
  DType dtype;
  int rows, columns;

  // This is for a kernel that knows the type.
  __device__ __forceinline__ tiles::FloatMatrix as_floats() const {
    return {reinterpret_cast<float*>(data), row_bytes >> 2, rows, columns};
  }

  template <int kTiles>
  __device__ __forceinline__ void load(tiles::Accumulator (&out)[kTiles]) const {
    if (rows <= 0) return tiles::unrolled<kTiles>([&](int tile) { out[tile].clear(); });
    is_float() ? load_as<true>(out) : load_as<false>(out);
  }

  template <int kTiles>
  __device__ __forceinline__ void store(const tiles::Accumulator (&in)[kTiles]) const {
    if (rows <= 0) return;
    is_float() ? store_as<true>(in) : store_as<false>(in);
  }

  // Brings the matrix into L2 ahead of a load, if it is contiguous. One thread calls this.
  __device__ __forceinline__ void prefetch() const {
    const int bytes = columns * (is_float() ? 4 : 2);
    if (rows > 0 && row_bytes == bytes) ptx::prefetch_l2(data, min(rows, tiles::kTileSize) * bytes);
  }

 private:
  using Words = uint32_t[4];

  // A vector holds so many pairs. The four lanes of a row move that many blocks of 8 columns.
  template <bool kFloat>
  static constexpr int kPairs = kFloat ? 2 : 4;

  __device__ __forceinline__ bool is_float() const { return dtype == DType::kFloat32; }

  // Returns one of the two values that the thread has of a block's row.
  template <typename Tiles>
  static __device__ __forceinline__ auto& value(Tiles& state, int block, int half, int which) {
    return state[block / 8].v[block % 8 * 4 + 2 * half + which];
  }

  // The lower of two lanes gives its `high` for the other's `low`.
  static __device__ __forceinline__ void trade(uint32_t& low, uint32_t& high, int lane_bit) {
    const bool upper = threadIdx.x & lane_bit;
    const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? low : high, lane_bit);
    low = upper ? got : low;
    high = upper ? high : got;
  }

  // Turns the thread's pairs into a vector of neighbouring columns, or the vector into the pairs.
  template <bool kFloat>
  static __device__ __forceinline__ void exchange(Words& words) {
    if constexpr (!kFloat) {
      trade(words[0], words[1], 1);
      trade(words[2], words[3], 1);
    }
    trade(words[0], words[2], kFloat ? 1 : 2);
    trade(words[1], words[3], kFloat ? 1 : 2);
  }

  // Calls body(half, number in the row, address, whether it exists) for kCount of the vectors that
  // the thread has in each of its rows, from number `first` on.
  template <bool kFloat, int kCount, typename Body>
  __device__ __forceinline__ void each_vector(int first, Body body) const {
    // This keeps the addresses from being computed ahead of the rare call.
    const int thread = ptx::pinned(threadIdx.x) % tiles::kWarpgroupThreads;
    const int column = kFloat ? thread % 2 * 8 + thread / 2 % 2 * 4 : thread % 4 * 8;
    tiles::unrolled<2>([&](int half) {
      const int row = thread / kWarpSize * 16 + thread % kWarpSize / 4 + 8 * half;
      auto* own = reinterpret_cast<uint4*>(data + row * row_bytes + column * (kFloat ? 4 : 2));
      const int limit = row < rows ? columns - column : 0;
      tiles::unrolled<kCount>([&](int i) {
        const int k = first + i;
        body(half, k, own + 4 * k, 8 * kPairs<kFloat> * k < limit);
      });
    });
  }

  // Beside the state, the registers hold only a few vectors that are in flight.
  template <bool kFloat, int kTiles>
  __device__ __forceinline__ void load_as(tiles::Accumulator (&out)[kTiles]) const {
    constexpr int kRowVectors = 8 * kTiles / kPairs<kFloat>;
    constexpr int kAtOnce = kRowVectors < 4 ? kRowVectors : 4;
    tiles::unrolled<kRowVectors / kAtOnce>(
        [&](int i) { load_vectors<kFloat, kAtOnce>(out, i * kAtOnce); });
  }

  // The loads and stores go past L1, where the tables of chunks and locations then stay.
  template <bool kFloat, int kCount, int kTiles>
  __device__ __forceinline__ void load_vectors(tiles::Accumulator (&out)[kTiles], int first) const {
    uint4 held[2][kCount];
    each_vector<kFloat, kCount>(first, [&](int half, int k, const uint4* vector, bool exists) {
      held[half][k - first] = exists ? __ldcg(vector) : uint4{};
    });
    tiles::unrolled<2 * kCount>([&](int index) {
      const int half = index % 2, k = first + index / 2;
      const uint4 vector = held[half][index / 2];
      Words words = {vector.x, vector.y, vector.z, vector.w};
      exchange<kFloat>(words);
      tiles::unrolled<kPairs<kFloat>>([&](int i) {
        float2 pair;
        if constexpr (kFloat) {
          pair = {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
        } else {
          pair = dtype == DType::kFloat16 ? widen_pair<DType::kFloat16>(words[i])
                                          : widen_pair<DType::kBFloat16>(words[i]);
        }
        value(out, k * kPairs<kFloat> + i, half, 0) = pair.x;
        value(out, k * kPairs<kFloat> + i, half, 1) = pair.y;
      });
    });
  }

  template <bool kFloat, int kTiles>
  __device__ __forceinline__ void store_as(const tiles::Accumulator (&in)[kTiles]) const {
    // Without this hidden factor, the compiler shares these values with the scan's own operands,
    // and spills a second copy of the state to keep them.
    const float one = __int_as_float(ptx::pinned(__float_as_int(1.0f)));
    each_vector<kFloat, 8 * kTiles / kPairs<kFloat>>(
        0, [&](int half, int k, uint4* vector, bool exists) {
          Words words;
          tiles::unrolled<kPairs<kFloat>>([&](int i) {
            const float low = one * value(in, k * kPairs<kFloat> + i, half, 0);
            const float high = one * value(in, k * kPairs<kFloat> + i, half, 1);
            if constexpr (kFloat) {
              words[2 * i] = __float_as_uint(low);
              words[2 * i + 1] = __float_as_uint(high);
            } else {
              words[i] = dtype == DType::kFloat16 ? narrow_pair<DType::kFloat16>(low, high)
                                                  : narrow_pair<DType::kBFloat16>(low, high);
            }
          });
          exchange<kFloat>(words);
          if (exists) __stcg(vector, make_uint4(words[0], words[1], words[2], words[3]));
        });
  }
};

}  // namespace ssm::cuda::chunk_scan

// The MMA policies. A kernel is written once, against these calls:
//
//   multiply(d, a, b, add)  starts d = a b, or d += a b. `a` is an Operand or a tile, `b` a tile.
//   multiply_each(d, a, b)  starts d[i] += a b[i], for 16-bit types.
//   wait<n>(d)              returns when all products but the last n are complete.
//   store(tile, fragment)   writes a tile in shared memory.
//   fence_async_proxy()     must come between such a store and any product or copy that reads it.
//
// A TensorTile is a tile that the policy's Copier moves to or from a tensor. Its rows are steps of
// time, whichever axis is contiguous in memory. A TensorOperand is such a tile in the form that
// products take, which differs only in float32.
#pragma once

#include "cuda/common/tiles/copiers.cuh"
#include "cuda/common/tiles/split.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ssm::cuda::tiles {

// wgmma and TMA, for sm_90a. With kTimeMajor, time is the contiguous axis of every tensor.
template <typename T, bool kTimeMajor>
struct WgmmaPolicy {
  using Element = T;
  using TensorTile = Tile<T, Layout::kSwizzled, kTimeMajor>;
  using TensorOperand = TensorTile;
  using Copier = TmaCopier;
  static constexpr bool kWgmma = true;
  static constexpr bool kIsSupported = ptx::kHasWgmma;  // Elsewhere the kernels are empty.

  template <Layout kLayout, bool kTransposed>
  static __device__ __forceinline__ void multiply(Accumulator& d, Fragment<T>& a,
                                                  Tile<T, kLayout, kTransposed> b, bool add) {
    ptx::fence_operand(a.words);
    issue(d, add, [&](int k) {
      ptx::wgmma<T, !kTransposed>(d.v, a.words + 4 * k, descriptor<!kTransposed>(b, k),
                                  add || k > 0);
    });
  }

  template <int kCount>
  static __device__ __forceinline__ void multiply_each(Accumulator (&d)[kCount], Fragment<T>& a,
                                                       TensorTile b) {
    ptx::fence_operand(a.words);
    unrolled<kCount>([&](int i) { ptx::fence_operand(d[i].v); });
    ptx::wgmma_fence();
    unrolled<4 * kCount>([&](int i) {
      ptx::wgmma<T, !kTimeMajor>(d[i % kCount].v, a.words + i / kCount * 4,
                                 descriptor<!kTimeMajor>(b[i % kCount], i / kCount), true);
    });
    ptx::wgmma_commit();
  }

  template <Layout kLayoutA, bool kTransposedA, Layout kLayoutB, bool kTransposedB>
  static __device__ __forceinline__ void multiply(Accumulator& d, Tile<T, kLayoutA, kTransposedA> a,
                                                  Tile<T, kLayoutB, kTransposedB> b, bool add) {
    issue(d, add, [&](int k) {
      ptx::wgmma<T, kTransposedA, !kTransposedB>(d.v, descriptor<kTransposedA>(a, k),
                                                 descriptor<!kTransposedB>(b, k), add || k > 0);
    });
  }

  template <int kPending = 0>
  static __device__ __forceinline__ void wait(Accumulator& d) {
    ptx::wgmma_wait<kPending>();
    ptx::fence_operand(d.v);
  }

  template <Layout kLayout, bool kTransposed>
  static __device__ __forceinline__ void store(Tile<T, kLayout, kTransposed> to,
                                               const Fragment<T>& from) {
    unrolled<4>([&](int k) {
      ptx::store_matrices<kTransposed>(to.matrix_row(16 * k), from.words + 4 * k);
    });
  }

  // This is the counterpart of a load of some columns.
  template <int kColumns>
  static __device__ __forceinline__ void store_columns(Tile<T> to, int first,
                                                       const Fragment<T>& from) {
    unrolled<kColumns / 16>([&](int k) {
      ptx::store_matrices<false>(to.matrix_row(first + 16 * k), from.words + 4 * k);
    });
  }

  static __device__ __forceinline__ void fence_async_proxy() { ptx::fence_async_proxy(); }

 private:
  template <typename Step>
  static __device__ __forceinline__ void issue(Accumulator& d, bool add, Step step) {
    if (add) ptx::fence_operand(d.v);
    ptx::wgmma_fence();
    unrolled<4>(step);
    ptx::wgmma_commit();
  }

  // Describes the operand of the k-th instruction, which has 16 of the 64 terms of each sum.
  template <bool kMnMajor, Layout kLayout, bool kTransposed>
  static __device__ __forceinline__ uint64_t descriptor(Tile<T, kLayout, kTransposed> tile, int k) {
    constexpr bool kSwizzled = kLayout == Layout::kSwizzled;
    constexpr int kEightRows = kSwizzled ? 1024 : 128;
    constexpr int kEightColumns = kSwizzled ? 16 : 1024;
    constexpr int kAdvance = 2 * (kMnMajor ? kEightRows : kEightColumns);
    constexpr int kLeading = kSwizzled ? 128 : kAdvance / 2;
    constexpr int kStride = kMnMajor && !kSwizzled ? kEightColumns : kEightRows;
    const uint64_t first =
        ptx::matrix_descriptor(ptx::shared_address(tile.data), kLeading, kStride, kSwizzled);
    return first + (k * kAdvance >> 4);
  }
};

// mma.sync and cp.async, for sm_80 and later. A product is complete when `multiply` returns.
template <typename T>
struct MmaSyncPolicy {
  using Element = T;
  using TensorTile = Tile<T>;
  using TensorOperand = TensorTile;
  using Copier = CpAsyncCopier;
  static constexpr bool kWgmma = false;
  static constexpr bool kIsSupported = true;

  template <Layout kLayout, bool kTransposed>
  static __device__ __forceinline__ void multiply(Accumulator& d, const Fragment<T>& a,
                                                  Tile<T, kLayout, kTransposed> b, bool add) {
    if (!add) d.clear();
    const int low = lane() & 8, high = lane() / 16 * 8;
    unrolled<16>([&](int i) {
      const int k = i / 4, n = i % 4;
      uint32_t words[4];
      ptx::load_matrices<!kTransposed>(
          words, kTransposed ? b.template at<uint4>(high + lane() % 8, low, 16 * n, 16 * k)
                             : b.template at<uint4>(low + lane() % 8, high, 16 * k, 16 * n));
      ptx::mma<T>(d.v + 8 * n, a.words + 4 * k, words[0], words[1]);
      ptx::mma<T>(d.v + 8 * n + 4, a.words + 4 * k, words[2], words[3]);
    });
  }

  template <Layout kLayout, bool kTransposed, typename Right>
  static __device__ __forceinline__ void multiply(Accumulator& d, Tile<T, kLayout, kTransposed> a,
                                                  Right b, bool add) {
    multiply(d, a.load(), b, add);
  }

  template <int kCount>
  static __device__ __forceinline__ void multiply_each(Accumulator (&d)[kCount],
                                                       const Fragment<T>& a, Tile<T> b) {
    unrolled<kCount>([&](int i) { multiply(d[i], a, b[i], true); });
  }

  template <int kPending = 0>
  static __device__ __forceinline__ void wait(Accumulator&) {}

  template <typename AnyTile>
  static __device__ __forceinline__ void store(AnyTile to, const Fragment<T>& from) {
    __syncwarp();  // Other lanes may still be reading these addresses.
    to.store(from);
  }

  template <int kColumns>
  static __device__ __forceinline__ void store_columns(Tile<T> to, int first,
                                                       const Fragment<T>& from) {
    __syncwarp();
    unrolled<kColumns / 4>([&](int i) {
      *to.template at<uint32_t>(own_row(0), first_column(), i % 2 * 8, first + i / 2 * 8) =
          from.words[i];
    });
  }

  static __device__ __forceinline__ void fence_async_proxy() {}
};

// float32, as three bfloat16 products of the policy Parts (split.cuh).
template <typename Parts>
struct SplitPolicy {
  using Element = float;
  using TensorTile = Tile<float>;
  using TensorOperand = SplitTile<>;
  using Copier = typename Parts::Copier;
  static constexpr bool kWgmma = Parts::kWgmma;
  static constexpr bool kIsSupported = Parts::kIsSupported;

  template <typename Right>
  static __device__ __forceinline__ void multiply(Accumulator& d, SplitFragment& a, Right b,
                                                  bool add) {
    // Both parts must be complete before the first wgmma, or ptxas would serialize the others.
    if constexpr (kWgmma) ptx::fence_operand(a.high.words);
    multiply_parts(d, a.high, a.low, b, add);
  }

  template <Layout kLayout, bool kTransposed, typename Right>
  static __device__ __forceinline__ void multiply(Accumulator& d, SplitTile<kLayout, kTransposed> a,
                                                  Right b, bool add) {
    if constexpr (kWgmma) {
      auto high = a.high(), low = a.low();
      multiply_parts(d, high, low, b, add);
    } else {
      SplitFragment loaded = a.load();
      multiply(d, loaded, b, add);
    }
  }

  // A product is several groups of wgmma, so none can be left pending by count.
  static __device__ __forceinline__ void wait(Accumulator& d) { Parts::wait(d); }

  template <Layout kLayout, bool kTransposed>
  static __device__ __forceinline__ void store(SplitTile<kLayout, kTransposed> to,
                                               const SplitFragment& from) {
    Parts::store(to.high(), from.high);
    Parts::store(to.low(), from.low);
  }

  template <typename T, bool kTransposed>
  static __device__ __forceinline__ void store(Tile<T, Layout::kSwizzled, kTransposed> to,
                                               const Fragment<T>& from) {
    MmaSyncPolicy<T>::store(to, from);
  }

  static __device__ __forceinline__ void fence_async_proxy() { Parts::fence_async_proxy(); }

 private:
  // The small products come first, so that fewer roundings have the size of the whole sum.
  template <typename Left, typename Right>
  static __device__ __forceinline__ void multiply_parts(Accumulator& d, Left& high, Left& low,
                                                        Right b, bool add) {
    Parts::multiply(d, low, b.high(), add);
    Parts::multiply(d, high, b.low(), true);
    Parts::multiply(d, high, b.high(), true);
  }
};

using SplitWgmmaPolicy = SplitPolicy<WgmmaPolicy<Part, /*kTimeMajor=*/false>>;
using SplitMmaSyncPolicy = SplitPolicy<MmaSyncPolicy<Part>>;

}  // namespace ssm::cuda::tiles

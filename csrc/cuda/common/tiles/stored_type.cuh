// A kernel that computes in float32 takes each tensor in the type that it has in memory, which is
// known only at run time. A 16-bit tensor then fills the first half of a tile. In a kernel of a
// 16-bit type all the tensors have that type, and all this compiles away.
#pragma once

#include "cuda/common/tiles/tile.cuh"

namespace ssm::cuda::tiles {

// Calls body with the same memory as a tile of the stored type.
template <typename T, bool kTransposed, typename Body>
__device__ __forceinline__ void with_stored_type(Tile<T, Layout::kSwizzled, kTransposed> tile,
                                                 DType stored, Body body) {
  if constexpr (kIsFloat<T>) {
    if (stored == DType::kBFloat16) {
      return body(Tile<__nv_bfloat16, Layout::kSwizzled, kTransposed>{tile.data});
    }
    if (stored == DType::kFloat16) {
      return body(Tile<__half, Layout::kSwizzled, kTransposed>{tile.data});
    }
  }
  body(tile);
}

template <typename T, bool kTransposed>
__device__ __forceinline__ Fragment<T> load_stored(Tile<T, Layout::kSwizzled, kTransposed> tile,
                                                   DType stored) {
  if constexpr (kIsFloat<T>) {
    Accumulator values;
    with_stored_type(tile, stored, [&](auto typed) { values = typed.load().widen(); });
    return Fragment<T>(values);
  } else {
    return tile.load();
  }
}

template <typename Mma, typename AnyTile>
__device__ __forceinline__ void store_rounded(AnyTile tile, DType stored,
                                              const Accumulator& values) {
  with_stored_type(tile, stored, [&](auto typed) {
    Mma::store(typed, Fragment<typename decltype(typed)::Element>(values));
  });
}

}  // namespace ssm::cuda::tiles

// float32 operands for the tensor cores. Each value is the sum of two bfloat16 parts, a high and a
// low one, which together have 16 bits of its mantissa and all of its range. Three products of such
// parts are off by about 4e-6.
#pragma once

#include "cuda/common/tiles/tile.cuh"
#include "cuda/ptx/convert.cuh"

namespace ssm::cuda::tiles {

using Part = __nv_bfloat16;

// The high parts are finite if the values are, so that a zero times them stays zero.
__device__ __forceinline__ void split_pair(float first, float second, uint32_t& high,
                                           uint32_t& low) {
  high = ptx::narrow_to_finite_bfloat16(first, second);
  low = pack_pair<Part>(first - unpack_pair<Part>(high, 0), second - unpack_pair<Part>(high, 1));
}

// It has the interface of a Fragment.
struct SplitFragment {
  Fragment<Part> high, low;

  SplitFragment() = default;

  __device__ __forceinline__ explicit SplitFragment(const Fragment<float>& values) {
    unrolled<kThreadValues / 2>(
        [&](int i) { split_pair(values[2 * i], values[2 * i + 1], high.words[i], low.words[i]); });
  }

  template <typename Factors = RowFactors>
  __device__ __forceinline__ explicit SplitFragment(const Accumulator& values,
                                                    const Factors& factors = {})
      : SplitFragment(Fragment<float>(values, factors)) {}

  __device__ __forceinline__ Accumulator widen() const {
    Accumulator values;
    unrolled<kThreadValues>([&](int i) { values[i] = (*this)[i]; });
    return values;
  }

  __device__ __forceinline__ float operator[](int i) const { return high[i] + low[i]; }
};

// It has the interface and the size of a Tile of float. The tile of low parts follows the other.
template <Layout kLayout = Layout::kSwizzled, bool kTransposed = false>
struct SplitTile {
  using PartTile = Tile<Part, kLayout, kTransposed>;
  static constexpr int kBytes = 2 * PartTile::kBytes;

  char* data;

  SSM_ANY_DEVICE SplitTile operator[](int index) const { return {data + index * kBytes}; }
  __device__ __forceinline__ SplitTile<kLayout, !kTransposed> t() const { return {data}; }

  __device__ __forceinline__ PartTile high() const { return {data}; }
  __device__ __forceinline__ PartTile low() const { return high()[1]; }

  __device__ __forceinline__ SplitFragment load() const {
    SplitFragment out;
    out.high = high().load();
    out.low = low().load();
    return out;
  }

  // All the columns are stored, whatever the width is.
  __device__ __forceinline__ void store(const SplitFragment& in, int = kTileSize) const {
    high().store(in.high);
    low().store(in.low);
  }
};

// These are the forms in which a product takes values of type T.
template <typename T>
using Operand = std::conditional_t<kIsFloat<T>, SplitFragment, Fragment<T>>;

template <typename T, Layout kLayout = Layout::kSwizzled>
using OperandTile = std::conditional_t<kIsFloat<T>, SplitTile<kLayout>, Tile<T, kLayout>>;

}  // namespace ssm::cuda::tiles

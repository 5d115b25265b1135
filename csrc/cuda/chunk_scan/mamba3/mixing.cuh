// MIMO's activations. A token's x, z and y are in memory once, and its ranks exist only on chip:
//
//   v  = x x_weight                         y  = sum over ranks of o y_weight silu(z z_weight)
//   do = dy y_weight silu(z z_weight)       dx = sum over ranks of dv x_weight
//
// The tile kernels take v in place of x and do in place of dy, and give o and dv.
#pragma once

#include "cuda/chunk_scan/mamba3/head_chunk.cuh"
#include "cuda/chunk_scan/mamba3/rank_sums.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

template <typename Mma>
class Mixer {
  using T = typename Mma::Element;
  using TensorTile = typename Mma::TensorTile;
  using Pair = typename GlobalMatrix<T>::Pair;

 public:
  // The halves of the tile that `differentiate_gate` leaves.
  enum GateTerms { kOfYWeight, kOfZWeight };

  __device__ __forceinline__ explicit Mixer(const HeadChunk& at)
      : at_(at), mixing_(at.mamba3.mixing) {}

  __device__ __forceinline__ void build_input(TensorTile to) const {
    Accumulator v = load(mixing_.x).widen();
    weigh(v, mixing_.x_weight);
    Mma::store(to, Fragment<T>(v));
  }

  __device__ __forceinline__ void build_output_gradient(TensorTile to) const {
    const Fragment<T> grad_y = load(mixing_.grad_y), z = load(mixing_.z);
    Mma::store(to, Fragment<T>(gated(grad_y, z)));
  }

  __device__ __forceinline__ void store_output(TensorTile o) const {
    const Fragment<T> z = load(mixing_.z);
    store(mixing_.y, gated(o.load(), z));
  }

  // Stores dz, and replaces the warp's rows of o with the terms of two weights' gradients.
  __device__ __forceinline__ void differentiate_gate(TensorTile tile) const {
    const Fragment<T> grad_y = load(mixing_.grad_y), z = load(mixing_.z), o = tile.load();
    Accumulator of_y_weight, grad_z;
    unrolled<kThreadValues>([&](int i) { of_y_weight[i] = grad_z[i] = grad_y[i] * o[i]; });
    Fragment<T> terms{};
    if (mixing_.z.data) {
      const Weights z_weight(at_, mixing_.z_weight);
      unrolled<kThreadValues>([&](int i) {
        of_y_weight[i] *= silu(z[i] * z_weight[i]);
        grad_z[i] *= silu_slope(z[i] * z_weight[i]);
      });
    }
    put_terms(terms, kOfYWeight, of_y_weight);
    if (mixing_.z.data) {
      weigh(grad_z, mixing_.y_weight);
      put_product_terms(terms, kOfZWeight, grad_z, z);
      weigh(grad_z, mixing_.z_weight);
      store(mixing_.grad_z, grad_z);
    }
    Mma::store(tile, terms);
  }

  // Stores dx, and leaves the terms of x_weight's gradient in the first half of a tile.
  __device__ __forceinline__ void store_input_gradient(Accumulator& grad_v, TensorTile to) const {
    Fragment<T> terms{};
    put_product_terms(terms, 0, grad_v, load(mixing_.x));
    Mma::store(to, terms);
    weigh(grad_v, mixing_.x_weight);
    store(mixing_.grad_x, grad_v);
  }

  // Returns one part of a weight's partial sums, which take half of such a tile.
  __device__ __forceinline__ RankSums weight_sums(float* partials, int64_t part) const {
    const int64_t rank_stride = int64_t{at_.args.heads} * mixing_.width;
    const int64_t offset = (part << at_.mamba3.rank_shift) * rank_stride +
                           int64_t{at_.tile.head} * mixing_.width + at_.tile.channel + 2 * lane();
    return {partials + offset, rank_stride, at_.mamba3.token_rows()};
  }

 private:
  // A weight for each of the thread's values.
  struct Weights {
    float2 pairs[kThreadValues / 4];

    __device__ __forceinline__ Weights(const HeadChunk& at, const float* all) {
      const float* own =
          all + at.rank_head() * at.mamba3.mixing.width + at.tile.channel + first_column();
      unrolled<kThreadValues / 4>(
          [&](int i) { pairs[i] = __ldg(reinterpret_cast<const float2*>(own + 8 * i)); });
    }

    __device__ __forceinline__ float operator[](int i) const {
      return i % 2 ? pairs[i / 4].y : pairs[i / 4].x;
    }
  };

  __device__ __forceinline__ void weigh(Accumulator& values, const float* all) const {
    const Weights weights(at_, all);
    unrolled<kThreadValues>([&](int i) { values[i] *= weights[i]; });
  }

  // Returns the values times y_weight and the gate.
  __device__ __forceinline__ Accumulator gated(const Fragment<T>& values,
                                               const Fragment<T>& z) const {
    Accumulator result = values.widen();
    weigh(result, mixing_.y_weight);
    if (mixing_.z.data) {
      const Weights z_weight(at_, mixing_.z_weight);
      unrolled<kThreadValues>([&](int i) { result[i] *= silu(z[i] * z_weight[i]); });
    }
    return result;
  }

  static __device__ __forceinline__ void put_product_terms(Fragment<T>& terms, int half,
                                                           Accumulator values,
                                                           const Fragment<T>& factors) {
    unrolled<kThreadValues>([&](int i) { values[i] *= factors[i]; });
    put_terms(terms, half, values);
  }

  // Calls body(index of a pair's first value, its address, whether it exists).
  template <typename Body>
  __device__ __forceinline__ void each_pair(const TokenTensor& tensor, int ranks, Body body) const {
    const int rank = at_.mamba3.own_rank();
    const int channel = at_.tile.channel + first_column();
    T* const own = static_cast<T*>(tensor.data) + at_.batch * tensor.stride[0] +
                   rank * tensor.stride[2] + at_.tile.head * tensor.stride[3] + channel;
    unrolled<2>([&](int half) {
      T* const row = own + at_.token(half) * tensor.stride[1];
      const int limit = at_.has_row(half) && rank < ranks ? tensor.width - channel : 0;
      unrolled<kThreadValues / 4>([&](int i) {
        body(4 * i + 2 * half, reinterpret_cast<Pair*>(row + 8 * i), 8 * i < limit);
      });
    });
  }

  __device__ __forceinline__ Fragment<T> load(const TokenTensor& from) const {
    Fragment<T> out;
    each_pair(from, at_.mamba3.ranks, [&](int first, const Pair* address, bool exists) {
      const Pair pair = exists ? __ldg(address) : Pair{};
      memcpy(out.words + first * sizeof(T) / 4, &pair, sizeof(pair));
    });
    return out;
  }

  // The padded ranks may hold NaN where the others are finite or infinite, so the sum skips them.
  __device__ __forceinline__ void store(const TokenTensor& to, Accumulator values) const {
    if (!to.has_ranks) {
      if (at_.mamba3.own_rank() >= at_.mamba3.ranks) values.clear();
#pragma unroll 1
      for (int lane_bit = 4; lane_bit < 4 * at_.mamba3.token_rows(); lane_bit *= 2) {
        unrolled<kThreadValues>([&](int i) { values[i] = sum_pair(values[i], lane_bit); });
      }
    }
    const Fragment<T> rounded(values);
    each_pair(to, to.has_ranks ? at_.mamba3.ranks : 1, [&](int first, Pair* address, bool exists) {
      Pair pair;
      memcpy(&pair, rounded.words + first * sizeof(T) / 4, sizeof(pair));
      if (exists) *address = pair;
    });
  }

  const HeadChunk& at_;
  const Mixing& mixing_;
};

}  // namespace ssm::cuda::chunk_scan::mamba3

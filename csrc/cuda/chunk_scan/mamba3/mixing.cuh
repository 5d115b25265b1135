// MIMO's activations. A token's x, z and y are in memory once, and its ranks exist only on chip:
//
//   v  = x x_weight                         y  = sum over ranks of o y_weight silu(z z_weight)
//   do = dy y_weight silu(z z_weight)       dx = sum over ranks of dv x_weight
//
// The tile kernels take v in place of x and do in place of dy, and give o and dv. Here a
// thread has an Accumulator's two rows, but 16 neighbouring channels of them, as in packed order.
#pragma once

#include "cuda/chunk_scan/mamba3/head_chunk.cuh"
#include "cuda/chunk_scan/mamba3/rank_sums.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

template <typename Mma>
class Mixer {
  using T = typename Mma::Element;
  using TensorTile = typename Mma::TensorTile;
  static constexpr int kRowValues = kThreadValues / 2;
  static constexpr int kVectorValues = kAccessBytes / sizeof(T);

 public:
  // The halves of the tile that `differentiate_gate` leaves.
  enum GateTerms { kOfYWeight, kOfZWeight };

  // Each load also prefetches the rows that lie so far `ahead`.
  __device__ __forceinline__ explicit Mixer(const HeadChunk& at, int ahead = 0)
      : at_(at), mixing_(at.mamba3.mixing), ahead_(ahead) {}

  // These only start their loads, so a caller can make them before it waits for a tile.
  __device__ __forceinline__ Fragment<T> load_x() const { return load(mixing_.x); }
  __device__ __forceinline__ Fragment<T> load_z() const { return load(mixing_.z); }
  __device__ __forceinline__ Fragment<T> load_grad_y() const { return load(mixing_.grad_y); }

  __device__ __forceinline__ void build_input(TensorTile to, const Fragment<T>& x) const {
    Accumulator v = x.widen();
    weigh(v, mixing_.x_weight);
    store(to, Fragment<T>(v));
  }

  __device__ __forceinline__ void build_output_gradient(TensorTile to, const Fragment<T>& grad_y,
                                                        const Fragment<T>& z) const {
    store(to, Fragment<T>(gated(grad_y, z)));
  }

  __device__ __forceinline__ void store_output(TensorTile o, const Fragment<T>& z) const {
    store(mixing_.y, gated(load(o), z));
  }

  // Stores dz, and replaces the warp's rows of o with the terms of two weights' gradients.
  __device__ __forceinline__ void differentiate_gate(TensorTile tile, const Fragment<T>& grad_y,
                                                     const Fragment<T>& z) const {
    const Fragment<T> o = load(tile);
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
  __device__ __forceinline__ void store_input_gradient(const Accumulator& given,
                                                       TensorTile to) const {
    const Fragment<T> x = load_x();
    Mma::store(to, Fragment<T>(given));
    __syncwarp();  // The warp's rows are written, and each lane takes other columns of them.
    Accumulator grad_v = load(to).widen();
    Fragment<T> terms{};
    put_product_terms(terms, 0, grad_v, x);
    Mma::store(to, terms);
    weigh(grad_v, mixing_.x_weight);
    store(mixing_.grad_x, grad_v);
  }

  // Returns one part of a weight's partial sums, which take half of such a tile.
  __device__ __forceinline__ RankSums weight_sums(float* partials, int64_t part) const {
    const int64_t rank_stride = int64_t{at_.args.heads} * mixing_.width;
    const int64_t offset = (part << at_.mamba3.rank_shift) * rank_stride +
                           int64_t{at_.tile.head} * mixing_.width + at_.tile.channel +
                           packed_column(2 * lane());
    return {partials + offset, rank_stride, at_.mamba3.token_rows()};
  }

 private:
  // A weight for each of the thread's values.
  struct Weights {
    float of_row[kRowValues];

    __device__ __forceinline__ Weights(const HeadChunk& at, const float* all) {
      const int64_t first = at.rank_head() * at.mamba3.mixing.width + at.tile.channel;
      load_words(of_row, all + first + first_channel(), true);
    }

    __device__ __forceinline__ float operator[](int i) const { return of_row[place_in_row(i)]; }
  };

  static __device__ __forceinline__ int first_channel() { return lane() % 4 * kRowValues; }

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

  // Calls body(half, the vector's first place in the thread's row) for each vector of 16 bytes.
  template <typename Body>
  static __device__ __forceinline__ void each_vector(Body body) {
    constexpr int kRowVectors = kRowValues / kVectorValues;
    unrolled<2 * kRowVectors>(
        [&](int i) { body(i / kRowVectors, i % kRowVectors * kVectorValues); });
  }

  // Returns where a Fragment has word j of such a vector.
  static __device__ __forceinline__ int word_of(int half, int place, int j) {
    const int value = place + j * 4 / sizeof(T);
    return (value / 2 * 4 + 2 * half + value % 2) * sizeof(T) / 4;
  }

  static __device__ __forceinline__ uint4 vector_of(const Fragment<T>& from, int half, int place) {
    const auto word = [&](int j) { return from.words[word_of(half, place, j)]; };
    return {word(0), word(1), word(2), word(3)};
  }

  // Makes a Fragment of the vectors read(half, place).
  template <typename Read>
  static __device__ __forceinline__ Fragment<T> gather(Read read) {
    Fragment<T> out;
    each_vector([&](int half, int place) {
      const uint4 vector = read(half, place);
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
      unrolled<4>([&](int j) { out.words[word_of(half, place, j)] = words[j]; });
    });
    return out;
  }

  static __device__ __forceinline__ uint4& in_tile(TensorTile tile, int half, int place) {
    return *tile.template at<uint4>(own_row(0), first_channel() + place, 8 * half);
  }

  static __device__ __forceinline__ Fragment<T> load(TensorTile from) {
    const Fragment<T> out = gather([&](int half, int place) { return in_tile(from, half, place); });
    __syncwarp();  // No lane overwrites the warp's rows before all have read them.
    return out;
  }

  static __device__ __forceinline__ void store(TensorTile to, const Fragment<T>& from) {
    each_vector(
        [&](int half, int place) { in_tile(to, half, place) = vector_of(from, half, place); });
    __syncwarp();  // In float32 the warp's other lanes split these rows next.
  }

  // The thread's channels of its two rows in a tensor that has so many ranks.
  struct Rows {
    T* first[2];
    int channels[2];  // Those that exist.

    __device__ __forceinline__ Rows(const HeadChunk& at, const TokenTensor& tensor, int ranks) {
      const int rank = at.mamba3.own_rank(), channel = at.tile.channel + first_channel();
      T* const own = static_cast<T*>(tensor.data) +
                     (at.batch * tensor.stride[0] + at.tile.head * tensor.stride[3]) +
                     (rank * tensor.stride[2] + channel);
      unrolled<2>([&](int half) {
        first[half] = ptx::opaque(own + at.token(half) * tensor.stride[1]);
        channels[half] = at.has_row(half) && rank < ranks ? tensor.width - channel : 0;
      });
    }

    __device__ __forceinline__ uint4* vector(int half, int place) const {
      return reinterpret_cast<uint4*>(first[half] + place);
    }
  };

  __device__ __forceinline__ Fragment<T> load(const TokenTensor& from) const {
    const Rows rows(at_, from, at_.mamba3.ranks);
    unrolled<2>([&](int half) {
      if (ahead_ == 0 || rows.channels[half] <= 0) return;
      ptx::prefetch_l2(rows.first[half] + (ahead_ >> at_.mamba3.rank_shift) * from.stride[1]);
    });
    return gather([&](int half, int place) {
      return place < rows.channels[half] ? __ldcg(rows.vector(half, place)) : uint4{};
    });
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
    const Rows rows(at_, to, to.has_ranks ? at_.mamba3.ranks : 1);
    each_vector([&](int half, int place) {
      ptx::store_if(rows.vector(half, place), vector_of(rounded, half, place),
                    place < rows.channels[half]);
    });
  }

  const HeadChunk& at_;
  const Mixing& mixing_;
  int ahead_;
};

}  // namespace ssm::cuda::chunk_scan::mamba3

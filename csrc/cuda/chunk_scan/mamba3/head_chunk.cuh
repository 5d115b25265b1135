// One head tile's chunk, and where a thread finds its two rows of it in Mamba-3's buffers.
#pragma once

#include "cuda/chunk_scan/block.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {

// Loads whole, aligned vectors, or gives zeros. Little of L1 is left beside the stages, so what is
// read once should pass it by.
enum class Reuse { kOften, kNone };

template <Reuse kReuse = Reuse::kOften, typename Word, int kCount>
__device__ __forceinline__ void load_words(Word (&to)[kCount], const void* from, bool exists) {
  static_assert(sizeof(Word) == 4 && kCount % 4 == 0);
  unrolled<kCount / 4>([&](int i) {
    const uint4* const address = static_cast<const uint4*>(from) + i;
    const uint4 vector = !exists                  ? uint4{}
                         : kReuse == Reuse::kNone ? __ldcg(address)
                                                  : __ldg(address);
    memcpy(to + 4 * i, &vector, sizeof(vector));
  });
}

// Stores partial sums, unless the pointer is null.
template <int kCount>
__device__ __forceinline__ void store_floats(float* to, const float (&from)[kCount]) {
  unrolled<kCount / 4>([&](int i) {
    const float* four = from + 4 * i;
    if (to) __stcg(reinterpret_cast<float4*>(to) + i, {four[0], four[1], four[2], four[3]});
  });
}

struct HeadChunk {
  const CommonArgs& args;
  const Args& mamba3;
  int batch, group;  // The group counts from the launch's first.
  HeadTile tile;
  Chunk chunk;

  __device__ __forceinline__ bool has_row(int half) const { return own_row(half) < chunk.steps(); }
  __device__ __forceinline__ int row(int half) const { return chunk.start + own_row(half); }
  __device__ __forceinline__ int token(int half) const { return row(half) >> mamba3.rank_shift; }

  // This counts the tokens of the whole batch.
  __device__ __forceinline__ int64_t batch_token(int half) const {
    return int64_t{batch} * (args.chunks.length >> mamba3.rank_shift) + token(half);
  }

  __device__ __forceinline__ int64_t batch_head() const {
    return int64_t{batch} * args.heads + tile.head;
  }

  // Returns this head's place in a tensor of shape (state rows, H).
  __device__ __forceinline__ int64_t state_head(int state_row) const {
    return batch_head() + int64_t{state_row} * args.heads;
  }

  // Returns the place of the thread's rank and this head in a tensor of shape (ranks, H).
  __device__ __forceinline__ int64_t rank_head() const {
    return int64_t{mamba3.own_rank()} * args.heads + tile.head;
  }

  // Returns the number among all of N's tiles of the launch's tile k.
  __device__ __forceinline__ int tile_n(int k) const { return args.first_state / kTileStates + k; }

  // These two return the thread's first packed column and its first pair in the launch's tile k.
  __device__ __forceinline__ int first_packed(int k) const {
    return tile_n(k) * kTileStates + lane() % 4 * (kTileStates / 4);
  }
  __device__ __forceinline__ int first_pair(int k) const { return first_packed(k) / 2; }

  // Returns the offset of the thread's columns in the gradient of B or C.
  __device__ __forceinline__ int64_t bc_offset(int half, int k) const {
    const int64_t batch_row = int64_t{batch} * args.chunks.length + row(half);
    const int64_t index = batch_row * mamba3.groups + args.head_tiles.first_group + group;
    return index * mamba3.state_width + first_packed(k);
  }

  __device__ __forceinline__ RowWeights row_weights(int half) const {
    const RowWeights* of_head = mamba3.row_weights + batch_head() * args.chunks.length;
    return has_row(half) ? of_head[row(half)] : RowWeights{};
  }
};

// The block is one of the forward or the backward kernel.
template <typename Block>
__device__ __forceinline__ HeadChunk head_chunk_of(const Block& block, const HeadTile& tile,
                                                   const Chunk& chunk) {
  return {block.args, block.args.mamba3, block.batch, block.group, tile, chunk};
}

}  // namespace ssm::cuda::chunk_scan::mamba3

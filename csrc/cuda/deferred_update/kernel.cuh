// The step with deferred writes. params/deferred_update.h has the algebra.
//
// Its cost is reading the state. A block has a tile of up to 32 KiB of it: whole heads of one
// group, or some channels of one head. All of the tile is in flight at once, straight into shared
// memory, and several blocks on a multiprocessor hide each other's waits.
//
//   all           start to copy the tile, and the entries' B and x; widen C
//   warp h        finds the weights of head h, with a lane for each entry
//   all           compare this row's slot with those of the others, and check the offsets
//   barrier       all is staged, and the block knows whether the row is refused
//   row groups    multiply the channels' states and the entries' B with each token's C
//   barrier       those products are complete
//   thread (t, c) finishes y of token t and channel c, and appends that x to the ring
//   all           if the row folds, add the entries to 4 channels by 8 states each, and store them
//
// Tokens go to places of the ring that no block reads, and a block folds only the states that it
// has read. So the blocks of a row need no order.
#pragma once

#include <utility>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/dt.cuh"
#include "cuda/common/sequences.cuh"
#include "cuda/deferred_update/launch.h"
#include "cuda/deferred_update/staging.cuh"

namespace ssm::cuda::deferred_update {

using ssm::deferred_update::kMaxEntries;
using ssm::deferred_update::RingCounters;
using ssm::deferred_update::RingUse;

inline constexpr int kMaxTileHeads = 4;
inline constexpr int kMaxTileRows = 128;
static_assert(kMaxEntries == kWarpSize && kMaxEntries == kRowGroups);

// The weights of a state and of each entry's x B, in the state after some entry.
struct Weights {
  float of_entry[kMaxEntries];
  float of_state;
};

// The offsets in bytes of the parts of shared memory, of which the tile's states come first. A tile
// has a row for each channel of each of its heads.
struct SharedLayout {
  int state_pitch, B_pitch, C_pitch, x_pitch, z_pitch;  // These are the bytes of one row.
  int B;                                                // [entry][N]
  int C;                                                // [token][N], float
  int x;                                                // [entry][tile row]
  int z;                                                // [token][tile row]
  int readouts;                                         // [token][tile row], float: state . C
  int scores;                                           // [token][entry], float: B . C
  int weights;  // [head][token], and then those of the fold for each head
  int bytes;

  SharedLayout() = default;
  SharedLayout(const Params& p, int tile_heads, int tile_channels) : bytes(0) {
    const int64_t rows = tile_heads * tile_channels, tokens = p.shape.max_tokens;
    const int64_t padded_states = ceil_div(p.shape.states, kVectorSize) * kVectorSize;
    const auto take = [&](int64_t size) {
      return std::exchange(bytes, bytes + ceil_div(size, kAccessBytes) * kAccessBytes);
    };
    state_pitch = padded_states * element_bytes(p.in.state.dtype);
    B_pitch = padded_states * element_bytes(p.in.ring.B.dtype);
    C_pitch = padded_states * sizeof(float);
    x_pitch = rows * element_bytes(p.in.ring.x.dtype);
    z_pitch = p.in.z.present() ? rows * element_bytes(p.in.z.dtype) : 0;
    take(rows * state_pitch);
    B = take(p.shape.entries * B_pitch);
    C = take(tokens * C_pitch);
    x = take(p.shape.entries * x_pitch);
    z = take(tokens * z_pitch);
    readouts = take(tokens * rows * sizeof(float));
    scores = take(tokens * kMaxEntries * sizeof(float));
    weights = take(tile_heads * (tokens + 1) * sizeof(Weights));
  }
};

struct StepArgs {
  int head_dim, states, group_heads, max_tokens, tile_heads, tile_channels;
  Divisor channel_tiles, head_tiles, groups, by_tile_channels, by_octets;
  SharedLayout layout;
  PoolRows rows;
  SlotMapping mapping;
  RingCounters counters;
  Rows state, ring_x, ring_B, x, B, z;
  DeviceView<4> C, y;
  DeviceView<3> ring_dt, dt;
  DeviceView<2> D;
  DeviceView<1> A, dt_bias;
  DtTransform dt_transform;
  bool is_A_log, has_indices;
};

// A pass over the states serves kTokens tokens.
template <DType kState, int kTokens>
class Step {
 public:
  __device__ __forceinline__ Step(const StepArgs& args, char* shared)
      : args_(args), layout_(args.layout), shared_(shared) {
    row_ = blockIdx.x;
    first_channel_ = args.channel_tiles.take(row_) * args.tile_channels;
    const int head_in_group = args.head_tiles.take(row_) * args.tile_heads;
    group_ = args.groups.take(row_);
    first_head_ = group_ * args.group_heads + head_in_group;
    heads_ = min(args.tile_heads, args.group_heads - head_in_group);
    channels_ = min(args.tile_channels, args.head_dim - first_channel_);
    appends_B_ = head_in_group == 0 && first_channel_ == 0;
  }

  __device__ __forceinline__ void run() {
    join_previous_kernel();
    const PoolRows& rows = args_.rows;
    if (row_ == rows.count) return fill_padding();
    range_ = sequence_range(rows.cu_seqlens, row_, rows.length);
    slot_ = args_.mapping.source(row_);
    if (slot_ < 0) return fill(has_bad_offsets() ? SlotMapping::kBad : slot_);
    stage_states();
    use_ = args_.counters.use(row_, slot_, range_.length);
    tokens_ = use_.is_valid ? static_cast<int>(range_.length) : 0;
    stage_entries();
    const HeadInputs head = fetch_head();
    const Fetched D =
        args_.D.fetch(is_channel(own_row()), head_of(own_row()), channel_of(own_row()));
    bool is_refused = widen_C_and_check() || !use_.is_valid;
    is_refused |= has_bad_offsets();
    const float dt = weigh_entries(head);
    ptx::wait_for_copies();
    if (__syncthreads_or(is_refused)) return fill(SlotMapping::kBad);

    append_dt_and_B(dt);
    for (int first = 0; first < tokens_; first += kTokens) multiply_with_C(first);
    __syncthreads();
    write_outputs(args_.D.widen(D));
    const int64_t target = args_.mapping.target(row_, slot_);
    if (target != SlotMapping::kNone && (use_.folded > 0 || target != slot_)) fold(target);
  }

 private:
  // A row group multiplies this many of the tile's rows.
  static constexpr int kGroupRows = kState == DType::kFloat32 ? 2 : 4;

  struct HeadInputs {
    Fetched A, dt_bias, dt;
  };

  static __device__ __forceinline__ int row_group() { return threadIdx.x / kRowLanes; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  // A thread finishes y for one row of the tile, at every other token.
  static __device__ __forceinline__ int own_row() { return threadIdx.x % kMaxTileRows; }
  static constexpr int kTokenStride = kThreads / kMaxTileRows;

  __device__ __forceinline__ int tile_rows() const {
    return args_.tile_heads * args_.tile_channels;
  }
  __device__ __forceinline__ int tile_head(int row) const {
    return args_.by_tile_channels.divide(row);
  }
  __device__ __forceinline__ int head_of(int row) const { return first_head_ + tile_head(row); }
  __device__ __forceinline__ int channel_of(int row) const {
    return first_channel_ + row - tile_head(row) * args_.tile_channels;
  }
  __device__ __forceinline__ bool is_channel(int row) const {
    return tile_head(row) < heads_ && channel_of(row) < args_.head_dim;
  }

  __device__ __forceinline__ int place(int entry) const {
    return args_.counters.place(use_, entry);
  }
  __device__ __forceinline__ float* floats(int offset) const {
    return reinterpret_cast<float*>(shared_ + offset);
  }
  // The index after those of the tokens is the fold's.
  __device__ __forceinline__ Weights& weights(int head, int index) const {
    return reinterpret_cast<Weights*>(shared_ +
                                      layout_.weights)[head * (args_.max_tokens + 1) + index];
  }

  // All threads call this together.
  __device__ __forceinline__ bool has_bad_offsets() const {
    const PoolRows& rows = args_.rows;
    return rows.cu_seqlens.rank >= 0 && offsets_are_bad(rows.cu_seqlens, rows.length);
  }

  __device__ __forceinline__ void fill(int64_t source) const {
    const int row = own_row();
    if (!is_channel(row)) return;
#pragma unroll 1
    for (int64_t t = threadIdx.x / kMaxTileRows; t < range_.length; t += kTokenStride) {
      args_.y.store(SlotMapping::filler(source), range_.batch, range_.begin + t, head_of(row),
                    channel_of(row));
    }
  }

  // Packed rows are followed by one more, which has the tokens after the last offset. If the
  // offsets are bad it has all tokens, since the other rows may then miss some.
  __device__ __forceinline__ void fill_padding() {
    const TensorView& offsets = args_.rows.cu_seqlens;
    const bool is_bad = has_bad_offsets();
    const int64_t begin = is_bad ? 0 : load_index(offsets, row_ * offsets.stride[0]);
    range_ = {0, begin, args_.rows.length - begin};
    fill(is_bad ? SlotMapping::kBad : SlotMapping::kNone);
  }

  __device__ __forceinline__ void stage_states() const {
#pragma unroll 1
    for (int h = 0; h < heads_; ++h) {
      const char* from = args_.state.address(slot_, first_head_ + h, first_channel_, 0);
      char* to = shared_ + h * args_.tile_channels * layout_.state_pitch;
#pragma unroll 1
      for (int c = row_group(); c < channels_; c += kRowGroups) {
        args_.state.stage(to + c * layout_.state_pitch, from + c * args_.state.stride[2],
                          args_.states);
      }
    }
  }

  // A row group copies one entry, from the ring or from the tokens.
  __device__ __forceinline__ void stage_entries() const {
    const int entry = row_group(), t = entry - use_.live;
    if (t >= tokens_) return;
    const int64_t token = range_.begin + t;
    char* const B = shared_ + layout_.B + entry * layout_.B_pitch;
    if (t < 0) {
      args_.ring_B.stage(B, args_.ring_B.address(slot_, group_, place(entry), 0), args_.states);
    } else {
      args_.B.stage(B, args_.B.address(range_.batch, token, group_, 0), args_.states);
    }
#pragma unroll 1
    for (int h = 0; h < heads_; ++h) {
      const auto stage = [&](const Rows& rows, int offset, auto... index) {
        char* const to = shared_ + offset + h * args_.tile_channels * rows.element_bytes;
        rows.stage(to, rows.address(index..., first_channel_), channels_);
      };
      const int x = layout_.x + entry * layout_.x_pitch, head = first_head_ + h;
      if (t < 0) {
        stage(args_.ring_x, x, slot_, head, place(entry));
        continue;
      }
      stage(args_.x, x, range_.batch, token, head);
      if (args_.z.data) stage(args_.z, layout_.z + t * layout_.z_pitch, range_.batch, token, head);
    }
  }

  __device__ __forceinline__ HeadInputs fetch_head() const {
    if (warp() >= heads_) return {};
    const int head = first_head_ + warp(), t = lane() - use_.live;
    return {args_.A.fetch(true, head), args_.dt_bias.fetch(true, head),
            t < 0 ? args_.ring_dt.fetch(true, slot_, head, place(lane()))
                  : args_.dt.fetch(t < tokens_, range_.batch, range_.begin + t, head)};
  }

  // Returns whether this thread has found a row that collides with the block's. The loads of the
  // first tokens' C are in flight while it looks.
  __device__ __forceinline__ bool widen_C_and_check() const {
    static_assert(kThreads >= ssm::deferred_update::kMaxStates);
    const int n = threadIdx.x;
    const auto fetch = [&](int t) {
      return args_.C.fetch(t < tokens_ && n < args_.states, range_.batch, range_.begin + t, group_,
                           n);
    };
    const auto store = [&](int t, Fetched C) {
      if (t >= tokens_ || n * sizeof(float) >= layout_.C_pitch) return;
      floats(layout_.C + t * layout_.C_pitch)[n] = args_.C.widen(C);
    };
    Fetched first[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) first[t] = fetch(t);
    bool collides = false;
    if (args_.has_indices) {
#pragma unroll 1
      for (int64_t other = threadIdx.x; other < args_.rows.count; other += kThreads) {
        collides |= other != row_ && args_.mapping.collide(row_, other);
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) store(t, first[t]);
#pragma unroll 1
    for (int t = kTokens; t < tokens_; ++t) store(t, fetch(t));
    return collides;
  }

  // Returns the dt of the lane's entry.
  __device__ __forceinline__ float weigh_entries(const HeadInputs& head) const {
    if (warp() >= heads_) return 0.0f;
    float transformed[] = {args_.dt.widen(head.dt) + args_.dt_bias.widen(head.dt_bias)}, slope[1];
    transform_dt(args_.dt_transform, transformed, slope);
    const float dt = lane() < use_.live ? args_.ring_dt.widen(head.dt) : transformed[0];
    const float A = args_.A.widen(head.A);
    const float rate = scale_for_exp2(args_.is_A_log ? -expf(A) : A);
#pragma unroll 1
    for (int t = 0; t <= tokens_; ++t) {
      const bool is_fold = t == tokens_;
      const float own = lane() < (is_fold ? use_.folded : use_.live + t + 1) ? dt : 0.0f;
      const float later = sum_after(own);
      Weights& found = weights(warp(), is_fold ? args_.max_tokens : t);
      found.of_entry[lane()] = own * ptx::exp2(later * rate);
      if (lane() == 0) found.of_state = ptx::exp2((own + later) * rate);
    }
    return dt;
  }

  __device__ __forceinline__ void append_dt_and_B(float dt) const {
    const bool is_token = lane() >= use_.live && lane() < use_.live + tokens_;
    if (first_channel_ == 0 && warp() < heads_ && is_token) {
      args_.ring_dt.store(dt, slot_, first_head_ + warp(), place(lane()));
    }
    const int n = threadIdx.x;
    if (!appends_B_ || n >= args_.states) return;
    const Rows& ring = args_.ring_B;
#pragma unroll 1
    for (int entry = use_.live; entry < use_.live + tokens_; ++entry) {
      const float B = load_float(shared_ + layout_.B + entry * layout_.B_pitch, ring.dtype, n);
      store_float(ring.address(slot_, group_, place(entry), n), ring.dtype, 0, B);
    }
  }

  // Returns to lane i of a row group the product of its row i % kRows with each token's C.
  // `load(i, quad)` reads a row. The two row groups of half a warp go through each pair of steps in
  // opposite order, since 16-bit rows would otherwise meet in the same banks.
  template <int kRows, typename Load>
  __device__ __forceinline__ void dots(float (&out)[kTokens], int first_token, Load load) const {
    const int quads = (args_.states + kQuad - 1) / kQuad;
    const int swap = row_group() % 2 * kRowLanes;
    float sums[kTokens][kRows] = {};
#pragma unroll 1
    for (int pair = 0; pair < quads; pair += 2 * kRowLanes) {
#pragma unroll
      for (int step = 0; step < 2 * kRowLanes; step += kRowLanes) {
        const int quad = pair + (step ^ swap) + threadIdx.x % kRowLanes;
        if (quad >= quads) continue;
        float4 values[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i) values[i] = load(i, quad);
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          const int token = min(first_token + t, tokens_ - 1);
          const float4 C =
              load_quad<DType::kFloat32>(shared_ + layout_.C + token * layout_.C_pitch, quad);
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            const float4 v = values[i];
            sums[t][i] = fmaf(v.w, C.w, fmaf(v.z, C.z, fmaf(v.y, C.y, fmaf(v.x, C.x, sums[t][i]))));
          }
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
#pragma unroll
      for (int half = kRows / 2; half > 0; half /= 2) {
#pragma unroll
        for (int i = 0; i < half; ++i) sums[t][i] = fold_pair(sums[t][i], sums[t][i + half], half);
      }
      out[t] = sums[t][0];
#pragma unroll
      for (int lane_bit = kRows; lane_bit < kRowLanes; lane_bit *= 2) {
        out[t] = sum_pair(out[t], lane_bit);
      }
    }
  }

  // Rows that do not exist are multiplied too, if their warp has others. Nothing reads the results.
  __device__ __forceinline__ void multiply_with_C(int first_token) const {
    constexpr int kWarpGroups = kWarpSize / kRowLanes;
    const int group_lane = threadIdx.x % kRowLanes;
    float found[kTokens];
    const auto store = [&](float* to, int pitch) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (first_token + t < tokens_) to[(first_token + t) * pitch] = found[t];
      }
    };
    const int rows = tile_rows();
#pragma unroll 1
    for (int pass = 0; pass + warp() * kWarpGroups * kGroupRows < rows;
         pass += kRowGroups * kGroupRows) {
      const int first = min(pass + row_group() * kGroupRows, rows - kGroupRows);
      const char* states = shared_ + first * layout_.state_pitch;
      dots<kGroupRows>(found, first_token, [&](int i, int quad) {
        return load_quad<kState>(states + i * layout_.state_pitch, quad);
      });
      if (group_lane < kGroupRows && pass + row_group() * kGroupRows < rows) {
        store(floats(layout_.readouts) + first + group_lane, rows);
      }
    }
    const int entries = use_.live + tokens_;
    if (warp() * kWarpGroups >= entries) return;
    const char* B = shared_ + layout_.B + min(row_group(), entries - 1) * layout_.B_pitch;
    dots<1>(found, first_token,
            [&](int, int quad) { return load_quad(B, quad, args_.ring_B.dtype); });
    if (group_lane == 0) store(floats(layout_.scores) + row_group(), kMaxEntries);
  }

  __device__ __forceinline__ void write_outputs(float D) const {
    const int row = own_row();
    if (!is_channel(row)) return;
    const int head = head_of(row), channel = channel_of(row);
    const DType x_type = args_.ring_x.dtype;
#pragma unroll 1
    for (int t = threadIdx.x / kMaxTileRows; t < tokens_; t += kTokenStride) {
      const Weights& own = weights(tile_head(row), t);
      const float* scores = floats(layout_.scores) + t * kMaxEntries;
      const int entry = use_.live + t;
      float y = own.of_state * floats(layout_.readouts)[t * tile_rows() + row];
      float x = 0.0f;
#pragma unroll 4
      for (int j = 0; j <= entry; ++j) {
        x = load_float(shared_ + layout_.x + j * layout_.x_pitch, x_type, row);
        y = fmaf(own.of_entry[j] * scores[j], x, y);
      }
      if (args_.D.data) y = fmaf(D, x, y);
      if (args_.z.data) {
        y *= silu(load_float(shared_ + layout_.z + t * layout_.z_pitch, args_.z.dtype, row));
      }
      args_.y.store(y, range_.batch, range_.begin + t, head, channel);
      store_float(args_.ring_x.address(slot_, head, place(entry), channel), x_type, 0, x);
    }
  }

  // A thread's two quads lie half a row apart, so that neighbouring lanes store neighbouring ones.
  __device__ __forceinline__ void fold(int64_t target) const {
    const int octets = (args_.states + kVectorSize - 1) / kVectorSize;
#pragma unroll 1
    for (unsigned task = threadIdx.x; task < tile_rows() / kQuad * octets; task += kThreads) {
      unsigned row_quad = task;
      const int first_quad = args_.by_octets.take(row_quad);
      const int first_row = row_quad * kQuad;
      if (!is_channel(first_row)) continue;
      const Weights& own = weights(tile_head(first_row), args_.max_tokens);
      float4 sums[kQuad][2] = {};
#pragma unroll 1
      for (int j = 0; j < use_.folded; ++j) {
        const char* B_row = shared_ + layout_.B + j * layout_.B_pitch;
        const float4 B[] = {load_quad(B_row, first_quad, args_.ring_B.dtype),
                            load_quad(B_row, first_quad + octets, args_.ring_B.dtype)};
        const float4 x =
            load_quad(shared_ + layout_.x + j * layout_.x_pitch, row_quad, args_.ring_x.dtype);
        const float weight = own.of_entry[j];
        const float weighted[] = {weight * x.x, weight * x.y, weight * x.z, weight * x.w};
#pragma unroll
        for (int i = 0; i < 2 * kQuad; ++i) {
          sums[i / 2][i % 2] = scaled_sum(weighted[i / 2], B[i % 2], sums[i / 2][i % 2]);
        }
      }
      const int channel = channel_of(first_row);
      char* const to = args_.state.address(target, head_of(first_row), channel, 0);
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) {
        const int row = i / 2, quad = first_quad + i % 2 * octets;
        if (channel + row >= args_.head_dim || quad * kQuad >= args_.states) continue;
        const float4 before =
            load_quad<kState>(shared_ + (first_row + row) * layout_.state_pitch, quad);
        store_states(to + row * args_.state.stride[2], quad,
                     scaled_sum(own.of_state, before, sums[row][i % 2]));
      }
    }
  }

  static __device__ __forceinline__ float4 scaled_sum(float scale, float4 v, float4 sum) {
    return {fmaf(scale, v.x, sum.x), fmaf(scale, v.y, sum.y), fmaf(scale, v.z, sum.z),
            fmaf(scale, v.w, sum.w)};
  }

  __device__ __forceinline__ void store_states(char* row, int quad, float4 v) const {
    if (args_.state.is_aligned) return store_quad<kState>(row, quad, v);
    const float values[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int n = quad * kQuad + i;
      if (n < args_.states) store_float(row + n * args_.state.stride[3], kState, 0, values[i]);
    }
  }

  const StepArgs& args_;
  const SharedLayout& layout_;
  char* shared_;
  unsigned row_;
  int group_, first_head_, first_channel_, heads_, channels_, tokens_;
  bool appends_B_;
  int64_t slot_;
  SequenceRange range_;
  RingUse use_;
};

template <DType kState, int kTokens>
__global__ void __launch_bounds__(kThreads, 4)
    deferred_step_kernel(const __grid_constant__ StepArgs args) {
  extern __shared__ __align__(kAccessBytes) char shared[];
  Step<kState, kTokens>(args, shared).run();
}

}  // namespace ssm::cuda::deferred_update

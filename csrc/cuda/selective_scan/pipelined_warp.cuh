// A warp's work on its eight channels. Each lane has two roles. As Recurrence it holds a quarter of
// one channel's states. As Elementwise it has one pair of steps of one channel in each span.
//
// The roles pass their values through the warp's WarpBuffer. For each span s of tile i:
//
//   Elementwise  prepares dt and dt * x for span s of tile i + 1, and the gates of tile i
//   Recurrence   scans span s of tile i
//   __syncwarp   every lane has read span s of the buffer, and the terms of span s - 1
//   both         write the terms of C . h, the prepared span over span s, and y of span s - 1
//   __syncwarp   the terms are visible
//   Elementwise  adds them up, and finishes y of span s
#pragma once

#include "cuda/common/dt.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/selective_scan/bc_tiles.cuh"
#include "cuda/selective_scan/running_sum.cuh"

namespace ssm::cuda::selective_scan::pipelined {

// PairCoord locates a lane's own pairs in a RawTile.
template <bool kAlongTime>
struct PairCoord {
  static constexpr int kSpanVectors = kAlongTime ? 1 : kSpan * RawTile::kRowVectors;

  int matrix_row, word;  // Both are for the first span.

  __device__ __forceinline__ PairCoord()
      : matrix_row(ptx::pinned(vector_index(threadIdx.x % kVectorSize) +
                               threadIdx.x % kWarpSize / kVectorSize * kSpanVectors)),
        word(ptx::pinned(vector_index(threadIdx.x % kWarpSize / 4) * 4 + threadIdx.x % 4)) {}

  // Reads kSpans spans, from `first` on.
  template <int kSpans>
  __device__ __forceinline__ void read(uint32_t (&pairs)[kSpans], const RawTile& tile,
                                       int first) const {
    ptx::load_matrices<!kAlongTime>(pairs, tile.vectors + matrix_row + first * kSpanVectors);
  }

  __device__ __forceinline__ void write(RawTile& tile, int span, uint32_t pair) const {
    auto* words = reinterpret_cast<uint32_t*>(tile.vectors + span * kSpanVectors);
    words[word] = kAlongTime ? pair : ptx::transpose_matrix(pair);
  }

 private:
  static __device__ __forceinline__ int vector_index(int row) {
    const int warp = threadIdx.x / kWarpSize;
    return kAlongTime ? (warp * kWarpChannels + row) * RawTile::kRowVectors
                      : row * RawTile::kRowVectors + warp;
  }
};

// Without `kReadout` the recurrence only advances the state, for a summary.
template <bool kReadout>
struct Recurrence {
  const ForwardArgs& args;
  const Block& block;
  float4* steps;
  float2* terms;
  int part;
  float scaled_A[kStates], h[kStates] = {};
  bool restarted = false;

  __device__ __forceinline__ Recurrence(const ForwardArgs& args, const Block& block,
                                        WarpBuffer& buffer, Lane lane = Lane())
      : args(args),
        block(block),
        steps(ptx::pinned_shared(buffer.vectors + lane.row % kWarpChannels)),
        part(ptx::pinned(lane.part)) {
    float4* half = steps + WarpBuffer::kTerms + part / 2 * WarpBuffer::kHalfStride;
    terms = ptx::pinned_shared(reinterpret_cast<float2*>(half) + part % 2);
    slots().load_scaled_A(scaled_A, args);
  }

  __device__ __forceinline__ StateSlots<kStates> slots() const {
    return StateSlots<kStates>::of_lane(args, block);
  }

  struct Pair {
    float4 steps, B[2], C[2];
  };

  // `pair` counts from the start of the tile.
  __device__ __forceinline__ Pair read(const Stage& stage, int pair) const {
    const float4* quad = stage.bc + part + pair / 2 * Stage::kQuadVectors;
    Pair values{steps[pair * WarpBuffer::kPairStride]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values.B[i] = quad[bc_row(kStates, kB, 0, pair % 2 * 2 + i)];
      if (kReadout) values.C[i] = quad[bc_row(kStates, kC, 0, pair % 2 * 2 + i)];
    }
    return values;
  }

  // Returns the lane's terms of C . h.
  __device__ __forceinline__ float2 scan(const Pair& p) {
    const float first = advance(p.steps.x, p.steps.z, p.B[0], p.C[0]);
    return {first, advance(p.steps.y, p.steps.w, p.B[1], p.C[1])};
  }

  __device__ __forceinline__ void write_shared(int pair_in_span, float2 sums) const {
    if (kReadout) ptx::store_shared(terms + 2 * pair_in_span * WarpBuffer::kPairStride, sums);
  }

  // Scans a span that has the edge of a sequence, or only the steps from `skipped` up to `count`.
  __device__ __forceinline__ void scan_stepwise(const Stage& stage, Edges edges, int tile, int span,
                                                int skipped, int count) {
    const StateSlots<kStates> slots = this->slots();
    restarted |= edges.starts != 0;
    float before = 0.0f;
#pragma unroll 1
    for (int position = span * kSpan + skipped; position < span * kSpan + count; ++position) {
      if (edges.starts >> position & 1) {
        slots.enter(h, args, args.boundaries.row_at(tile, position, block.batch));
      }
      const Pair p = read(stage, position / 2);
      const bool odd = position % 2;
      const float sum = odd ? advance(p.steps.y, p.steps.w, p.B[1], p.C[1])
                            : advance(p.steps.x, p.steps.z, p.B[0], p.C[0]);
      write_shared(position % kSpan / 2, {odd ? before : sum, sum});
      before = sum;
      if (kReadout && edges.ends >> position & 1) {
        slots.leave(h, args, args.boundaries.row_at(tile, position, block.batch));
      }
    }
  }

 private:
  __device__ __forceinline__ float advance(float dt, float dt_x, float4 B4, float4 C4) {
    float B[kStates], C[kStates], sum;
    unpack(B, B4);
    unpack(C, C4);
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      h[s] = fmaf(ptx::exp2(dt * scaled_A[s]), h[s], dt_x * B[s]);
      sum = s == 0 ? C[s] * h[s] : fmaf(C[s], h[s], sum);
    }
    return sum;
  }
};

// A lane's pair of each span is its share of a tile's running sum. A scan with one state tile has
// NoSum in its place.
using PairSum = RunningSum<kForwardChannels, 2>;

struct NoSum {
  struct Part {};

  __device__ __forceinline__ NoSum(const ScanArgs&, float*, const Block&, int) {}
  __device__ __forceinline__ void next_tile() {}
  __device__ __forceinline__ void prefetch(int, bool) const {}
  __device__ __forceinline__ Part load(int) const { return {}; }
  __device__ __forceinline__ void add(float*, Part, int) const {}
};

// The flags here choose between results and not between paths. A branch would cut the tile's work
// into basic blocks that the compiler cannot interleave.
template <typename Io, bool kAlongTime, bool kDtAlongTime, bool kReverse>
struct Elementwise {
  // If set, each vector of a RawTile has its steps against the scan's order.
  static constexpr bool kFlips = kReverse && kAlongTime;
  static_assert(!kReverse || kAlongTime == kDtAlongTime);

  const ForwardArgs& args;
  PairCoord<kAlongTime> coord;
  PairCoord<kDtAlongTime> dt_coord;
  float4* own;  // It points to the first of the lane's vectors in the WarpBuffer.
  float D = 0.0f, dt_bias = 0.0f;

  __device__ __forceinline__ Elementwise(const ForwardArgs& args, const Block& block,
                                         WarpBuffer& buffer)
      : args(args) {
    const int row = threadIdx.x / kSpanPairs,
              pair = (kFlips ? ~threadIdx.x : threadIdx.x) % kSpanPairs;
    own = ptx::pinned_shared(buffer.vectors + pair * WarpBuffer::kPairStride + row % kWarpChannels);
    if (row >= block.channels) return;
    D = args.D.load(block.first_channel + row);
    dt_bias = args.dt_bias.load(block.first_channel + row);
  }

  struct Prepared {
    float4 steps;
    float2 x;
  };

  // Reads spans of the tile after the stage's own.
  template <int kSpans>
  __device__ __forceinline__ void read_next(uint32_t (&dt)[kSpans], uint32_t (&x)[kSpans],
                                            const Stage& stage, int first) const {
    coord.read(x, stage.next_x, first);
    kAlongTime == kDtAlongTime ? coord.read(dt, stage.next_dt, first)
                               : dt_coord.read(dt, stage.next_dt, first);
  }

  __device__ __forceinline__ Prepared prepare(const Stage& stage, int span) const {
    uint32_t dt[1], x[1];
    read_next(dt, x, stage, span);
    return prepare(dt[0], x[0]);
  }

  __device__ __forceinline__ Prepared prepare(uint32_t raw_dt, uint32_t raw_x) const {
    const float2 x = widen(raw_x), raw = widen(raw_dt);
    const float first = unclamped_dt(args.dt_transform, raw.x + dt_bias);
    const float second = unclamped_dt(args.dt_transform, raw.y + dt_bias);
    return {{first, second, first * x.x, second * x.y}, x};
  }

  __device__ __forceinline__ void write_shared(int span, const Prepared& prepared) const {
    ptx::store_shared(own + span * WarpBuffer::kSpanStride, prepared.steps);
  }

  // This is the part of `finish` that need not wait for the scan.
  __device__ __forceinline__ float2 gates(uint32_t raw_z) const {
    const float2 z = widen(raw_z);
    return {ptx::opaque(silu(z.x)), ptx::opaque(silu(z.y))};
  }

  // Returns y for the span whose terms were written last. It adds them in the order of forward.cu,
  // because the length of a batch can decide between the two kernels.
  template <typename Sum>
  __device__ __forceinline__ uint32_t finish(float2 x, float2 gates, const Sum& sum,
                                             typename Sum::Part earlier, int span) const {
    const float4 low = own[WarpBuffer::kTerms];
    const float4 high = own[WarpBuffer::kTerms + WarpBuffer::kHalfStride];
    float y[] = {fmaf(D, x.x, (low.x + high.x) + (low.z + high.z)),
                 fmaf(D, x.y, (low.y + high.y) + (low.w + high.w))};
    sum.add(y, earlier, span);
    if (args.z.data) {
      y[0] *= gates.x;
      y[1] *= gates.y;
    }
    return narrow_pair<Io::kType>(y[kFlips], y[!kFlips]);
  }

 private:
  static __device__ __forceinline__ float2 widen(uint32_t raw) {
    const float2 pair = widen_pair<Io::kType>(raw);
    return kFlips ? float2{pair.y, pair.x} : pair;
  }
};

// A Warp scans a tile, prepares the next one and finishes y, all three interleaved. Even a warp
// that has a scheduler to itself then keeps the exponential unit busy.
template <typename Elementwise, bool kReadout, typename Sum>
struct Warp {
  Elementwise elementwise;
  Recurrence<kReadout> recurrence;
  Sum sum;
  float2 x[kTileSpans];  // These are the lane's own pairs of x in the prepared tile.
  float prepared_dt_sum = 0.0f;

  __device__ __forceinline__ Warp(const ForwardArgs& args, const Block& block, WarpBuffer& buffer)
      : elementwise(args, block, buffer),
        recurrence(args, block, buffer),
        sum(args, args.y_sums, block, block.first_tile) {}

  __device__ __forceinline__ void prepare_first_tile(const Stage& stage) {
#pragma unroll
    for (int span = 0; span < kTileSpans; ++span)
      keep(span, span, elementwise.prepare(stage, span));
  }

  // The compiler moves no load ahead of a store to shared memory. A span therefore has its stores
  // in one place, and the loads that the next span starts with come before them. The position of
  // the other loads moves the time by a few percent.
  template <typename Copies>
  __device__ __forceinline__ void run_whole_tile(Stage& stage, Copies start_copies) {
    uint32_t y = 0, next_dt[kTileSpans], next_x[kTileSpans], z[kTileSpans];
    auto ahead = recurrence.read(stage, 0);
#pragma unroll
    for (int span = 0; span < kTileSpans; ++span) {
      const int first = span * kSpanPairs;
      float2 sums[kSpanPairs], gates;
      typename Elementwise::Prepared prepared;
      const auto earlier = sum.load(span);
#pragma unroll
      for (int pair = 0; pair < kSpanPairs; ++pair) {
        const auto values = pair == 0 ? ahead : recurrence.read(stage, first + pair);
        if (pair == 2 && span == 0) start_copies();
        if (pair == 0 && span == 0) elementwise.read_next(next_dt, next_x, stage, span);
        if (pair == 0) prepared = elementwise.prepare(next_dt[span], next_x[span]);
        if (kReadout && pair == 1 && span == 0) elementwise.coord.read(z, stage.z, span);
        if (kReadout && pair == 1) gates = elementwise.gates(z[span]);
        sums[pair] = recurrence.scan(values);
      }
      if (span + 1 < kTileSpans) ahead = recurrence.read(stage, first + kSpanPairs);

      const float2 own_x = x[span];
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < kSpanPairs; ++pair) recurrence.write_shared(pair, sums[pair]);
      keep(span, span, prepared);
      if (kReadout && span > 0) elementwise.coord.write(stage.z, span - 1, y);
      __syncwarp();
      if (kReadout) y = elementwise.finish(own_x, gates, sum, earlier, span);
    }
    __syncwarp();
    if (kReadout) elementwise.coord.write(stage.z, kTileSpans - 1, y);
  }

  // Does the same span by span, for a tile that is short or has the edge of a sequence. Its
  // first `padding` positions are no steps.
  __device__ __forceinline__ void run_irregular_tile(Stage& stage, Edges edges, int tile,
                                                     int padding, int steps) {
#pragma unroll 1
    for (int span = 0; span < kTileSpans && span * kSpan < steps; ++span) {
      const int count = min(steps - span * kSpan, kSpan);
      const int skipped = padding > 0 ? max(padding - span * kSpan, 0) : 0;
      const uint8_t in_span = (edges.starts | edges.ends) >> span * kSpan;
      const auto earlier = sum.load(span);
      const auto prepared = elementwise.prepare(stage, span);
      if (skipped == 0 && count == kSpan && in_span == 0) {
#pragma unroll 2
        for (int pair = 0; pair < kSpanPairs; ++pair) {
          recurrence.write_shared(
              pair, recurrence.scan(recurrence.read(stage, span * kSpanPairs + pair)));
        }
      } else {
        recurrence.scan_stepwise(stage, edges, tile, span, skipped, count);
      }
      __syncwarp();
      uint32_t z[1];
      elementwise.coord.read(z, stage.z, span);
      const uint32_t y =
          kReadout ? elementwise.finish(x[0], elementwise.gates(z[0]), sum, earlier, span) : 0;
      __syncwarp();
      if (kReadout) elementwise.coord.write(stage.z, span, y);

      // Registers cannot be indexed, so the values are shifted along.
#pragma unroll
      for (int i = 1; i < kTileSpans; ++i) x[i - 1] = x[i];
      keep(span, kTileSpans - 1, prepared);
    }
  }

 private:
  __device__ __forceinline__ void keep(int span, int slot,
                                       const typename Elementwise::Prepared& next) {
    elementwise.write_shared(span, next);
    x[slot] = next.x;
    prepared_dt_sum += next.steps.x + next.steps.y;
  }
};

}  // namespace ssm::cuda::selective_scan::pipelined

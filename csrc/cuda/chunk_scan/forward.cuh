// The forward pass. With t and s steps of one chunk, and S the state that enters it:
//
//   M[t, s] = (C_t . B_s) decay(s to t) dt_s      for s <= t
//   y^T     = (S C^T) from_start + x^T M^T + D x^T
//   S'      = decay S + (x^T weight) B
//
// A warpgroup owns one strip and walks its chunks. In this transposed form S is the left operand,
// so it never leaves the registers; only M passes through shared memory. A block has up to three
// such warpgroups, which share the tiles of B and C, and a first one that only copies: it fills a
// ring of stages, and writes out each y that has taken the place of its x.
#pragma once

#include "cuda/chunk_scan/block.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Engine, int kTiles>
class ForwardBlock {
  using T = typename Engine::Element;
  using Copier = typename Engine::Copier;

 public:
  static constexpr int kMostThreads = (Engine::kHopper ? 4 : 3) * kGroupThreads;

  static __device__ __forceinline__ void run(const ForwardArgs& args) {
    BlockIndex index;
    const int part = index.take(args.strips.parts), group = index.take(args.strips.groups);
    const int segment = index.take(args.segments), batch = index.take(args.batch);
    const ForwardBlock block{
        args, {args.chunks, batch, segment, args.segments, false}, group, part, segment};
    const int strips = args.strips.in_part(part);
    init_barriers(args, Copier::kArrivals, strips * kGroupWarps);
    Engine::publish();
    __syncthreads();

    const int role = warpgroup();
    if (role == 0) {
      if constexpr (Engine::kHopper) ptx::release_registers<32>();
      if (threadIdx.x < Copier::kThreads) block.copy_chunks(strips);
    } else {
      if constexpr (Engine::kHopper) ptx::claim_registers<160>();
      if (role <= strips) block.scan_strip(role - 1);
    }
  }

  const ForwardArgs& args;
  Walk walk;
  int group, part, segment;

 private:
  struct Stage {
    Tile<T> B, C, x, z;
    Step* steps;
  };

  // As the part's strip `index` sees it.
  __device__ __forceinline__ Stage stage(const Turn& turn, int index) const {
    const Tile<T> B{turn.memory(args)}, x = B[2 * kTiles], z = x[args.strips.part_strips];
    Step* steps = reinterpret_cast<Step*>(z[args.z.data ? args.strips.part_strips : 0].data);
    return {B, B[kTiles], x[index], z[index], steps + index * kChunkSteps};
  }

  __device__ __forceinline__ void copy_chunks(int strips) const {
    Turn turn;
    for (int position = walk.begin; position < walk.end + args.pipeline.stages;
         ++position, turn.next(args)) {
      if (const int old = position - args.pipeline.stages; old >= walk.begin) {
        const Chunk chunk = walk.at(args.chunks, old);
        turn.barriers(args).done.wait(turn.parity ^ 1);
#pragma unroll 1
        for (int i = 0; i < strips; ++i) {
          Copier::store(args.y, args.rows_box(walk.batch, chunk, args.strips.at(group, part, i)),
                        stage(turn, i).x, args.first_state > 0);
        }
      }
      if (position < walk.end) load_chunk(turn, walk.at(args.chunks, position), strips);
    }
    Copier::finish_stores();
  }

  __device__ __forceinline__ void load_chunk(const Turn& turn, const Chunk& chunk,
                                             int strips) const {
    Copier copier(turn.barriers(args).full);
    unrolled<kTiles>([&](int k) {
      const Box box = args.projection_box(walk.batch, chunk, group, k);
      copier.load(stage(turn, 0).B[k], args.B, box);
      copier.load(stage(turn, 0).C[k], args.C, box);
    });
    Copier::finish_stores();
#pragma unroll 1
    for (int i = 0; i < strips; ++i) {
      const Strip strip = args.strips.at(group, part, i);
      const Stage to = stage(turn, i);
      const Box box = args.rows_box(walk.batch, chunk, strip);
      copier.load(to.x, args.x, box);
      if (args.z.data) copier.load(to.z, args.z, box);
      load_steps(copier, to.steps, args, walk.batch, chunk, strip);
    }
    copier.commit();
  }

  __device__ __forceinline__ void scan_strip(int index) const {
    const auto own_strip = [&] { return args.strips.at(group, part, ptx::opaque(index)); };
    const Tile<T> mix = Tile<T>{shared_memory}[index];
    Range<T> range(control(args).range[index]);
    float skip[2];
    unrolled<2>([&](int half) {
      const Strip strip = own_strip();
      const int channel = strip.channel + own_row(half);
      skip[half] = channel < args.channels ? args.D.load(strip.head, channel) : 0.0f;
    });

    State<Engine, kTiles> state;
    Turn turn;
    for (int position = walk.begin; position < walk.end; ++position, turn.next(args)) {
      const Chunk chunk = walk.at(args.chunks, position);
      if (const bool opens = chunk.opens(false); opens || position == walk.begin) {
        const Strip strip = own_strip();
        (opens ? args.initial.at(walk.batch, args.chunks.entry_row(chunk, false), strip)
               : args.starts.at(walk.batch, segment, strip))
            .load(state.tile);
      }
      const Stage in = stage(turn, index);
      turn.barriers(args).full.wait(turn.parity);

      Scale mix_scale;
      if (!args.readout) mix_scale = build_mix(mix, in, range);
      Accumulator y = read_state(state, in, chunk_decay(args, in.steps, chunk), mix_scale, range);
      Fragment<T> x = in.x.t().load();
      if (args.D.data) {
        unrolled<kValues>(
            [&](int i) { y[i] = fmaf(x[i], skip[half_of(i)] * mix_scale.into, y[i]); });
      }
      if (!args.readout) add_chunk(y, state, x, mix, in, range);
      y *= mix_scale.back;
      if (args.z.data) gate(y, in.z);
      Engine::store(in.x.t(), Fragment<T>(y));
      Engine::publish();
      turn.barriers(args).done.arrive_warp();

      if (chunk.closes(false)) {
        args.final.at(walk.batch, args.chunks.exit_row(chunk, false), own_strip())
            .store(state.tile);
      }
    }
  }

  static __device__ __forceinline__ Scale build_mix(Tile<T> mix, const Stage& in, Range<T>& range) {
    Accumulator m;
    unrolled<kTiles>([&](int k) { Engine::multiply(m, in.C[k], in.B[k].t(), k > 0); });
    sync_warpgroup();  // Every warp has finished with the last chunk's.
    const Step later[] = {in.steps[own_row(0)], in.steps[own_row(1)]};
    Engine::wait(m);
    unrolled<kValues>([&](int i) {
      const Step& earlier = in.steps[column_of(i)];
      const float value = m[i] * earlier.dt * later[half_of(i)].template decay_from<T>(earlier);
      m[i] = above_diagonal(i) > 0 ? 0.0f : value;
    });
    const Scale scale = range.fit(m);
    Engine::store(mix, Fragment<T>(m, scale.into));
    Engine::publish();
    return scale;
  }

  // Returns the state's share of y^T, scaled as M is. The state decays while the product runs.
  static __device__ __forceinline__ Accumulator read_state(State<Engine, kTiles>& state,
                                                           const Stage& in, float decay,
                                                           const Scale& mix_scale,
                                                           Range<T>& range) {
    const Scale scale = range.fit(state.tile);
    Accumulator y;
    unrolled<kTiles>([&](int k) {
      Fragment<T> operand(state.tile[k], scale.into);
      Engine::multiply(y, operand, in.C[k].t(), k > 0);
    });
    state *= decay;
    Engine::wait(y);
    unrolled<kValues>(
        [&](int i) { y[i] *= in.steps[column_of(i)].from_start * (scale.back * mix_scale.into); });
    return y;
  }

  static __device__ __forceinline__ void add_chunk(Accumulator& y, State<Engine, kTiles>& state,
                                                   Fragment<T>& x, Tile<T> mix, const Stage& in,
                                                   Range<T>& range) {
    sync_warpgroup();
    Engine::multiply(y, x, mix.t(), true);
    const Accumulator weighted = weigh(x, in.steps, false);
    const Scale scale = range.fit(weighted);
    Fragment<T> operand(weighted, scale.into);
    state *= scale.into;
    state.start_adding(operand, in.B);
    state.finish_adding(scale);
    Engine::wait(y);
  }

  __device__ __forceinline__ void gate(Accumulator& y, Tile<T> tile) const {
    const Fragment<T> z = tile.t().load();
    if (args.silu) unrolled<kValues>([&](int i) { y[i] *= sigmoid(z[i]); });
    unrolled<kValues>([&](int i) { y[i] *= z[i]; });
  }
};

template <typename Engine, int kTiles>
__global__ void __launch_bounds__(ForwardBlock<Engine, kTiles>::kMostThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  if constexpr (Engine::kCompiles) ForwardBlock<Engine, kTiles>::run(args);
}

}  // namespace ssm::cuda::chunk_scan

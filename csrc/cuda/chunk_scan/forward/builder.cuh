// The role of the forward kernel that fills and empties the stages, and builds each strip's M.
#pragma once

#include "cuda/chunk_scan/forward/block.cuh"

namespace ssm::cuda::chunk_scan {

template <typename Engine, int kTiles>
struct Builder {
  using T = typename Engine::Element;
  using Copier = typename Engine::Copier;
  using Block = ForwardBlock<Engine, kTiles>;

  const Block& block;
  const ForwardArgs& args = block.args;
  int crew = Copier::crew(), warp = uniform(warp_in_group());

  __device__ __forceinline__ void run() const {
    // A turn builds one chunk, and gives the stage of an earlier one to a later one.
    const int stages = args.pipeline.stages, lag = 1 + block.lead();
    Range<T> range(control(args).range[0]);
    Turn building(args), copying(args);
    for (int i = block.walk.begin + lag - stages; i < block.walk.end + lag; ++i, copying.next()) {
      if (exists(i - lag)) copying.barriers().done.wait(copying.parity ^ 1);
      exchange(copying, i - lag);
      if (!exists(i)) continue;
      if (!args.readout) build(building, i, range);
      building.barriers().ready.arrive();
      building.next();
    }
    if (Copier::serves()) Copier::finish_stores();
  }

 private:
  __device__ __forceinline__ bool exists(int position) const {
    return position >= block.walk.begin && position < block.walk.end;
  }

  __device__ __forceinline__ void exchange(const Turn& turn, int old) const {
    const int fresh = old + args.pipeline.stages;
    if (Copier::serves()) {
      if (exists(old) && args.y.data) store(turn, block.walk.at(args.chunks, old));
      if (exists(fresh)) load(turn, block.walk.at(args.chunks, fresh));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(const Turn& turn, const Chunk& chunk) const {
    each_own_strip<Copier>(crew, block.strips, [&](int i) {
      Copier::store(args.y, args.rows_box(block.batch, chunk, block.strip(i)),
                    block.stage(turn, i).x);
    });
  }

  __device__ __forceinline__ void load(const Turn& turn, const Chunk& chunk) const {
    Copier copier(turn.barriers().full);
    if (crew == Copier::kCrews - 1) {
      unrolled<kTiles>([&](int k) {
        const Box box = args.projection_box(block.batch, chunk, block.group, k);
        copier.load(block.stage(turn, 0).B[k], args.B, box);
        copier.load(block.stage(turn, 0).C[k], args.C, box);
      });
    }
    each_own_strip<Copier>(crew, block.strips, [&](int i) {
      const Strip strip = block.strip(i);
      const auto to = block.stage(turn, i);
      const Box box = args.rows_box(block.batch, chunk, strip);
      load_steps(copier, to.steps, args, block.batch, chunk, strip);
      if (args.z.data) copier.load(to.z, args.z, box);
      Copier::finish_stores();
      copier.load(to.x, args.x, box);
    });
    copier.commit();
  }

  __device__ __forceinline__ void build(const Turn& turn, int position, Range<T>& range) const {
    const auto in = block.stage(turn, 0);
    turn.barriers().full.wait(turn.parity);
    Accumulator overlap;
    unrolled<kTiles>([&](int k) { Engine::multiply(overlap, in.C[k], in.B[k].t(), k > 0); });
    Engine::wait(overlap);
    with_constant<kGroupWarps>(warp, [&](auto own) {
#pragma unroll 1
      for (int i = 0; i < block.strips; ++i) {
        build_mix<decltype(own)::value>(block.mix_slot(position, i), overlap,
                                        block.stage(turn, i).steps, range);
      }
    });
    Engine::publish();
  }

  // Each warp has code of its own, which leaves out its blocks of 8 x 8 above the diagonal.
  template <int kWarp>
  __device__ __forceinline__ void build_mix(int slot, const Accumulator& overlap, const Step* steps,
                                            Range<T>& range) const {
    const Step later[] = {steps[own_row(0)], steps[own_row(1)]};
    Accumulator mix;
    unrolled<kValues>([&](int i) {
      const Step& earlier = steps[column_of(i)];
      const float value =
          overlap[i] * earlier.dt * later[half_of(i)].template decay_from<T>(earlier);
      const int blocks_above = i / 4 - (2 * kWarp + half_of(i));
      mix[i] = blocks_above > 0 || (blocks_above == 0 && first_column() + i % 2 > lane() / 4)
                   ? 0.0f
                   : value;
    });
    const Scale scale = range.fit(mix);
    Engine::store(Block::mix(slot), Fragment<T>(mix, scale.into));
    if (kNeedsScale<T> && threadIdx.x == 0) control(args).scale[slot] = scale;
  }
};

}  // namespace ssm::cuda::chunk_scan

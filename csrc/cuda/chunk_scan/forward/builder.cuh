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
    const int stages = args.pipeline.stages, lead = block.lead();
    const auto exists = [&](int position) {
      return position >= block.walk.begin && position < block.walk.end;
    };
    Range<T> range(control(args).range[0]);
    Turn building, copying;
    for (int i = block.walk.begin - stages; i < block.walk.end; ++i, copying.next(args)) {
      if (exists(i + lead)) build(building, i + lead, range), building.next(args);
      if (exists(i)) copying.barriers(args).done.wait(copying.parity ^ 1);
      if (Copier::serves()) {
        if (exists(i)) store(copying, block.walk.at(args.chunks, i));
        if (exists(i + stages)) load(copying, block.walk.at(args.chunks, i + stages));
      }
      __syncwarp();
    }
    if (Copier::serves()) Copier::finish_stores();
  }

 private:
  __device__ __forceinline__ void store(const Turn& turn, const Chunk& chunk) const {
    each_own_strip<Copier>(crew, block.strips, [&](int i) {
      Copier::store(args.y, args.rows_box(block.batch, chunk, block.strip(i)),
                    block.stage(turn, i).x, args.first_state > 0);
    });
  }

  __device__ __forceinline__ void load(const Turn& turn, const Chunk& chunk) const {
    Copier copier(turn.barriers(args).full);
    if (has_share<Copier>(crew, kMostStrips)) {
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
    turn.barriers(args).full.wait(turn.parity);
    if (!args.readout) {
      const auto in = block.stage(turn, 0);
      Accumulator overlap;
      unrolled<kTiles>([&](int k) { Engine::multiply(overlap, in.C[k], in.B[k].t(), k > 0); });
      Engine::wait(overlap);
      const auto build_all = [&](auto own_warp) {
#pragma unroll 1
        for (int i = 0; i < block.strips; ++i)
          build_mix<decltype(own_warp)::value>(block.mix_slot(position, i), overlap,
                                               block.stage(turn, i).steps, range);
      };
      with_constant<kGroupWarps>(warp, build_all);
      Engine::publish();
    }
    turn.barriers(args).ready.arrive_warp();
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

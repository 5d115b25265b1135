// The state passing kernel, which takes a state forward in time or its gradient in reverse, and
// computes no outputs. For each chunk, in the notation of forward/kernel.cuh:
//
//   S' = decay S + (x^T weight) B          dS = decay dS' + (dy^T from_start) C
//
// It writes the checkpoints for the backward kernel, and the states at which sequences end. As a
// summary pass it writes only what each split passes on: the state that the split leaves if it
// starts from zero, and the split's total decay. The last split needs no summary, and the others
// may be cut into parts.
//
// Roles. A block has one direction, one split of a batch row, and up to three head tiles.
//
//   warpgroup 0      producer   only loads
//   warpgroups 1-3   consumers  each keeps one head tile's state in its accumulators
//
// Under Mamba-3 there is one consumer, and the others are builders (mamba3/builder.cuh). The
// consumer then waits for their barrier in place of `full`.
//
// Registers. A thread has up to 128, and a consumer's state takes 32 for each tile along N. With
// two such tiles in float32 there are at most two consumers, and a thread has up to 168.
//
// Shared memory (StatePassingLayout). A stage holds one chunk:
//
//   | B or C | x or dy of each head tile | steps of each head tile |
//
//   barrier  arrives                 waits      guards
//   full     the producer's issuers  consumers  the stage's loads have landed
//   empty    every consumer thread   producer   the stage may be refilled
//
// Timeline of chunk i, with n stages. `:` waits for a barrier, and `->` arrives at one.
//
//   producer  load chunk i -> full(i)                                   empty(i): load chunk i+n
//   consumer  save the checkpoint       full(i): advance S -> empty(i)
#pragma once

#include "cuda/chunk_scan/block.cuh"
#include "cuda/chunk_scan/carry.cuh"
#include "cuda/chunk_scan/mamba3/builder.cuh"

namespace ssm::cuda::chunk_scan {

// Calls body(index) for the head tiles that this issuer loads. With TMA each has its own issuer.
template <typename Copier, typename Body>
__device__ __forceinline__ void each_own_head_tile(int issuer, int head_tiles, Body body) {
  if constexpr (Copier::kIssuers >= kMaxConsumers) {
    if (issuer < head_tiles) body(issuer);
  } else {
#pragma unroll 1
    for (int index = 0; index < head_tiles; ++index) body(index);
  }
}

template <typename Recurrence, typename Mma, int kTilesN>
class StatePassingBlock {
  using T = typename Mma::Element;
  using TensorTile = typename Mma::TensorTile;
  using TensorOperand = typename Mma::TensorOperand;
  using Copier = typename Mma::Copier;

 public:
  static __device__ __forceinline__ void run(const StatePassingArgs& args) {
    const ScanBlock where(args, args.summary ? summarized_parts(args) : args.splits);
    const Direction& direction = args.direction[where.outer];
    const int parts = args.summary ? args.parts : 1;
    ChunkRange range(args.chunks, where.batch, where.split / parts, args.splits, direction.reverse);
    range.keep_part(where.split % parts, parts);
    // Only the split's last sequence passes anything on.
    for (int first = range.end; args.summary && first > range.begin;) {
      const Chunk last = range.at(args.chunks, first - 1);
      first -= 1 + last.preceded_by(range.reverse);
      if (!args.chunks.continues(last)) range.begin = max(range.begin, first);
    }
    const StatePassingBlock block{args,        direction,        range,
                                  where.group, where.head_block, where.split};
    Arrivals warps;
    warps.empty = where.head_tiles * kWarpgroupWarps;
    if (Recurrence::kBuildsTiles) warps.read = mamba3::builders() * kWarpgroupWarps;
    init_barriers<Mma>(args, warps);

    const int role = warpgroup();
    if (role == 0) {
      const int issuer = Copier::issuer();
      if (Copier::is_elected()) block.produce(issuer, where.head_tiles);
    } else if (role <= where.head_tiles) {
      block.consume(role - 1);
    } else if constexpr (Recurrence::kBuildsTiles) {
      const HeadTile tile = args.head_tiles.at(where.group, where.head_block, 0);
      const auto stage = [&](const PipelineState& pipe) { return block.stage(pipe, 0); };
      mamba3::with_builder_jobs<Mma>([&](auto jobs) {
        mamba3::build_state_passing<Mma, kTilesN>(jobs, args, range, where.group, tile, stage);
      });
    }
  }

  const StatePassingArgs& args;
  const Direction& direction;
  ChunkRange range;
  int group, head_block;
  int split;  // In a summary pass this counts parts.

 private:
  static __device__ __forceinline__ int summarized_parts(const StatePassingArgs& args) {
    return (args.splits - 1) * args.parts;
  }

  // A stage as one head tile sees it.
  struct Stage {
    TensorOperand bc;
    TensorTile activation;
    Step* steps;
  };

  __device__ __forceinline__ Stage stage(const PipelineState& pipe, int index) const {
    const TensorOperand bc{pipe.memory()};
    const TensorTile activations{StatePassingLayout::activations(bc, kTilesN).data};
    char* const steps = StatePassingLayout::steps(activations, args.head_tiles.per_block);
    return {bc, activations[index], reinterpret_cast<Step*>(steps) + index * kChunkSteps};
  }

  __device__ __forceinline__ void produce(int issuer, int head_tiles) const {
    PipelineState pipe(args);
    for (int position = range.begin; position < range.end; ++position, pipe.advance()) {
      const Chunk chunk = range.at(args.chunks, position);
      // After the first lap, wait until the consumers have left the stage's previous chunk.
      if (position - range.begin >= args.pipeline.stages) {
        pipe.barriers().empty.wait(pipe.phase ^ 1);
      }
      Copier copier(pipe.barriers().full);
      if (issuer == Copier::kIssuers - 1) {
        unrolled<kTilesN>([&](int k) {
          load_bc<Recurrence, Mma>(copier, stage(pipe, 0).bc[k], direction.bc,
                                   args.bc_box(range.batch, chunk, group, k));
        });
      }
      each_own_head_tile<Copier>(issuer, head_tiles, [&](int i) {
        const HeadTile tile = args.head_tiles.at(group, head_block, i);
        if (copies_activations<Recurrence>(args)) {
          copier.load(stage(pipe, i).activation, direction.activation,
                      args.activation_box(range.batch, chunk, tile));
        }
        load_steps(copier, stage(pipe, i).steps, args, range.batch, chunk, tile);
      });
      copier.commit();
    }
    // A thread must not exit while its cp.async copies are in flight.
    if constexpr (!Mma::kWgmma) ptx::wait_for_copies();
  }

  __device__ __forceinline__ void consume(int index) const {
    const auto own_tile = [&] { return args.head_tiles.at(group, head_block, ptx::opaque(index)); };
    const bool reverse = range.reverse;
    TileAmax<T> amax(block_barriers(args).amax[index]);
    State<Mma, kTilesN> state;
    RowFactors inverse;
    direction.splits
        .at(range.batch, args.summary ? Boundaries::kNoRow : split * args.parts, own_tile())
        .load(state.tile);
    // Any state but zero overflows under this decay, and its product with a float is still finite.
    constexpr double kMaxDecay = 1e250;
    double split_decay = 1.0;
    bool restarts = false;

    PipelineState pipe(args);
    for (int position = range.begin; position < range.end; ++position, pipe.advance()) {
      const Chunk chunk = range.at(args.chunks, position);
      if (args.chunks.restarts(chunk, reverse)) {
        direction.entry
            .of<Recurrence>(range.batch, args.chunks.entry_row(chunk, reverse), own_tile())
            .load(state.tile);
        restarts = true;
      }
      if (!args.summary) save_checkpoint(state, inverse, chunk, own_tile(), amax);

      const bool is_scaled = reverse && args.has_gate_scales<T>();
      const float gate_scale =
          is_scaled ? args.gate_scale<T>(range.batch, own_tile().head, chunk) : 1.0f;
      const Stage in = stage(pipe, index);
      pipe.barriers().usable<Recurrence>().wait(pipe.phase);  // The tiles and steps are in.
      const float decay = Recurrence::chunk_decay(in.steps, chunk);
      Accumulator weighted = weigh(load_stored(in.activation.t(), direction.activation.dtype),
                                   in.steps, chunk.steps(), reverse);
      if (is_scaled) weighted *= gate_scale;
      state.advance(decay, weighted, in.bc, inverse);
      pipe.barriers().empty.arrive();
      if (args.summary) split_decay = fmin(split_decay, kMaxDecay) * decay;

      if (kNeedsScale<T> && chunk.closes(reverse)) state.unscale(inverse);
      if (!args.summary && direction.exit.view.data && chunk.closes(reverse)) {
        direction.exit.at(range.batch, args.chunks.exit_row(chunk, reverse), own_tile())
            .store(state.tile);
      }
    }

    if (!args.summary) return;
    state.unscale(inverse);
    const HeadTile tile = own_tile();
    direction.splits.at(range.batch, split, tile).store(state.tile);
    if (threadIdx.x % kWarpgroupThreads == 0) {
      const int64_t row = int64_t{range.batch} * (summarized_parts(args) + 1) + split;
      direction.splits.decays[row * args.head_tiles.groups * args.head_tiles.count + tile.local] =
          restarts ? kRestarts : carried_decay(split_decay);
    }
  }

  __device__ __forceinline__ void save_checkpoint(const State<Mma, kTilesN>& state,
                                                  const RowFactors& inverse, const Chunk& chunk,
                                                  const HeadTile& tile, TileAmax<T>& amax) const {
    const Checkpoints& checkpoints = direction.checkpoints;
    if (!checkpoints.data) return;
    Scaling scaling;
    if constexpr (kNeedsScale<T>) {
      float* const to =
          checkpoints.find_scale(args.chunks, range.batch, chunk, range.reverse, tile);
      if (!to) return;
      scaling = amax.scaling(state.tile, inverse);
      if (threadIdx.x % kWarpgroupThreads == 0) *to = scaling.inverse;
    }
    if (!checkpoints.opens_interval(chunk, range.reverse)) return;
    const int64_t first = checkpoints.find(args.chunks, range.batch, chunk, range.reverse);
    if (first == Checkpoints::kZero) return;
    const CheckpointTile<T> to{checkpoints.data + (first + tile.local) * checkpoints.bytes};
    unrolled<kTilesN>([&](int k) {
      to[k].store(Operand<T>(state.tile[k], inverse * scaling.scale),
                  checkpoints.width - k * kTileStates);
    });
  }
};

template <typename Mma, int kTilesN>
inline constexpr int kStatePassingThreads =
    (1 + max_state_passing_consumers(kIsFloat<typename Mma::Element>, kTilesN)) * kWarpgroupThreads;

template <typename Recurrence, typename Mma, int kTilesN>
__global__ void __launch_bounds__(kStatePassingThreads<Mma, kTilesN>, 1)
    state_passing_kernel(const __grid_constant__ StatePassingArgs args) {
  if constexpr (Mma::kIsSupported) StatePassingBlock<Recurrence, Mma, kTilesN>::run(args);
}

}  // namespace ssm::cuda::chunk_scan

// The backward scan. backward_tile.cuh has the algebra, and shared_memory.h the layout.
//
// A block walks the tiles of 64 channels against the scan's order, and under stream-K goes on to
// other channels without a pause. Its warpgroups have two roles. The consumer does only the reverse
// walk, which has most of the arithmetic. The two producers do the parts that wait for memory or
// for the exponential unit, and so fill the consumer's gaps. On Hopper a producer's thread has 152
// registers and the consumer's 200. Elsewhere each has 168.
//
//   producers  store i + 2, stage i, quad starts of i | store i + 1, stage i - 1, ...
//   consumer   gradients of tile i + 1                | gradients of tile i
//
// The tiles take the stages in turn. If the GPU has room for only one, the two roles alternate.
//
//   barrier           arrivals   meaning
//   ready             producers  the stage has its tile and the states that enter its quads
//   done              consumer   the gradients have replaced the stage's inputs
//   kProducerBarrier  producers  the tile is staged, and its copy of B and C has arrived
//
// There are no atomics. Each block leaves its partial sums over channels and steps for reduce.cu.
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/selective_scan/backward_tile.cuh"
#include "cuda/selective_scan/running_sum.cuh"

namespace ssm::cuda::selective_scan {
namespace {

using Scheduler = StreamKScheduler<BackwardArgs>;

struct StageBarriers {
  ptx::MBarrier ready, done;
};

// A position in the ring of stages. The phase flips with each lap.
struct PipelineState {
  int stage = 0, phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    stage = stage + 1 == stages ? 0 : stage + 1;
    phase ^= stage == 0;
  }
};

// The Schedule has the thread block's ranges of tiles, each of one channel block. It is in shared
// memory, which spares the roles their registers. The producers find each range while they work on
// the one before. The ring is longer than they can be ahead of the consumer, and a range without
// tiles follows the last.
struct Schedule {
  static constexpr int kRanges = 8;

  Block ranges[kRanges];
  unsigned ticket;

  // One thread calls it.
  __device__ __forceinline__ void find(const BackwardArgs& args, int index) {
    const Scheduler scheduler{args, ticket};
    const int channel_block = scheduler.last_channel_block() - index;
    const bool exists = index == 0 || scheduler.has_block_before(channel_block + 1);
    ranges[index % kRanges] = exists ? scheduler.tile_range(channel_block) : Block{};
  }
};

// A Cursor goes through all the tiles of a Schedule.
struct Cursor {
  const Schedule& schedule;
  int range = -1, tile, first_tile;

  __device__ __forceinline__ explicit Cursor(const Schedule& schedule) : schedule(schedule) {
    enter_next_range();
  }

  __device__ __forceinline__ const Block& block() const {
    return schedule.ranges[static_cast<unsigned>(range) % Schedule::kRanges];
  }

  __device__ __forceinline__ bool exists() const { return tile >= first_tile; }

  __device__ __forceinline__ int steps(const ScanArgs& args) const {
    return exists() ? args.steps_of(tile) : 0;
  }

  // The shuffles tell the compiler that a warp agrees on the tiles.
  __device__ __forceinline__ void enter_next_range() {
    ++range;
    tile = __shfl_sync(kAllLanes, block().end_tile - 1, 0);
    first_tile = __shfl_sync(kAllLanes, block().first_tile, 0);
  }

  // Moves to the next tile, and says whether that begins a range.
  __device__ __forceinline__ bool advance() {
    if (--tile >= first_tile) return false;
    enter_next_range();
    return exists();
  }

  template <typename... Iterators>
  __device__ __forceinline__ void seek(const ScanArgs& args, Iterators&... iterators) const {
    (iterators.seek(args, block(), tile), ...);
  }
};

using Stage = BackwardStage;
using Factors = Stage::Factors;

// A Reader brings the inputs of a tile into a stage.
template <typename V>
struct Reader {
  using Io = typename V::Io;
  using Raw = typename Io::Raw;

  const BackwardArgs& args;
  const Coords<V>& coords;
  Cursor at;
  TileIterator<Io> dt, x, grad_y, z;
  BcLoader<V::kStates> bc;
  Raw raw_dt, raw_x, raw_grad_y, raw_z = {};

  __device__ __forceinline__ Reader(const BackwardArgs& args, const Schedule& schedule,
                                    const Coords<V>& coords, BcTiles<V::kStates>& bc_tiles)
      : args(args),
        coords(coords),
        at(schedule),
        dt(args, args.dt, at.block(), coords.dt, at.tile),
        x(args, args.x, at.block(), coords.x, at.tile),
        grad_y(args, args.grad_y, at.block(), coords.x, at.tile),
        z(args, args.z, at.block(), coords.x, at.tile),
        bc(args, at.block(), at.tile, bc_tiles) {
    fetch(at.steps(args));
  }

  // Starts the loads of the next tile, and says whether that begins a range.
  __device__ __forceinline__ bool advance() {
    const bool moves = at.advance();
    if (moves) at.seek(args, dt, x, grad_y, z, bc);
    fetch(at.steps(args));
    return moves;
  }

  __device__ __forceinline__ void fetch(int steps) {
    const auto fetch_tensor = [&](TileIterator<Io>& iterator, Raw& raw) {
      iterator.load(raw, steps);
      iterator.advance(kPreviousTile);
    };
    fetch_tensor(dt, raw_dt);
    fetch_tensor(x, raw_x);
    fetch_tensor(grad_y, raw_grad_y);
    if (z.present()) fetch_tensor(z, raw_z);
  }

  static __device__ __forceinline__ void keep(Factors& to, const FloatVector& values) {
#pragma unroll
    for (int i = 0; i < kVectorSize; i += kQuad) {
      to.quads[i / kQuad][threadIdx.x] = pack(values + i);
    }
  }

  __device__ __forceinline__ void stage_inputs(Stage& stage, const float* dt_bias) const {
    const int steps = at.steps(args);
    FloatVector values, slope;
    prepare_dt(values, slope, dt, raw_dt, steps, args.dt_transform, dt_bias);
    coords.dt.put(stage.dt, values);
    coords.dt.put(stage.dt_slope, slope);
    coords.dt.clear_from(dt.count(steps), stage.dt);
    coords.dt.clear_from(dt.count(steps), stage.dt_slope);
    x.widen(values, raw_x, steps);
    coords.x.put(stage.x, values);
    grad_y.widen(values, raw_grad_y, steps);
    if (z.present()) {
      FloatVector gate;
      z.widen(gate, raw_z, steps);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const float s = sigmoid(gate[i]);
        gate[i] *= s;
        slope[i] = values[i] * fmaf(gate[i], 1.0f - s, s);
        values[i] *= gate[i];
      }
      keep(stage.gate_slope, slope);
      if (args.y.data) keep(stage.gate, gate);
    }
    coords.x.put(stage.dy, values);
  }
};

// A Writer takes the gradients of a tile, and any y, out of a stage.
template <typename V>
struct Writer {
  using Io = typename V::Io;
  using Sum = VectorSum<kBackwardChannels>;

  static constexpr int kLanes = bc_rows(V::kStates);
  static constexpr int kSums = kTileQuads * kLanes;

  const BackwardArgs& args;
  Cursor at;
  TileIterator<Io> grad_dt, grad_x, grad_z, y;
  float4* sums;  // The partial sums of dB and dC for the tile go here.

  __device__ __forceinline__ Writer(const BackwardArgs& args, const Cursor& start,
                                    const Coords<V>& coords)
      : args(args),
        at(start),
        grad_dt(args, args.grad_dt, at.block(), coords.dt, at.tile),
        grad_x(args, args.grad_x, at.block(), coords.x, at.tile),
        grad_z(args, args.grad_z, at.block(), coords.x, at.tile),
        y(args, args.y, at.block(), coords.x, at.tile) {
    seek_sums();
  }

  // Writes the tile, and moves on to the next.
  __device__ __forceinline__ void write_tile(Stage& stage) {
    const int steps = at.steps(args);
    if (args.has_state_tiles()) add_running_sums(stage, steps);
    if (args.last_state_tile) {
      write(grad_x, steps, stage.x);
      write(grad_dt, steps, stage.dt);
      write(grad_z, steps, stage.dy, &stage.gate_slope);
      write(y, steps, stage.dy, args.z.data ? &stage.gate : nullptr);
    }
    write_bc_sums(stage);
    if (at.advance()) {
      at.seek(args, grad_x, grad_dt, grad_z, y);
      seek_sums();
    }
  }

 private:
  // Adds the state tiles before to the stage's own results. dz and y share the sum before the gate.
  __device__ __forceinline__ void add_running_sums(Stage& stage, int steps) const {
    const Sum of_x(args, args.sums.grad_x, at.block(), at.tile);
    const Sum of_dt(args, args.sums.grad_dt, at.block(), at.tile);
    const Sum of_y(args, args.sums.y, at.block(), at.tile);
    const bool has_x = args.sums.grad_x && grad_x.count(steps) > 0;
    const bool has_dt = args.sums.grad_dt && grad_dt.count(steps) > 0;
    const bool has_y = args.sums.y && y.count(steps) > 0;
    const auto earlier_x = of_x.load(has_x), earlier_dt = of_dt.load(has_dt),
               earlier_y = of_y.load(has_y);
    const auto add = [&](const Sum& sum, const Sum::Earlier& earlier, bool exists,
                         const VectorCoord& coord, Stage::Tile& tile) {
      FloatVector values;
      coord.get(values, tile);
      sum.add(values, earlier, exists);
      if (args.last_state_tile) coord.put(tile, values);
    };
    add(of_x, earlier_x, has_x, grad_x.coord, stage.x);
    add(of_dt, earlier_dt, has_dt, grad_dt.coord, stage.dt);
    add(of_y, earlier_y, has_y, y.coord, stage.dy);
    const bool has_next = at.tile > at.first_tile;
    of_x.prefetch(kPreviousTile, args.sums.grad_x && has_next);
    of_dt.prefetch(kPreviousTile, args.sums.grad_dt && has_next);
    of_y.prefetch(kPreviousTile, args.sums.y && has_next);
  }

  __device__ __forceinline__ void seek_sums() {
    const int64_t blocks_before =
        at.block().tile_row(args, at.tile) * args.group_blocks(kBackwardChannels);
    sums = ptx::opaque(args.partial.bc + (blocks_before + at.block().index_in_group) * kSums);
  }

  // Stores the values of a shared tile, times `factors` if that is not null.
  static __device__ __forceinline__ void write(TileIterator<Io>& iterator, int steps,
                                               const Stage::Tile& tile,
                                               const Factors* factors = nullptr) {
    if (!iterator.present()) return;
    FloatVector values, by;
    iterator.coord.get(values, tile);
    if (factors) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        if (i % kQuad == 0) unpack(by + i, factors->quads[i / kQuad][threadIdx.x]);
        values[i] *= by[i];
      }
    }
    iterator.store(values, steps);
    iterator.advance(kPreviousTile);
  }

  // Adds up the warps' sums of dB and dC.
  __device__ __forceinline__ void write_bc_sums(const Stage& stage) {
    if (!args.partial.bc) return;
    float4* to = sums;
    sums = ptx::opaque(sums - args.group_blocks(kBackwardChannels) * kSums);
    static_assert(kSums <= kProducerThreads);
    if (threadIdx.x >= kSums) return;
    const float4* warps = &stage.quad_slots[threadIdx.x / kLanes][threadIdx.x % kLanes];
    float4 sum = warps[0];
#pragma unroll
    for (int thread = kWarpSize; thread < kThreads; thread += kWarpSize)
      sum = add(sum, warps[thread]);
    __stwb(to + threadIdx.x, sum);
  }
};

template <typename V>
__device__ __forceinline__ void produce(const BackwardArgs& args, Schedule& schedule,
                                        BackwardShared<V::kStates>& shared, StageBarriers* barriers,
                                        int warpgroup) {
  const Coords<V> coords(args, warpgroup);
  Reader<V> reader(args, schedule, coords, shared.bc);
  Writer<V> writer(args, reader.at, coords);
  QuadStarts<V::kStates> starts(args, shared.bc, warpgroup);
  const auto enter_block = [&] {
    if (threadIdx.x == kProducerThreads - 1) schedule.find(args, reader.at.range + 1);
    shared.params.load(args, reader.at.block());
    starts.enter_block(reader.at.block());
    ptx::sync_named_barrier(kProducerBarrier, kProducerThreads);
  };
  enter_block();

  // The first round of each stage has nothing to write, and the last has nothing to read.
  PipelineState pipe;
  for (int round = 0; writer.at.exists(); ++round, pipe.advance(args.stages)) {
    Stage& stage = shared.stages[pipe.stage];
    const int tile = reader.at.tile, steps = reader.at.steps(args);
    const Edges edges = args.boundaries.of_tile(reader.at.block().batch, tile, steps > 0);
    if (steps > 0) starts.load_checkpoint();
    barriers[pipe.stage].done.wait(pipe.phase ^ 1);
    if (steps > 0 && warpgroup == 0) reader.bc.fetch(pipe.stage, kPreviousTile);
    if (round >= args.stages) writer.write_tile(stage);
    if (steps == 0) continue;

    reader.stage_inputs(stage, shared.params.dt_bias);
    if (threadIdx.x == 0) stage.edges = edges;
    ptx::wait_for_copies();
    ptx::sync_named_barrier(kProducerBarrier, kProducerThreads);
    const bool moves = reader.advance();
    starts.walker.enter_stage(shared.stages, pipe.stage);
    starts.run_tile(tile, QuadRange(steps, args.reverse), edges);
    barriers[pipe.stage].ready.arrive();
    if (moves) enter_block();
  }
}

template <int kStates>
__device__ __forceinline__ void consume(const BackwardArgs& args, Schedule& schedule,
                                        BackwardShared<kStates>& shared, StageBarriers* barriers) {
  const Scheduler scheduler{args, schedule.ticket};
  PipelineState pipe;
  Cursor at(schedule);
  do {
    TileBackward<kStates> backward(scheduler, at.block(), shared.bc);
    for (; at.exists(); --at.tile, pipe.advance(args.stages)) {
      backward.enter_stage(shared.stages, pipe.stage);
      barriers[pipe.stage].ready.wait(pipe.phase);
      backward.run_tile(at.tile, QuadRange(at.steps(args), args.reverse),
                        shared.stages[pipe.stage].edges);
      barriers[pipe.stage].done.arrive();
    }
    backward.save_sums();
    if (args.tiles == 0) return;  // No barrier then says that the next range has been found.
    at.enter_next_range();
  } while (at.exists());
}

template <typename V>
__global__ void __launch_bounds__(kProducerThreads + kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  using Shared = BackwardShared<V::kStates>;
  extern __shared__ float4 memory[];
  __shared__ StageBarriers barriers[Shared::kMaxStages];
  __shared__ Schedule schedule;
  static_assert(Shared::bytes(1) + sizeof(barriers) + sizeof(schedule) <= kBlockSharedBytes);
  Shared& shared = *ptx::pinned_shared(reinterpret_cast<Shared*>(memory));
  if (threadIdx.x < Shared::kMaxStages) {
    barriers[threadIdx.x].ready.init(kProducerThreads);
    barriers[threadIdx.x].done.init(kThreads);
  }
  Scheduler{args, schedule.ticket}.take_ticket_number();
  if (threadIdx.x == 0) schedule.find(args, 0);
  __syncthreads();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kThreads, 0);
  if (warpgroup < kProducerThreads / kThreads) {
    // With an equal share of the registers, the consumer would compute some values twice.
    if constexpr (ptx::kHasWgmma) ptx::dealloc_registers<152>();
    produce<V>(args, schedule, shared, barriers, warpgroup);
  } else {
    if constexpr (ptx::kHasWgmma) ptx::alloc_registers<200>();
    consume<V::kStates>(args, schedule, shared, barriers);
  }
}

}  // namespace

void scan_backward(const BackwardArgs& args, StreamHandle stream) {
  const int64_t blocks =
      args.stream_k.blocks ? args.stream_k.blocks : args.blocks(kBackwardChannels, args.splits);
  const auto run = [&](auto variant) {
    using V = decltype(variant);
    const LaunchShape shape{blocks, kProducerThreads + kThreads,
                            BackwardShared<V::kStates>::bytes(args.stages)};
    launch(backward_kernel<V>, shape, stream, args);
  };
  if (!args.flipped || args.lane_states == 1) return with_variant(args, run);
  with_packed_io(args.x.dtype, [&](auto io) { run(Variant<4, FlippedIo<decltype(io)>, true>{}); });
}

}  // namespace ssm::cuda::selective_scan

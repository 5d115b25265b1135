// What the blocks of the three tile kernels share: the ring of stages, and the step of a state.
#pragma once

#include "cuda/chunk_scan/args.cuh"
#include "cuda/common/tiles/engines.cuh"
#include "cuda/common/tiles/range.cuh"

namespace ssm::cuda::chunk_scan {

using namespace tiles;

inline constexpr int kMostGroups = 4;  // Warpgroups of a block.

extern __shared__ __align__(1024) char shared_memory[];

template <typename T>
using StateTile = Tile<T, Layout::kBlocked>;

// A stage is `full` when its loads have landed, and `done` when it may be emptied. The two between
// them are the adjoint kernel's.
struct StageBarriers {
  ptx::Barrier full, ready, read, done;
};

struct Control {
  StageBarriers stage[kMostStages];
  RangeSlots range[kMostGroups];
  Scale scale;
};

static_assert(sizeof(Control) <= kControlBytes);

__device__ __forceinline__ Control& control(const ScanArgs& args) {
  return *reinterpret_cast<Control*>(shared_memory + args.pipeline.control);
}

// The counts are those of arrivals.
__device__ __forceinline__ void init_barriers(const ScanArgs& args, int full, int done,
                                              int read = 1) {
  if (threadIdx.x < args.pipeline.stages) {
    StageBarriers& barriers = control(args).stage[threadIdx.x];
    barriers.full.init(full), barriers.ready.init(kGroupWarps);
    barriers.read.init(read), barriers.done.init(done);
  }
}

// A place in the ring.
struct Turn {
  int stage = 0, parity = 0;

  __device__ __forceinline__ void next(const ScanArgs& args) {
    if (++stage == args.pipeline.stages) stage = 0, parity ^= 1;
  }
  __device__ __forceinline__ StageBarriers& barriers(const ScanArgs& args) const {
    return control(args).stage[stage];
  }
  __device__ __forceinline__ char* memory(const ScanArgs& args) const {
    return shared_memory + args.pipeline.first_stage + stage * args.pipeline.stage_bytes;
  }
};

// Takes the coordinates of a block off its index, the fastest first.
class BlockIndex {
 public:
  __device__ __forceinline__ int take(int count) {
    const int coordinate = rest_ % count;
    rest_ /= count;
    return coordinate;
  }

 private:
  unsigned rest_ = blockIdx.x;
};

template <typename Copier>
__device__ __forceinline__ void load_steps(Copier& copier, Step* to, const ScanArgs& args,
                                           int batch, const Chunk& chunk, const Strip& strip) {
  copier.load(to, args.steps_of(batch, strip.head, chunk.start), chunk.steps() * sizeof(Step),
              kStepsBytes);
}

__device__ __forceinline__ float chunk_decay(const ScanArgs& args, const Step* steps,
                                             const Chunk& chunk) {
  return args.readout ? 1.0f : steps[chunk.steps() - 1].from_start;
}

// x^T or dy^T, with each step's column times its weight.
template <typename T>
__device__ __forceinline__ Accumulator weigh(const Fragment<T>& rows, const Step* steps,
                                             bool reverse) {
  Accumulator weighted;
  unrolled<kValues>(
      [&](int i) { weighted[i] = rows[i] * steps[column_of(i)].template weight<T>(reverse); });
  return weighted;
}

// A strip's state, P x N, or its gradient. It stays in its warpgroup's registers for a whole walk.
template <typename Engine, int kTiles>
struct State {
  using T = typename Engine::Element;

  Accumulator tile[kTiles];

  __device__ __forceinline__ void operator*=(float factor) {
    unrolled<kTiles>([&](int k) { tile[k] *= factor; });
  }

  // Starts to add (weighted rows) x projection. The state must be scaled as the operand is.
  __device__ __forceinline__ void start_adding(Fragment<T>& operand, Tile<T> projection) {
    Engine::multiply_each(tile, operand, projection);
  }

  __device__ __forceinline__ void finish_adding(const Scale& scale) {
    unrolled<kTiles>([&](int k) { Engine::wait(tile[k]); });
    *this *= scale.back;
  }
};

}  // namespace ssm::cuda::chunk_scan

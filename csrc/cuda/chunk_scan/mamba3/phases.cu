// A token's phase is the sum of the advances since its sequence began. The first launch adds up
// each chunk's advances, the second scans those sums, and the third goes through each chunk again
// from the phase at its start.
#include "cuda/chunk_scan/mamba3/phases.cuh"
#include "cuda/chunk_scan/mamba3/step_grid.cuh"
#include "cuda/common/vector.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;

struct PhaseArgs {
  StepGrid grid;
  PhaseTable phases;
  const RowWeights* row_weights;
  float* last_phases;
  int rank_shift;

  // Returns where the phases at a chunk's start belong. `batch_head` is batch * H + head.
  __device__ __forceinline__ float* slot(int64_t batch_head, const Chunk& chunk) const {
    return phases.of_chunks +
           (batch_head * phases.slots + chunk.start / kChunkSteps) * phases.width;
  }

  // Returns the offset of a state row's initial or last phases.
  __device__ __forceinline__ int64_t of_state(int64_t batch_head, int row) const {
    return (batch_head + int64_t{row} * grid.heads) * phases.width;
  }
};

constexpr int kScanWarps = 16;

// The terms are multiples of 2^-48 in double precision. Their wrapped sums are then exact, and so
// do not depend on where a sequence lies in its batch row.
__device__ __forceinline__ double on_grid(float phase) {
  constexpr float kSteps = int64_t{1} << 48;
  return rintf(phase * kSteps) / kSteps;
}

__device__ __forceinline__ double wrapped_sum(double a, double b) {
  return a + b - floor(a + b + 0.5);
}

// A block has one tile of a head's pairs, and a warp has a range of the chunks. Each warp first
// adds up its range, and then goes through it again from the true phase.
__global__ void __launch_bounds__(kScanWarps* kWarpSize)
    scan_phases_kernel(const __grid_constant__ PhaseArgs args) {
  __shared__ double totals[kScanWarps][kWarpSize];
  __shared__ bool restarts[kScanWarps];
  const PhaseTable& table = args.phases;
  const ChunkTable& chunks = args.grid.table;
  const int tiles_n = table.width / kTilePairs;
  const int64_t batch_head = blockIdx.x / tiles_n;
  const int batch = batch_head / args.grid.heads, warp = threadIdx.x / kWarpSize;
  const int pair = blockIdx.x % tiles_n * kTilePairs + lane();
  const ChunkRange range(chunks, batch, warp, kScanWarps, false);
  // Calls body(chunk, the phase at its start), and returns the last of those phases.
  const auto walk = [&](double phase, auto body) {
    constexpr int kAtOnce = 8;  // So many loads are in flight together.
    for (int first = range.begin; first < range.end; first += kAtOnce) {
      Chunk loaded[kAtOnce];
      float terms[kAtOnce];
      tiles::unrolled<kAtOnce>([&](int i) {
        loaded[i] = range.at(chunks, min(first + i, range.end - 1));
        const int entry = chunks.entry_row(loaded[i], false);
        const bool opens = loaded[i].opens(false);
        const float* const from = opens ? table.initial + (args.of_state(batch_head, entry) + pair)
                                        : args.slot(batch_head, loaded[i]) + pair;
        terms[i] = !opens || (table.initial && entry != Boundaries::kNoRow) ? *from : 0.0f;
      });
      tiles::unrolled<kAtOnce>([&](int i) {
        if (first + i >= range.end) return;
        phase = wrapped_sum(loaded[i].opens(false) ? 0.0 : phase, on_grid(terms[i]));
        body(loaded[i], phase);
      });
    }
    return phase;
  };

  bool has_start = false;
  totals[warp][lane()] =
      walk(0.0, [&](const Chunk& chunk, double) { has_start |= chunk.opens(false); });
  if (lane() == 0) restarts[warp] = has_start;
  __syncthreads();  // Every warp has written its total.
  double before = 0.0;
  for (int other = 0; other < warp; ++other) {
    before = wrapped_sum(restarts[other] ? 0.0 : before, totals[other][lane()]);
  }
  walk(before, [&](const Chunk& chunk, double phase) {
    if (!chunk.opens(false)) args.slot(batch_head, chunk)[pair] = static_cast<float>(phase);
    const int exit = chunks.exit_row(chunk, false);
    if (!chunk.closes(false) || exit == Boundaries::kNoRow) return;
    float& last = args.last_phases[args.of_state(batch_head, exit) + pair];
    last = static_cast<float>(wrapped_sum(phase, last));
  });
}

// Eight threads share a tile's pairs, and each takes its own of one head through a chunk.
constexpr int kOwnPairs = 4, kTileThreads = kTilePairs / kOwnPairs;
using OwnPairs = Vector<DType::kFloat32, kOwnPairs>;

// The advances of one head's chunk, for a thread's pairs.
struct Advances {
  const float* speeds;
  int64_t speeds_stride;
  const RowWeights* weights;
  int tokens, rank_shift;

  // Advances the phases through the chunk, and calls body(token, phases) after each token. Some
  // further calls may follow the last token's.
  template <typename Body>
  __device__ __forceinline__ void add_to(float (&phases)[kOwnPairs], Body body) const {
    constexpr int kLoads = 8;  // So many tokens' loads are in flight together.
    for (int first = 0; first < tokens; first += kLoads) {
      float speed[kLoads][kOwnPairs], dt[kLoads];
      tiles::unrolled<kLoads>([&](int i) {
        // With __ldg, ptxas would move each load down to its use, past the body's stores.
        const int token = min(first + i, tokens - 1);
        const float4 loaded = *reinterpret_cast<const float4*>(speeds + token * speeds_stride);
        memcpy(speed[i], &loaded, sizeof(loaded));
        dt[i] = first + i < tokens ? weights[token << rank_shift].dt : 0.0f;
      });
      // The small advances are added up first, so that few roundings have the size of a phase.
      float sums[kOwnPairs] = {}, own[kOwnPairs];
      tiles::unrolled<kLoads>([&](int i) {
        tiles::unrolled<kOwnPairs>([&](int j) {
          sums[j] = fmaf(speed[i][j], dt[i], sums[j]);
          own[j] = wrapped(phases[j] + sums[j]);
        });
        body(first + i, own);
      });
      memcpy(phases, own, sizeof(own));
    }
  }
};

// With kOnlySums, this leaves the sum of each chunk's advances where the phase after the chunk
// belongs, and scan_phases_kernel completes those. Otherwise it writes every token's phases.
template <bool kOnlySums>
__global__ void __launch_bounds__(kHeads* kTileThreads)
    advance_phases_kernel(const __grid_constant__ PhaseArgs args) {
  const PhaseTable& table = args.phases;
  const ChunkTable& chunks = args.grid.table;
  const StepGrid::Own own = args.grid.own();
  const int head = own.first_head + threadIdx.x / kTileThreads, shift = args.rank_shift;
  if (head >= args.grid.heads) return;
  const int64_t batch_head = int64_t{own.batch} * args.grid.heads + head;

  for (int index = own.first; index < chunks.count(own.batch); index += args.grid.grid_chunks) {
    const Chunk chunk = chunks.at(own.batch, index);
    const int64_t first_row = batch_head * chunks.length + chunk.start;
    const int64_t batch_token = (int64_t{own.batch} * chunks.length + chunk.start) >> shift;
    float* const slot = args.slot(batch_head, chunk);
    for (int pair = threadIdx.x % kTileThreads * kOwnPairs; pair < table.width;
         pair += kTilePairs) {
      Advances advances;
      advances.speeds_stride = int64_t{table.speed_heads} * table.width;
      advances.speeds = table.speeds + batch_token * advances.speeds_stride +
                        (table.speed_heads > 1 ? head : 0) * table.width + pair;
      advances.weights = args.row_weights + first_row;
      advances.tokens = chunk.steps() >> shift;
      advances.rank_shift = shift;
      float phases[kOwnPairs] = {};
      if constexpr (kOnlySums) {
        advances.add_to(phases, [](int, const float (&)[kOwnPairs]) {});
        const int exit = chunks.exit_row(chunk, false);
        float* const to = chunk.closes(false) ? args.last_phases + args.of_state(batch_head, exit)
                                              : slot + table.width;
        OwnPairs::store(reinterpret_cast<char*>(to + pair), phases,
                        !chunk.closes(false) || exit != Boundaries::kNoRow);
      } else {
        const int entry = chunks.entry_row(chunk, false);
        if (!chunk.opens(false) || (table.initial && entry != Boundaries::kNoRow)) {
          const float* const start =
              chunk.opens(false) ? table.initial + args.of_state(batch_head, entry) : slot;
          tiles::unrolled<kOwnPairs>([&](int j) { phases[j] = start[pair + j]; });
        }
        float* const to = table.of_tokens + (first_row >> shift) * table.width + pair;
        advances.add_to(phases, [&](int token, const float (&of_token)[kOwnPairs]) {
          float radians[kOwnPairs];
          tiles::unrolled<kOwnPairs>([&](int j) { radians[j] = of_token[j] * kTwoPi; });
          OwnPairs::store(reinterpret_cast<char*>(to + token * table.width), radians,
                          token < advances.tokens);
        });
      }
    }
  }
}

}  // namespace

void prepare_phases(const Context& context, const Problem& p, const ChunkTable& chunks,
                    StreamHandle stream) {
  const int64_t scans = p.shape.batch * p.shape.heads * (context.args.phases.width / kTilePairs);
  if (scans == 0) return;
  PhaseArgs args;
  args.grid = StepGrid(p, chunks);
  args.phases = context.args.phases;
  args.row_weights = context.args.row_weights;
  args.last_phases = context.last_phases;
  args.rank_shift = context.args.rank_shift;
  const LaunchShape shape{args.grid.shape(p.shape.batch).blocks, kHeads * kTileThreads};
  launch(advance_phases_kernel</*kOnlySums=*/true>, shape, stream, args);
  launch(scan_phases_kernel, {scans, kScanWarps * kWarpSize}, stream, args);
  launch(advance_phases_kernel</*kOnlySums=*/false>, shape, stream, args);
}

}  // namespace ssm::cuda::chunk_scan::mamba3

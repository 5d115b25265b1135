// A block of most of these kernels has one chunk of 16 heads. dt, A and trap usually have the heads
// side by side, so neighbouring threads move those with one token. The tile kernels' buffers have
// time side by side, so a warp moves those of one head. Shared memory lies between the two.
#include "cuda/chunk_scan/mamba3/steps.cuh"
#include "cuda/chunk_scan/mamba3/tokens.cuh"
#include "cuda/chunk_scan/write_steps.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/vector.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;

constexpr int kHeads = 16, kThreads = kHeads * kWarpSize;
constexpr int kTokensAtOnce = kThreads / kHeads;

// A number for each head and token of a block's chunk, and for the token after it.
using OfTokens = float[kHeads][kChunkSteps + 1];

struct HeadChunks {
  ChunkTable table;
  int heads, grid_chunks;
  Divisor by_heads, by_chunks;  // These take a block's index apart.

  HeadChunks() = default;
  HeadChunks(const Problem& p, const ChunkTable& table)
      : table(table),
        heads(p.shape.heads),
        grid_chunks(step_blocks(p)),
        by_heads(ceil_div(heads, kHeads)),
        by_chunks(grid_chunks) {}

  LaunchShape shape(int64_t batch) const {
    return {batch * grid_chunks * ceil_div(heads, kHeads), kThreads};
  }

  // A block has some heads, and every grid_chunks-th chunk of a batch row from `first` on.
  struct Own {
    int batch, first_head, first;
  };

  __device__ __forceinline__ Own own() const {
    unsigned batch = blockIdx.x;
    const int head = by_heads.take(batch) * kHeads;
    const int first = by_chunks.take(batch);
    return {static_cast<int>(batch), head, first};
  }
};

struct PrepareArgs {
  HeadChunks chunks;
  Tokens tokens;
  Step* steps;
  RowWeights* row_weights;
  PhaseTable phases;
  float* last_phases;
  int rank_shift;
  bool counts_from_start;
};

template <typename Sum>
__global__ void __launch_bounds__(kThreads, 2)
    prepare_mamba3_steps_kernel(const __grid_constant__ PrepareArgs args) {
  __shared__ OfTokens now, late, dts, rates;
  const ChunkTable& table = args.chunks.table;
  const HeadChunks::Own own = args.chunks.own();
  const int shift = args.rank_shift, count = table.count(own.batch);
  const bool is_times_dt = decay_rate(args.tokens.form, 0.0f, 0.0f).is_times_dt;

#pragma unroll 1
  for (int index = own.first; index < count; index += args.chunks.grid_chunks) {
    const Chunk chunk = table.at(own.batch, index);
    const int first_token = chunk.start >> shift;
    const int tokens = (chunk.sequence_end >> shift) - first_token;
    __syncthreads();  // The previous chunk's numbers have been read.
    for (int i = threadIdx.x / kHeads; i <= kChunkSteps >> shift; i += kTokensAtOnce) {
      const int local = threadIdx.x % kHeads, head = own.first_head + local;
      const bool exists = i < tokens && head < args.chunks.heads;
      const Tokens::Raw raw = args.tokens.fetch(own.batch, first_token + i, head, exists);
      const Token token = args.tokens.token(raw, exists);
      now[local][i] = token.now();
      late[local][i] = token.late();
      dts[local][i] = token.dt;
      rates[local][i] = args.tokens.decay(raw).rate;
    }
    __syncthreads();  // They are all written.

    const int local = threadIdx.x / kWarpSize, head = own.first_head + local;
    if (head >= args.chunks.heads) continue;
    const int64_t first_row =
        (int64_t{own.batch} * args.chunks.heads + head) * table.length + chunk.start;
    float weight[2], dt[2];
    Sum log_decay[2];
    tiles::unrolled<2>([&](int i) {
      const int row = lane() + i * kWarpSize, token = row >> shift;
      const bool is_first_row = token << shift == row && token < tokens;
      weight[i] = now[local][token] + late[local][token + 1];
      dt[i] = is_first_row ? dts[local][token] : 0.0f;
      log_decay[i] = is_first_row ? Sum{is_times_dt ? dt[i] : 1.0f} * rates[local][token] : Sum{0};
      if (token < tokens) args.row_weights[first_row + row] = {now[local][token], dt[i]};
    });
    write_steps<Sum>(
        args.steps + first_row, weight, [&](int i) { return log_decay[i]; }, chunk.steps(),
        args.counts_from_start);
  }
}

constexpr int kScanWarps = 16;

struct ScanArgs {
  ChunkTable chunks;
  PhaseTable phases;
  float* last_phases;
  int heads;
};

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
    scan_phases_kernel(const __grid_constant__ ScanArgs args) {
  __shared__ double totals[kScanWarps][kWarpSize];
  __shared__ bool restarts[kScanWarps];
  const PhaseTable& table = args.phases;
  const int tiles_n = table.width / kTilePairs;
  const int64_t batch_head = blockIdx.x / tiles_n;
  const int batch = batch_head / args.heads, warp = threadIdx.x / kWarpSize;
  const int pair = blockIdx.x % tiles_n * kTilePairs + lane();
  const ChunkRange range(args.chunks, batch, warp, kScanWarps, false);
  const auto slot_of = [&](const Chunk& chunk) {
    return table.of_chunks + (batch_head * table.slots + chunk.start / kChunkSteps) * table.width +
           pair;
  };
  const auto of_state = [&](int row) {
    return (batch_head + int64_t{row} * args.heads) * table.width + pair;
  };
  // Calls body(chunk, the phase at its start), and returns the last of those phases.
  const auto walk = [&](double phase, auto body) {
    constexpr int kAtOnce = 8;  // So many loads are in flight together.
    for (int first = range.begin; first < range.end; first += kAtOnce) {
      Chunk chunks[kAtOnce];
      float terms[kAtOnce];
      tiles::unrolled<kAtOnce>([&](int i) {
        chunks[i] = range.at(args.chunks, min(first + i, range.end - 1));
        const int entry = args.chunks.entry_row(chunks[i], false);
        const bool opens = chunks[i].opens(false);
        const float* const from = opens ? table.initial + of_state(entry) : slot_of(chunks[i]);
        terms[i] = !opens || (table.initial && entry != Boundaries::kNoRow) ? *from : 0.0f;
      });
      tiles::unrolled<kAtOnce>([&](int i) {
        if (first + i >= range.end) return;
        phase = wrapped_sum(chunks[i].opens(false) ? 0.0 : phase, on_grid(terms[i]));
        body(chunks[i], phase);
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
    if (!chunk.opens(false)) *slot_of(chunk) = static_cast<float>(phase);
    const int exit = args.chunks.exit_row(chunk, false);
    if (!chunk.closes(false) || exit == Boundaries::kNoRow) return;
    float& last = args.last_phases[of_state(exit)];
    last = static_cast<float>(wrapped_sum(phase, last));
  });
}

// Eight threads share a tile's pairs, and each takes its own of one head through a chunk.
constexpr int kOwnPairs = 4, kTileThreads = kTilePairs / kOwnPairs;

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

// With a Stored of void, this leaves the sum of each chunk's advances where the phase after the
// chunk belongs, and scan_phases_kernel completes those. Otherwise it writes every token's phases.
template <typename Stored>
__global__ void __launch_bounds__(kHeads* kTileThreads)
    advance_phases_kernel(const __grid_constant__ PrepareArgs args) {
  const PhaseTable& table = args.phases;
  const ChunkTable& chunks = args.chunks.table;
  const HeadChunks::Own own = args.chunks.own();
  const int head = own.first_head + threadIdx.x / kTileThreads, shift = args.rank_shift;
  if (head >= args.chunks.heads) return;
  const int64_t batch_head = int64_t{own.batch} * args.chunks.heads + head;
  const auto of_state = [&](int row) {
    return (batch_head + int64_t{row} * args.chunks.heads) * table.width;
  };

  for (int index = own.first; index < chunks.count(own.batch); index += args.chunks.grid_chunks) {
    const Chunk chunk = chunks.at(own.batch, index);
    const int64_t first_row = batch_head * chunks.length + chunk.start;
    const int64_t batch_token = (int64_t{own.batch} * chunks.length + chunk.start) >> shift;
    float* const slot =
        table.of_chunks + (batch_head * table.slots + chunk.start / kChunkSteps) * table.width;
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
      if constexpr (std::is_void_v<Stored>) {
        advances.add_to(phases, [](int, const float (&)[kOwnPairs]) {});
        const int exit = chunks.exit_row(chunk, false);
        float* const to =
            chunk.closes(false) ? args.last_phases + of_state(exit) : slot + table.width;
        Vector<DType::kFloat32, kOwnPairs>::store(
            reinterpret_cast<char*>(to + pair), phases,
            !chunk.closes(false) || exit != Boundaries::kNoRow);
      } else {
        const int entry = chunks.entry_row(chunk, false);
        if (!chunk.opens(false) || (table.initial && entry != Boundaries::kNoRow)) {
          const float* const start = chunk.opens(false) ? table.initial + of_state(entry) : slot;
          tiles::unrolled<kOwnPairs>([&](int j) { phases[j] = start[pair + j]; });
        }
        constexpr DType kType = tiles::kIsFloat<Stored> ? DType::kFloat32 : DType::kFloat16;
        Stored* const to =
            static_cast<Stored*>(table.of_tokens) + (first_row >> shift) * table.width + pair;
        advances.add_to(phases, [&](int token, const float (&of_token)[kOwnPairs]) {
          Vector<kType, kOwnPairs>::store(reinterpret_cast<char*>(to + token * table.width),
                                          of_token, token < advances.tokens);
        });
      }
    }
  }
}

struct GradientArgs {
  HeadChunks chunks;
  Tokens tokens;
  const float *of_rows, *of_first_late;
  DeviceView<3> dt, A, trap;
  float *D, *dt_bias;
  int rank_shift, tiles_per_head;
};

__global__ void __launch_bounds__(kThreads, 2)
    differentiate_mamba3_steps_kernel(const __grid_constant__ GradientArgs args) {
  __shared__ OfTokens of_now, of_late, of_log_decay, of_advance;
  const ChunkTable& table = args.chunks.table;
  const HeadChunks::Own own = args.chunks.own();
  const int batch = own.batch, heads = args.chunks.heads;
  const int warp = threadIdx.x / kWarpSize, local = threadIdx.x % kHeads;
  const int warp_head = own.first_head + warp, head = own.first_head + local;
  const int64_t batch_head = int64_t{batch} * heads + warp_head;
  const int token_rows = 1 << args.rank_shift;

  // Adds up a token's gradients over the head's tiles and over its rows. Only a token's first row
  // has a decay and an advance.
  struct Totals {
    float dt, previous_dt, now, D, log_decay, advance;
  };
  const auto totals = [&](int token, bool has_previous) {
    Totals sums{};
    for (int tile = 0; tile < args.tiles_per_head; ++tile) {
      const int64_t arrays = (batch_head * args.tiles_per_head + tile) * kMamba3StepGradients;
      const float* const first = args.of_rows + arrays * table.length + (token << args.rank_shift);
      const auto load = [&](StepGradient which, int row, bool exists = true) {
        return exists ? __ldg(first + int64_t{which} * table.length + row) : 0.0f;
      };
      for (int row = 0; row < token_rows; ++row) {
        sums.dt += load(kGradDt, row);
        sums.previous_dt += load(kGradDt, row - token_rows, has_previous);
        sums.now += load(kGradNow, row);
        sums.D += load(kGradD, row);
        sums.log_decay += load(kGradLogDecay, 0, row == 0);
        sums.advance += load(kGradAdvance, 0, row == 0);
      }
    }
    return sums;
  };

  float grad_D = 0.0f, grad_bias = 0.0f;
  for (int index = own.first; index < table.count(batch); index += args.chunks.grid_chunks) {
    const Chunk chunk = table.at(batch, index);
    const int entry = table.entry_row(chunk, false);
    const int first = chunk.start >> args.rank_shift, tokens = chunk.steps() >> args.rank_shift;
    for (int i = lane(); i < tokens && warp_head < heads; i += kWarpSize) {
      const bool has_previous = i > 0 || !chunk.opens(false);
      const Totals total = totals(first + i, has_previous);
      float grad_late = total.previous_dt;
      if (!has_previous && args.of_first_late && entry != Boundaries::kNoRow) {
        grad_late = args.of_first_late[batch_head + int64_t{entry} * heads];
      }
      of_now[warp][i] = total.dt + total.now;
      of_late[warp][i] = grad_late;
      of_log_decay[warp][i] = total.log_decay;
      of_advance[warp][i] = total.advance;
      grad_D += total.D;
    }
    __syncthreads();  // Every head's totals are written.

    for (int i = threadIdx.x / kHeads; i < tokens && head < heads; i += kTokensAtOnce) {
      const int token = first + i;
      const Tokens::Raw raw = args.tokens.fetch(batch, token, head);
      const Token current = args.tokens.token(raw);
      const DecayRate decay = args.tokens.decay(raw);
      const float grad_now = of_now[local][i], grad_late = of_late[local][i];
      const float grad_log_decay = of_log_decay[local][i];
      const float grad_dt = grad_now * current.now_share + grad_late * current.late_share +
                            of_advance[local][i] +
                            (decay.is_times_dt ? grad_log_decay * decay.rate : 0.0f);
      grad_bias += grad_dt * current.dt_slope;
      args.dt.store(grad_dt * current.dt_slope, batch, token, head);
      args.trap.store((grad_now - grad_late) * current.now() * current.late_share, batch, token,
                      head);
      args.A.store(grad_log_decay * (decay.is_times_dt ? current.dt : 1.0f) * decay.slope, batch,
                   token, head);
    }
    __syncthreads();  // They have been read.
  }

  // A warp takes over the terms of its head's bias.
  of_now[local][threadIdx.x / kHeads] = grad_bias;
  __syncthreads();
  static_assert(kTokensAtOnce == kWarpSize);
  grad_bias = sum_warp(of_now[warp][lane()]);
  grad_D = sum_warp(grad_D);
  if (lane() > 0 || warp_head >= heads) return;
  const int64_t part = int64_t{batch} * args.chunks.grid_chunks + own.first;
  args.D[part * heads + warp_head] = grad_D;
  args.dt_bias[part * heads + warp_head] = grad_bias;
}

}  // namespace

int64_t step_blocks(const Problem& p) { return chunk_scan::step_blocks(p, kHeads); }

void prepare_steps(Step* steps, const Context& context, const Problem& p, const ChunkTable& chunks,
                   StreamHandle stream) {
  PrepareArgs args;
  args.chunks = HeadChunks(p, chunks);
  args.tokens = Tokens(context.in);
  args.steps = steps;
  args.row_weights = context.args.row_weights;
  args.phases = context.args.phases;
  args.last_phases = context.last_phases;
  args.rank_shift = context.args.rank_shift;
  args.counts_from_start = p.y.present() || context.args.mixing.y.data;
  launch(context.type == DType::kFloat32 ? prepare_mamba3_steps_kernel<double>
                                         : prepare_mamba3_steps_kernel<float>,
         args.chunks.shape(p.shape.batch), stream, args);
  const int64_t scans = p.shape.batch * p.shape.heads * (args.phases.width / kTilePairs);
  if (scans == 0) return;
  const LaunchShape shape{args.chunks.shape(p.shape.batch).blocks, kHeads * kTileThreads};
  launch(advance_phases_kernel<void>, shape, stream, args);
  launch(scan_phases_kernel, {scans, kScanWarps * kWarpSize}, stream,
         ScanArgs{chunks, args.phases, args.last_phases, args.chunks.heads});
  launch(context.type == DType::kFloat32 ? advance_phases_kernel<Phase<float>>
                                         : advance_phases_kernel<Phase<__nv_bfloat16>>,
         shape, stream, args);
}

void differentiate_steps(const StepGradients& grad, const Context& context, const Problem& p,
                         const ChunkTable& chunks, StreamHandle stream) {
  GradientArgs args;
  args.chunks = HeadChunks(p, chunks);
  args.tokens = Tokens(context.in);
  args.of_rows = grad.of_rows;
  args.of_first_late = grad.of_first_late;
  args.dt = DeviceView<3>(grad.dt);
  args.A = DeviceView<3>(grad.A);
  args.trap = DeviceView<3>(grad.trap);
  args.D = grad.D;
  args.dt_bias = grad.dt_bias;
  args.rank_shift = context.args.rank_shift;
  args.tiles_per_head = context.tiles_per_head();
  launch(differentiate_mamba3_steps_kernel, args.chunks.shape(p.shape.batch), stream, args);
}

}  // namespace ssm::cuda::chunk_scan::mamba3

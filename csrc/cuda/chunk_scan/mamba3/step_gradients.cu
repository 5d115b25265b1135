// Takes the backward kernel's sums for each row to dt, A, trap, D and dt's bias.
#include "cuda/chunk_scan/mamba3/step_gradients.cuh"
#include "cuda/chunk_scan/mamba3/step_grid.cuh"
#include "cuda/chunk_scan/mamba3/tokens.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;

struct GradientArgs {
  StepGrid grid;
  Tokens tokens;
  const float *of_rows, *of_first_late;
  DeviceView<3> dt, A, trap;
  float *D, *dt_bias;
  int rank_shift, tiles_per_head;
};

__global__ void __launch_bounds__(kThreads, 2)
    differentiate_mamba3_steps_kernel(const __grid_constant__ GradientArgs args) {
  __shared__ OfTokens of_now, of_late, of_log_decay, of_advance;
  const ChunkTable& table = args.grid.table;
  const StepGrid::Own own = args.grid.own();
  const int batch = own.batch, heads = args.grid.heads;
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
  for (int index = own.first; index < table.count(batch); index += args.grid.grid_chunks) {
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
  const int64_t part = int64_t{batch} * args.grid.grid_chunks + own.first;
  args.D[part * heads + warp_head] = grad_D;
  args.dt_bias[part * heads + warp_head] = grad_bias;
}

}  // namespace

void differentiate_steps(const StepGradients& grad, const Context& context, const Problem& p,
                         const ChunkTable& chunks, StreamHandle stream) {
  GradientArgs args;
  args.grid = StepGrid(p, chunks);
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
  launch(differentiate_mamba3_steps_kernel, args.grid.shape(p.shape.batch), stream, args);
}

}  // namespace ssm::cuda::chunk_scan::mamba3

// Makes each row's Step and RowWeights from dt, A and trap. step_grid.cuh has a block's work.
#include "cuda/chunk_scan/mamba3/phases.cuh"
#include "cuda/chunk_scan/mamba3/step_grid.cuh"
#include "cuda/chunk_scan/mamba3/tokens.cuh"
#include "cuda/chunk_scan/write_steps.cuh"

namespace ssm::cuda::chunk_scan::mamba3 {
namespace {

using tiles::lane;

struct PrepareArgs {
  StepGrid grid;
  Tokens tokens;
  Step* steps;
  RowWeights* row_weights;
  int rank_shift;
  bool counts_from_start;
};

template <typename Sum>
__global__ void __launch_bounds__(kThreads, 2)
    prepare_mamba3_steps_kernel(const __grid_constant__ PrepareArgs args) {
  __shared__ OfTokens now, late, dts, rates;
  const ChunkTable& table = args.grid.table;
  const StepGrid::Own own = args.grid.own();
  const int shift = args.rank_shift, count = table.count(own.batch);
  const bool is_times_dt = decay_rate(args.tokens.form, 0.0f, 0.0f).is_times_dt;

#pragma unroll 1
  for (int index = own.first; index < count; index += args.grid.grid_chunks) {
    const Chunk chunk = table.at(own.batch, index);
    const int first_token = chunk.start >> shift;
    const int tokens = (chunk.sequence_end >> shift) - first_token;
    __syncthreads();  // The previous chunk's numbers have been read.
    for (int i = threadIdx.x / kHeads; i <= kChunkSteps >> shift; i += kTokensAtOnce) {
      const int local = threadIdx.x % kHeads, head = own.first_head + local;
      const bool exists = i < tokens && head < args.grid.heads;
      const Tokens::Raw raw = args.tokens.fetch(own.batch, first_token + i, head, exists);
      const Token token = args.tokens.token(raw, exists);
      now[local][i] = token.now();
      late[local][i] = token.late();
      dts[local][i] = token.dt;
      rates[local][i] = args.tokens.decay(raw).rate;
    }
    __syncthreads();  // They are all written.

    const int local = threadIdx.x / kWarpSize, head = own.first_head + local;
    if (head >= args.grid.heads) continue;
    const int64_t first_row =
        (int64_t{own.batch} * args.grid.heads + head) * table.length + chunk.start;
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

}  // namespace

int64_t step_blocks(const Problem& p) { return chunk_scan::step_blocks(p, kHeads); }

void prepare_steps(Step* steps, const Context& context, const Problem& p, const ChunkTable& chunks,
                   StreamHandle stream) {
  PrepareArgs args;
  args.grid = StepGrid(p, chunks);
  args.tokens = Tokens(context.in);
  args.steps = steps;
  args.row_weights = context.args.row_weights;
  args.rank_shift = context.args.rank_shift;
  args.counts_from_start = p.y.present() || context.args.mixing.y.data;
  launch(context.type == DType::kFloat32 ? prepare_mamba3_steps_kernel<double>
                                         : prepare_mamba3_steps_kernel<float>,
         args.grid.shape(p.shape.batch), stream, args);
  prepare_phases(context, p, chunks, stream);
}

}  // namespace ssm::cuda::chunk_scan::mamba3

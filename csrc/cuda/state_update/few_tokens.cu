// The step of speculative decoding: a few tokens for each row, whose states may all be kept.
//
// Its cost is writing those states. Stores need no waiting for, but each load queues behind them,
// so a thread waits for memory only twice: for the indices (common/step_row.cuh), and then for its
// tile (thread_tile.cuh) together with a whole group of tokens. After the row's check the warps run
// by themselves.
#include "cuda/common/step_row.cuh"
#include "cuda/state_update/thread_tile.cuh"

namespace ssm::cuda::state_update {
namespace {

using Row = CheckingRow<RowKind::kTargets>;

struct FewTokensArgs : TileArgs {
  TokenStrides step;
  unsigned channel_blocks;
  StepIndices indices;
  SlotMapping mapping;
};

// The block's first tile also checks the row.
template <DType kType, typename S>
__device__ __forceinline__ void run_tile(const FewTokensArgs& args, Row& row,
                                         unsigned channel_block) {
  using Token = typename ThreadTile<kType, S>::Token;
  constexpr int kGroup = sizeof(Token) > 48 ? 2 : 4;  // The registers hold this many tokens.
  ThreadTile<kType, S> tile(args, channel_block);
  const auto batch = static_cast<unsigned>(row.range.batch);
  const auto begin = static_cast<unsigned>(row.range.begin);
  const auto length = static_cast<unsigned>(row.range.length);
  Token tokens[kGroup];
  const auto fetch_tokens = [&](unsigned first) {
    auto place = tile.place_of(batch, begin + first, args.step);
#pragma unroll
    for (int i = 0; i < kGroup; ++i, place.advance(args.step))
      tokens[i] = tile.fetch_token(place, first + i < length);
  };
  tile.fetch_states(tile.slot(row.source), row.source >= 0);
  tile.fetch_parameters();
  fetch_tokens(0);
  if (channel_block == blockIdx.x) row.check();
  if (tile.is_warp_idle()) return;
  row.fill_others(/*zeroes_padding=*/true, [&](float value, int64_t t) {
    tile.store_output(value, batch, static_cast<unsigned>(t) * args.step.y);
  });
  if (row.source < 0) return;

  tile.receive_parameters();
  tile.receive_states();
  const auto store_states = [&](int column) {
    const int64_t slot = row.target(column);
    tile.store_states(tile.slot(slot), slot != SlotMapping::kNone);
  };
#pragma unroll 1
  for (unsigned first = 0;;) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const unsigned t = first + i;
      if (t >= length) break;
      const auto led = tile.lead(tokens[i]);
      tile.advance(tokens[i], led);
      if (args.mapping.per_token()) store_states(t);
      tile.store_output(tile.finish(led), batch, (begin + t) * args.step.y);
    }
    if ((first += kGroup) >= length) break;
    fetch_tokens(first);
  }
  if (!args.mapping.per_token()) store_states(0);
}

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads, 4)
    few_tokens_kernel(const __grid_constant__ FewTokensArgs args) {
  static_assert(S::kThreads == Row::kThreads);
  join_previous_kernel();
  Row row(args.indices, ThreadTile<kType, S>::row(), &args.mapping);
#pragma unroll 1
  for (unsigned block = blockIdx.x; block < args.channel_blocks; block += gridDim.x)
    run_tile<kType, S>(args, row, block);
}

template <DType kType, typename S>
void launch_few_tokens(const Params& p, StreamHandle stream) {
  constexpr int64_t kEnoughBlocks =
      8192;  // With so many, the last ones leave the GPU idle only briefly.
  const auto& in = p.in;
  const auto step = [](const TensorView& view) { return view32(view, 1).stride[0]; };
  const int64_t channel_blocks = channel_blocks_of<S>(p);
  const FewTokensArgs args{TileArgs(p),
                           {step(in.x), step(in.z), step(in.dt), step(p.y), step(in.B), step(in.C)},
                           static_cast<unsigned>(channel_blocks),
                           StepIndices(in.slots, p.mapping, in.state, p.rows()),
                           p.mapping};
  const int64_t heads = std::max<int64_t>(p.rows().count * p.shape.heads, 1);
  launch_tiles<S>(few_tokens_kernel<kType, S>, args, p,
                  std::min(channel_blocks, ceil_div(kEnoughBlocks, heads)), stream);
}

}  // namespace

void run_few_tokens(const Params& p, StreamHandle stream) {
  with_float_type(p.in.x.dtype, [&](auto type) {
    with_float_type(p.in.state.dtype, [&](auto state) {
      with_tile_shape<decltype(state)::value>(p, [&](auto shape) {
        launch_few_tokens<decltype(type)::value, decltype(shape)>(p, stream);
      });
    });
  });
}

}  // namespace ssm::cuda::state_update

// The step of a decoding loop: one token for each row of the batch, on the tiles of
// thread_tile.cuh.
//
// At batch 1 the time is that of one thread's instructions and one wait for memory. Every load is
// therefore issued first, and there is no barrier. The assembler keeps loads on their side of an
// early exit. Without the two exits here, it would issue the states' loads last, and wait for some
// before it issues others.
#include "cuda/common/step_row.cuh"
#include "cuda/state_update/thread_tile.cuh"

namespace ssm::cuda::state_update {
namespace {

struct SingleTokenArgs : TileArgs {
  StepIndices indices;
};

struct RowSlots {
  int64_t source, target;
};

// Returns the slots of a warp's row. Its lanes share the search for a row with the same source.
__device__ __forceinline__ RowSlots find_slots(const StepIndices& in, unsigned row) {
  const auto given = in.sources.fetch(row);
  bool is_refused = in.is_refused(row);
  if (in.compared_rows > 0) {
#pragma unroll 1
    for (int first = 0; first < in.compared_rows; first += 2 * kWarpSize) {
      const unsigned one = first + threadIdx.x % kWarpSize, two = one + kWarpSize;
      const bool has_one = one < in.compared_rows && one != row,
                 has_two = two < in.compared_rows && two != row;
      const auto of_one = in.sources.fetch(one, 0, has_one),
                 of_two = in.sources.fetch(two, 0, has_two);
      is_refused |= (has_one & (of_one == given)) | (has_two & (of_two == given));
    }
    is_refused = __any_sync(kAllLanes, is_refused);
  }
  if (!in.has_targets) {
    const int64_t slot = in.source(in.sources.value(given), !is_refused);
    return {slot, slot};
  }
  const int64_t target = in.targets.value(in.targets.fetch(row));
  const bool is_dropped = target == in.target_pad;
  return {in.source(in.sources.value(given), !is_refused && (is_dropped || in.exists(target))),
          is_dropped ? SlotMapping::kNone : target};
}

// Each 64 bytes of the arguments cost a miss in the constant cache. The warps of a block take one
// miss each here, side by side. The result is zero, but the assembler cannot tell.
__device__ __forceinline__ int touch_arguments(const TileArgs& args) {
  constexpr int kLineWords = 16;
  constexpr int kFirst = 12;
  return reinterpret_cast<const int*>(&args)[kFirst + threadIdx.x / kWarpSize % 4 * kLineWords] &
         args.zero;
}

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads)
    single_token_kernel(const __grid_constant__ SingleTokenArgs args) {
  const int zero = touch_arguments(args);
  ThreadTile<kType, S> tile(args, blockIdx.x);
  const unsigned row = tile.row();
  char *from = tile.slot(row), *to = from;
  bool reads = true, writes = true;
  float filler = 0.0f;
  join_previous_kernel();
  if (args.has_indices) {
    const auto [source, target] = find_slots(args.indices, row);
    from = tile.slot(source);
    to = tile.slot(target);
    reads = source >= 0;
    writes = target != SlotMapping::kNone;
    filler = SlotMapping::filler(source);
  }
  tile.fetch_states(from, reads);
  if (tile.is_warp_idle()) return;

  const auto token = tile.fetch_token(tile.place_of(row, 0, {}));
  tile.fetch_parameters();
  if (!reads) return tile.store_output(filler + __int_as_float(zero), row, 0);

  tile.receive_parameters();
  const auto led = tile.lead(token);
  tile.receive_states();
  tile.advance(token, led);
  tile.store_states(to, writes);
  tile.store_output(tile.finish(led), row, 0);
}

// This is with_tile_shape, with two more shapes for Mamba-1's usual sizes.
template <DType kState, typename Body>
void with_single_token_shape(const Params& p, Body body) {
  constexpr int64_t kFewChannels = 16384;  // Up to this many, a thread's latency is the whole time.
  const auto& s = p.shape;
  if constexpr (kState == DType::kFloat32) {
    if (!p.has_one_A_per_channel() && s.states == kMamba1States && s.heads == 1) {
      return s.batch * s.head_dim <= kFewChannels ? body(TileShape<kState, AKind::kMamba1, 1>{})
                                                  : body(TileShape<kState, AKind::kMamba1, 4>{});
    }
  }
  with_tile_shape<kState>(p, body);
}

}  // namespace

void run_single_token(const Params& p, StreamHandle stream) {
  const SingleTokenArgs args{TileArgs(p), StepIndices(p.in.slots, p.mapping, p.in.state, p.rows())};
  with_float_type(p.in.x.dtype, [&](auto type) {
    with_float_type(p.in.state.dtype, [&](auto state) {
      with_single_token_shape<decltype(state)::value>(p, [&](auto shape) {
        using S = decltype(shape);
        launch_tiles<S>(single_token_kernel<decltype(type)::value, S>, args, p,
                        channel_blocks_of<S>(p), stream);
      });
    });
  });
}

}  // namespace ssm::cuda::state_update

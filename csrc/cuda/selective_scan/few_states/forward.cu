// The forward scan for few states. window.cuh has the division of the work.
//
// A warp starts the loads of its next pass before it scans the present one. The block meets twice
// in each window: when B and C are staged, and when all the passes are done.
#include "cuda/selective_scan/few_states/slots.cuh"

namespace ssm::cuda::selective_scan::few_states {
namespace {

struct Shared {
  using Channel = few_states::Channel;

  struct Warp {
    Slots y, z;
  };

  struct State {
    Slots bc[2];
  };

  InputStarts inputs;
  char* y;
  Channel channels[kMaxBlockChannels];
  alignas(16) Warp warps[kWarps];
  State states[kMaxStates];
};

template <typename V>
__device__ __forceinline__ void scan_window(const Args<ForwardArgs>& args, const Block& block,
                                            const Window& window, Shared& shared) {
  WindowLane<V, Shared> lane(args, block, window, shared);
  const RowGroup& row = lane.row;
  const auto load = [&](int pass) {
    if (pass < block.channels) lane.load_inputs(lane.loads.place(block, pass));
  };
  load(0);
  lane.stage_states(window);

#pragma unroll 1
  for (int pass = 0; pass < block.channels; pass += window.pass_channels()) {
    FloatVector dt, slope, dt_x, y;
    lane.take_inputs(dt_x, dt);
    load(pass + window.pass_channels());

    Channel& channel = lane.channels[pass];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) dt[i] += channel.dt_bias;
    transform_dt(V::dt_transform(args), dt, slope);
    row.clear_padding(dt);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      y[i] = channel.D * dt_x[i];
      dt_x[i] *= dt[i];
    }

    const LaneScan<kRowLevels, false> scan(row, dt);
    const bool saves = row.lane % kTileLanes == 0 && lane.checkpoints.exist(pass);
#pragma unroll 1
    for (int s = 0; s < V::states(args); ++s) {
      FloatVector B, C;
      lane.states[s].bc[kB].read(B);
      lane.states[s].bc[kC].read(C);
      const float start = scan.is_first() ? channel.carry[s] : 0.0f;
      const Walk walk(scan, start, channel.scaled_A[s], dt, dt_x, B);
      if (scan.is_first()) channel.carry[s] = walk.leaving;
      if (saves) __stwb(lane.checkpoints.at(V::states(args), pass, s), walk.h[0]);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) y[i] = fmaf(C[i], walk.h[i + 1], y[i]);
    }

    if (V::is_gated(args)) {
      FloatVector z;
      lane.slots.z.read(z);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) y[i] *= silu(z[i]);
    }
    __syncwarp();  // The pass before has read the slots.
    lane.slots.y.write(y);
    __syncwarp();
    lane.stores.store(shared.y, V::output_type(args.y), lane.stored.y,
                      lane.stores.place(block, pass));
  }
  __syncthreads();
}

// A simple call needs fewer registers, and single steps need more for their offsets.
template <typename V>
constexpr int kResidency =
    V::kIsSimple ? (V::kAccess == kQuad ? 8 : 6) : kForwardResidency - (V::kAccess == 1);

template <typename V>
__global__ void __launch_bounds__(kThreads, kResidency<V>)
    few_states_forward_kernel(const __grid_constant__ Args<ForwardArgs> args) {
  extern __shared__ float4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Block block(args, args.extras.block_channels, blockIdx.x);
  Channel& own = shared.channels[threadIdx.x];
  if (threadIdx.x == 0) {
    shared.inputs.find(args, args.extras, block);
    shared.y = block_start(args.y, block);
  }
  __syncthreads();
  own.load(args, block, args.initial_state);
  for (int first = 0; first < args.extras.end; first += kSlots) {
    scan_window<V>(args, block, Window(args, first), shared);
  }
  own.store_carry(args, block, args.final_state);
}

}  // namespace

void scan_forward(const ForwardArgs& args, const Extras& extras, StreamHandle stream) {
  const auto kernel_of = [](auto variant) { return few_states_forward_kernel<decltype(variant)>; };
  launch_variant<Shared>(kernel_of, args, extras, stream);
}

}  // namespace ssm::cuda::selective_scan::few_states

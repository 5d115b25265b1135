// The backward scan for few states. window.cuh has the division of the work, and backward_tile.cuh
// the algebra.
//
// The windows are taken from last to first. In a pass, each tile's four lanes recompute their
// states from its checkpoint, and a scan over the whole row group then passes the gradient back.
//
// A lane has the same steps in every pass of a window, so it adds up its terms of dB and dC without
// a shuffle. When all the passes are done, the block adds up its row groups in a fixed order, and
// leaves one partial sum for all its channels.
#include "cuda/selective_scan/few_states/slots.cuh"

namespace ssm::cuda::selective_scan::few_states {
namespace {

struct Shared {
  struct Channel : few_states::Channel {
    float grad_A[kMaxStates];
    float grad_D_and_bias[2];
  };

  // Each input's gradient takes its place, and y takes that of grad_y.
  struct Warp {
    Slots x, dt, z, grad_y;
  };

  struct State {
    Slots bc[2];
    Slots grad_bc[2][kWarps];
  };

  InputStarts inputs;
  char *grad_y, *grad_x, *grad_dt, *grad_z, *y;
  Channel channels[kMaxBlockChannels];
  alignas(16) Warp warps[kWarps];
  State states[kMaxStates];
};

// Adds left * right to the lane's own sums.
__device__ __forceinline__ void accumulate(Slots& sums, const float* left, const float* right) {
  FloatVector values;
  sums.read(values);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] = fmaf(left[i], right[i], values[i]);
  sums.write(values);
}

// A Pass is a lane's work on its steps of one channel.
template <typename V>
struct Pass {
  const BackwardArgs& args;
  const RowGroup& row;
  Shared::Channel& channel;
  Shared::Warp& slots;
  const Shared::State* inputs;  // Their B and C start at the lane's steps.
  Shared::State* sums;          // The first warp's sums start at the lane's own.
  FloatVector dt, dt_x, dy;
  FloatVector y = {}, grad_dt_x = {}, grad_exponent = {};  // These are sums over the states.

  // It starts with the inputs in dt, dt_x and dy. They and the slope of dt wait in `slots` until
  // `finish`, which saves their registers.
  __device__ __forceinline__ void prepare() {
    FloatVector slope;
    slots.x.write(dt_x);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) dt[i] += channel.dt_bias;
    transform_dt(V::dt_transform(args), dt, slope);
    row.clear_padding(dt);
    slots.dt.write(slope);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) dt_x[i] *= dt[i];
    if (!V::is_gated(args)) return;
    FloatVector z;
    slots.z.read(z);
    slots.grad_y.write(dy);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) dy[i] *= silu(z[i]);
  }

  // Each of a tile's lanes has the checkpoint of one state.
  __device__ __forceinline__ void scan(float checkpoint) {
    static_assert(kMaxStates <= kTileLanes);
    const LaneScan<kTileLevels, false> onward(row, dt);
    const LaneScan<kRowLevels, true> back(row, dt);
#pragma unroll 1
    for (int s = 0; s < V::states(args); ++s) {
      const float scaled_A = channel.scaled_A[s];
      const float start = back.is_first() ? channel.carry[s] : 0.0f;
      FloatVector B, C, g;
      inputs[s].bc[kB].read(B);
      inputs[s].bc[kC].read(C);
      const Walk walk(onward, __shfl_sync(kAllLanes, checkpoint, s, kTileLanes), scaled_A, dt, dt_x,
                      B);

      float carry = start;  // It holds a_(t+1) * g_(t+1).
#pragma unroll
      for (int i = kVectorSize - 1; i >= 0; --i) carry = fmaf(dy[i], C[i], carry) * walk.decay[i];
      const float passed = back.run(carry, scaled_A);
      carry = back.is_first() ? start : passed;

      float grad_A = 0.0f;
#pragma unroll
      for (int i = kVectorSize - 1; i >= 0; --i) {
        g[i] = fmaf(dy[i], C[i], carry);
        carry = g[i] * walk.decay[i];
        const float w = carry * walk.h[i];
        grad_A = fmaf(w, dt[i], grad_A);
        grad_exponent[i] = fmaf(w, scaled_A, grad_exponent[i]);
        grad_dt_x[i] = fmaf(g[i], B[i], grad_dt_x[i]);
        y[i] = fmaf(C[i], walk.h[i + 1], y[i]);
      }
      accumulate(sums[s].grad_bc[kB][0], g, dt_x);
      accumulate(sums[s].grad_bc[kC][0], walk.h + 1, dy);
      grad_A = row.sum(grad_A);
      if (back.is_first()) {
        channel.carry[s] = passed;
        channel.grad_A[s] += grad_A;
      }
    }
  }

  __device__ __forceinline__ void finish() {
    const float D = channel.D;
    FloatVector x, grad_x, grad_dt;
    slots.x.read(x);
    slots.dt.read(grad_dt);
    float grad_D = 0.0f, grad_dt_bias = 0.0f;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      grad_x[i] = fmaf(grad_dt_x[i], dt[i], D * dy[i]);
      grad_dt[i] *= fmaf(grad_dt_x[i], x[i], grad_exponent[i] * kLn2);
      grad_D = fmaf(dy[i], x[i], grad_D);
      if (row.real_steps >> i & 1) grad_dt_bias += grad_dt[i];
    }
    slots.x.write(grad_x);
    slots.dt.write(grad_dt);
    const float sum = row.sum(fold_pair(grad_D, grad_dt_bias, 1), 2);
    if (row.lane < 2) channel.grad_D_and_bias[row.lane] += sum;

    if (!V::is_gated(args) && !V::gives_y(args)) return;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) y[i] = fmaf(D, x[i], y[i]);
    if (V::is_gated(args)) {
      FloatVector z, grad_z;
      slots.z.read(z);
      slots.grad_y.read(grad_z);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        grad_z[i] *= silu_slope(z[i]) * y[i];
        y[i] *= silu(z[i]);
      }
      slots.z.write(grad_z);
    }
    slots.grad_y.write(y);
  }
};

// Adds up the row groups' sums of dB and dC. A thread has one quad of one of the two.
__device__ __forceinline__ void write_bc_sums(const BackwardArgs& args, const Window& window,
                                              Shared& shared) {
  constexpr int kQuads = kSlots / kQuad;
  static_assert(2 * kQuads == kThreads);
  const int which = threadIdx.x / kQuads, own = threadIdx.x % kQuads;
  const int window_quads = window.steps() / kQuad, row_quads = args.tiles * kTileQuads;
  const int in_row = window.first / kQuad + own;
  if (!args.partial.bc || own >= window_quads || in_row >= row_quads) return;
#pragma unroll 1
  for (int s = 0; s < args.states; ++s) {
    float4 sum{};
#pragma unroll 1
    for (int quad = own; quad < kQuads; quad += window_quads) {
#pragma unroll
      for (const Slots& sums : shared.states[s].grad_bc[which]) {
        float terms[kQuad];
        sums.read<kQuad>(terms, quad * kQuad);
        sum = add(sum, pack(terms));
      }
    }
    const int64_t row = (int64_t{blockIdx.x} * args.states + s) * 2 + which;
    args.partial.bc[row * row_quads + in_row] = sum;
  }
}

template <typename V>
__device__ __forceinline__ void scan_window(const Args<BackwardArgs>& args, const Block& block,
                                            const Window& window, Shared& shared) {
  WindowLane<V, Shared> lane(args, block, window, shared);
  const auto& stores = lane.stores;
  Shared::Warp& stored = lane.stored;
  Shared::State* const sums = from_slot(shared.states, threadIdx.x * kVectorSize);

  Raw raw_grad_y = {};
  Vector<DType::kFloat32, 1> raw_checkpoint = {};
  const auto load = [&](int pass) {
    if (pass >= block.channels) return;
    const auto place = lane.loads.place(block, pass);
    lane.load_inputs(place);
    lane.loads.load(raw_grad_y, shared.grad_y, V::output_type(args.grad_y), place);
    const int state = lane.row.lane % kTileLanes;
    raw_checkpoint.load(
        reinterpret_cast<const char*>(lane.checkpoints.at(V::states(args), pass, state)),
        state < V::states(args) && lane.checkpoints.exist(pass));
  };
  load(0);
  lane.stage_states(window);
#pragma unroll 1
  for (int s = 0; s < V::states(args); ++s) {
    const FloatVector zeros = {};
    sums[s].grad_bc[kB][0].write(zeros);
    sums[s].grad_bc[kC][0].write(zeros);
  }

#pragma unroll 1
  for (int pass = 0; pass < block.channels; pass += window.pass_channels()) {
    Pass<V> own{args, lane.row, lane.channels[pass], lane.slots, lane.states, sums};
    __syncwarp();  // The pass before has read the slots.
    lane.take_inputs(own.dt_x, own.dt);
    lane.loads.widen(own.dy, raw_grad_y, V::output_type(args.grad_y));
    const float checkpoint = raw_checkpoint[0];
    load(pass + window.pass_channels());

    own.prepare();
    own.scan(checkpoint);
    own.finish();
    __syncwarp();
    const auto place = stores.place(block, pass);
    const auto store = [&](const TiledView& output, char* const& start, const Slots& from) {
      if (output.data) stores.store(start, V::input_type(output), from, place);
    };
    store(args.grad_x, shared.grad_x, stored.x);
    store(args.grad_dt, shared.grad_dt, stored.dt);
    if (V::is_gated(args)) store(args.grad_z, shared.grad_z, stored.z);
    if (V::gives_y(args)) store(args.y, shared.y, stored.grad_y);
  }
  __syncthreads();
  write_bc_sums(args, window, shared);
}

template <typename V>
__global__ void __launch_bounds__(kThreads, kBackwardResidency + V::kIsSimple)
    few_states_backward_kernel(const __grid_constant__ Args<BackwardArgs> args) {
  extern __shared__ float4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Block block(args, args.extras.block_channels, blockIdx.x);
  if (threadIdx.x == 0) {
    shared.inputs.find(args, args.extras, block);
    shared.grad_y = block_start(args.grad_y, block);
    shared.grad_x = block_start(args.grad_x, block);
    shared.grad_dt = block_start(args.grad_dt, block);
    shared.grad_z = block_start(args.grad_z, block);
    shared.y = block_start(args.y, block);
  }
  __syncthreads();
  Shared::Channel& own = shared.channels[threadIdx.x];
  own = {};
  own.load(args, block, args.grad_final_state);
  for (int first = (args.extras.end - 1) / kSlots * kSlots; first >= 0; first -= kSlots) {
    scan_window<V>(args, block, Window(args, first), shared);
  }

  own.store_carry(args, block, args.grad_initial_state);
  if (threadIdx.x >= block.channels) return;
  const int64_t at = block.batch * args.dim + block.first_channel + threadIdx.x;
#pragma unroll 1
  for (int s = 0; s < args.states; ++s) args.partial.A[at * args.states + s] = own.grad_A[s];
  args.partial.D[at] = own.grad_D_and_bias[0];
  args.partial.dt_bias[at] = own.grad_D_and_bias[1];
}

}  // namespace

void scan_backward(const BackwardArgs& args, const Extras& extras, StreamHandle stream) {
  const auto kernel_of = [](auto variant) { return few_states_backward_kernel<decltype(variant)>; };
  launch_variant<Shared>(kernel_of, args, extras, stream);
}

}  // namespace ssm::cuda::selective_scan::few_states
